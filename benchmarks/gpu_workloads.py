"""The contestants of gpu.py, in float32. Each returns its answer, and the kernels that ratesim ran.

torch.compile gets one step, since a whole unrolled run would take it minutes to compile.
"""

from functools import partial

import numpy as np
import sdpc as sdpc_benchmark
import torch
import xarray as xr

import ratesim as rs
from ratesim.analyses.studies.sdpc import pretrained
from ratesim.backends.torch.arrays import find_device

SUM = "I_post = w * r_pre (summed)"


def describe(device):
    device = find_device(device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name}, torch {torch.__version__}"


def whole_float32():
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def tensors(device, *arrays):
    return [torch.tensor(array, dtype=torch.float32, device=device) for array in arrays]


def contestants(by_hand, step, ours, **others):
    return {
        "eager torch": partial(by_hand, step),
        "torch.compile": partial(by_hand, torch.compile(step, dynamic=False)),
        **others,
        "ratesim": partial(ours, False),
        "ratesim, compile=True": partial(ours, True),
    }


def gradient(loss, by):
    return torch.autograd.grad(loss, by)[0].cpu().numpy().ravel()


def training(device, size, batch=128, steps=200, channels=8):
    """The gradient of an Elman network with input and readout, which cuDNN can run too."""
    rng, shapes = np.random.default_rng(0), [(size, channels), (size, size), (channels, size)]
    weights = [rng.normal(0, 0.8 / shape[1] ** 0.5, shape) for shape in shapes]
    (x,) = tensors(device, rng.normal(size=(batch, steps, channels)))
    inward, w, outward = own = [t.requires_grad_() for t in tensors(device, *weights)]

    def by_hand(step):
        h, states = x.new_zeros(batch, size), []
        for drive in (x @ inward.T).unbind(1):
            states.append(h := step(h, drive, w))
        loss = (torch.stack(states, 1) @ outward.T - x).square().mean()
        return gradient(loss, [w, inward, outward]), None

    cell = torch.nn.RNN(channels, size, bias=False, batch_first=True, device=device)
    cell.load_state_dict({"weight_ih_l0": own[0], "weight_hh_l0": own[1]})

    def with_cudnn():
        with whole_float32():
            loss = (cell(x)[0] @ outward.T - x).square().mean()
            return gradient(loss, [cell.weight_hh_l0, cell.weight_ih_l0, outward]), None

    source, sink = rs.Population(channels, "r", name="X"), rs.Population(channels, "I", name="Y")
    cells = rs.Population(size, "r = tanh(I) \n I", name="P")
    lines = SUM, "I_post = w * prev(r_pre) (summed)", SUM
    ends = (source, cells), (cells, cells), (cells, sink)
    synapses = [
        rs.Synapses(*pair, line, w=matrix, trainable=True)
        for pair, line, matrix in zip(ends, lines, weights, strict=True)
    ]
    network = rs.Network(source, cells, sink, *synapses, dt=1)
    modules = [network.to_torch("float32", device, compile=choice) for choice in (False, True)]

    def ours(compile):
        module = modules[compile]
        loss = (module(steps, {"X.r": x}, ["Y.I"])["Y.I"] - x).square().mean()
        by = [module[f"{name}.w"] for name in ("P_to_P", "X_to_P", "P_to_Y")]
        return gradient(loss, by), module.kernels

    def step(h, drive, w):
        return torch.addmm(drive, h, w.T).tanh()

    return contestants(by_hand, step, ours, **{"torch.nn.RNN (cuDNN)": with_cudnn})


def sweep(device, points=100_000, size=16, steps=5000):
    """The last state of one small network at many gains."""
    rng, gains = np.random.default_rng(0), np.linspace(0.1, 1, points)
    w, drive = rng.normal(0, 0.8 / size**0.5, (size, size)), rng.normal(size=size)

    def step(r, w, gain, drive):
        return r + 0.01 * (torch.tanh(gain * (r @ w.T) + drive) - r)

    def by_hand(step):
        r, *constants = tensors(device, np.zeros((points, size)), w, gains[:, None], drive)
        for _ in range(steps):
            r = step(r, *constants)
        return r.cpu().numpy(), None

    equations = "dr/dt = (tanh(gain * I + drive) - r) / 10 \n I"
    cells = rs.Population(size, equations, name="P", params={"gain": 1.0, "drive": drive})
    network = rs.Network(cells, rs.Synapses(cells, cells, SUM, w=w), dt=0.1, method="euler")
    options = {"backend": "torch", "device": device, "dtype": "float32", "progress": False}
    options |= {"inputs": {"P.gain": xr.DataArray(gains, coords={"g": gains})}, "record": []}

    def ours(compile):
        recording = network.run(steps / 10, compile=compile, **options)
        return recording["final/P"].r.values, recording.attrs.get("kernels")

    return contestants(by_hand, step, ours)


def brain(device, size=80, batch=16, steps=500, depth=40):
    """The gradient by a connectome's weights, with a delay for each tract."""
    rng = np.random.default_rng(0)
    weights, lags = rng.random((size, size)) / size, rng.integers(1, depth + 1, (size, size))
    drive, w = tensors(device, rng.normal(size=(batch, steps, size)), weights)
    places = torch.tensor((lags - 1) * size + np.arange(size), device=device)
    w.requires_grad_()

    def step(r, past, drive, w):
        summed = (w * past[:, places]).sum(2)
        return r + 0.1 * (torch.tanh(summed + drive) - r), torch.cat([r, past[:, :-size]], 1)

    def by_hand(step):
        r, past, states = w.new_zeros(batch, size), w.new_zeros(batch, depth * size), []
        for sample in drive.unbind(1):
            states.append(r)
            r, past = step(r, past, sample, w)
        return gradient((torch.stack(states, 1) - 1).square().mean(), w), None

    cells = rs.Population(size, "dr/dt = (tanh(I + drive) - r) / 10 \n I \n drive", name="P")
    tracts = rs.Synapses(cells, cells, SUM, w=weights, delay=lags, trainable=True, name="S")
    network = rs.Network(cells, tracts, dt=1, method="euler")
    modules = [network.to_torch("float32", device, compile=choice) for choice in (False, True)]

    def ours(compile):
        module = modules[compile]
        rates = module(steps, {"P.drive": drive}, ["P.r"])["P.r"]
        return gradient((rates - 1).square().mean(), module["S.w"]), module.kernels

    return contestants(by_hand, step, ours)


def sparse_coding(device, images=16, side=96, steps=49):
    """Two layers of convolutional sparse coding, which has no fused kernel."""
    layers, photographs = pretrained(), rs.data.sample_photographs()[..., :side, :side]
    pixels = rs.data.preprocess(np.resize(photographs, (images, 3, side, side)))
    run = partial(
        sdpc_benchmark.with_ratesim(layers, pixels), steps, backend="torch", device=device
    )

    def by_hand():
        with whole_float32():
            layout = torch.contiguous_format
            return sdpc_benchmark.with_torch(layers, pixels, layout, steps, device), None

    return {
        "eager torch": by_hand,
        "ratesim": lambda: (run(), None),
        "ratesim, compile=True": lambda: (run(compile=True), None),
    }
