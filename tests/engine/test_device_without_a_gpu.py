"""An accelerator's eager path: its numbers on the CPU, and its launches on torch's meta device."""

import numpy as np
import pytest
import scipy.sparse
import torch
import xarray as xr
from engine.random_networks import random_network
from engine.test_adjoint_against_autograd import assert_agree, leaves, random_case, weighed
from engine.test_convolution_against_torch import CASES, activity, layers
from support import CELL, CURRENT, assert_trees_close, recurrent, sweep
from torch.utils._python_dispatch import TorchDispatchMode

import ratesim as rs
from ratesim.backends.torch import arrays, graphs, scan
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.draws import draw
from ratesim.backends.torch.fourier import convolved
from ratesim.backends.torch.precision import without_tf32
from ratesim.backends.torch.products import convolution
from ratesim.cli import main
from ratesim.description.wiring import Convolution
from ratesim.plan.program import Noise, Slot, Space
from ratesim.running.noise import NoiseSource
from ratesim.sweeping.worker import own_gpu
from ratesim.training.stretch import Interpreted


@pytest.fixture
def accelerated(monkeypatch):
    monkeypatch.setattr(TorchArrays, "is_accelerated", True)
    monkeypatch.setattr(TorchArrays, "stream_for_graphs", lambda _: "one")
    monkeypatch.setattr(graphs, "FIRST_STEPS", 4)
    monkeypatch.setattr(graphs, "LONGEST_BLOCK", 5)
    monkeypatch.setattr(rs.running.simulation, "CHUNK_SECONDS", 1e3)


def differentiated(network, steps, arrays, record, dtype="float64", recompute=None, **options):
    """A module's outputs, and its gradients by the inputs and the parameters."""
    module, inputs = network.to_torch(dtype, **options), leaves(arrays, getattr(torch, dtype))
    outputs = module(steps, inputs, record, seed=3, recompute=recompute)
    assert module.kernels == "triton" or not options.get("compile")
    outputs |= {f"final {key}": x for key, x in outputs.pop("final", {}).items()}
    outputs, named = (
        {k: x.cpu() for k, x in outputs.items()},
        inputs | dict(module.named_parameters()),
    )
    found = torch.autograd.grad(weighed(outputs), [*named.values()], materialize_grads=True)
    return outputs | {f"by {key}": x.cpu() for key, x in zip(named, found, strict=True)}


def rnn(size=6, method="euler", noise=""):
    rng, line = np.random.default_rng(0), "I_post = w * r_pre (summed)"
    source, sink = rs.Population(3, "r", name="X"), rs.Population(2, "I", name="Y")
    equations = f"dr/dt = (-r + tanh(I + b)) / tau {noise} \n I \n b"
    cells = rs.Population(size, equations, name="P", params={"tau": 2.0}, trainable=["b"])
    synapses = [
        rs.Synapses(a, b, line, w=rng.normal(size=(b.size, a.size)) / a.size**0.5, trainable=True)
        for a, b in ((source, cells), (cells, cells), (cells, sink))
    ]
    return rs.Network(source, cells, sink, *synapses, dt=0.1, method=method)


@pytest.mark.parametrize("uniform", [False, True])
def test_draws_are_those_of_the_cpu(uniform):
    noise = Noise(Slot("xi", Space("P", 70)), "xi", uniform=uniform)
    source, steps = NoiseSource(5, np.arange(9)), range(2**33, 2**33 + 200)
    made = draw(noise, source.keys(noise), steps, dtype=torch.float64, device="cpu")
    np.testing.assert_allclose(made, source.feed(noise, steps, np.dtype("f8")).data, 1e-13)


@pytest.mark.parametrize("seed", [0, 1, 3, 4])
def test_runs_agree_with_numpy(seed, accelerated, monkeypatch):
    monkeypatch.setattr(scan, "_MOST_HELD", 20_000)  # some then take several scans
    network, options = random_network(seed)
    options["every"] = [0.1, 0.3, 0.5][seed % 3]
    found = network.run(1.2, backend="torch", **options)
    assert_trees_close(found, network.run(1.2, backend="numpy", **options), 1e-10)


