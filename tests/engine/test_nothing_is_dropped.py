"""What is given with start= is used or refused, and noise is shared only where it should be."""

import numpy as np
import pint
import pytest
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
