"""Fused kernels against NumPy and autograd: on a GPU, or else in Triton's slow interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch
from engine.random_networks import random_network
from engine.test_adjoint_against_autograd import KINKED, SMOOTH, assert_agree, random_case
from engine.test_device_without_a_gpu import differentiated, rnn
from support import CELL, CURRENT, assert_trees_close, recurrent, sweep, system

import ratesim as rs
from ratesim.backends.torch import blocks, graphs
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.triton import frames, loop, source, stages
from ratesim.plan.passes.straighten import straightened
from ratesim.plan.program import Assign
from ratesim.running.bind import Binding
from ratesim.running.options import Options

pytest.importorskip("triton")
HAS_GPU = torch.cuda.is_available()
ON = {"device": "cuda" if HAS_GPU else "cpu", "compile": True}


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if not HAS_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(rs.running.simulation, "CHUNK_SECONDS", 1e3)


def assert_runs_as_numpy(network, duration, tolerance=1e-10, **options):
    found = network.run(duration, backend="torch", **ON, **options)
    assert found.attrs["kernels"] == "triton"
    assert_trees_close(found, network.run(duration, backend="numpy", **options), tolerance)
    return found


def assert_gradients_agree(*case, tolerance=1e-9, **options):
    expected = differentiated(*case, backend="torch", **options)
    assert_agree(differentiated(*case, **ON, **options), expected, tolerance)


def every_function(size=None):
    texts = [*SMOOTH.split(), *KINKED.split(), "ceil(x)", "x**-2", "(-y)**int(x)"]
    terms = (f"where(k == {n}, {text}, 0)" for n, text in enumerate(texts))
    x, y = np.meshgrid([-30, -2.5, -0.4, -1e-7, 0.3, 0.6, 4], [0.01, 1.2, 2.9])
    initial = {"x": np.tile(x.ravel(), len(texts)), "y": np.tile(y.ravel(), len(texts))}
    initial["k"] = np.repeat(np.arange(len(texts)), x.size)
    # States, so that the functions can neither be hoisted nor leave the loop.
    lines = f"df/dt = {' + '.join(terms)} \n dx/dt = 0 \n dy/dt = 0 \n k"
    initial = {name: values[:size] for name, values in initial.items()}
    return system(lines, dt=1, initial=initial, size=len(initial["k"]))


@pytest.mark.parametrize("seed", [1, 8] if HAS_GPU else [1])
def test_random_networks(seed):
    network, options = random_network(seed)
    assert_runs_as_numpy(network, 1.2, every=0.5, **options)
    network, arrays, record = random_case(seed)
    assert_gradients_agree(network, 3, arrays | {"P0.drive": arrays["P0.drive"][:, :3]}, record)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-13), ("float32", 1e-5)])
def test_every_function(dtype, tolerance):
    assert_runs_as_numpy(every_function(), 1, tolerance, dtype=dtype, record=[], strict=False)


def test_tanh_has_all_its_digits():
    sizes = np.concatenate([np.geomspace(1e-300, 1e300, 200), np.linspace(0, 21, 300), [np.inf]])
    x = np.concatenate([sizes, -sizes, [np.nan]])
    network = system("df/dt = tanh(x) \n dx/dt = 0", dt=1, size=len(x))
    module = network.to_torch(**ON)
    found = module(1, {"P.x": torch.tensor(x)}, ["final"])["final"]["P.f"][0].cpu()
    assert module.kernels == "triton"
    np.testing.assert_allclose(found, np.tanh(x), rtol=1e-15)
    assert not (found.abs() > 1).any()


@pytest.mark.parametrize("size", [6, 70, 150])  # in a tile, in the registers, partly in strips
def test_training_an_rnn(size):
    inputs = {"X.r": np.random.default_rng(0).normal(size=(3 if size < 10 else 1, 3, 3))}
    network = rnn(size, noise="+ 0.1 * xi")
    assert_gradients_agree(network, 3, inputs, ["Y.I"], "float32", tolerance=1e-4)


def test_delays_in_strips_across_stretches(monkeypatch):
    monkeypatch.setattr(source, "HELD", 32)
    rng = np.random.default_rng(0)
    w = scipy.sparse.csr_array(rng.normal(size=(6, 6)) * (rng.random((6, 6)) < 0.7))
    network = recurrent(6, w=w, delay=rng.integers(0, 4, (6, 6)) / 10, trainable=True)
    start = assert_runs_as_numpy(network, 0.2)
    assert_runs_as_numpy(network, 0.5, start=start, every=0.2)
    arrays = {"P.r": rng.normal(size=(1, 6))}
    assert_gradients_agree(network, 6, arrays, ["P.r", "final"], recompute=4)


def test_plastic_weights_on_a_subgroup():
    cells = rs.Population(5, "dr/dt = I - r + max(r) * sin(t) \n I", name="P")
    cells.r, rule = np.arange(5) / 4, "I_post = w * r_pre (summed) \n dw/dt = r_pre * r_post - w"
    synapses = rs.Synapses(cells[1:4], cells[3:], rule, w=0.3, normalize="l2", delay=0.1, name="S")
    network = rs.Network(cells, synapses, dt=0.1, method="euler")
    assert_runs_as_numpy(network, 0.3, record=["P", "S.w"])
    assert_gradients_agree(network, 3, {"P.r": cells.r[None]}, ["P.r", "final"])


def test_a_convolution_outside_the_loop_is_trained_too():
    rng = np.random.default_rng(0)
    image = rs.Population((1, 4, 4), "r", name="X")
    cells = rs.Population((2, 2, 2), "dr/dt = I - r**2 \n I", name="P")
    kernel = rs.connect.conv2d(rng.normal(size=(2, 1, 3, 3)))
    network = rs.Network(
        image, cells, rs.Synapses(image, cells, CURRENT, w=kernel, trainable=True), dt=0.1
    )
    assert_gradients_agree(network, 3, {"X.r": rng.normal(size=(2, 3, 1, 4, 4))}, ["P.r"])


def test_training_and_settling_say_what_ran():
    batches = [{"P.drive": np.ones((2, 2, 5))}]
    _, history = rs.train(recurrent(trainable=True), batches, lambda out: out["P.r"].sum(), **ON)
    assert history.attrs["kernels"] == "triton"
    network = system("dr/dt = I - r \n I", dt=0.9)
    options = {"inputs": {"P.I": sweep("I_", [0.0, 1, 99])}, "tol": 1e-3, "max_steps": 9}
    found = network.settle(check_every=2, backend="torch", **ON, **options)
    assert found.attrs["kernels"] == "triton"
    assert_trees_close(found, network.settle(check_every=2, backend="numpy", **options), 1e-12)


def test_what_does_not_fit_runs_in_graphs(monkeypatch):
    monkeypatch.setattr(blocks, "compile_graph", lambda graph, _: graph)
    monkeypatch.setattr(blocks, "_graphs", {})
    cells = rs.Population(2000, "dr/dt = 1 - I \n I", name="P")
    halves = rs.Synapses(cells[:1000], cells[1000:], CURRENT, w=rs.connect.one_to_one())
    network = rs.Network(cells, halves, dt=0.01, method="euler")
    found, module = network.run(0.02, backend="torch", **ON), network.to_torch(**ON)
    assert_trees_close(found, network.run(0.02, backend="numpy"), 1e-14)
    np.testing.assert_allclose(module(2, record=["P.r"])["P.r"][0].cpu(), found["P"].r)
    assert module.kernels == found.attrs["kernels"]
    assert module.kernels.endswith(", since 'P' spans more than 1,024 units")


def test_units_that_read_no_others_are_divided_among_programs():
    initial = {"r": np.linspace(-1, 1, 2500)}
    lines = "dr/dt = g - a * r**3 + 0.1 * xi \n dg/dt = -g + b * t (shared)"
    network = system(lines, size=2500, initial=initial, a=1.0, b=2.0)
    assert_runs_as_numpy(network, 0.02, trials=2)
    assert_gradients_agree(network, 3, {"P.a": np.array(0.6)}, ["P.r"])


# Only a GPU runs several programs at once. There the last case takes its batch in several launches.
@pytest.mark.parametrize(
    ("size", "trials"), [(1500, 2), *[(3000, 200), (70_001, 1), (200_000, 7)] * HAS_GPU]
)
def test_large_populations_that_feel_their_mean(size, trials):
    lines = """
        dr/dt = g * max(r) - r**3 + tanh(mean(r) - a * r) + 0.1 * xi
        dg/dt = mean(r**2) - b * g (shared)
    """
    rng, steps = np.random.default_rng(0), 20 if HAS_GPU else 2
    initial = {"r": rng.uniform(-2, -1, size), "g": 0.3}
    network = system(lines, size=size, initial=initial, a=0.7, b=0.5)
    assert_runs_as_numpy(network, steps / 100, trials=trials, every=0.02)
    arrays = {"P.r": rng.normal(size=(trials, size)), "P.a": np.array(0.6), "P.b": np.array(0.4)}
    assert_gradients_agree(network, steps, arrays, ["P.g", "final"])


@pytest.mark.parametrize(("size", "expected"), [(4000, [4096, 2048]), (9000, [8192, 4096])])
def test_programs_that_spill_are_narrowed_or_refused(size, expected, monkeypatch):
    widths = []

    def launch(source, programs, batch, first, steps, *arguments):
        if not steps:
            widths.append(source.width)
        return SimpleNamespace(n_spills=1000 * (source.width > 2048))

    monkeypatch.setattr(loop, "launch", launch)
    monkeypatch.setattr(TorchArrays, "multiprocessors", 4)
    inputs = {"P.r": sweep("level", [1.0, 2, 3, 4])}
    found = system("dr/dt = -mean(r)", size=size).run(
        0.02, inputs=inputs, record=[], strict=False, backend="torch", **ON
    )
    assert widths == expected
    assert ("more registers" in found.attrs["kernels"]) == (size > 4 * 2048)


@pytest.mark.parametrize("delay", [0, 0.2] if HAS_GPU else [0.2])
def test_calls_that_are_replayed_keep_their_own_values(delay, monkeypatch):
    monkeypatch.setattr(graphs, "FIRST_CALLS", 1)
    if not HAS_GPU:
        monkeypatch.setattr(TorchArrays, "stream_for_graphs", lambda _: "one")
    captures, real = [], graphs._called_and_captured
    monkeypatch.setattr(graphs, "_called_and_captured", lambda *a: captures.append(1) or real(*a))
    network = recurrent(3, cell=CELL.replace("/ tau", "/ tau + xi"), delay=delay, trainable=True)
    drives, found = torch.tensor(np.random.default_rng(0).normal(size=(3, 2, 3, 3))), []
    for module in network.to_torch(**ON), network.to_torch(backend="torch"):
        w = module["P_to_P.w"]
        outputs = [  # all wait for their backward pass
            module(3, {"P.drive": drive, "P_to_P.w": w * (k + 1)}, ["P.r"], seed=k)["P.r"].cpu()
            for k, drive in enumerate(drives)
        ]
        found.append(outputs + [torch.autograd.grad(y.square().sum(), w)[0].cpu() for y in outputs])
    torch.testing.assert_close(*found, atol=1e-12, rtol=1e-12)
    assert len(captures) == 2


@pytest.mark.parametrize("seed", [8, 26, 41] if HAS_GPU else [26])
def test_stages_of_a_model_that_is_no_one_kernel(seed, monkeypatch):
    monkeypatch.setattr(source, "MOST_PAIRS", 0)
    monkeypatch.setattr(TorchArrays, "is_accelerated", True)
    monkeypatch.setattr(TorchArrays, "fuses_by_default", True)
    launches, real = [], loop.launch
    monkeypatch.setattr(loop, "launch", lambda *given: launches.append(real(*given)))
    network, arrays, record = random_case(seed)
    case = network, 2, arrays | {"P0.drive": arrays["P0.drive"][:, :2]}, record
    assert_agree(differentiated(*case, device=ON["device"]), differentiated(*case, backend="torch"))
    assert launches


@pytest.mark.parametrize("size", [1501, 2064] if HAS_GPU else [5])
@pytest.mark.parametrize("trials", [1, 2])
def test_long_products_of_a_model_that_is_no_one_kernel(size, trials, monkeypatch):
    from ratesim.backends.triton import matvec

    monkeypatch.setattr(source, "MOST_PAIRS", 0)
    monkeypatch.setattr(stages, "LONG_ROW", 5)
    monkeypatch.setattr(TorchArrays, "fuses_by_default", True)
    sums, real = [], matvec.product
    monkeypatch.setattr(matvec, "product", lambda *given: sums.append(real(*given)) or sums[-1])
    network, duration = recurrent(size), 10 if HAS_GPU else 0.8
    options = {"inputs": {"P.r": sweep("level", [0.5, 1][:trials])}, "record": ["P.r"]}
    found = network.run(duration, backend="torch", device=ON["device"], **options)
    assert_trees_close(found, network.run(duration, backend="numpy", **options), 1e-12)
    assert bool(sums) == (trials == 1)


@pytest.mark.parametrize("failing", [0, 1])  # the forward kernel, or only the backward one
def test_torch_takes_over_when_triton_fails(failing, monkeypatch):
    real, launches = loop.launch, count()

    def launch(*arguments):
        if next(launches) >= failing:
            raise RuntimeError("Failed to find C compiler")
        real(*arguments)

    monkeypatch.setattr(loop, "launch", launch)
    monkeypatch.setattr(blocks, "compile_graph", lambda graph, _: graph)
    monkeypatch.setattr(blocks, "_graphs", {})
    network, found = recurrent(trainable=True, delay=0.2), []
    for module in network.to_torch(backend="torch"), network.to_torch(**ON):
        module(4)["P.r"].square().sum().backward()
        found.append(module["P_to_P.w"].grad.cpu())
    torch.testing.assert_close(*found)
    recording = network.run(1, backend="torch", **ON)
    assert recording.attrs["kernels"].endswith("(Failed to find C compiler)")
    assert_trees_close(recording, network.run(1, backend="numpy"), 1e-12)


def test_an_unknown_operation_is_refused():
    @dataclass(frozen=True)
    class Novel(Assign):
        pass

    plan = straightened(Binding(system("dr/dt = -r"), 1, Options()).plan)
    novel = tuple(Novel(op.target, op.operand) for op in plan.evaluate)
    with pytest.raises(frames.DoesNotFit, match="Novel"):
        loop.FusedLoop(
            replace(plan, evaluate=novel), TorchArrays(np.dtype(float), None), backwards=False
        )


def test_binaries_for_an_h100_fit_their_multiprocessor(monkeypatch, tmp_path):
    launches = {}

    def note(source, programs, *arguments):
        names = {torch.float32: "*fp32", torch.float64: "*fp64"}
        names |= {torch.int32: "*i32", torch.int64: "*i64"}
        kinds = [names.get(getattr(x, "dtype", None), x) for x in arguments]
        launches[source.text] = source.text, source.warps, kinds

    monkeypatch.setattr(loop, "launch", note)
    delays = np.random.default_rng(0).integers(1, 4, (80, 80)) / 10
    for network, inputs, key in (
        (rnn(128), {"X.r": torch.ones(2, 3, 3)}, "Y.I"),
        (rnn(256), {"X.r": torch.ones(2, 3, 3)}, "Y.I"),
        (recurrent(80, delay=delays, trainable=True), {"P.drive": torch.ones(2, 80)}, "P.r"),
    ):
        network.to_torch("float32", **ON)(3, inputs, [key])[key].sum().backward()
    options = {"backend": "torch", "dtype": "float32", "record": [], "strict": False, **ON}
    recurrent(16).run(0.1, inputs={"P.tau": sweep("g", np.linspace(1, 2, 10**4))}, **options)
    every_function(size=2).run(1, **options)
    monkeypatch.setattr(TorchArrays, "multiprocessors", 132)
    system("dr/dt = tanh(1 - mean(r)) - r", size=5000).run(0.1, **options)

    # Triton compiles nothing in a process that it interprets in.
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", Path(__file__).with_name("triton_binaries.py")]
    given = json.dumps(list(launches.values()))
    built = json.loads(subprocess.check_output(command, input=given, env=env, text=True))
    assert len(built) == 9
    for binary in built:
        assert binary["registers"] <= 65_536
        assert binary["spilled"] <= 128  # bytes for each thread
        assert binary["shared"] <= 48 << 10
        assert not binary["tf32"]
    assert max(binary["shuffles"] for binary in built) < 256  # threads sum their own synapses
