"""The traced blocks, run as plain graphs. test_cuda.py runs them through torch.compile."""

import numpy as np
import pytest
import torch
from engine.random_networks import random_network
from support import assert_trees_close, recurrent

import ratesim as rs
from ratesim.backends.torch import blocks as torch_blocks


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    made = []
    monkeypatch.setattr(torch_blocks, "compile_graph", lambda graph, _: made.append(graph) or graph)
    monkeypatch.setattr(torch_blocks, "_graphs", {})
    monkeypatch.setattr(torch_blocks, "LONGEST_BLOCK", 3)
    monkeypatch.setattr(rs.running.simulation, "CHUNK_SECONDS", 1e3)
    return made


@pytest.mark.parametrize(("seed", "every"), [(0, 0.1), (1, 0.2), (4, 0.5), (7, 0.1), (9, 0.1)])
def test_blocks_agree_with_numpy(seed, every, graphs):
    network, options = random_network(seed)
    blocks = network.run(1.2, every=every, backend="torch", compile=True, **options)
    assert_trees_close(blocks, network.run(1.2, every=every, backend="numpy", **options), 1e-10)
    assert 1 <= len(graphs) <= 2


def test_blocks_give_the_gradients_of_the_interpreter(graphs):
    cell = "dr/dt = -r + where(I > 0, sqrt(I), drive * sin(t)) + xi \n I \n drive"
    network = recurrent(cell=cell, delay=0.2, trainable=True)
    batches = [{"P.drive": np.random.default_rng(0).normal(size=(2, 10, 5))}] * 3
    plain, traced = (
        rs.train(
            network,
            batches,
            lambda out: out["P.r"].square().mean(),
            dtype="float64",
            compile=choice,
            optimizer=torch.optim.SGD,
            lr=0.1,
        )[0]
        for choice in (False, True)
    )
    assert graphs
    assert np.abs(plain["P_to_P"].w - network["P_to_P"].w).max() > 1e-3
    np.testing.assert_allclose(traced["P_to_P"].w, plain["P_to_P"].w, atol=1e-13)
