"""Each kind of compiled operator against NumPy. `make test-generic` runs it without AVX or FMA."""

import os

import numpy as np
import scipy.sparse
from support import CURRENT, assert_trees_close

import ratesim as rs
from ratesim.backends.cpu.operators import vectors


def test_every_kind_of_operator_agrees_with_numpy():
    assert os.environ.get("NUMBA_CPU_NAME") != "generic" or vectors.REGISTER == 16
    rng = np.random.default_rng(0)
    cell = "dr/dt = -r + tanh(I) + exp(-r**2) + 0.1 * xi \n I : 1"
    sheet = rs.Population((2, 5, 7), cell, name="P")
    sheet.r, w = rng.normal(size=(2, 5, 7)), rng.normal(size=(70, 70)) / 8
    wirings = {
        "dense": {"w": w},
        "sparse": {"w": scipy.sparse.csr_array(w * (abs(w) > 0.25))},
        "delayed": {"w": w, "delay": rng.integers(1, 6, (70, 70)) / 10},
        "kernel": {"w": rs.connect.conv2d(rng.normal(size=(2, 2, 3, 3)), padding=1)},
    }
    projections = [rs.Synapses(sheet, sheet, CURRENT, name=k, **v) for k, v in wirings.items()]
    network = rs.Network(sheet, *projections, dt=0.1, method="euler")
    for trials in (1, 9):
        compiled, plain = (network.run(1, trials=trials, backend=b) for b in ("numba", "numpy"))
        assert_trees_close(compiled, plain, 1e-10)
