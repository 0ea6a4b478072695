import json

import numpy as np
import pytest
import xarray as xr
from support import assert_trees_close, recurrent, sweep

import ratesim as rs
from ratesim import ms, second


def echo(shape=2, dt=1 * ms, **options):
    cells = rs.Population(shape, "y = x \n x : 1", name="P", **options)
    cells.x = -1
    return rs.Network(cells, dt=dt)


def test_inputs_are_matched_by_dimension_name_and_sweeps_combine(backend):
    network = recurrent()
    drive = xr.DataArray(
        np.random.default_rng(0).normal(size=(5, 4, 3)), dims=("unit", "time", "trial")
    )
    inputs = {"P.drive": drive, "P.tau": sweep("tau", [1.0, 2.0]), "P.r": np.arange(5)}
    rec = network.run(0.4, inputs=inputs, backend=backend)
    assert rec["P"].r.dims == rec["P_to_P"].inh.dims == ("trial", "tau", "time", "unit")
    xr.testing.assert_equal(rec["P"].tau_.isel(trial=0, time=0, unit=0, drop=True), inputs["P.tau"])
    r = np.arange(5.0)
    for step in range(4):
        r = r + 0.1 * (np.tanh(network["P_to_P"].w @ r + drive.values[:, step, 2]) - r) / 2
    np.testing.assert_allclose(rec["final/P"].r.sel(trial=2, tau=2), r, atol=1e-15)
    assert rec["final/P_to_P"].w.dims == ("post", "pre")


@pytest.mark.parametrize(
    "time",
    [
        [0.3, 0.55, 0.7],
        np.array([0.3, 0.55, 0.7], "float32"),
        ("time", [0.0003, 0.00055, 0.0007], {"units": "s"}),
        np.array([300, 550, 700], "timedelta64[us]"),
    ],
)
def test_a_timed_input_holds_each_value_until_the_next(time, backend):
    signal = xr.DataArray([1, 2, 3], {"time": time}, "time")
    rec = echo(dt=0.1 * ms).run(0.9 * ms, inputs={"P.x": signal}, backend=backend)
    assert rec["P"].y[:, 1].values.tolist() == [-1, -1, -1, 1, 1, 1, 2, 3, 3]


def test_sheets_keep_their_dimensions_and_labels():
    network = echo((2, 3), coords={"x": [10, 20, 30] * ms, "side": ("y", ["top", "bottom"])})
    rec = network.run(1 * ms, inputs={"P.x": xr.DataArray([3, 1, 2], {"x": [30, 10, 20]})})["P"]
    assert set(rec.data_vars) == {"x_", "y_"}
    assert rec.y_.values.tolist() == [[[1, 2, 3]] * 2]
    assert (rec.x.units, rec.side[1]) == ("ms", "bottom")
    assert echo((2, 3, 4)).run(1 * ms)["P"].y_.dims == ("time", "channel", "y", "x")


def test_record_and_every_select(backend):
    network = recurrent()
    everything = network.run(1, backend=backend)
    assert set(everything["P"].data_vars) == {"r", "I", "drive"}
    some = network.run(1, record=["P.r", "P_to_P"], every=0.3, backend=backend)
    assert {name: set(some[name].data_vars) for name in network.objects} == {
        "P": {"r"},
        "P_to_P": {"exc", "inh"},
    }
    xr.testing.assert_equal(some["P"].r, everything["P"].r.sel(time=[0, 0.3, 0.6, 0.9]))
    assert list(network.run(1, record=[], backend=backend).children) == ["final"]
    later = network.run(1, start=some, every=0.3, backend=backend)
    assert later["P"].time.values.tolist() == [1.2, 1.5, 1.8]


def test_a_run_has_no_side_effects_and_its_result_is_its_own(backend):
    network = recurrent()
    first, again = network.run(1, backend=backend), network.run(1, backend=backend)
    network["P"].drive[:] = network["P"].r[:] = network["P_to_P"].w[:] = 0
    assert_trees_close(first, again)
    assert first["P"].drive.any()
    assert first["final/P_to_P"].w.any()
    assert not network.run(1, backend=backend)["P"].r.any()


