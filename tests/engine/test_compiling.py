import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import scipy.sparse
from support import recurrent, sweep

import ratesim as rs

MODEL = """
import ratesim as rs
cells = rs.Population(2, "dr/dt = 1 - r", name="P")
print(rs.Network(cells, dt=0.5).run(1)["final/P"].r.values[0])
"""


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout


def test_new_values_sizes_batches_and_durations_give_the_same_code():
    def source(network, duration=1, **options):
        return network.source(**options), network.run(duration, **options).attrs["complete"]

    first = source(recurrent(delay=0.2))
    other = recurrent(300, w=scipy.sparse.eye_array(300), dt=0.25, delay=2)
    other["P"].tau = np.linspace(1, 2, 300)
    assert source(other, 7, inputs={"P.drive": sweep("level", np.arange(9.0))}) == first
    assert "# dr/dt = (-r + tanh(I + drive)) / tau" in first[0]
    assert "tanh(P_I[k] + P_drive[k])" in first[0]


def test_the_next_process_compiles_nothing_and_survives_a_damaged_cache(tmp_path):
    options = {"RATESIM_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    assert "data saved" in python(MODEL, **options)
    again = python(MODEL, **options)
    assert "data loaded" in again
    assert "saved" not in again
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert python(MODEL, **options).split()[-1] == "0.75"


def test_importing_brings_in_neither_torch_nor_matplotlib():
    code = "import sys, ratesim, ratesim.models, ratesim.data\n"
    code += "print({'torch', 'matplotlib'} & set(sys.modules))"
    assert python(code).strip() == "set()"


def test_importing_running_and_saving_leave_the_environment_alone(tmp_path):
    code = f"""
import os
before = dict(os.environ)
import ratesim as rs, ratesim.analyses, ratesim.data, ratesim.models
rs.Network(rs.Population(1, "dr/dt = 1", name="P"), dt=1).run(1, to={str(tmp_path / "r.nc")!r})
print(set(os.environ.items()) ^ set(before.items()))
"""
    assert python(code).strip() == "set()"


@pytest.mark.parametrize("size", [2, 600])
def test_ctrl_c_stops_a_compiled_run_promptly(size):
    network = recurrent(size)
    network.run(0.1, record=[])
    timer = threading.Timer(0.7, signal.raise_signal, [signal.SIGINT])
    threads, started = threading.active_count(), time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        network.run(1e9, record=[], progress=False)
    timer.join()
    assert time.monotonic() - started < 3
    assert threading.active_count() <= threads + 1  # tqdm's monitor


def test_long_work_shows_a_bar_and_short_work_none(capsys, monkeypatch):
    recurrent().run(1)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(rs.running.simulation, "QUIET_SECONDS", 0)
    monkeypatch.setattr(rs.running.simulation, "FIRST_CHUNK_WORK", 1)
    recurrent().run(1)
    assert "step" in capsys.readouterr().err
