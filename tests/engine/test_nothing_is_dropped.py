"""What is given with start= is used or refused, and noise is shared only where it should be."""

import copy

import numpy as np
import pint
import pytest
import scipy.linalg
import scipy.sparse
import xarray as xr
from support import assert_trees_close, sweep

import ratesim as rs
from ratesim import analyses, data, ms


def leaky(n=1, noise="", **params):
    cell = f"dr/dt = (-r + drive) / (10*ms) {noise} \n drive : 1"
    return rs.Network(rs.Population(n, cell, name="P", params=params), dt=1 * ms)


def test_a_kick_wins_over_the_recording(backend):
    net = leaky()
    kicked = net.run(5 * ms, start=net.run(5 * ms), inputs={"P.r": 3.0}, backend=backend)
    assert kicked["P"].r[0] == 3
    doubling = rs.Network(rs.Population(1, "x = 2 * prev(x)", name="P"), dt=1)
    assert doubling.run(1, start=doubling.run(2), inputs={"P.x": 3}, backend=backend)["P"].x == 6


@pytest.mark.parametrize(
    "stimulus",
    [
        data.pulse(20 * ms, 50 * ms),
        data.pulse(50 * ms, 50 * ms),
        data.step(30 * ms),
        data.pulse(20 * ms, 50 * ms, amplitude=sweep("level", [1, 2])),
        xr.DataArray(1.0 * (np.arange(200) < 9), {"time": np.arange(200.0)}),
    ],
)
def test_a_stimulus_that_is_over_must_be_the_earlier_runs_own(stimulus):
    net, inputs = leaky(), {"P.drive": stimulus}
    for other in ({}, {"P.drive": data.pulse(1 * ms, 2 * ms)}):
        with pytest.raises(rs.RatesimError, match="before the start"):
            net.run(100 * ms, start=net.run(100 * ms, inputs=other), inputs=inputs)
    joined = net.run(100 * ms, start=net.run(100 * ms, inputs=inputs), inputs=inputs)
    assert_trees_close(joined["final"], net.run(200 * ms, inputs=inputs)["final"])


def test_a_lesions_onset_counts_from_the_start_of_its_run():
    cells = rs.Population(4, "dr/dt = (-r + 1 + I) / (10*ms) \n I : 1", name="P")
    net = rs.Network(
        cells, rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=0.1), dt=1 * ms
    )
    study = analyses.lesion_study(
        net, {"one": ("P", [0])}, lambda rec: rec["P"].I.mean("unit"), 100 * ms,
        onset=50 * ms, start=net.run(200 * ms), controls=2,
    )  # fmt: skip
    assert (study.effect != 0).squeeze().idxmax("time") == 250


NOISE = "+ sigma * xi / sqrt(10*ms) \n z = randn()"
PATTERNS = xr.DataArray(np.zeros((3, 2)), {"stimulus": ["a", "b", "c"]}, ("stimulus", "unit"))


def draws(net=None, duration=3 * ms, **options):
    return (net or leaky(2, NOISE, sigma=1)).run(duration, backend="numpy", **options)["P"].z


def test_with_state_goes_on_with_fresh_noise(tmp_path):
    net, seen = leaky(2, NOISE, sigma=1), set()
    for _ in range(4):
        seen.add(draws(net)[0, 0].item())
        net = net.with_state(net.run(3 * ms))
    assert len(seen) == 4
    net.save(tmp_path / "net.nc")
    xr.testing.assert_equal(draws(rs.load(tmp_path / "net.nc")), draws(net))
    np.testing.assert_array_equal(net.to_torch()(3, record=["P.z"])["P.z"][0], draws(net))


def test_no_two_seeds_of_a_module_share_noise():
    cells = rs.Population(1, "z = randn()", name="P")
    modules = [rs.Network(cells, dt=1, seed=seed).to_torch() for seed in range(3)]
    assert len({module(1)["P.z"].item() for module in modules for _ in range(3)}) == 9


