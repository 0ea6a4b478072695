"""A sweep gives what `run` gives in one process, however it is split."""

import numpy as np
import pytest
import xarray as xr
from support import CURRENT
from support import sweep as over
from sweeps.cases import DRIVES, NOISY, assert_same, mean_rate, noisy

import ratesim as rs
from ratesim.running import free_memory
from ratesim.sweeping.grid import Grid, parts_left


@pytest.mark.parametrize("part_size", [1, 5, None])
def test_inputs_lesions_and_trials_equal_one_run_whatever_the_split(sweep, part_size):
    cuts = xr.DataArray(np.eye(2, 3, dtype=bool), {"cut": ["a", "b"]}, ("cut", "unit"))
    net = noisy(delay=0.2).lesion("P", cuts)
    taus = over("slow", [1.0, 2.0]).assign_coords(label=("slow", ["fast", "slow"]))
    options = {"inputs": {"P.tau": taus}, "trials": 3, "seed": 4, "every": 0.2}
    result = sweep(net, part_size=part_size, **options)
    assert_same(result, net.run(0.5, backend="numpy", **options))
    assert result.diverged.dims == ("slow", "cut", "trial")
    assert not result["P"].r.diverged.any()


def test_every_backend(sweep, backend):
    expected = noisy().run(0.5, inputs=DRIVES, trials=2, backend=backend)
    assert_same(sweep(trials=2, backend=backend, part_size=4), expected)


@pytest.mark.parametrize("labels", [None, [7, 3, 90], ["x", "y", "z"], [1, 1, 2]])
def test_a_trial_keeps_its_noise_under_any_labels(sweep, labels):
    drive = xr.DataArray(np.arange(15.0).reshape(3, 5), dims=("trial", "time"))
    inputs = {"P.drive": drive if labels is None else drive.assign_coords(trial=labels)}
    assert_same(sweep(inputs=inputs), noisy().run(0.5, inputs=inputs, backend="numpy"))


def test_swept_weights_a_stacked_dimension_and_no_batch_at_all(sweep):
    gain = over("gain", [1.0, 2.0])
    stacked = (over("a", [1.0, 2.0]) * over("b", [3.0, 4.0])).stack(pair=("a", "b"))
    weights = gain * xr.DataArray(noisy()["P_to_P"].w, dims=("post", "pre"))
    for inputs in ({"P_to_P.w": weights}, {"P.drive": stacked}, {}):
        assert_same(sweep(inputs=inputs), noisy().run(0.5, inputs=inputs, backend="numpy"))


def test_a_sweep_goes_on_from_a_recording(sweep):
    net = noisy(delay=0.2)
    first = sweep(net, trials=2)
    expected = net.run(1.0, inputs=DRIVES, trials=2, backend="numpy")["P"].r[:, :, 5:]
    np.testing.assert_allclose(sweep(net, start=first)["P"].r, expected, rtol=1e-12)
    np.testing.assert_allclose(net.run(0.5, inputs=DRIVES, start=first)["P"].r, expected)


@pytest.mark.parametrize("rewire", [False, True])
@pytest.mark.parametrize("inputs", [DRIVES, {}])
def test_seeds_change_the_noise_and_on_request_the_wiring(sweep, rewire, inputs):
    def build(seed):
        cells = rs.Population(4, NOISY, name="P", params={"tau": 1.0})
        wiring = rs.connect.random(p=0.5, weight=0.5)
        return rs.Network(cells, rs.Synapses(cells, cells, CURRENT, w=wiring), dt=0.1, seed=seed)

    result = sweep(build if rewire else build(0), inputs=inputs, seeds=[5, 2], part_size=4)
    assert result["P"].r.dims[0] == "seed"
    for seed in (5, 2):
        alone = build(seed * rewire).run(0.5, inputs=inputs, seed=seed, backend="numpy")
        np.testing.assert_allclose(result["P"].r.sel(seed=seed), alone["P"].r, rtol=1e-12)
        weights = result.sel(seed=seed)["final/P_to_P"].w
        assert (weights == alone["final/P_to_P"].w).all()


def test_a_reduction_sees_one_labelled_point(sweep):
    r = noisy().run(0.5, inputs=DRIVES, trials=2, backend="numpy")["P"].r

    def summary(rec):
        own = rec["P"].r
        return {"share": own / own.max(), "level_": float(own.level), "peak": own.max().values}

    result = sweep(trials=2, reduce=summary, part_size=4)
    xr.testing.assert_allclose(result.share.drop_vars("diverged"), r / r.max(["time", "unit"]))
    np.testing.assert_allclose(result.peak, r.max(["time", "unit"]))
    assert (result.level_ == result.level).all()
    spread = sweep(trials=2, together="trial", reduce=lambda rec: rec["P"].r.std("trial"))
    xr.testing.assert_allclose(spread.drop_vars("diverged"), r.std("trial"))


