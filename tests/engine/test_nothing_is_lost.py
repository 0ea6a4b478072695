"""What was computed or stored is neither lost nor swapped, whatever happens around a run."""

import errno
import importlib
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from engine.fixture_files import driven
from support import assert_trees_close, needs_posix, recurrent
from threadpoolctl import threadpool_info, threadpool_limits

import ratesim as rs
from ratesim import ms
from ratesim.backends.blas import one_blas_thread
from ratesim.running import free_memory
from ratesim.running.simulation import Simulation
from ratesim.storage import StopSignals, fingerprint, locks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.nc"


@pytest.mark.parametrize(
    "change",
    [
        {"tau": 10 * rs.second},
        {"delay": 2 * rs.second},
        {"onset": "cs"},
        {"label": "V"},
        {"dim": "gain"},
    ],
    ids=str,
)
def test_resuming_notices_another_unit_or_dimension(change, path):
    (network, options), (other, other_options) = driven(), driven(**change)
    network.run(4 * ms, to=path, **options)
    with pytest.raises(rs.RatesimError, match=r"another (network|inputs|batch)"):
        other.run(8 * ms, to=path, resume=True, **other_options)


def test_a_networks_fingerprint_survives_a_file_and_covers_the_unit_of_a_zero(path):
    def network(unit):
        labels = {"unit": ["a", "b"]}
        cells = rs.Population(2, "dr/dt = x / mV", name="P", params={"x": 0 * unit}, coords=labels)
        return rs.Network(cells, dt=1).lesion("P", xr.DataArray([True], {"case": ["cut"]}))

    network(rs.mV).save(path)
    (loaded := rs.load(path))["P"].get("r")
    assert fingerprint(loaded) == fingerprint(network(rs.mV))
    assert fingerprint(loaded) != fingerprint(network(rs.units.parse_unit("V")))


@needs_posix
@pytest.mark.parametrize("opener", [rs.open_recording, xr.open_datatree])
@pytest.mark.parametrize("streamed", [False, True])
def test_overwriting_leaves_an_open_result_alone(opener, streamed, path):
    network, other = recurrent(), {"inputs": {"P.drive": 9}}
    network.run(1, to=path).close()
    first = opener(path)
    if streamed:
        network.run(1, to=path, overwrite=True, **other)
    else:
        rs.save_recording(network.run(1, **other), path, overwrite=True)
    assert_trees_close(rs.open_recording(path), network.run(1, **other))
    assert_trees_close(first, network.run(1))


def test_a_result_reopens_only_its_own_file(path):
    first = recurrent().run(1, to=path)
    first.close()
    assert_trees_close(pickle.loads(pickle.dumps(first)), recurrent().run(1))
    first.close()
    recurrent().run(1, inputs={"P.drive": 9}, to=path, overwrite=True)
    with pytest.raises(rs.RatesimError, match="replaced"):
        first["P"].r.load()


def test_going_on_leaves_the_earlier_result_and_its_final_state_alone(path):
    network, inputs = recurrent(delay=0.2), {"P.drive": rs.data.step(1.5)}
    first = network.run(1, inputs=inputs, to=path)
    network.run(2, inputs=inputs, to=path, resume=True)
    assert_trees_close(first, network.run(1, inputs=inputs))


