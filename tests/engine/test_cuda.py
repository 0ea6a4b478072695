import numpy as np
import pytest
import torch
from engine.random_networks import random_network
from engine.test_adjoint_against_autograd import assert_agree, random_case
from engine.test_convolution_against_torch import CASES, activity, layers
from engine.test_device_without_a_gpu import differentiated
from support import CELL, CURRENT, assert_trees_close, recurrent, sweep

import ratesim as rs
from ratesim.backends.torch import blocks
from ratesim.backends.triton import source

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_GPU = {"backend": "torch", "device": "cuda"}


@pytest.mark.parametrize("seed", range(16))
def test_random_networks_agree_with_numpy(seed):
    network, options = random_network(seed)
    assert_trees_close(
        network.run(1.2, **ON_GPU, **options), network.run(1.2, backend="numpy", **options), 1e-10
    )


@pytest.mark.parametrize("case", CASES)
def test_convolutions_agree_with_numpy(case):
    network, _ = layers(case)
    inputs = activity(network)
    assert_trees_close(
        network.run(1, inputs=inputs, **ON_GPU),
        network.run(1, inputs=inputs, backend="numpy"),
        1e-10,
    )


def test_settle_agrees_with_numpy():
    options = {"inputs": {"P.drive": sweep("level", [1.0, 5.0])}, "tol": 1e-6, "max_steps": 5000}
    assert_trees_close(
        recurrent().settle(**ON_GPU, **options),
        recurrent().settle(backend="numpy", **options),
        1e-10,
    )


def test_training_gives_the_weights_of_the_cpu():
    batches = [{"P.drive": np.random.default_rng(0).normal(size=(4, 20, 130))}] * 5
    network = recurrent(130, trainable=True, delay=0.2, bounds=(-1, 1))
    on_cpu, on_gpu = (
        rs.train(
            network, batches, lambda out: out["P.r"].square().mean(), dtype="float64", device=device
        )[0]
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu["P_to_P"].w, on_cpu["P_to_P"].w, atol=1e-8)


def test_the_time_loop_never_waits_for_the_device():
    module = recurrent(trainable=True, delay=0.2).to_torch(device="cuda")
    drive = torch.zeros(2, 30, 5, device="cuda", dtype=torch.float64)

    def synchronisations(steps):
        module(steps, {"P.drive": drive[:, :steps]})
        with torch.profiler.profile() as profile:
            module(steps, {"P.drive": drive[:, :steps]})
        return sum(event.count for event in profile.key_averages() if "Synchronize" in event.key)

    assert synchronisations(30) == synchronisations(10)


@pytest.fixture
def no_fused_kernels(monkeypatch):
    monkeypatch.setattr(source, "MOST_UNITS", 0)
    monkeypatch.setattr(blocks, "LONGEST_BLOCK", 4)


def test_cuda_graphs_agree_with_numpy(no_fused_kernels):
    network, _ = random_network(0)
    graphed = network.run(20, trials=2, compile=True, **ON_GPU)
    assert graphed.attrs["kernels"].startswith("cuda graphs")
    assert_trees_close(graphed, network.run(20, trials=2, backend="numpy"), 1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_gradients_agree_with_the_cpu(seed):
    network, arrays, record = random_case(seed)
    found = differentiated(network, 12, arrays, record, device="cuda")
    assert_agree(found, differentiated(network, 12, arrays, record, backend="torch"))


def test_float32_convolutions_keep_their_digits():
    rng = np.random.default_rng(0)
    cells = rs.Population((32, 16, 16), "r \n I", name="P")
    cells.r, kernel = rng.normal(size=(32, 16, 16)), rng.normal(size=(32, 32, 3, 3)) / 17
    wiring = rs.connect.conv2d(kernel, padding=1)
    network = rs.Network(cells, rs.Synapses(cells, cells, CURRENT, w=wiring), dt=1)
    single = network.run(1, record=["P.I"], dtype="float32", **ON_GPU)
    assert_trees_close(single, network.run(1, record=["P.I"], backend="numpy"), 5e-5)


@pytest.mark.parametrize("compile", [False, True])
def test_joined_runs_agree_to_rounding(compile):
    network = recurrent(40, cell=CELL.replace("/ tau", "/ tau + xi"), delay=0.3)
    options = {"trials": 3, "compile": compile, **ON_GPU}
    second = network.run(1.7, start=network.run(1.3, **options), **options)
    assert_trees_close(second["final"], network.run(3, **options)["final"], 1e-12)


def test_training_with_cuda_graphs_gives_the_same_weights(no_fused_kernels):
    batches = [{"P.drive": np.random.default_rng(0).normal(size=(4, 40, 5))}] * 5
    options = {"loss": lambda out: out["P.r"].square().mean(), "dtype": "float64", "device": "cuda"}
    eager, graphed = (
        rs.train(recurrent(trainable=True), batches, compile=c, **options)[0] for c in (False, True)
    )
    np.testing.assert_allclose(graphed["P_to_P"].w, eager["P_to_P"].w, atol=1e-8)