def test_a_vectorized_reduction_gives_the_same_or_is_refused(sweep):
    options = {"trials": 4, "seeds": 2, "reduce": mean_rate, "part_size": 7}
    xr.testing.assert_identical(sweep(vectorized=True, **options), sweep(**options))
    options["reduce"] = lambda rec: mean_rate(rec) * 0 + rec["P"].r.size
    with pytest.raises(rs.RatesimError, match="would depend on the split"):
        sweep(vectorized=True, **options)


def test_types_units_and_labels_may_vary_with_the_point(sweep):
    mixed = sweep(reduce=lambda rec: float(rec["P"]["level"]) or 0)
    assert mixed.values.tolist() == [0, 0.5, 1]
    assert sweep(reduce=lambda rec: 3 * rs.Hz).attrs == {"units": "Hz"}
    picked = sweep(reduce=lambda rec: rec["P"].r.isel(time=int(2 * rec["P"]["level"])))
    assert picked.time.values.tolist() == [0, 0.1, 0.2]


@pytest.mark.parametrize("part_size", [1, 3])
def test_a_diverging_point_is_marked_and_the_others_are_right(sweep, part_size):
    cell = rs.Population(1, "dr/dt = gain * r**2 \n gain : 1", name="P")
    cell.r = 1.0
    net, inputs = rs.Network(cell, dt=0.1), {"P.gain": over("g", [50.0, -1.0, 0.0])}
    options = {"inputs": inputs, "part_size": part_size}
    with pytest.warns(RuntimeWarning, match="1 of 3 points diverged, the first at g=50"):
        whole = sweep(net, 3, **options)
    assert_same(whole, net.run(3, inputs=inputs, backend="numpy", strict=False))
    with pytest.warns(RuntimeWarning):  # int() would raise on the diverged point
        last = sweep(net, 3, reduce=lambda rec: int(100 * rec["final/P"].r[0]), **options)
    assert last.diverged.values.tolist() == whole.diverged.values.tolist() == [True, False, False]
    np.testing.assert_array_equal(last, [np.nan, int(100 * whole["final/P"].r[1, 0]), 100])
    with pytest.warns(RuntimeWarning, match="1 of 1"):
        assert sweep(net, 3, inputs={"P.gain": 50}, reduce=mean_rate).isnull()


def test_a_reduced_sweep_that_cannot_fit_is_refused(sweep, monkeypatch):
    monkeypatch.setattr(free_memory, "available_memory", lambda: 10**8)
    with pytest.raises(rs.RatesimError, match=r"result would take 0\.2 GB.*reduce="):
        sweep(trials=10, reduce=lambda rec: np.zeros(10**6))
    with pytest.raises(rs.RatesimError, match=r"One part.*part_size="):
        sweep(duration=1e4, trials=10, part_size=30, reduce=mean_rate, client=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"P.driev": 1}}, "Did you mean 'drive'"),
        ({"seeds": [1, 1]}, "distinct integers"),
        ({"seeds": 2, "seed": 1}, "not both"),
        ({"client": "cluster"}, "distributed.Client"),
        ({"part_size": 0}, "positive integer"),
        ({"together": "trail", "trials": 2, "reduce": mean_rate}, "Did you mean 'trial'"),
        ({"trials": 2, "reduce": lambda rec: rec["P"].r.mean("trial")}, r"together=\['trial'\]"),
        ({"reduce": lambda rec: None}, "failed at level=.*gave NoneType"),
        ({"reduce": lambda rec: np.ones(int(rec["P"]["level"]) + 1)}, "another shape"),
        ({"reduce": lambda rec: rec["P"].r.mean(), "vectorized": True}, "depend on the split"),
        ({"duration": 1e8, "trials": 1000}, "GB of memory is free.*reduce="),
    ],
)
def test_mistakes_are_named(sweep, options, message):
    with pytest.raises(rs.RatesimError, match=message):
        sweep(**options)


def test_any_parts_cover_every_point_once():
    rng = np.random.default_rng(0)
    for _ in range(200):
        grid = Grid(dict(zip("abc", rng.integers(1, 5, 3).tolist(), strict=True)), {})
        numbers, done = (
            np.arange(grid.size).reshape(grid.shape),
            range(*sorted(rng.integers(0, grid.size, 2))),
        )
        seen = list(done)
        for part in parts_left(grid.size, [done], int(rng.integers(1, 30))):
            for block, box in grid.blocks(part, int(rng.integers(1, 30))):
                assert numbers[tuple(box.values())].ravel().tolist() == list(block)
                seen += block
        assert sorted(seen) == list(range(grid.size))
