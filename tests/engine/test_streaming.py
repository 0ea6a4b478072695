import functools
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from engine import long_run
from engine.random_networks import random_network
from support import assert_trees_close, needs_posix, recurrent

import ratesim as rs
from ratesim.running import free_memory, streaming
from ratesim.storage import journal, locks


@pytest.fixture(scope="module")
def uninterrupted():
    return long_run.run()


def assert_is_the_start_of(partial, whole):
    samples, step = partial["P"].sizes["time"], partial["final"].attrs["step"]
    assert partial.attrs["complete"] == 0
    assert 0 < samples == -(-step // 3) < whole["P"].sizes["time"]
    xr.testing.assert_equal(
        partial["P"].to_dataset(), whole["P"].to_dataset().isel(time=slice(samples))
    )


def start_long_run(path, *arguments):
    command = [sys.executable, long_run.__file__, path, *arguments]
    child = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while child.poll() is None and not (path.exists() and path.stat().st_size > 3_500_000):
        time.sleep(0.002)
    return child


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("every", [0.1, 0.5])
def test_a_streamed_run_equals_the_one_in_memory(seed, every, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 30_000)
    network, options = random_network(seed)
    options |= {"backend": backend, "every": every}
    path = tmp_path / "a run é.nc"
    streamed, expected = network.run(1.2, to=path, **options), network.run(1.2, **options)
    assert not streamed["P0"].r.variable._in_memory
    assert streamed["P0"].r.encoding["chunksizes"]
    assert_trees_close(streamed, expected)
    with xr.open_datatree(path) as plain:
        assert_trees_close(plain, expected)
        np.testing.assert_array_equal(plain["P0"].time, expected["P0"].time)
        assert plain.attrs["complete"] == 1
    assert [file.name for file in tmp_path.iterdir()] == [path.name]


@pytest.mark.parametrize("options", [{}, {"every": 0.5, "average": True}])
def test_a_brief_run_is_written_at_once_and_can_still_grow(options, tmp_path, monkeypatch):
    monkeypatch.setattr(rs.running.simulation, "FIRST_CHUNK_WORK", 1)
    monkeypatch.setattr(rs.storage.recordings, "_CHUNK_BYTES", 1000)
    run, path = functools.partial(recurrent().run, backend="numpy", **options), tmp_path / "run.nc"
    with monkeypatch.context() as patch:
        patch.setattr(streaming, "_BRIEF_SECONDS", np.inf)
        patch.delattr(streaming, "GrowingFile")
        assert_trees_close(run(15.5, to=path, checkpoint_seconds=999), run(15.5))
    assert_trees_close(run(40, to=path, resume=True), run(40))


def test_memory_does_not_grow_with_the_duration(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1 << 20)
    network, peaks = recurrent(100), []
    for duration in (1, 300, 3000):
        tracemalloc.start()
        network.run(duration, to=tmp_path / f"{duration}.nc").close()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert (tmp_path / "3000.nc").stat().st_size > 100e6
    assert peaks[2] < peaks[1] + 2e6


def test_a_recording_that_cannot_fit_is_refused_with_the_ways_out(monkeypatch):
    with pytest.raises(rs.RatesimError, match=r"(?s)168,000\.0 GB.*to=.*record=.*every="):
        recurrent().run(1e11)
    monkeypatch.setattr(free_memory, "available_memory", lambda: 10**8)
    with pytest.raises(rs.RatesimError, match=r"0\.2 GB"):
        recurrent().run(1e5)


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    network, path = recurrent(), tmp_path / "mine.nc"
    for write in (
        lambda **options: network.run(1, to=path, **options),
        lambda **options: network.save(path, **options),
        lambda **options: rs.save_recording(network.run(1), path, **options),
    ):
        path.unlink(missing_ok=True)
        path.write_text("precious")
        with pytest.raises(rs.RatesimError, match=r"already exists.*overwrite=True"):
            write()
        with pytest.raises(rs.RatesimError, match="truncated, damaged, or not a netCDF4"):
            network.run(1, to=path, resume=True)
        assert path.read_text() == "precious"
        write(overwrite=True)
        assert path.read_bytes()[1:4] == b"HDF"


def test_only_the_same_call_resumes_and_it_may_go_further(tmp_path):
    network, path = recurrent(), tmp_path / "run.nc"
    still_open = network.run(1, to=path)
    before = path.read_bytes()
    for other, options, word in (
        (network, {"inputs": {"P.drive": 1}}, "inputs"),
        (network, {"every": 0.2}, "every"),
        (network.lesion("P", [0]), {}, "network"),
    ):
        with pytest.raises(rs.RatesimError, match=f"another {word}"):
            other.run(2, to=path, resume=True, **options)
    assert_trees_close(network.run(1, to=path, resume=True), network.run(1))
    assert path.read_bytes() == before
    assert_trees_close(network.run(2, to=path, resume=True), network.run(2))
    still_open.close()


def test_two_runs_cannot_write_one_file(tmp_path):
    with (
        locks.exclusive(tmp_path / "run.nc"),
        pytest.raises(rs.RatesimError, match="Another run"),
    ):
        recurrent().run(1, to=tmp_path / "run.nc")


@needs_posix
@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT", "SIGTERM"])
def test_an_interrupted_run_is_readable_and_resumes_exactly(how, uninterrupted, tmp_path):
    child = start_long_run(path := tmp_path / "run.nc")
    child.send_signal(signal.Signals[how])
    assert ("KeyboardInterrupt" in child.communicate(timeout=200)[1]) == (how == "SIGINT")
    assert_is_the_start_of(rs.open_recording(path), uninterrupted)
    assert_trees_close(long_run.run(to=path, resume=True), uninterrupted)


@needs_posix
def test_a_full_disk_loses_nothing_before_the_last_checkpoint(uninterrupted, tmp_path):
    child = start_long_run(path := tmp_path / "run.nc", "9000000")
    assert "resume=True" in child.communicate(timeout=200)[1]
    with xr.open_datatree(path) as partial:
        assert_is_the_start_of(partial, uninterrupted)
    assert_trees_close(long_run.run(to=path, resume=True), uninterrupted)


def test_a_death_at_any_write_leaves_a_whole_file(tmp_path, monkeypatch):
    """Copies of the folder, taken before each write to the file, stand for kills there."""
    network, path, copies = recurrent(delay=0.3), tmp_path / "run.nc", []
    write = journal._write_at

    def copy_then_write(*arguments):
        folder = tmp_path / str(len(copies))
        folder.mkdir()
        for file in (path, journal.journal_path(path)):
            if file.exists():
                (folder / file.name).write_bytes(file.read_bytes())
        copies.append(folder / path.name)
        write(*arguments)

    monkeypatch.setattr(streaming, "CHUNK_BYTES", 200)
    monkeypatch.setattr(rs.running.simulation, "FIRST_CHUNK_WORK", 1)
    with monkeypatch.context() as patch:
        patch.setattr(journal, "_write_at", copy_then_write)
        network.run(0.3, to=path, record=["P.r"], checkpoint_seconds=0)
    assert sum(journal.journal_path(copy).exists() for copy in copies) >= 4
    for copy in copies:
        with rs.open_recording(copy) as partial:
            steps = partial["final"].attrs["step"]
            assert_trees_close(partial, network.run(steps / 10, record=["P.r"]))
    for copy in copies[::5]:
        resumed = network.run(0.6, to=copy, record=["P.r"], resume=True)
        assert_trees_close(resumed, network.run(0.6, record=["P.r"]))


def test_a_journal_of_another_file_is_not_applied(tmp_path):
    path = tmp_path / "run.nc"
    recurrent().run(1, to=path).close()
    before = path.read_bytes()
    journal.journal_path(path).write_bytes(journal._ENTRY.pack(0, 4, 123) + b"junk")
    assert rs.open_recording(path).attrs["complete"] == 1
    assert path.read_bytes() == before


@pytest.mark.parametrize("to_file", [False, True])
def test_divergence_names_the_place_and_keeps_the_recording(to_file, backend, tmp_path):
    cells = rs.Population(
        3, "dv/dt = sqrt(room) / ms \n room = limit - t / ms \n limit : 1", name="cells"
    )
    limits = xr.DataArray(
        [[99, 99, 99], [99, 99, 41.25]], {"case": ["far", "near"]}, ("case", "unit")
    )
    network, path = rs.Network(cells, dt=0.1 * rs.ms), tmp_path / "run.nc" if to_file else None
    expected = r"'cells\.v' became NaN at t = 41\.4 ms \(unit 2, case=near\)"
    with pytest.raises(rs.DivergenceError, match=expected) as caught:
        network.run(90 * rs.ms, inputs={"cells.limit": limits}, backend=backend, to=path)
    kept = caught.value.recording
    assert kept.attrs["complete"] == 0
    lenient = network.run(90 * rs.ms, inputs={"cells.limit": limits}, backend=backend, strict=False)
    xr.testing.assert_equal(kept["cells"].v, lenient["cells"].v.sel(time=slice(41.3)))
    assert np.isfinite(kept["cells"].v).all()
    assert lenient["cells"].v.isnull().any()


def test_divergence_names_the_definition_that_began_it(backend):
    cells = rs.Population(1, "dv/dt = push \n push = log(2 - t)", name="cells")
    with pytest.raises(
        rs.DivergenceError, match=r"'cells\.v' became infinite at t = 3 .*began in 'cells\.push'"
    ):
        rs.Network(cells, dt=1).run(9, backend=backend)
