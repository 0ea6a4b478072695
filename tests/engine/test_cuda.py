import numpy as np
import pytest
import torch
from engine.random_networks import random_network
from engine.test_convolution_against_torch import CASES, activity, layers
from support import assert_trees_close, recurrent, sweep

import ratesim as rs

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


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_cuda_graphs_agree_with_numpy(seed):
    network, _ = random_network(seed)
    graphed = network.run(20, trials=2, compile=True, **ON_GPU)
    assert_trees_close(graphed, network.run(20, trials=2, backend="numpy"), 1e-8)


def test_training_with_cuda_graphs_gives_the_same_weights():
    batches = [{"P.drive": np.random.default_rng(0).normal(size=(4, 40, 5))}] * 5
    options = {"loss": lambda out: out["P.r"].square().mean(), "dtype": "float64", "device": "cuda"}
    eager, graphed = (
        rs.train(recurrent(trainable=True), batches, compile=c, **options)[0] for c in (False, True)
    )
    np.testing.assert_allclose(graphed["P_to_P"].w, eager["P_to_P"].w, atol=1e-8)
