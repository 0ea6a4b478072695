"""The traced blocks, mostly run as plain graphs, since torch.compile takes long."""

import shutil

import numpy as np
import pytest
import torch
from engine.random_networks import random_network
from support import assert_trees_close, recurrent

import ratesim as rs
from ratesim.backends.torch import blocks as torch_blocks
from ratesim.backends.torch.blocks import compile_graph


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


@pytest.mark.parametrize("seed", [0, 1, 4])
def test_single_steps_go_through_a_graph_too(seed, graphs):
    network, options = random_network(seed)
    options |= {"every": 0.2, "record": None}
    simulator = network.simulator(backend="torch", compile=True, **options)
    simulator.step()
    assert graphs
    for count in (2, 1, 1, 7):
        simulator.step(count)
    assert_trees_close(simulator.recording(), network.run(1.2, backend="numpy", **options), 1e-10)


def test_no_number_of_shapes_makes_torch_give_up_compiling(monkeypatch):
    compiled, real = [], torch.compile

    def backend(graph, _):
        compiled.append(graph)
        return graph

    monkeypatch.setattr(torch_blocks, "compile_graph", compile_graph)
    monkeypatch.setattr(torch, "compile", lambda graph, **k: real(graph, backend=backend, **k))
    module = recurrent().to_torch(compile=True)
    for trials in range(1, 12):
        module(1, {"P.drive": torch.zeros(trials, 5)}, ["P.r"])
    assert len(compiled) == 11


@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_torch_compile_trains_with_recompute(monkeypatch):
    monkeypatch.setattr(torch_blocks, "compile_graph", compile_graph)
    network = recurrent(trainable=True)
    batches = [{"P.drive": np.random.default_rng(0).normal(size=(2, 4, 5))}] * 2
    options = {"dtype": "float64", "optimizer": torch.optim.SGD, "lr": 0.1, "recompute": 2}
    nodes = []

    def loss(outputs):
        waiting = [outputs["P.r"].grad_fn]
        while waiting:
            nodes.append((node := waiting.pop()).name())
            waiting += [following for following, _ in node.next_functions if following]
        return outputs["P.r"].square().mean()

    compiled, _ = rs.train(network, batches, loss, compile=True, **options)
    assert "CompiledFunctionBackward" in nodes
    plain, _ = rs.train(network, batches, loss, **options)
    assert np.abs(plain["P_to_P"].w - network["P_to_P"].w).max() > 1e-4
    np.testing.assert_allclose(compiled["P_to_P"].w, plain["P_to_P"].w, atol=1e-13)
