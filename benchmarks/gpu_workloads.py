"""The contestants of gpu.py, in float32. Each returns its answer, and the kernels that ratesim ran.

A hand-written model is a function of an array library, so torch and JAX run the same lines.
"""

from functools import partial

import numpy as np
import sdpc as sdpc_benchmark
import torch
import xarray as xr
from gpu_peers import by_hand, flat_gradient, tensors

import ratesim as rs
from ratesim.analyses.studies.sdpc import pretrained
from ratesim.backends.torch.arrays import find_device

SUM = "I_post = w * r_pre (summed)"
LEAKY = "dr/dt = (tanh(gain * I + drive) - r) / 10 \n I"
WAYS = {"ratesim": None, "ratesim, compile=False": False}


def describe(device):
    device = find_device(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, torch {torch.__version__}"


def whole_float32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def running(network, duration, answer, device, **options):
    options |= {"backend": "torch", "device": device, "dtype": "float32", "progress": False}

    def run(compile):
        recording = network.run(duration, compile=compile, **options)
        return answer(recording), recording.attrs.get("kernels")

    return {name: partial(run, compile) for name, compile in WAYS.items()}


def differentiating(network, loss, names, device):
    def run(module):
        return flat_gradient(loss(module), [module[name] for name in names]), module.kernels

    modules = {name: network.to_torch("float32", device, compile=way) for name, way in WAYS.items()}
    return {name: partial(run, module) for name, module in modules.items()}


def training(device, size, batch=128, steps=200, channels=8):
    """The gradient of an Elman network with input and readout, which cuDNN can run too."""
    rng, shapes = np.random.default_rng(0), [(size, channels), (size, size), (channels, size)]
    weights = [rng.normal(0, 0.8 / shape[1] ** 0.5, shape) for shape in shapes]
    data = rng.normal(size=(steps, batch, channels))

    def step(xp, h, drive, w):
        h = xp.tanh(xp.addmm(drive, h, w.T))
        return h, h

    def model(scan, inward, w, outward, x, first):
        return ((scan(first, x @ inward.T, w)[1] @ outward.T - x) ** 2).mean()

    peers = by_hand(model, step, [*weights, data, np.zeros((batch, size))], device, learned=3)
    inward, w, outward, x = tensors(device, *weights, data)
    cell = torch.nn.RNN(channels, size, bias=False, device=device)
    cell.load_state_dict({"weight_ih_l0": inward, "weight_hh_l0": w})

    def with_cudnn():
        with whole_float32():
            by = [cell.weight_ih_l0, cell.weight_hh_l0, outward.requires_grad_()]
            return flat_gradient(((cell(x)[0] @ outward.T - x) ** 2).mean(), by), None

    source, sink = rs.Population(channels, "r", name="X"), rs.Population(channels, "I", name="Y")
    cells = rs.Population(size, "r = tanh(I) \n I", name="P")
    lines = SUM, "I_post = w * prev(r_pre) (summed)", SUM
    ends = (source, cells), (cells, cells), (cells, sink)
    synapses = [
        rs.Synapses(*pair, line, w=matrix, trainable=True)
        for pair, line, matrix in zip(ends, lines, weights, strict=True)
    ]
    network, trials = (
        rs.Network(source, cells, sink, *synapses, dt=1),
        x.transpose(0, 1).contiguous(),
    )

    def loss(module):
        return ((module(steps, {"X.r": trials}, ["Y.I"])["Y.I"] - trials) ** 2).mean()

    ours = differentiating(network, loss, ["X_to_P.w", "P_to_P.w", "P_to_Y.w"], device)
    return peers | {"cuDNN": with_cudnn} | ours


def leaky_step(xp, r, _, w, gain, drive):
    return r + 0.01 * (xp.tanh(gain * (r @ w.T) + drive) - r), r


def leaky_network(size):
    rng = np.random.default_rng(0)
    w, drive = rng.normal(0, 0.8 / size**0.5, (size, size)), rng.normal(size=size)
    cells = rs.Population(size, LEAKY, name="P", params={"gain": 1.0, "drive": drive})
    return rs.Network(cells, rs.Synapses(cells, cells, SUM, w=w), dt=0.1, method="euler"), w, drive


def sweep(device, points=100_000, size=16, steps=5000):
    """The last state of one small network at many gains."""
    (network, w, drive), gains = leaky_network(size), np.linspace(0.1, 1, points)

    def model(scan, first, *constants):
        return scan(first, steps, *constants, keeps=False)[0]

    arrays = np.zeros((points, size)), w, gains[:, None], drive
    inputs = {"P.gain": xr.DataArray(gains, coords={"g": gains})}
    return by_hand(model, leaky_step, arrays, device) | running(
        network, steps / 10, lambda rec: rec["final/P"].r.values, device, inputs=inputs, record=[]
    )


def large(device, size=4000, steps=5000):
    """One dense network, with its rates at every step."""
    network, w, drive = leaky_network(size)

    def model(scan, first, *constants):
        return scan(first, steps, *constants)[1]

    return by_hand(model, leaky_step, (np.zeros(size), w, 1, drive), device) | running(
        network, steps / 10, lambda rec: rec["P"].r.values, device, record=["P.r"]
    )


def sheet(device, size=1_000_000, steps=5000):
    """FitzHugh-Nagumo units that feel their mean, so that the work lies in the equations."""
    drive = np.random.default_rng(0).uniform(0, 0.2, size)

    def step(xp, state, _, drive):
        v, u = state
        rate = v - v**3 / 3 - u + drive + 0.1 * xp.tanh(v.mean() - v)
        return (v + 0.1 * rate, u + 0.008 * (v + 0.7 - 0.8 * u)), v

    def model(scan, first, drive):
        return scan((first, first), steps, drive, keeps=False)[0][0]

    equations = """
        dv/dt = v - v**3 / 3 - u + drive + 0.1 * tanh(mean(v) - v)
        du/dt = 0.08 * (v + 0.7 - 0.8 * u)
    """
    cells = rs.Population(size, equations, name="P", params={"drive": drive})
    network = rs.Network(cells, dt=0.1, method="euler")
    return by_hand(model, step, (np.zeros(size), drive), device) | running(
        network, steps / 10, lambda rec: rec["final/P"].v.values, device, record=[]
    )


def noisy(device, trials=100_000, steps=2000, noise=0.03):
    """Two units that inhibit each other. The draws differ, so the answer is a mean and a spread."""
    w = np.array([[0, -0.5], [-0.5, 0]])

    def step(xp, r, number, w):
        return r + 0.01 * (xp.tanh(r @ w.T + 2) - r) + 0.1**0.5 * noise * xp.noise(number, r), r

    def model(scan, first, w):
        last = scan(first, steps, w, keeps=False)[0]
        return last.mean() + last.std()

    cells = rs.Population(2, f"dr/dt = (tanh(I + 2) - r) / 10 + {noise} * xi \n I", name="P")
    network = rs.Network(cells, rs.Synapses(cells, cells, SUM, w=w), dt=0.1, method="euler")

    def answer(recording):
        return (last := recording["final/P"].r.values).mean() + last.std()

    ours = running(network, steps / 10, answer, device, trials=trials, record=[])
    return by_hand(model, step, (np.zeros((trials, 2)), w), device) | ours


def brain(device, size=80, batch=16, steps=500, depth=40):
    """The gradient by a connectome's weights, with a delay for each tract."""
    rng = np.random.default_rng(0)
    weights, lags = rng.random((size, size)) / size, rng.integers(1, depth + 1, (size, size))
    data, places = rng.normal(size=(steps, batch, size)), (lags - 1) * size + np.arange(size)

    def step(xp, state, drive, w, places):
        r, past = state
        new = r + 0.1 * (xp.tanh((w * past[:, places]).sum(2) + drive) - r)
        return (new, xp.concatenate([r, past[:, :-size]], 1)), r

    def model(scan, w, drive, places, *first):
        return ((scan(first, drive, w, places)[1] - 1) ** 2).mean()

    arrays = weights, data, places, np.zeros((batch, size)), np.zeros((batch, depth * size))
    cells = rs.Population(size, "dr/dt = (tanh(I + drive) - r) / 10 \n I \n drive", name="P")
    tracts = rs.Synapses(cells, cells, SUM, w=weights, delay=lags, trainable=True, name="S")
    (drive,) = tensors(device, data.swapaxes(0, 1).copy())

    def loss(module):
        return ((module(steps, {"P.drive": drive}, ["P.r"])["P.r"] - 1) ** 2).mean()

    ours = differentiating(rs.Network(cells, tracts, dt=1, method="euler"), loss, ["S.w"], device)
    return by_hand(model, step, arrays, device, learned=1) | ours


def sparse_coding(device, images=16, side=96, steps=49):
    """Two layers of convolutional sparse coding, which has no fused kernel."""
    layers, photographs = pretrained(), rs.data.sample_photographs()[..., :side, :side]
    pixels = rs.data.preprocess(np.resize(photographs, (images, 3, side, side)))
    run = partial(
        sdpc_benchmark.with_ratesim(layers, pixels), steps, backend="torch", device=device
    )

    def eager():
        with whole_float32():
            layout = torch.contiguous_format
            return sdpc_benchmark.with_torch(layers, pixels, layout, steps, device), None

    return {"eager torch": eager, "ratesim": lambda: (run(), None)}
