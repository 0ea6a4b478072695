"""The sources of `drive` add up to `u`, which each cell here defines as its whole input."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from support import driven

import ratesim as rs
from ratesim import analyses, ms, mV
from ratesim.analyses import labelled

X = xr.DataArray(np.random.default_rng(0).normal(size=(3, 8, 2)), dims=("trial", "time", "unit"))


def two_inputs(lines, steps=8, inputs=None, sends="r", **params):
    source = rs.Population(2, "r = 1 + i", name="S")
    cell = rs.Population(2, f"{lines} \n I \n J \n x", name="C", params=params)
    synapses = [
        rs.Synapses(source, cell, f"{name}_post = w * r_pre (summed)", w=w, name=f"to_{name}")
        for name, w in (("I", [[0.3, -0.1], [0.2, 0.1]]), ("J", 0.05))
    ]
    sink = rs.Population(1, "y", name="Y")
    onward = rs.Synapses(cell, sink, f"y_post = w * {sends}_pre (summed)", w=1)
    net = rs.Network(source, cell, sink, onward, *synapses, dt=0.1)
    return net.run(steps / 10, inputs={"C.x": X} if inputs is None else inputs, backend="numpy")


@pytest.mark.parametrize(
    ("u", "more", "external"),
    [
        ("I - J + x", "", ["x"]),
        ("c + I - J - x", "", ["c", "x"]),
        ("I - J + sigmoid(x)", "", ["sigmoid(x)"]),
        (
            "I - J + where(x > 0, erf(x), clip(x, -c, 0))",
            "",
            ["where(x > 0, erf(x), clip(x, -(c), 0))"],
        ),
        ("I - J + x - mean(x)", "", ["x", "mean(x)"]),
        ("I - J + c * sin(2 * pi * t)", "", ["c * sin(2 * pi * t)"]),
        ("I - J + b", "db/dt = 2 - b + 0.3 * xi", ["b"]),
        ("I - J + c * b + x", "b = randn()", ["c * b", "x"]),
        ("I - J + x / (2 + a)", "", ["x / (2 + a)"]),
        ("c * I - J / 4", "", []),
        ("c * (I - J) + x", "", ["x"]),
        ("synaptic + x", "synaptic = I - c * J", ["x"]),
        ("I * (3 - r) + J * (-1 - r) + x", "", ["x"]),
        ("I - J + x", "teaching = x - r", ["x"]),
    ],
)
def test_the_sources_add_up(u, more, external):
    rec = two_inputs(f"dr/dt = -r + tanh(u - a) \n da/dt = r - a \n u = {u} \n {more}", c=2)
    drives = analyses.drive(rec, "C")
    np.testing.assert_allclose(drives.net.sum("source"), rec["C"].u, atol=1e-12)
    assert (drives.exc >= 0).all()
    assert (drives.inh <= 0).all()
    assert list(drives.source[drives.external]) == external


def test_a_sum_that_lowers_the_output_is_turned_round():
    rec = two_inputs("u = J - I + x \n r = sigmoid(-u)")
    np.testing.assert_allclose(analyses.drive(rec, "C").net.sum("source"), -rec["C"].u)


@pytest.mark.parametrize(
    "filters",
    [
        "de/dt = I - e \n ds/dt = (J - s) / 2",
        "de/dt = I - e / c \n ds/dt = z \n dz/dt = 3 * J - 2 * z - s",
        "e = I \n ds/dt = J + 0.1 - s",
    ],
)
def test_filtered_synapses_add_up_once_they_have_settled(filters):
    lines = f"{filters} \n u = e - s + x \n dr/dt = -r + relu(u)"
    rec = two_inputs(lines, 700, {"C.x": 0.7}, c=2).isel(time=-1)
    np.testing.assert_allclose(analyses.drive(rec, "C").net.sum("source"), rec["C"].u)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("dr/dt = (-r + relu(J + c)) / tau", {"c": 4}),
        ("dr/dt = -r + relu(1 - J)", {"1": 1}),
        ("dr/dt = -r + J + c * xi", {}),
        ("dr/dt = -r / tau + (J + c) / tau", {"c": 4}),
        ("dr/dt = -r + sigmoid(3 * (J + c) - 2)", {"c": 4}),
        ("dv/dt = -v + J \n r = relu(v - c)", {}),
        ("ds/dt = -s + J \n dr/dt = -r + relu(c - s)", {"c": 4}),
    ],
)
def test_what_is_no_input(lines, expected):
    rec = driven(lines, params={"c": 4, "tau": 2}).run(0.02, backend="numpy")
    drives = analyses.drive(rec, "P").isel(time=0, unit=0)
    outside = drives.net[drives.external]
    assert dict(zip(outside.source.values, outside.values, strict=True)) == expected
    assert abs(drives.net.sel(source="S_to_P")) == 1


@pytest.mark.parametrize("line", ["(I - J) / 2 + (x + xi) / 2", "I - J + x * (1 + xi)"])
def test_an_input_with_white_noise_counts_by_its_mean(line):
    rec = two_inputs(f"dr/dt = -r + {line}")
    net = analyses.drive(rec, "C").net.sum("source") * (2 if "/" in line else 1)
    np.testing.assert_allclose(net, rec["C"].I - rec["C"].J + X)


@pytest.mark.parametrize("leak", ["E_L - v", "-v + E_L", "-(v + 70*mV)"])
def test_a_resting_potential_is_no_input_and_units_are_converted(leak):
    lines = f"dv/dt = ({leak} + I + mu) / (10*ms) : mV \n I : mV"
    cell = rs.Population(1, lines, name="C", params={"E_L": -70 * mV, "mu": (5 * mV).to("V")})
    loop = rs.Synapses(cell, cell, "I_post = w * v_pre : mV (summed)", w=0.1)
    drives = analyses.drive(rs.Network(cell, loop, dt=1 * ms).run(2 * ms, backend="numpy"), "C")
    assert (list(drives.source), drives.net.units) == (["C_to_C", "mu"], "mV")
    np.testing.assert_allclose(drives.net.sel(source="mu"), 5)


@pytest.mark.parametrize("teaching", ["", "error = J - r", "dtrace/dt = J - trace"])
def test_a_teaching_signal_is_left_out(teaching):
    rec = two_inputs(f"dr/dt = -r + relu(I) \n {teaching}")
    assert list(analyses.drive(rec, "C").source) == ["to_I"]
    assert list(analyses.drive(rec, "C", target="J", external=[]).source) == ["to_J"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("r = relu(I) / (1 + J)", "target="),
        ("dr/dt = -r + tanh(I - J) + x", "another scale"),
        ("r = relu(I - J + randn())", "not recorded"),
    ],
)
def test_inputs_that_cannot_be_added_up_are_refused(lines, cause):
    rec = two_inputs(lines)
    with pytest.raises(rs.RatesimError, match=cause):
        analyses.drive(rec, "C")
    assert list(analyses.drive(rec, "C", external=[]).source) == ["to_I", "to_J"]


def test_external_inputs_can_be_chosen():
    rec = two_inputs("dr/dt = -r + c * (I - J) - x", c=2)
    named = analyses.drive(rec, "C", external=["x"])
    np.testing.assert_allclose(named.net.sum("source"), rec["C"].I - rec["C"].J - X)
    assert (analyses.drive(rec, "C", external={"h": -4}).inh.sel(source="h") == -4).all()


def test_balance():
    drives = analyses.drive(driven("r = relu(1 - 3 * J)").run(0.02, backend="numpy"), "P")
    assert (analyses.balance(drives).balance == (1 - 3) / (1 + 3)).all()
    assert analyses.balance(drives, over=[]).balance.dims == ("time", "unit")


@pytest.mark.parametrize("inputs", [{"C.x": X}, {"C.x": X, "C.bias": 9.0}, {"C.x": X, "C.m": 4}])
def test_a_bias_or_a_background_is_neither_stimulus_nor_feedback(inputs):
    rec = two_inputs("r = relu(I + x + bias + b) \n db/dt = m - b", inputs=inputs, bias=9, m=5)
    drives = analyses.drive(rec, "C")
    for roles in (analyses.drive_roles(drives), analyses.drive_roles(drives, inputs="x")):
        np.testing.assert_allclose(roles.input, X.clip(min=0).mean(["trial", "time"]))
        np.testing.assert_allclose(roles.feedback, [0.1, 0.4])


def test_roles_need_a_stimulus():
    drives = analyses.drive(two_inputs("r = relu(I + bias)", inputs={}, bias=1), "C")
    with pytest.raises(rs.RatesimError, match="inputs="):
        analyses.drive_roles(drives)


def test_a_large_file_is_read_in_pieces(tmp_path, monkeypatch):
    import dask.array

    cells = rs.Population(200, "dr/dt = -r + tanh(I + x + 0.2) + xi \n I \n x", name="P")
    w = np.random.default_rng(0).normal(0, 0.1, (200, 200))
    net = rs.Network(cells, rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=w), dt=0.1)
    wave = xr.DataArray(np.sin(np.arange(5000) / 50), dims="time")
    rec = net.run(500, inputs={"P.x": wave}, trials=4)
    rs.save_recording(rec, tmp_path / "run.nc")
    monkeypatch.setattr(labelled, "LARGE_BYTES", 1 << 20)
    monkeypatch.setattr(labelled, "PIECE_BYTES", 1 << 19)

    def analysed(recording):
        drives = analyses.drive(recording, "P")
        energy = analyses.energy(recording, "P.r")
        return analyses.balance(drives), analyses.drive_roles(drives), energy

    with rs.open_recording(tmp_path / "run.nc") as lazy, dask.config.set(scheduler="synchronous"):
        tracemalloc.start()
        results = analysed(lazy)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < rec["P"].r.nbytes
    for result, expected in zip(results, analysed(rec), strict=True):
        xr.testing.assert_allclose(result, expected)
