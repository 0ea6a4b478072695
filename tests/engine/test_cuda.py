import numpy as np
import pytest
import torch
from engine.random_networks import random_network
from engine.test_adjoint_against_autograd import assert_agree, random_case
from engine.test_convolution_against_torch import CASES, activity, layers
from engine.test_device_without_a_gpu import differentiated
from support import CELL, CURRENT, assert_trees_close, recurrent, sweep, system

import ratesim as rs
from ratesim.backends.torch import blocks, draws, fourier, graphs
from ratesim.backends.triton import source
from ratesim.description.wiring import Convolution
from ratesim.plan.program import Noise, Slot, Space
from ratesim.running.noise import NoiseSource

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
ON_GPU = {"backend": "torch", "device": "cuda"}


@pytest.fixture(autouse=True)
def early_graphs(monkeypatch):
    monkeypatch.setattr(graphs, "FIRST_STEPS", 4)
    monkeypatch.setattr(graphs, "LONGEST_BLOCK", 3)


@pytest.mark.parametrize(("compile", "pairs"), [(None, 1 << 19), (None, 0), (False, 0)])
@pytest.mark.parametrize("seed", range(10))
def test_random_networks_agree_with_numpy(seed, compile, pairs, monkeypatch):
    monkeypatch.setattr(source, "MOST_PAIRS", pairs)  # with none, only stages are fused
    network, options = random_network(seed)
    found = network.run(1.2, compile=compile, **ON_GPU, **options)
    assert "could not build" not in found.attrs.get("kernels", "")
    assert_trees_close(found, network.run(1.2, backend="numpy", **options), 1e-10)


@pytest.mark.parametrize("uniform", [False, True])
def test_draws_are_those_of_the_cpu(uniform):
    noise = Noise(Slot("xi", Space("P", 70)), "xi", uniform=uniform)
    source, steps = NoiseSource(5, np.arange(9)), range(2**33, 2**33 + 200)
    made = draws.draw(noise, source.keys(noise), steps, dtype=torch.float64, device="cuda")
    assert draws._has_kernel(made.device)
    np.testing.assert_allclose(made.cpu(), source.feed(noise, steps, np.dtype("f8")).data, 1e-13)


@pytest.mark.parametrize("size", [3, 20, 100, 200])
@pytest.mark.parametrize("delays", [False, True])
def test_fused_gradients_at_sizes_where_threads_could_race(size, delays):
    rng = np.random.default_rng(size)
    options = {"delay": rng.integers(0, 9, (size, size)) / 10} if delays else {}
    network, inputs = recurrent(size, trainable=True, **options), rng.normal(size=(37, 30, size))
    case = network, 30, {"P.drive": inputs}, ["P.r", "final"], "float32"
    found = differentiated(*case, device="cuda", compile=True)
    assert_agree(found, differentiated(*case, backend="torch"), 1e-4)


@pytest.mark.parametrize("compile", [None, False])
def test_autocast_changes_no_value_or_gradient(compile):
    network, found = recurrent(1500, trainable=True), []
    case = network, 20, {"P.drive": np.ones((2, 1500))}, ["P.r"], "float32"
    for is_on in True, False:
        with torch.autocast("cuda", enabled=is_on):
            run = network.run(2, dtype="float32", compile=compile, **ON_GPU)
            module = differentiated(*case, device="cuda", compile=compile)
        found.append(module | {"run": torch.tensor(run["P"].r.values)})
    assert_agree(*found, 1e-6)


def test_a_graph_serves_new_weights_and_other_modes():
    module, plain = (
        recurrent(trainable=True).to_torch(device="cuda", **way)
        for way in ({"compile": False}, {"backend": "torch"})
    )
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad) * 2:
        for own in (module, plain):
            own["P_to_P.w"].detach().mul_(1.1)
        drive = {"P.drive": torch.randn(2, 20, 5, device="cuda", dtype=torch.float64)}
        with mode():
            torch.testing.assert_close(module(20, drive)["P.r"], plain(20, drive)["P.r"])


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
    module = recurrent(trainable=True, delay=0.2).to_torch(device="cuda", compile=False)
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


def test_torch_compile_agrees_with_numpy(no_fused_kernels):
    network, _ = random_network(0)
    graphed = network.run(20, trials=2, compile=True, **ON_GPU)
    assert graphed.attrs["kernels"].startswith("torch.compile")
    assert_trees_close(graphed, network.run(20, trials=2, backend="numpy"), 1e-8)


@pytest.mark.parametrize("seed", range(8))
def test_gradients_agree_with_the_cpu(seed):
    network, arrays, record = random_case(seed)
    found = differentiated(network, 12, arrays, record, device="cuda", compile=False)
    assert_agree(found, differentiated(network, 12, arrays, record, backend="torch"))


@pytest.mark.parametrize("case", CASES)
def test_the_split_of_a_convolution_keeps_its_signs(case):
    network, _ = layers(case)
    recording = network.run(1, inputs=activity(network), dtype="float32", **ON_GPU)
    for name in "up", "down":
        assert recording[name].exc.min() >= 0 >= recording[name].inh.max()


def test_a_large_field_agrees_with_the_cpu():
    rng = np.random.default_rng(0)
    cells = rs.Population((1, 128, 128), "dr/dt = tanh(I) - r \n I", name="P")
    cells.r, kernel = rng.normal(size=(1, 128, 128)), rng.normal(size=(1, 1, 63, 63)) / 63
    synapses = rs.Synapses(cells, cells, CURRENT, w=rs.connect.conv2d(kernel, padding=31))
    network = rs.Network(cells, synapses, dt=0.1, method="euler")
    assert fourier.is_faster(Convolution(kernel.shape, (1, 128, 128), (1, 1), (31, 31)), 1)
    assert_trees_close(network.run(30, **ON_GPU), network.run(30), 1e-9)


def test_divergence_is_found_at_its_step():
    network, found = system("dr/dt = r**2", initial={"r": 1.0}, size=3), []
    for options in {}, ON_GPU, ON_GPU | {"compile": False}:
        with pytest.raises(rs.DivergenceError) as raised:
            network.run(5, **options)
        found.append(str(raised.value))
    assert len(set(found)) == 1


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


def test_training_with_torch_compile_gives_the_same_weights(no_fused_kernels):
    batches = [{"P.drive": np.random.default_rng(0).normal(size=(4, 40, 5))}] * 5
    options = {"loss": lambda out: out["P.r"].square().mean(), "dtype": "float64", "device": "cuda"}
    eager, graphed = (
        rs.train(recurrent(trainable=True), batches, compile=c, **options)[0] for c in (False, True)
    )
    np.testing.assert_allclose(graphed["P_to_P"].w, eager["P_to_P"].w, atol=1e-8)
