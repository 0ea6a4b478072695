"""The compiled backward pass, against the interpreter's autograd and against finite differences."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from engine.random_networks import random_network
from support import CURRENT, recurrent

import ratesim as rs


def leaves(arrays, dtype=torch.float64):
    return {
        k: torch.tensor(np.asarray(v), dtype=dtype, requires_grad=True) for k, v in arrays.items()
    }


def weighed(outputs):
    """A loss that gives every output value a weight of its own."""
    generator = torch.Generator().manual_seed(0)
    tensors = [x for key, x in outputs.items() if key != "final"]
    tensors += outputs["final"].values() if "final" in outputs else []
    return sum((x * torch.randn(x.shape, generator=generator)).sum() for x in tensors)


def both_ways(network, steps, arrays, record, dtype="float64", **options):
    """Each backend's outputs, and then its gradients by the inputs and the parameters."""
    for backend in ("numba", "torch"):
        module = network.to_torch(dtype, backend=backend)
        inputs = leaves(arrays, getattr(torch, dtype))
        outputs = module(steps, inputs, record, seed=3, **options)
        named = inputs | dict(module.named_parameters())
        found = torch.autograd.grad(weighed(outputs), [*named.values()], materialize_grads=True)
        outputs |= {f"final {key}": x for key, x in outputs.pop("final", {}).items()}
        yield outputs | {f"by {key}": x for key, x in zip(named, found, strict=True)}


def assert_agree(compiled, interpreted, tolerance=1e-9):
    assert list(compiled) == list(interpreted)
    for key, expected in interpreted.items():
        scale = max(1e-3, expected.abs().max().item())
        np.testing.assert_allclose(
            compiled[key].detach(), expected.detach(), 0, tolerance * scale, False, key
        )


def random_case(seed):
    network, options = random_network(seed)
    network.lesions.pop("S0", None)  # it varies along a dimension of its own
    rng, size, trials = np.random.default_rng(seed), network["P0"].size, [1, 2, 5, 19][seed % 4]
    arrays = {
        "P0.drive": rng.normal(size=(trials, 12, size)),
        "P0.r": rng.normal(0, 0.5, (trials, size)),
        "P0.tau": rng.uniform(1, 2, [size, (trials, size)][seed % 3 == 0]),
        "S0.gain": np.float64(0.6),
    }
    for name, synapses in network.synapses.items():
        if synapses.tied_to is None and not synapses.normalize:
            w = synapses.w
            arrays[f"{name}.w"] = w.toarray() if scipy.sparse.issparse(w) else np.asarray(w)
    return network, arrays, [*options["record"], "final"]


@pytest.mark.parametrize("seed", [1, 6, 11])
def test_random_networks(seed):
    network, arrays, record = random_case(seed)
    assert_agree(*both_ways(network, 12, arrays, record))


@pytest.mark.parametrize("seed", [1, 6])
def test_random_networks_against_differences(seed):
    network, arrays, record = random_case(seed)
    by_tau = next(both_ways(network, 12, arrays, record))["by P0.tau"].numpy()
    direction = np.random.default_rng(0).normal(size=by_tau.shape)

    def loss(shift):
        moved = leaves(arrays | {"P0.tau": arrays["P0.tau"] + shift * direction})
        with torch.no_grad():
            return weighed(network.to_torch(backend="torch")(12, moved, record, seed=3)).item()

    assert (by_tau * direction).sum() == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-6)


SMOOTH = """exp(x) expm1(x) exprel(x) exprel(x/500) log(y) log10(y) log1p(y) sigmoid(x) softplus(x)
    erf(x) sin(x) cos(x) tan(x) sinh(x) cosh(x) tanh(x) arcsin(y/3) arccos(y/3) arctan(x)
    arctan2(x,y) sqrt(y) y**x x**3 y**-0.5 x/y 2**x x/(1-exp(-x)) y**2/(1+y**2) 1/(1+exp(-x))"""