@pytest.mark.parametrize(
    ("inputs", "shared", "is_shared"),
    [
        ({"P.drive": PATTERNS}, None, False),
        ({"P.drive": data.pulse(1 * ms, 1 * ms, PATTERNS.isel(unit=0))}, None, False),
        ({"P.drive": PATTERNS.assign_coords(stimulus=[1.0, 1.0, 1.0])}, None, False),
        ({"P.drive": PATTERNS}, ["stimulus"], True),
        ({"P.sigma": sweep("stimulus", [1, 2, 3])}, None, True),
        ({"P.sigma": sweep("stimulus", [1, 2, 3])}, [], False),
    ],
)
def test_noise_is_shared_along_settings_and_not_along_stimuli(inputs, shared, is_shared):
    z = draws(inputs=inputs, shared_noise=shared, trials=2)
    assert len(np.unique(z)) == z.size / (3 if is_shared else 1)


def test_a_stimulus_gets_its_noise_in_any_batch_and_when_it_is_continued():
    net, inputs = leaky(2, NOISE, sigma=1), {"P.drive": PATTERNS}
    whole = draws(duration=6 * ms, inputs=inputs)
    xr.testing.assert_equal(draws(duration=6 * ms, inputs={"P.drive": PATTERNS[1:]}), whole[1:])
    first = net.run(3 * ms, inputs=inputs)
    xr.testing.assert_equal(draws(start=first), whole[:, 3:])
    np.testing.assert_array_equal(draws(start=first.sel(stimulus="b")), whole[1, 3:])
    with pytest.raises(rs.RatesimError, match="Did you mean 'stimulus'"):
        draws(inputs=inputs, shared_noise="stimuli")


def test_a_sweep_draws_what_a_run_does_however_it_is_cut():
    net = leaky(2, NOISE, sigma=1)
    options = {"inputs": {"P.drive": PATTERNS.assign_coords(stimulus=[0, 0, 1])}, "trials": 2}
    swept = rs.sweep(net, 3 * ms, part_size=1, workers=1, backend="numpy", **options)
    np.testing.assert_array_equal(swept["P"].z, draws(**options))


@pytest.mark.parametrize(("unit", "size"), [("amp", 1e-9), ("nA", 1.0), ("1", 1e-8)])
def test_settle_measures_a_tiny_variable_by_its_own_size(unit, size):
    cell = rs.Population(1, f"dx/dt = (goal - x) / (10*ms) : {unit} \n goal : {unit}", name="P")
    cell.goal = pint.Quantity(size, unit.replace("1", ""))
    steady = rs.Network(cell, dt=0.1 * ms).settle(tol=1e-4, max_steps=10_000)
    assert steady["P"].x.item() == pytest.approx(size, rel=1e-5, abs=0)


def test_settle_does_not_wait_for_rounding():
    lines = "dr/dt = 0.3 - r \n dzero/dt = -zero + (0.1 * r + 0.2 * r - 0.3 * r)"
    assert rs.Network(rs.Population(1, lines, name="P"), dt=0.1).settle(tol=1e-6, max_steps=200)[
        "converged"
    ]


@pytest.mark.parametrize("source", ["1", "r / large"], ids=["apart", "driven"])
@pytest.mark.parametrize(
    ("dtype", "large", "tiny"), [("float32", 1, 5e-5), ("float64", 1e3, 1e-10)]
)
def test_settle_waits_for_a_tiny_variable_beside_a_large_one(source, dtype, large, tiny, backend):
    lines = f"dr/dt = large - r \n dc/dt = (tiny * {source} - c) / 20"
    cell = rs.Population(1, lines, name="P", params={"large": large, "tiny": tiny})
    options = {"tol": 1e-4, "max_steps": 10_000, "dtype": dtype, "backend": backend}
    steady = rs.Network(cell, dt=0.1).settle(**options)
    assert steady["P"].c.item() == pytest.approx(tiny, rel=20 * 1e-4 * 1.1, abs=0)


def test_shared_noise_of_an_earlier_run_says_nothing_of_new_dimensions():
    net = leaky(2, NOISE, sigma=1)
    first = net.run(3 * ms, inputs={"P.drive": PATTERNS}, trials=2, shared_noise="stimulus")
    masks = xr.DataArray(np.eye(2, dtype=bool), {"cut": [0, 1]}, ("cut", "unit"))
    lesioned, intact = draws(net.lesion("P", masks), start=first), draws(start=first)
    assert (lesioned == intact).all()
    assert len(np.unique(intact)) == intact.size / 3


