"""A sweep gives what `run` gives in one process, however it is split and whatever happens to it."""

import itertools
import os
import shutil
import subprocess
import sys
import textwrap
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from engine.fixture_files import driven
from support import CURRENT, recurrent
from support import sweep as over
from threadpoolctl import threadpool_info, threadpool_limits

import ratesim as rs
from ratesim.backends import available_threads
from ratesim.running import free_memory
from ratesim.storage import format1, store
from ratesim.sweeping import cluster, here
from ratesim.sweeping.experiment import Experiment
from ratesim.sweeping.grid import Grid, parts_left

NOISY = "dr/dt = (-r + tanh(I + drive)) / tau + 0.2 * xi \n I : 1 \n drive : 1"
DRIVES = {"P.drive": over("level", [0.0, 0.5, 1.0])}


@pytest.fixture(scope="module")
def client():
    """Workers that are threads of this process, which start quickly and can be watched."""
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=False, **options,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):  # fmt: skip
        yield client


@pytest.fixture
def sweep(client):
    def call(net=None, duration=0.5, **options):
        options = {"inputs": DRIVES, "client": client, "backend": "numpy"} | options
        return rs.sweep(net or noisy(), duration, **options)

    return call


@pytest.fixture
def computed(monkeypatch):
    """The points that the workers run."""
    points, run = [], Experiment.run
    monkeypatch.setattr(
        Experiment, "run", lambda self, part: points.extend(part) or run(self, part)
    )
    return points


def noisy(**options):
    return recurrent(3, cell=NOISY, **options)


def mean_rate(rec):
    return rec["P"].r.mean("time")


def assert_same(result, expected):
    assert set(result.groups) == set(expected.groups)
    for path, node in expected.subtree_with_keys:
        actual = result[path].to_dataset()
        assert actual.attrs == node.attrs
        if node.data_vars:
            actual = actual.drop_vars("diverged")
            xr.testing.assert_allclose(actual, node.to_dataset(), rtol=1e-12, atol=1e-12)
            assert all(actual[name].attrs == node[name].attrs for name in node.variables)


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


def stop_after(parts, monkeypatch, error=KeyboardInterrupt):
    """The part after these is cut short while it is written."""
    calls, write = itertools.count(), xr.DataTree.to_netcdf

    def failing(tree, path, **options):
        if next(calls) == parts:
            path.write_bytes(b"\x89HDF")
            raise error
        return write(tree, path, **options)

    monkeypatch.setattr(xr.DataTree, "to_netcdf", failing)


@pytest.mark.parametrize(
    "reduce", [None, mean_rate, lambda rec: {"n": 1, "name": "é" * int(rec["P"].trial)}]
)
def test_a_rerun_does_only_the_rest_with_any_split(sweep, reduce, tmp_path, monkeypatch, request):
    options = {"trials": 4, "reduce": reduce, "to": tmp_path / "my sweep é.nc"}
    expected = sweep(**options | {"to": None})
    stop_after(3, monkeypatch, OSError(28, "No space left on device"))
    with pytest.raises(rs.RatesimError, match="disk full"):
        sweep(part_size=2, **options)
    damaged, *kept = (tmp_path / "my sweep é.nc.parts").iterdir()
    assert len(kept) == 2
    damaged.write_bytes(damaged.read_bytes()[:500])
    sweep(duration=0.1)  # lets the cancelled parts end
    computed = request.getfixturevalue("computed")
    resumed = sweep(part_size=5, **options)
    xr.testing.assert_allclose(resumed, expected, rtol=1e-12)
    assert len(computed) == len(set(computed)) == 12 - 4
    assert list(tmp_path.iterdir()) == [options["to"]]
    xr.testing.assert_identical(sweep(**options), resumed)
    assert len(computed) == 8
    with xr.open_datatree(options["to"]) as plain:
        assert plain.attrs["format_version"] == 1


