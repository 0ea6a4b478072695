import gc

import numpy as np
import pytest

import ratesim as rs
from ratesim.backends import buffers
from ratesim.running import free_memory


@pytest.fixture(autouse=True)
def nothing_spare(monkeypatch):
    gc.collect()
    monkeypatch.setattr(buffers, "_spare", {})
    monkeypatch.setattr(free_memory, "_recent", [])


def growth(rate, steps=1000):
    cells = rs.Population(2000, "dr/dt = rate", name="P", params={"rate": rate})
    return rs.Network(cells, dt=1).run(steps)


def test_a_dropped_recording_lends_its_memory_to_the_next_run():
    address = growth(1)["P"].r.values.ctypes.data
    gc.collect()
    assert buffers.spare_bytes() == 16_000_000
    assert growth(2)["P"].r.values.ctypes.data == address


@pytest.mark.parametrize(
    "kept", [lambda r: r[3], lambda r: r[3].values, lambda r: memoryview(r.values[3]).toreadonly()]
)
def test_no_run_overwrites_what_is_still_held(kept):
    row = kept(growth(1)["P"].r)
    for rate in (2, 3):
        gc.collect()
        growth(rate)
    assert (np.asarray(row) == 3).all()


def test_reused_memory_is_zeroed_on_request():
    buffers.allocate((1 << 18,), np.float64).fill(7)
    assert buffers.spare_bytes() == 2 << 20
    assert not buffers.allocate((2, 1 << 18), np.float32, zeroed=True).any()


def test_spare_memory_is_bounded_and_gives_way_to_other_sizes(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_SPARE", 5 << 20)
    held = [buffers.allocate((2 << 20,), np.uint8) for _ in range(4)]
    held.clear()
    assert buffers.spare_bytes() == 4 << 20
    held.append(buffers.allocate((3 << 20,), np.uint8))
    assert buffers.spare_bytes() == 0


def test_a_loop_over_runs_does_not_pile_up_dropped_recordings(monkeypatch):
    monkeypatch.setattr(free_memory, "_WORTH_A_SEARCH", 40_000_000)
    addresses = set()
    for rate in range(20):
        rec = growth(rate)  # the last one is still held while this one is made
        addresses.add(rec["P"].r.values.ctypes.data)
    assert len(addresses) <= 6
