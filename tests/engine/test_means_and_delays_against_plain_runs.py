"""Window means against NumPy's, and swept delays against a network built with each."""

import numpy as np
import pytest
import xarray as xr
from support import assert_trees_close, recurrent, sweep

import ratesim as rs
from ratesim import RatesimError
from ratesim.running import simulation

NOISY = "dr/dt = (-r + tanh(I + drive)) / tau + 0.1 * xi \n I : 1 \n drive : 1"
LENGTHS = np.random.default_rng(0).integers(0, 8, (5, 5)) / 10
MEANS = {"every": 0.5, "average": True}


def coarse(node):
    return node.to_dataset().coarsen(time=5, coord_func="min").mean()


@pytest.mark.parametrize(
    ("backend", "dtype"), [("numba", "float64"), ("numpy", "float32"), ("torch", "float64")]
)
def test_window_means(backend, dtype):
    net, options = recurrent(cell=NOISY, delay=3 * LENGTHS), {"trials": 2, "dtype": dtype}
    every_step = net.run(3, backend="numpy", **options)
    means = net.run(3, backend=backend, **MEANS, **options)
    for name in net.objects:
        tolerance = 1e-13 if dtype == "float64" else 1e-6
        xr.testing.assert_allclose(means[name].to_dataset(), coarse(every_step[name]), 0, tolerance)


def test_window_means_do_not_depend_on_where_a_run_is_cut(tmp_path, monkeypatch):
    net, options = recurrent(cell=NOISY), {"trials": 2, "record": None, **MEANS}
    whole, sim = net.run(3, **options), net.simulator(**options)
    for count in (1, 3, 1, 12, 2, 11):
        sim.step(count)
        sim["P.I"]
    assert_trees_close(sim.recording(), whole)
    later = net.run(2, start=net.run(1, **options), **MEANS)
    np.testing.assert_array_equal(later["P"].r, whole["P"].r[:, 2:])

    advance, path = simulation.Simulation.advance, tmp_path / "run.nc"

    def interrupted(self, count, out):
        if self.now == 12:
            raise KeyboardInterrupt
        advance(self, min(count, 3), out)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(simulation.Simulation, "advance", interrupted)
        net.run(3, to=path, checkpoint_seconds=0, **options)
    with pytest.raises(RatesimError, match="average"):
        net.run(3, to=path, resume=True, trials=2, every=0.5)
    with net.run(3, to=path, resume=True, **options) as resumed:
        assert_trees_close(resumed, whole)


def test_a_parameter_that_is_written_within_a_window():
    sim = recurrent().simulator(record=["P"], backend="numpy", **MEANS)
    sim.step(7)
    sim["P.tau"] = 6
    sim.step(8)
    np.testing.assert_allclose(sim.recording()["P"].tau[:, 0], [1, 4, 6])


def delays(is_uneven):
    scale = sweep("scale", [1.0, 0.0, 2.0])
    return scale * (xr.DataArray(LENGTHS, dims=("post", "pre")) if is_uneven else 0.3)


@pytest.mark.parametrize(("is_uneven", "backend"), [(0, "numba"), (1, "numba"), (1, "torch")])
def test_swept_delays(is_uneven, backend):
    given, options = delays(is_uneven), {"trials": 2, "record": ["P.r", "P_to_P"]}
    net, inputs = recurrent(cell=NOISY, delay=0.1), {"P_to_P.delay": given}
    rec = net.run(4, inputs=inputs, backend=backend, **options)
    for scale in given.scale.values:
        built = recurrent(cell=NOISY, delay=given.sel(scale=scale).values)
        expected = built.run(4, backend="numpy", **options)
        for key in ("P/r", "P_to_P/exc", "final/P/r"):
            np.testing.assert_allclose(rec[key].sel(scale=scale), expected[key], atol=1e-12)
    first = net.run(1.7, inputs=inputs, backend=backend, **options)
    second = net.run(2.3, inputs=inputs, backend=backend, start=first, **options)
    xr.testing.assert_equal(second["final/P/r"], rec["final/P/r"])


def test_swept_delays_in_the_other_ways_to_run():
    net, inputs = recurrent(method=None), {"P_to_P.delay": delays(True)}
    options = {"inputs": inputs, "backend": "numpy", "record": ["P.r"], **MEANS}
    whole, sim = net.run(3, **options), net.simulator(**options)
    for _ in range(30):
        sim.step()
    assert_trees_close(sim.recording(), whole)
    assert_trees_close(net.run(3, dtype="float32", **options)["P"], whole["P"], 1e-5)
    assert_trees_close(rs.sweep(net, 3, workers=1, part_size=1, **options), whole, 1e-12)
    rest = {"tol": 1e-9, "max_steps": 5000, "backend": "numpy"}
    settled = net.settle(inputs=inputs, **rest)
    assert len(set(settled["steps"].values)) > 1
    assert abs(settled["P"].r.values - net.settle(**rest)["P"].r.values).max() < 1e-7


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"average": True}, "needs every="),
        ({"average": True, "every": 0.7}, "whole number of windows"),
        ({"inputs": {"P_to_P.delay": -1}}, "not negative"),
        ({"inputs": {"P_to_P.delay": 0.001}}, "rounds to no step"),
        ({"inputs": {"P_to_P.delay": sweep("time", [0, 1])}}, "cannot vary in time"),
    ],
)
def test_bad_use_names_its_cause(options, cause):
    with pytest.raises(RatesimError, match=cause):
        recurrent().run(3, **options)