@pytest.mark.parametrize("padding", [(0, 0), (2, 1), (5, 3)])
def test_a_fourier_convolution_is_the_direct_one(padding):
    wiring, rng = Convolution((2, 3, 4, 3), (3, 7, 9), (1, 1), padding), np.random.default_rng(0)
    kernel = torch.tensor(rng.random(wiring.shape))
    for into, size in ("row", wiring.columns), ("column", wiring.rows):
        values = torch.tensor(rng.normal(size=(3, size)))
        values[1] = 0
        values[1, size // 2] = 0.7
        found, direct = (
            convolved(wiring, kernel, values, into),
            convolution(wiring, kernel)(values, into),
        )
        torch.testing.assert_close(found, direct, atol=1e-14, rtol=0)
        assert torch.equal(found[1] == 0, direct[1] == 0)


def test_large_arrays_cross_in_pieces(monkeypatch):
    monkeypatch.setattr(arrays, "_MOST_PINNED", 64)
    for shape in (100,), (1, 50), (3, 7, 11), (40, 1):
        source, target = torch.rand(shape), torch.zeros(shape, dtype=torch.float64)
        for part, place in arrays._pieces(source, target):
            assert place.copy_(part).numel() <= 16
        assert torch.equal(source.double(), target)


def test_convolutions_settling_and_stepping_agree_with_numpy(accelerated):
    convolving, _ = layers(CASES[0])
    levels = {"P.drive": sweep("level", [1.0, 5.0, -2.0])}

    def results(backend):
        held = {key: x.isel(time=0, drop=True) for key, x in activity(convolving).items()}
        yield convolving.run(10, inputs=held, backend=backend)
        yield recurrent().settle(inputs=levels, tol=1e-2, max_steps=5000, backend=backend)
        noisy = recurrent(cell=CELL.replace("/ tau", "/ tau + xi"), delay=0.2)
        simulator = noisy.simulator(inputs=levels, record=["P"], backend=backend)
        for count in (1, 9, 2, 12):
            simulator.step(count)
            simulator["P.drive"] = simulator["P.I"]
        yield simulator.recording()

    for found, expected in zip(results("torch"), results("numpy"), strict=True):
        assert_trees_close(found, expected, 1e-10)


@pytest.mark.parametrize("seed", [0, 8, 26, 41])  # only the first has delays
def test_gradients_agree_with_autograd(seed, accelerated):
    network, arrays, record = random_case(seed)
    found = differentiated(network, 12, arrays, record, recompute=[None, 5][seed % 2])
    assert_agree(found, differentiated(network, 12, arrays, record, backend="torch"))


@pytest.mark.parametrize(("density", "lags"), [(1, 0), (1, (6, 6)), (0.4, (6, 6))])
def test_delays_are_taken_back_without_autograd(density, lags, accelerated, monkeypatch):
    rng = np.random.default_rng(1)
    w = scipy.sparse.random_array((6, 6), density=density, rng=0)
    delay = rng.integers(0, 8, lags) / 10 if lags else 0.3
    network = recurrent(6, w=w.toarray() if density == 1 else w, delay=delay, trainable=True)
    case = network, 23, {"P.r": rng.normal(size=(3, 6))}, ["P.r", "final"]
    expected = differentiated(*case, backend="torch")
    monkeypatch.delattr(Interpreted, "__call__")
    assert_agree(differentiated(*case, recompute=12), expected)


@pytest.mark.parametrize("line", [CURRENT, "I_post = sin(w * r_pre - r_post) (summed)"])
def test_gradients_of_a_recurrent_convolution(line, accelerated):
    rng, cells = (
        np.random.default_rng(0),
        rs.Population((2, 4, 5), "dr/dt = tanh(I) - r \n I", name="P"),
    )
    kernel = rs.connect.conv2d(rng.normal(size=(2, 2, 3, 3)), padding="same")
    network = rs.Network(cells, rs.Synapses(cells, cells, line, w=kernel, trainable=True), dt=0.1)
    case = network, 7, {"P.r": rng.normal(size=(3, 2, 4, 5))}, ["P"]
    assert_agree(differentiated(*case), differentiated(*case, backend="torch"))


@pytest.mark.parametrize("density", [0.1, 0.5])
def test_gradients_of_sparse_weights(density, accelerated):
    w = scipy.sparse.random_array((12, 12), density=density, rng=0)
    case = recurrent(12, w=w, trainable=True, method="rk4"), 5, {}, ["P.r", "P_to_P"]
    assert_agree(differentiated(*case), differentiated(*case, backend="torch"))


def test_a_graph_serves_only_the_precision_of_its_capture(accelerated, monkeypatch):
    module, captures, real = recurrent().to_torch("float32"), [], graphs._called_and_captured
    monkeypatch.setattr(graphs, "_called_and_captured", lambda *a: captures.append(1) or real(*a))
    counts = []
    for precision in "high", "high", "highest":
        torch.set_float32_matmul_precision(precision)
        try:
            module(5)
        finally:
            torch.set_float32_matmul_precision("highest")
        counts.append(len(captures))
    assert counts == [1, 1, 2]


@pytest.mark.parametrize("way", ["numba", "torch", "scanned"])
def test_autocast_changes_no_value_or_gradient(way, request):
    if way == "scanned":
        request.getfixturevalue("accelerated")
    network, inputs = rnn(), {"X.r": np.random.default_rng(0).normal(size=(3, 9, 3))}
    module, found = network.to_torch("float32", backend=way.replace("scanned", "numba")), []
    for is_on in False, True:
        with torch.autocast("cpu", enabled=is_on):
            run = network.run(1, inputs={"X.r": 0.3}, backend="torch", dtype="float32")
            output = module(9, inputs, ["Y.I"], recompute=5)["Y.I"]
        # torch's own operations, which the interpreter leaves to autograd, need this to be outside.
        with torch.autocast("cpu", enabled=is_on and way != "torch"):
            gradients = torch.autograd.grad(output.square().sum(), [*module.parameters()])
        found.append([torch.tensor(run["P"].r.values), output, *gradients])
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-6)