def scaled(factor):
    return lambda rec: factor * mean_rate(rec)


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_sweep_is_neither_mixed_in_nor_destroyed(sweep, is_finished, tmp_path, monkeypatch):
    options = {"reduce": scaled(1), "to": tmp_path / "sweep.nc"}
    if is_finished:
        sweep(**options)
    else:
        stop_after(1, monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            sweep(**options)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.nc")}
    assert len(before) == 1
    for name, change in [
        ("network", {"net": noisy().lesion("P", [0])}),
        ("duration", {"duration": 0.6}),
        ("inputs", {"inputs": {"P.drive": DRIVES["P.drive"] * 1.001}}),
        ("points", {"trials": 2}),
        ("seed", {"seed": 1}),
        ("record", {"every": 0.2}),
        ("dtype", {"dtype": "float32"}),
        ("start", {"start": noisy().run(0.1, backend="numpy")}),
        ("reduce", {"reduce": scaled(2)}),
    ]:
        with pytest.raises(rs.RatesimError, match=f"another sweep, which differs in: {name}\\."):
            sweep(**options | change)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.nc")} == before
    doubled = sweep(**options | {"reduce": scaled(2)}, overwrite=True)
    np.testing.assert_allclose(doubled, 2 * sweep(reduce=mean_rate))
    assert list(tmp_path.iterdir()) == [options["to"]]


def test_foreign_and_newer_files_are_left_alone(sweep, tmp_path, monkeypatch):
    notes, network, newer = (tmp_path / name for name in ("notes.nc", "net.nc", "newer.nc"))
    notes.write_text("mine")
    noisy().save(network)
    with monkeypatch.context() as patch:
        patch.setattr(
            store, "format_attrs", lambda k: {"format": f"ratesim {k}", "format_version": 99}
        )
        sweep(to=newer)
    for path, message in {
        notes: "not a netCDF4",
        network: "a ratesim network",
        newer: "99",
    }.items():
        before = path.read_bytes()
        with pytest.raises(rs.RatesimError, match=f"{message}.*overwrite=True"):
            sweep(to=path)
        assert path.read_bytes() == before


@pytest.mark.parametrize(("name", "left"), [("finished.nc", []), ("begun.nc", [2])])
def test_files_of_format_1_still_serve(sweep, name, left, computed, tmp_path):
    """They were written by this same call, the second with its last part missing."""
    shutil.copytree(Path(__file__).with_name("sweep_format_1"), tmp_path, dirs_exist_ok=True)
    net = rs.Network(rs.Population(1, "dr/dt = drive \n drive : 1", name="P"), dt=0.5)
    result = sweep(net, 1, reduce=itemgetter("final/P/r"), to=tmp_path / name)
    assert result.values.tolist() == [[0], [0.5], [1]]
    assert computed == left


def test_a_sweep_of_format_1_stays_one_and_is_refused_for_another_unit(sweep, computed, tmp_path):
    """It has the first of two points."""

    def resume(**change):
        network, options = driven(**change)
        return sweep(network, 4 * rs.ms, to=tmp_path / "driven.nc", **options)

    shutil.copytree(Path(__file__).with_name("sweep_format_1"), tmp_path, dirs_exist_ok=True)
    for change in ({"tau": 10 * rs.second}, {"delay": 2 * rs.second}):
        with pytest.raises(rs.RatesimError, match=r"differs in: (unit of 'P.tau'|delay)"):
            resume(**change)
    network, options = driven()
    np.testing.assert_allclose(resume()["P"].r, network.run(4 * rs.ms, **options)["P"].r)
    assert computed == [1]
    assert not (tmp_path / "driven.nc.parts").exists()
    with xr.open_datatree(tmp_path / "driven.nc") as finished:
        assert format1.began(finished.attrs)


@pytest.mark.parametrize("change", [{"tau": 10 * rs.second}, {"label": "V"}])
def test_a_sweep_notices_another_unit(sweep, change, tmp_path):
    shared = {"duration": 4 * rs.ms, "reduce": mean_rate, "to": tmp_path / "sweep.nc"}
    (first, options), (second, other_options) = driven(), driven(**change)
    sweep(first, **options, **shared)
    with pytest.raises(rs.RatesimError, match="another sweep"):
        sweep(second, **other_options, **shared)


@pytest.mark.parametrize(
    ("earlier", "first", "second", "left"),
    [
        (scaled(1), True, True, 1),
        (scaled(1), True, False, 1),
        (scaled(2), True, False, 1),
        (None, True, True, 1),
        (None, False, True, 3),
    ],
)
def test_an_interrupted_overwrite_resumes_and_any_other_starts_afresh(
    sweep, earlier, first, second, left, tmp_path, monkeypatch, request
):
    options = {"reduce": scaled(2), "to": tmp_path / "sweep.nc"}
    if earlier:
        sweep(**options | {"reduce": earlier})
    stop_after(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        sweep(overwrite=first, **options)
    expected = 2 * sweep(reduce=mean_rate)  # also lets the cancelled parts end
    computed = request.getfixturevalue("computed")
    np.testing.assert_allclose(sweep(overwrite=second, **options), expected)
    assert len(computed) == left
    assert list(tmp_path.iterdir()) == [options["to"]]


def test_a_reduced_sweep_that_cannot_fit_is_refused(sweep, monkeypatch):
    monkeypatch.setattr(free_memory, "available_memory", lambda: 10**8)
    with pytest.raises(rs.RatesimError, match=r"result would take 0\.2 GB.*reduce="):
        sweep(trials=10, reduce=lambda rec: np.zeros(10**6))
    with pytest.raises(rs.RatesimError, match=r"One part.*part_size="):
        sweep(duration=1e4, trials=10, part_size=30, reduce=mean_rate, client=None)


@pytest.mark.parametrize(("arrived", "planned"), [(0, 128), (16, 128), (0, 0)])
def test_workers_that_are_still_queued_get_parts(sweep, client, arrived, planned, monkeypatch):
    def count(experiment, parts, *_):
        raise StopIteration(len(parts))

    monkeypatch.setattr(cluster, "compute", count)
    monkeypatch.setattr(client, "nthreads", lambda: dict.fromkeys(range(arrived), 1))
    monkeypatch.setattr(client, "cluster", SimpleNamespace(plan=range(planned)))
    with pytest.raises(StopIteration) as stopped:
        sweep(trials=1000)
    assert stopped.value.value >= 3 * 128


def test_a_task_uses_one_thread_and_gives_the_limits_back(sweep, monkeypatch):
    import torch

    def threads(rec=None):
        blas = max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        return [available_threads(), blas, torch.get_num_threads()]

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    original = torch.get_num_threads()
    with threadpool_limits(2, "blas"):
        torch.set_num_threads(2)
        assert (sweep(reduce=threads, backend="torch") == 1).all()
        assert threads() == [2, 2, 2]
    torch.set_num_threads(original)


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


def run_script(folder, text, **env):
    (folder / "script.py").write_text(textwrap.dedent(text))
    ended = subprocess.run(
        [sys.executable, "script.py"],
        cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize(("is_long", "left"), [(False, []), (True, list(range(2, 12)))])
def test_workers_start_only_for_a_long_sweep(is_long, left, client, monkeypatch, tmp_path):
    sent, compute = [], cluster.compute

    def on_workers(experiment, parts, _, *others):
        sent.extend(point for part in parts for point in part)
        compute(experiment, parts, client, *others)

    monkeypatch.setattr(cluster, "compute", on_workers)
    monkeypatch.setattr(here, "TELLING_SECONDS", -1 if is_long else np.inf)
    monkeypatch.setattr(here, "MOST_SECONDS", -1)
    options = {"inputs": DRIVES, "trials": 4, "backend": "numpy"}
    assert_same(
        rs.sweep(noisy(), 0.5, to=tmp_path / "a.nc", **options), noisy().run(0.5, **options)
    )
    assert sent == left


def test_dask_is_optional(tmp_path):
    script = """
        import sys
        sys.modules["dask"] = sys.modules["distributed"] = None
        import ratesim as rs
        try:
            rs.sweep(rs.Network(rs.Population(1, "dr/dt = -r", name="P"), dt=1), 1)
        except rs.RatesimError as error:
            print(error)
    """
    assert "pip install 'dask[distributed]'" in run_script(tmp_path, script).stdout


def test_a_plain_script_on_cold_workers_survives_a_kill(tmp_path):
    """No __main__ guard, a module beside the script, an empty cache, and a worker that dies."""
    helper = """
        import os, pathlib, psutil

        def summary(rec):
            if rec["P"].trial == 3 and not os.path.exists("killed"):
                pathlib.Path("killed").touch()
                psutil.Process().kill()
            family = [psutil.Process(), psutil.Process().parent()]
            sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
            assert {c.laddr.ip for c in sockets} == {"127.0.0.1"}
            return {"r": rec["P"].r.mean(), "pid": os.getpid()}
    """
    script = """
        import os, sys
        import numpy as np, psutil
        import ratesim as rs
        assert "distributed" not in sys.modules
        import helper

        print("started")
        net = rs.Network(rs.Population(2, "dr/dt = -r + xi", name="P"), dt=0.1)
        before = dict(os.environ)
        reduce = lambda rec: helper.summary(rec)
        rs.sweep(net, 1, trials=8, workers=3, reduce=reduce, to="a.nc", progress=False)
        assert dict(os.environ) == before and not psutil.Process().children()
        print("compiling")
        np.save("alone.npy", net.run(1, trials=8)["P"].r.mean(["time", "unit"]))
    """
    (tmp_path / "helper.py").write_text(textwrap.dedent(helper))
    cache = {"RATESIM_CACHE_DIR": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    ended = run_script(tmp_path, script, **cache)
    assert ended.stdout.count("started") == 1
    assert ended.stderr == ""
    assert (tmp_path / "killed").exists()
    afterwards = ended.stdout.partition("compiling")[2]
    assert "data loaded" in afterwards
    assert "data saved" not in afterwards
    result = xr.load_dataset(tmp_path / "a.nc")
    np.testing.assert_allclose(result.r, np.load(tmp_path / "alone.npy"), rtol=1e-12)
    assert not any(psutil.pid_exists(pid) for pid in result.pid.values.tolist())