KINKED = """abs(x) relu(x) minimum(x,y) maximum(x,y) clip(x,-y,y) clip(x,y,-y) x%(y+1) floor(x)*y
    sqrt(y) y**0.3 y**y where(y>0,log(y),x) max(x)*y 1/(1+exp(900*x)) sign(x)*int(y)+(x>y)*x"""


def functions(texts):
    lines = [f"f{n} = {text}" for n, text in enumerate(texts.split())]
    cells = rs.Population(6, "\n".join([*lines, "x \n y"]), name="P")
    return rs.Network(cells, dt=1), [f"P.f{n}" for n in range(len(lines))]


def test_every_function_against_differences():
    network, record = functions(SMOOTH)
    module, rng = network.to_torch(), np.random.default_rng(0)
    x, y = leaves(
        {"x": rng.uniform(-1, 1, (1, 1, 6)), "y": rng.uniform(0.2, 2, (1, 1, 6))}
    ).values()
    assert torch.autograd.gradcheck(
        lambda x, y: torch.cat([*module(1, {"P.x": x, "P.y": y}, record).values()]), (x, y)
    )


def test_kinks_ties_cusps_and_overflows_have_the_interpreters_gradients():
    network, record = functions(KINKED)
    arrays = {"P.x": [[[0, 1, 1, -1, 0.5, -2]]], "P.y": [[[0, 1, 2, 1, 0, 0.5]]]}
    compiled, interpreted = both_ways(network, 1, arrays, record)
    assert compiled["by P.x"].isfinite().all()
    for key, expected in interpreted.items():
        np.testing.assert_allclose(
            compiled[key].detach(), expected.detach(), 1e-12, 1e-12, False, key
        )


def layered(size, w, **options):
    """Inputs, a recurrent population and a readout."""
    rng = np.random.default_rng(size)
    source, readout = rs.Population(5, "r", name="S"), rs.Population(3, "I", name="Y")
    cell = "dh/dt = -h + I + b + 0.1 * xi \n r = tanh(h) \n I \n b"
    cells = rs.Population(size, cell, name="P", trainable=["b", "h"])
    cells.h = rng.normal(size=size)
    links = [
        rs.Synapses(source, cells, CURRENT, w=rng.normal(size=(size, 5)), trainable=True),
        rs.Synapses(cells, cells, CURRENT, w=w, trainable=True, **options),
        rs.Synapses(cells, readout, CURRENT, w=rng.normal(size=(3, size)), trainable=True),
    ]
    return rs.Network(source, cells, readout, *links, dt=0.2, method="euler")


def weights(size, density=1.0):
    rng = np.random.default_rng(1)
    w = rng.normal(size=(size, size)) / np.sqrt(size * density)
    return w if density == 1 else scipy.sparse.csr_array(w * (rng.random(w.shape) < density))


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr("ratesim.backends.cpu.runtime.scan.available_threads", lambda: 3)
    monkeypatch.setattr("ratesim.backends.cpu.runtime.threads.Crowding.is_crowded", False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    ("size", "density", "trials", "steps"),
    [
        (1, 1, 1, 1),
        (7, 1, 301, 9),
        (33, 1, 1, 530),
        (101, 1, 23, 70),
        (640, 1, 1, 5),
        (90, 0.6, 4, 10),
        (300, 0.04, 1, 40),
        (300, 0.04, 29, 11),
    ],
)
def test_any_size_batch_and_length(size, density, trials, steps):
    arrays = {"S.r": np.random.default_rng(2).normal(size=(trials, steps, 5))}
    assert_agree(*both_ways(layered(size, weights(size, density)), steps, arrays, ["Y.I"]))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("has_pool", [True, False])
def test_float32_on_either_kind_of_thread(has_pool, monkeypatch):
    if not has_pool:
        monkeypatch.setattr("ratesim.backends.cpu.runtime.openmp.pool", lambda: None)
    for size, trials in ((120, 20), (700, 1)):
        arrays = {"S.r": np.random.default_rng(2).normal(size=(trials, 12, 5))}
        network = layered(size, weights(size))
        assert_agree(*both_ways(network, 12, arrays, ["Y.I"], "float32"), tolerance=2e-5)