class Launches(TorchDispatchMode):
    """Counts what would be a kernel, and what passes between the host and the device."""

    kernels = transfers = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        flat = [x for a in (*arguments, result) for x in (a if type(a) in (list, tuple) else [a])]
        places = {x.device.type for x in flat if isinstance(x, torch.Tensor)}
        if len(places) > 1:
            assert function is torch.ops.aten._to_copy.default, f"a tensor strays in {function}"
            self.transfers += 1
        self.kernels += "meta" in places and not function.is_view
        return result


@pytest.fixture
def per_step(monkeypatch):
    """On the meta device, any look at a value raises, unless it is the result's way home."""
    monkeypatch.setattr(rs.running.simulation, "CHUNK_SECONDS", 1e3)
    monkeypatch.setattr(TorchArrays, "to_numpy", lambda _, values: np.zeros(values.shape))
    monkeypatch.setattr(rs.running.noise, "_draws", None)

    def count(take):
        take(10)
        with Launches() as few:
            take(10)
        with Launches() as many:
            take(14)
        assert many.transfers == few.transfers
        return (many.kernels - few.kernels) / 4

    return count


@pytest.mark.parametrize(
    ("options", "record", "most"),
    [
        ({}, ["Y.I"], 8),
        ({}, None, 8),
        ({"noise": "+ xi"}, None, 10),
        ({"method": "rk4"}, None, 36),
    ],
)
def test_launches_of_a_run(options, record, most, per_step):
    network = rnn(**options)

    def take(steps):
        inputs = {"X.r": xr.DataArray(np.ones((4, steps, 3)), dims=("trial", "time", "unit"))}
        network.run(steps / 10, inputs=inputs, record=record, backend="torch", device="meta")

    assert 0 < per_step(take) <= most


def test_launches_of_training(per_step):
    module = rnn().to_torch(device="meta")

    def take(steps):
        module.zero_grad()
        inputs = {"X.r": torch.ones(4, steps, 3, device="meta", dtype=torch.float64)}
        module(steps, inputs, ["Y.I"])["Y.I"].sum().backward()
        assert all(parameter.grad is not None for parameter in module.parameters())

    assert 0 < per_step(take) <= 16


@pytest.mark.parametrize("seed", [0, 1])
def test_no_tensor_strays(seed, per_step):
    network, _ = random_network(seed)
    assert per_step(lambda n: network.run(n / 10, trials=2, backend="torch", device="meta")) > 0


@pytest.mark.parametrize(("precision", "allowed"), [("highest", False), ("high", True)])
def test_tf32_is_used_only_if_asked_for(precision, allowed):
    seen = []

    class Looking(torch.autograd.Function):
        forward = backward = staticmethod(
            lambda _, x: seen.append(torch.backends.cudnn.allow_tf32) or x.clone()
        )

    torch.set_float32_matmul_precision(precision)
    try:
        without_tf32(Looking.apply, torch.ones((), requires_grad=True)).backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == [allowed, allowed]
    assert torch.backends.cudnn.allow_tf32


def test_the_device_reaches_all_that_computes(tmp_path, capsys):
    missing, network, sdpc = {"backend": "torch", "device": "cuda:99"}, recurrent(), rs.models.sdpc
    atoms = [sdpc.Layer.random((2, 1, 3, 3), 0.1)]
    for call in (
        lambda: network.settle(tol=1, max_steps=1, **missing),
        lambda: rs.analyses.lesion_study(network, {"cut": "P"}, lambda rec: 0, 1, **missing),
        lambda: sdpc.learn(atoms, np.ones((1, 1, 6, 6)), steps=1, **missing),
        lambda: sdpc.receptive_fields(atoms, **missing),
    ):
        with pytest.raises(rs.RatesimError, match="cuda:99"):
            call()
    for study in ("sdpc", "emergent-pc"):
        assert (
            main(["reproduce", study, "--out", str(tmp_path / study), "--device", "cuda:99"]) == 1
        )
        assert "cuda:99" in capsys.readouterr().err


def test_workers_divide_the_gpus():
    for names in (
        range(4),
        ["0-0", "3-1", "0-2", "1-3"],
        [f"SLURMCluster-7-{n}" for n in range(4)],
    ):
        assert [own_gpu(name, 4) for name in names] == [0, 1, 2, 3]
    assert own_gpu("0-5", 4) == 1