@pytest.fixture
def sigterm_in_third_chunk(monkeypatch):
    """Gives the step that each chunk reached."""
    advance, reached = Simulation.advance, []

    def advance_one(self, count, *arguments, **options):
        if len(reached) == 2:
            signal.raise_signal(signal.SIGTERM)
        advance(self, count, *arguments, **options)
        reached.append(self.now)

    monkeypatch.setattr(Simulation, "advance", advance_one)
    monkeypatch.setattr(rs.running.simulation, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(rs.running.streaming, "CHUNK_BYTES", 1000)
    return reached


def test_sigterm_keeps_every_step_taken(sigterm_in_third_chunk, path):
    with pytest.raises(SystemExit, match="143"):
        recurrent().run(9, to=path, checkpoint_seconds=600)
    assert rs.open_recording(path)["final"].attrs["step"] == sigterm_in_third_chunk[2] < 90
    assert list(path.parent.iterdir()) == [path]


def test_a_handler_that_returns_gets_a_checkpoint_and_a_whole_run(sigterm_in_third_chunk, path):
    saved = []
    signal.signal(
        signal.SIGTERM, lambda *_: saved.append(rs.open_recording(path)["final"].attrs["step"])
    )
    assert_trees_close(recurrent().run(9, to=path, checkpoint_seconds=600), recurrent().run(9))
    assert saved == [sigterm_in_third_chunk[2]]


def test_a_second_ctrl_c_does_not_wait():
    with StopSignals() as signals:
        signal.raise_signal(signal.SIGINT)
        assert signals.waiting == [signal.SIGINT]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_locks_a_run_goes_on_after_a_kill_and_still_excludes_another(
    code, path, monkeypatch
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with locks.exclusive(path), pytest.raises(rs.RatesimError, match="Another run"):
        recurrent().run(1, to=path)
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.001)
    Path(f"{path}.lock").write_text("left by a kill")
    assert_trees_close(recurrent().run(1, to=path), recurrent().run(1))
    assert list(path.parent.iterdir()) == [path]


def test_hdf5_takes_no_locks_of_its_own(path):
    """A lock that is held elsewhere fails just as one that does not exist."""
    fcntl = pytest.importorskip("fcntl")
    recurrent().save(path)
    with path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        code = "import sys, ratesim; print(*ratesim.load(sys.argv[1]).populations)"
        assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "P\n"


def test_a_state_that_cannot_fit_is_refused(path, monkeypatch):
    monkeypatch.setattr(free_memory, "available_memory", lambda: 10**8)
    network = rs.Network(rs.Population(10**4, "dr/dt = k - r \n k : 1", name="P"), dt=0.1)
    options = {"inputs": {"P.k": xr.DataArray(np.arange(2000.0), dims="trial")}, "record": []}
    for call in (
        lambda: network.run(1, **options),
        lambda: network.run(1, to=path, **options),
        lambda: network.settle(tol=1e-3, max_steps=10, **options),
    ):
        with pytest.raises(rs.RatesimError, match=r"the state: 0\.\d GB.*smaller batch"):
            call()


@pytest.mark.parametrize(
    ("groups", "folder", "limit", "usage", "prefix"),
    [
        ("0::/job/step", "job", "max", "current", ""),
        ("1:name=systemd:/\n0::/outside/the/container", "", "max", "current", ""),
        (
            "4:memory:/job/step\n0::/",
            "memory/job",
            "limit_in_bytes",
            "usage_in_bytes",
            "total_",
        ),
    ],
)
def test_free_memory_is_what_a_jobs_limit_leaves(groups, folder, limit, usage, prefix, monkeypatch):
    group = Path("/sys/fs/cgroup", folder)
    files = {
        Path("/proc/self/cgroup"): groups,
        group / "step" / "memory.max": "max",
        group / f"memory.{limit}": "9000\n",
        group / f"memory.{usage}": "5000\n",
        group / "memory.stat": f"anon 4700\n{prefix}active_file 100\n{prefix}inactive_file 200\n",
    }

    def read_text(file):
        if file not in files:
            raise FileNotFoundError(file)
        return files[file]

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_text)
        assert free_memory.available_memory() == 4300


def test_runs_that_overlap_give_blas_its_threads_back(request):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    importlib.import_module("scipy.linalg")  # which has a BLAS of its own
    limits = threadpool_limits(2, "blas")
    request.addfinalizer(lambda: limits.__enter__().__exit__(None, None, None))
    with one_blas_thread():
        assert threads() == {1}
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        first, second = one_blas_thread(), one_blas_thread()
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert threads() == {1}
        other.submit(second.__exit__, None, None, None).result()
        assert threads() == {2}