@pytest.mark.parametrize(("steps", "recompute"), [(3, None), (45, None), (45, 13)])
def test_long_and_short_delays(steps, recompute):
    delay = np.random.default_rng(3).integers(0, 25, (11, 11)) * 0.2
    arrays = {"S.r": np.random.default_rng(2).normal(size=(3, steps, 5))}
    network = layered(11, weights(11), delay=delay)
    assert_agree(*both_ways(network, steps, arrays, ["Y.I", "final"], recompute=recompute))


@pytest.mark.parametrize(
    ("channels", "stride", "padding", "summand"),
    [(2, 1, 1, "w * r_pre"), (9, 2, 1, "w * r_pre"), (2, 2, 0, "w * tanh(r_pre - r_post)")],
)
def test_kernels_and_their_transposes(channels, stride, padding, summand):
    rng, side = np.random.default_rng(0), (7 + 2 * padding - 3) // stride + 1
    cell = "dr/dt = -r + tanh(I + x) \n I \n x"
    low, high = (
        rs.Population(shape, cell, name=name)
        for name, shape in (("L", (3, 7, 7)), ("H", (channels, side, side)))
    )
    kernel = rs.connect.conv2d(rng.normal(0, 0.3, (channels, 3, 3, 3)), stride, padding)
    line = f"I_post = {summand} (summed)"
    up = rs.Synapses(low, high, line, w=kernel, trainable=True)
    network = rs.Network(
        low, high, up, rs.Synapses(high, low, line, w=up.T), dt=0.3, method="euler"
    )
    arrays = {"L.x": rng.normal(size=(3, 6, 3, 7, 7))}
    assert_agree(*both_ways(network, 6, arrays, ["L.r", "H.r"]))


def test_a_state_that_float32_holds_in_two_precisions():
    cell = "dx/dt = (-x + sin(3 * t + I)) / tau \n dphase/dt = 1 + x \n r = cos(phase) \n I"
    cells = rs.Population(4, cell, name="P", params={"tau": 5000.0}, trainable=["tau", "phase"])
    cells.phase = [0, 1, 2, 3]
    loop = rs.Synapses(cells, cells, CURRENT, w=weights(4), delay=0.3, trainable=True)
    network = rs.Network(cells, loop, dt=0.1, method="euler")
    assert_agree(*both_ways(network, 30, {}, ["P.r", "P.x", "final"], "float32"), tolerance=1e-4)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_definitions_that_never_change_against_a_run_and_differences(backend):
    lines = "a = 2 * k \n b = exp(a) \n c = 3 * q \n dx/dt = b + prev(a) + prev(c) + c - x"
    cells = rs.Population(2, lines, name="P", params={"k": 0.3, "q": 0.5}, trainable=["k"])
    network = rs.Network(cells, dt=0.1, method="euler")

    def total(k):
        return network.run(0.5, inputs={"P.k": k, "P.c": 7.0}, backend="numpy")["P"].x.sum().item()

    module = network.to_torch(backend=backend)
    (found := module(5, {"P.c": 7.0}, ["P.x"])["P.x"].sum()).backward()
    assert found.item() == pytest.approx(total(0.3), rel=1e-12)
    assert module["P.k"].grad.item() == pytest.approx((total(0.300001) - total(0.299999)) / 2e-6)


