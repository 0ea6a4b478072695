"""When workers start, what they use, and what happens when one dies."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import xarray as xr
from sweeps.cases import DRIVES, assert_same, noisy
from threadpoolctl import threadpool_info, threadpool_limits

import ratesim as rs
from ratesim.backends import available_threads
from ratesim.sweeping import cluster, here
from ratesim.sweeping.experiment import Experiment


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
    monkeypatch.setattr(here, "QUICK_WORK", 1)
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


def test_a_slow_reduction_cuts_the_first_part_short(monkeypatch):
    parts, run = [], Experiment.run

    def noted(experiment, *arguments):
        parts.append((results := run(experiment, *arguments)).points)
        return results

    monkeypatch.setattr(Experiment, "run", noted)
    monkeypatch.setattr(here, "MOST_SECONDS", np.inf)
    options = {"inputs": DRIVES, "trials": 2, "backend": "numpy"}
    expected = noisy().run(0.5, **options)["P"].r.max(["time", "unit"])
    for seconds, lengths in ((np.inf, [6]), (-1, [1] * 6)):
        parts.clear()
        monkeypatch.setattr(here, "TELLING_SECONDS", seconds)
        found = rs.sweep(noisy(), 0.5, reduce=lambda rec: float(rec["P"].r.max()), **options)
        np.testing.assert_allclose(found, expected, rtol=1e-12)
        assert list(map(len, parts)) == lengths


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