def test_attributes_say_how_it_was_made():
    attrs = recurrent(method="heun").run(1, seed=4, inputs={"P.tau": 3}).attrs
    assert (attrs["method"], attrs["backend"], attrs["seed"], attrs["format_version"]) == (
        "heun",
        "numba",
        4,
        1,
    )
    assert "tanh" in json.loads(attrs["equations"])["P"]
    assert json.loads(attrs["parameters"])["P"]["tau"] == {"value": 3, "units": "1"}
    assert json.loads(attrs["versions"])["ratesim"] == rs.__version__


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"duration": 2.5 * ms}, "not a whole number of steps.*2 ms or 3 ms"),
        ({"duration": 5}, "is in ms"),
        ({"duration": 0 * second}, "positive"),
        ({"every": 1.5 * ms}, "every="),
        ({"backend": "numab"}, "Did you mean 'numba'"),
        ({"device": "cuda"}, "backend='torch'"),
        ({"backend": "torch", "device": "cuda:99"}, "CUDA"),
        ({"dtype": "float16"}, "float32"),
        ({"trials": 0}, "positive"),
        ({"record": ["P.z"]}, "no variable"),
        ({"record": ["Q"]}, "no object 'Q'"),
        ({"start": 3}, "recording"),
        ({"inputs": {"x": 1}}, "Did you mean 'P.x'"),
        ({"inputs": {"P.y": 1}}, "set by its definition"),
        ({"inputs": {"P.x": 1 * ms}}, "no unit"),
        ({"inputs": {"P.x": "high"}}, "real numbers"),
        ({"inputs": {"P.x": np.ones((5, 2))}}, "DataArray"),
        ({"inputs": {"P.x": xr.DataArray(np.ones(3), dims="unit")}}, "3 entries along 'unit'"),
        (
            {"inputs": {"P.x": xr.DataArray(np.ones(2), dims="neuron")}},
            "unknown dimension 'neuron'",
        ),
        ({"inputs": {"P.x": xr.DataArray(np.ones(4), dims="time")}}, "4 samples.*5 steps"),
        ({"inputs": {"P.x": sweep("time", [100, 200])}}, "after the run's end"),
        ({"inputs": {"P.x": sweep("time", [0, 0.002, 0.004])}}, "within one step"),
        ({"inputs": {"P.x": sweep("time", [3, 1])}}, "increase"),
        ({"inputs": {"P.x": sweep("trial", [1, 2])}, "trials": 3}, "3 entries along 'trial'"),
    ],
)
def test_bad_runs_are_explained(options, words):
    with pytest.raises(rs.RatesimError, match=words):
        echo().run(**{"duration": 5 * ms} | options)


def test_start_must_have_the_same_structure_and_step():
    rec = recurrent(delay=0.2).run(1)
    for other, words in (
        (recurrent(4), "same objects"),
        (recurrent(dt=0.2), "with_state"),
        (recurrent(delay=0.5), "lag"),
    ):
        with pytest.raises(rs.RatesimError, match=words):
            other.run(1, start=rec)


def linear(dt=0.1 * ms, **options):
    return recurrent(
        cell="dr/dt = (-r + I / 2 + drive) / (tau * 3*ms) \n I \n drive", dt=dt, **options
    )