def test_second_batched_and_forward_derivatives():
    network, results = layered(6, weights(6)), []
    for backend in (None, "torch"):
        module = network.to_torch(backend=backend)

        def output(x, module=module):
            return module(4, {"S.r": x}, ["Y.I"], seed=0)["Y.I"].square().sum(1)

        x = torch.linspace(-1, 1, 40, dtype=torch.float64).reshape(2, 4, 5)
        with torch.autograd.forward_ad.dual_level():
            dual = output(torch.autograd.forward_ad.make_dual(x, x.cos()))
            found = {"forward": torch.autograd.forward_ad.unpack_dual(dual).tangent}
        found["batched"] = torch.autograd.functional.jacobian(output, x, vectorize=True)
        first = torch.autograd.grad(output(x).sum(), [*module.parameters()], create_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()
        results.append(found | {name: p.grad for name, p in module.named_parameters()})
    assert_agree(*results)


def test_calls_that_wait_for_their_backward_pass_keep_their_own_values():
    results = []
    for backend in (None, "torch"):
        module = layered(6, weights(6)).to_torch(backend=backend)
        x = torch.linspace(-1, 1, 40, dtype=torch.float64).reshape(2, 4, 5)
        inputs = [{"S.r": x * n, "P_to_P.w": module["P_to_P.w"] * n} for n in (1, 2, 3)]
        outputs = [module(4, given, ["Y.I", "P.r"], seed=0) for given in inputs]
        outputs[1]["Y.I"].relu_()
        for keeps in (True, False):
            (
                outputs[0]["Y.I"].sum()
                + outputs[1]["Y.I"].sum()
                + outputs[2]["P.r"][:, -1, 2].sum()
            ).backward(retain_graph=keeps)
        results.append({name: p.grad for name, p in module.named_parameters()})
    assert_agree(*results)


def test_recorded_weights_that_never_change_are_held_once():
    module = recurrent(trainable=True).to_torch()
    w, recorded = module["P_to_P.w"], module(7, record=["P_to_P.w"])["P_to_P.w"]
    assert recorded.untyped_storage().nbytes() == w.nbytes
    torch.testing.assert_close(torch.autograd.grad(recorded.square().sum(), w)[0], 14 * w)
    before = w.detach().clone()
    w.detach().zero_()
    assert torch.equal(recorded, before.expand(1, 7, -1, -1))


def test_a_module_that_has_run_can_be_copied():
    module = layered(6, weights(6)).to_torch()
    expected = module(4, record=["Y.I"], seed=0)["Y.I"]
    for copied in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(copied(4, record=["Y.I"], seed=0)["Y.I"], expected)


def test_a_first_call_in_inference_mode_and_an_input_that_is_filled_again():
    module, results = layered(6, weights(6)).lesion("P", [0]).to_torch(), []
    with torch.inference_mode():
        module(2, {"S.r": torch.ones(1, 2, 5)}, ["Y.I"])
    buffer = torch.zeros(1, 2, 5, dtype=torch.float64)
    for fill in (lambda x: buffer * 0 + x, buffer.fill_):
        loss = sum(module(2, {"S.r": fill(x)}, ["Y.I"], 0)["Y.I"].square().sum() for x in (1, 2))
        results.append(torch.autograd.grad(loss, module["S_to_P.w"]))
    torch.testing.assert_close(*results)


def test_within_a_model_that_torch_compiles():
    module = layered(6, weights(6)).to_torch()
    outer = torch.compile(lambda: 2 * module(4, record=["Y.I"], seed=0)["Y.I"], backend="eager")
    torch.testing.assert_close(outer(), 2 * module(4, record=["Y.I"], seed=0)["Y.I"])


def saved_bytes(module, *arguments, **options):
    sizes = {}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        outputs = module(*arguments, **options)
    return sum(sizes.values()) if outputs else 0


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_weights_without_self_connections_take_the_memory_of_dense_ones(backend):
    dense, hollow = (
        saved_bytes(layered(200, w).to_torch(backend=backend), 50, trials=32, record=["Y.I"])
        for w in (weights(200), rs.connect.all_to_all(0.001, self_connections=False))
    )
    assert hollow < 1.5 * dense


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_recomputing_bounds_what_is_kept(backend):
    module = layered(50, weights(50)).to_torch(backend=backend)
    whole, bounded = (
        saved_bytes(module, 400, trials=8, record=["Y.I"], recompute=n) for n in (None, 20)
    )
    assert bounded < whole / 10