def test_a_stimulus_that_is_over_must_be_that_of_each_unit_and_batch_element():
    def pulses(amplitudes):
        pattern = xr.DataArray(amplitudes, {"level": [1, 2]}, ("level", "unit"))
        return data.pulse(2 * ms, 3 * ms, amplitude=pattern)

    def go_on(start, stimulus):
        return net.run(5 * ms, start=start, inputs={"P.drive": stimulus})["final/P"].r

    net, given = leaky(2), pulses([[1, 2], [3, 4]])
    first, whole = (net.run(n * ms, inputs={"P.drive": given}) for n in (10, 15))
    for chosen in ({}, {"level": 1}, {"level": [1, 0]}, {"level": 1, "drop": True}):
        r = go_on(first.isel(**chosen), given.isel(**chosen))
        np.testing.assert_array_equal(r, whole["final/P"].r.isel(**chosen))
    alone = net.run(10 * ms, inputs={"P.drive": given.isel(level=0)})
    for start, other in (
        (first, pulses([[2, 1], [4, 3]])),
        (first, pulses([[3, 4], [1, 2]])),
        (first, pulses([[1, 2], [3, 5]])),
        (first, given.isel(level=0, drop=True)),
        (first.isel(level=0), given.isel(level=1, drop=True)),
        (alone, pulses([[2, 1], [4, 3]]).isel(level=0)),
    ):
        with pytest.raises(rs.RatesimError, match="before the start"):
            go_on(start, other)


def test_with_state_gives_other_noise_to_the_elements_that_had_other_noise():
    net = leaky(2, NOISE, sigma=1)
    inputs = {"P.drive": PATTERNS, "P.sigma": sweep("spread", [1, 2])}
    rec = net.run(3 * ms, inputs=inputs, trials=2)

    def first_draw(trial, stimulus, spread):
        chosen = rec.isel(trial=trial, stimulus=stimulus, spread=spread)
        return draws(net.with_state(chosen))[0, 0].item()

    assert len({first_draw(trial, stimulus, 0) for trial in (0, 1) for stimulus in (0, 1)}) == 4
    assert first_draw(1, 1, 0) == first_draw(1, 1, 1) == first_draw([1], [1], [0])


@pytest.mark.parametrize("steps", [0, 2])
def test_with_state_takes_what_prev_will_read(steps, backend):
    net = rs.Network(rs.Population(1, "x = 2 * prev(x) + 1", name="P"), dt=1)
    sim = net.simulator(backend=backend)
    sim.step(steps)
    assert net.with_state(sim.recording()).run(1)["P"].x == 2 ** (steps + 1) - 1
    sim["P.x"] = 10
    assert net.with_state(sim.recording()).run(1)["P"].x == 21


@pytest.mark.parametrize("through", ["S", "T", "copy"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_weights_that_are_edited_in_place_after_a_run(through, is_sparse, monkeypatch):
    monkeypatch.setattr(rs.description.sealed, "SMALLEST", 1)
    ring = scipy.linalg.circulant(np.cos(np.arange(256)) * (np.arange(256) < 100))
    cells = rs.Population(256, "r \n I \n J", name="P")
    cells.r, line = np.arange(256), "I_post = w * r_pre (summed)"
    own = rs.Synapses(
        cells, cells, line, w=scipy.sparse.csr_array(ring) if is_sparse else ring, name="S"
    )
    back = rs.Synapses(cells, cells, line.replace("I", "J"), w=own.T, name="T")
    network = rs.Network(cells, own, back, dt=1)
    network.run(1, record=["P.I"])
    network = copy.deepcopy(network) if through == "copy" else network
    weights = network["T" if through == "T" and not is_sparse else "S"].w
    for value in 5, -3:  # the second comes through an array that was taken before the last run
        weights[7, 7] = ring[7, 7] = value
        np.testing.assert_allclose(network.run(1, record=["P.I"])["P"].I[0], ring @ cells.r)
    weights[7, 7] = np.nan
    with pytest.raises(rs.RatesimError, match="NaN"):
        network.run(1)