@pytest.mark.parametrize("worth_leaving", [1, 5000, 10**9])
def test_settle_finds_each_elements_own_steady_state(backend, worth_leaving, monkeypatch):
    monkeypatch.setattr("ratesim.running.settle._WORTH_LEAVING", worth_leaving)
    network, levels = linear(0.5 * ms, delay=1 * ms), sweep("level", [1e-3, 1.0, 1e3])
    options = {"tol": 1e-6, "max_steps": 2000, "backend": backend}
    result = network.settle(inputs={"P.drive": levels}, record=["P_to_P"], **options)
    exact = np.linalg.solve(np.eye(5) - network["P_to_P"].w / 2, np.ones(5))
    np.testing.assert_allclose(result["P"].r, np.outer(levels, exact), atol=1e-7)
    np.testing.assert_allclose(
        result["P_to_P"].exc + result["P_to_P"].inh, result["P"].I, atol=1e-10
    )
    assert result["converged"].all()
    assert result["steps"][1] < result["steps"][2]
    alone = network.settle(inputs={"P.drive": 1.0}, **options)
    assert alone["P"].steps == result["steps"].sel(level=1)
    np.testing.assert_allclose(alone["P"].r, result["P"].r.sel(level=1), atol=1e-14)
    assert network.settle(inputs={"P.drive": levels}, start=result, **options)["steps"].max() == 10


def test_the_default_criterion_does_not_depend_on_dt():
    times = [
        linear(dt).settle(tol=1e-3, max_steps=10**5)["steps"].item() * dt
        for dt in (0.1 * ms, 1e-5 * second)
    ]
    assert (times[0] / times[1]).to("").magnitude == pytest.approx(1, abs=0.03)


def test_settle_takes_a_models_own_residual(backend):
    cells = rs.Population(
        2, "root = (prev(root) + x / prev(root)) / 2 \n miss = root**2 - x \n x", name="P"
    )
    cells.root, cells.x = 1, [2, 9]
    result = rs.Network(cells, dt=1).settle(
        tol=1e-3, max_steps=50, residual="P.miss", check_every=1, backend=backend
    )
    assert result["steps"] == 4
    assert result["residual"].item() == pytest.approx((3.00009155413138) ** 2 - 9)


def test_nothing_unconverged_passes_silently(backend):
    cells = rs.Population(1, "dr/dt = gain * r + 1 \n gain", name="P")
    options = {
        "inputs": {"P.gain": sweep("g", [-1.0, 0.0, 1e9])},
        "tol": 1e-6,
        "max_steps": 95,
        "backend": backend,
    }
    with pytest.raises(
        rs.RatesimError, match=r"2 of 3.*g=0.0: residual 1; g=1000000000.0: diverged"
    ):
        rs.Network(cells, dt=0.5).settle(**options)
    result = rs.Network(cells, dt=0.5).settle(strict=False, **options)
    assert result["P"].r.converged.values.tolist() == [True, False, False]
    assert result["steps"][1] == 95
    with pytest.raises(rs.RatesimError, match="noise"):
        rs.Network(rs.Population(1, "dr/dt = xi", name="P"), dt=1).settle(tol=1, max_steps=9)


def test_settle_sees_delayed_subgroups_and_weights_that_rest_at_a_bound(backend):
    cells = rs.Population(3, "dr/dt = 1 - r + I \n I", name="P")
    lines = "I_post = w * r_pre (summed) \n dw/dt = r_pre * r_post"
    synapses = rs.Synapses(cells[:2], cells, lines, w=0, bounds=(0, 0.1), delay=1)
    result = rs.Network(cells, synapses, dt=0.5).settle(tol=1e-9, max_steps=999, backend=backend)
    np.testing.assert_allclose(result["P"].r, 1 / 0.8, atol=1e-8)


def test_a_stimulus_that_was_marked_beside_the_run_is_known_again(monkeypatch):
    monkeypatch.setattr(rs.running.tape, "_WORTH_A_THREAD", 0)
    monkeypatch.setattr(rs.running.tape, "available_threads", lambda: 2)
    net = rs.Network(rs.Population(1, "dr/dt = drive - r \n drive", name="P"), dt=0.5)
    pulse = xr.DataArray([0.0, 1, 0], coords={"time": [0.0, 1, 2]})
    first = net.run(4, inputs={"P.drive": pulse}, backend="numpy")
    net.run(1, inputs={"P.drive": pulse}, start=first, backend="numpy")
    with pytest.raises(rs.RatesimError, match="changes only before the start"):
        net.run(1, inputs={"P.drive": 2 * pulse}, start=first, backend="numpy")
