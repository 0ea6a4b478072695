"""Updates in ratesim: `python fitting_ratesim.py WORKLOAD train|module`."""

import sys

import numpy as np
import torch
from fitting_workloads import GATES, INPUTS, LEAK, OUTPUTS, RATE, WARM, WINDOW, chosen
from protocol import serve, turns

import ratesim as rs

GRU = """
    h = (1 - sigmoid(z + bz)) * tanh(xn + bn + sigmoid(r + br) * n) + sigmoid(z + bz) * prev(h)
    r \n z \n n \n xn \n br \n bz \n bn
"""
LSTM = """
    c = sigmoid(f + bf) * prev(c) + sigmoid(gi + bgi) * tanh(g + bg)
    h = sigmoid(o + bo) * tanh(c)
    gi \n f \n g \n o \n bgi \n bf \n bg \n bo
"""
REGION = """
    dE/dt = (-E + (1 - E) * sigmoid(1.5 * (16*E - 12*H + gain * I + drive - 3))) / 2.5
    dH/dt = (-H + (1 - H) * sigmoid(1.5 * (15*E - 3*H - 3))) / 3.75
    I \n drive
"""
POOL = """
    x = 270 * (0.235 * S + gain * I + drive) - 108
    dS/dt = -S / (100*ms) + (1 - S) * 0.641*Hz * x / (1 - exp(-0.154 * x))
    I \n drive
"""
LAYER = """
    c = sigmoid(f + 1) * prev(c) + sigmoid(u) * tanh(g) \n r = sigmoid(o) * tanh(c)
    u \n f \n g \n o
"""
ERRORS = "under = relu(a - relu(p)) \n over = relu(relu(p) - a) \n a \n p"


def link(pre, post, w, target="I", sent="r_pre", **options):
    line, name = f"{target}_post = w * {sent} (summed)", f"{pre.name}_to_{post.name}_{target}"
    return rs.Synapses(pre, post, line, w=w, **{"name": name, "trainable": True} | options)


def ends():
    return rs.Population(INPUTS, "r", name="source"), rs.Population(OUTPUTS, "I", name="readout")


def rnn(p):
    noise = f" + {p.noise} * xi" if p.noise else ""
    cell = f"dh/dt = {LEAK} * (-h + I + b){noise} \n r = tanh(h) \n I \n b"
    source, readout = ends()
    event = {"threshold": f"h > {p.threshold}", "reset": "h = 0"} if p.threshold else {}
    cells = rs.Population(p.units, cell, name="cells", sign=p.sign, trainable=["b"], **event)
    loop = link(cells, cells, rs.connect.low_rank(p.m, p.n) if p.rank else p.w, mask=p.mask)
    links = link(source, cells, p.w_in), loop, link(cells, readout, p.w_out)
    return rs.Network(source, cells, readout, *links, dt=1), {"source.r": p.u}, "readout.I"


def gated(p):
    gates, (source, readout) = [g.replace("i", "gi") for g in GATES[p.kind]], ends()
    cell = GRU if p.kind == "gru" else LSTM
    cells = rs.Population(p.units, cell, name="cells", trainable=[f"b{g}" for g in gates])
    links = [link(cells, readout, p.w_out, sent="h_pre")]
    for gate, w, w_in in zip(gates, *(np.split(w, len(gates)) for w in (p.w, p.w_in)), strict=True):
        links.append(link(cells, cells, w, gate, "prev(h_pre)"))
        links.append(link(source, cells, w_in, "xn" if gate == "n" else gate))
    return rs.Network(source, cells, readout, *links, dt=1), {"source.r": p.u}, "readout.I"


def conv(p):
    cell = f"dh/dt = {LEAK} * (-h + I + u) \n r = tanh(h) \n I \n u"
    cells = rs.Population(p.u.shape[2:], cell, name="cells")
    net = rs.Network(cells, link(cells, cells, rs.connect.conv2d(p.w, padding=1)), dt=1)
    return net, {"cells.u": p.u}, "cells.r"


def brain(p):
    options = {"params": {"gain": p.gain}, "trainable": ["gain", "drive"]}
    cells = rs.Population(p.units, REGION, name="cells", **options)
    cells.E, cells.H, cells.drive = p.start, p.start, p.drive
    options = {"delay": p.delay * p.dt, "trainable": p.learns_weights}
    tracts = link(cells, cells, p.w, sent="E_pre", **options)
    return rs.Network(cells, tracts, dt=p.dt, method="euler"), {}, "cells.E"


def prednet(p):
    n, fixed = p.units, {"trainable": False}
    up, down = (rs.Population((n, p.side, p.side), "r", name=name) for name in ("up", "down"))
    objects, maps = [up, down], {"up": (up, "r"), "down": (down, "r")}
    for k, (channels, side) in enumerate([(1, p.side), (n, p.side // 2)]):
        E = rs.Population((channels, side, side), ERRORS, name=f"E{k}")
        R = rs.Population((n, side, side), LAYER, name=f"R{k}")
        G = rs.Population((4 * n, side, side), "r", name=f"G{k}")
        objects += [E, R, G]
        for j, gate in enumerate("ufgo"):
            objects.append(link(G[n * j : n * j + n], R, rs.connect.one_to_one(), gate, **fixed))
        maps |= {f"{name}{k}": (E, name) for name in ("under", "over", "p")}
        maps |= {f"r{k}": (R, "r"), f"gates{k}": (G, "r")}
    for name, kernel in p.kernels.items():
        (pre, sent), (post, target) = (maps[end] for end in name.split("_"))
        sent = f"prev({sent}_pre)" if "gates" in name and pre is not down else f"{sent}_pre"
        objects.append(
            link(pre, post, rs.connect.conv2d(kernel, padding="same"), target, sent, name=name)
        )
    objects.append(link(up, E, rs.connect.max_pool2d(2), "a", "relu(r_pre)", **fixed))
    objects.append(link(R, down, rs.connect.avg_pool2d(2, weight=1).T, "r", **fixed))
    return rs.Network(*objects, dt=1), {"E0.a": p.u}, "E0.under"


def bold(p):
    cells = rs.Population(p.units, POOL, name="cells", params={"gain": p.gain}, trainable=["gain"])
    objects = cells, link(cells, cells, p.w, sent="S_pre"), rs.models.bold(cells, "S")
    return rs.Network(*objects, dt=2 * rs.ms, method="euler"), {"cells.drive": p.u}, "bold.bold"


def main(p, interface):
    kinds = {"rnn": rnn, "conv": conv, "brain": brain, "prednet": prednet, "bold": bold}
    net, inputs, key = kinds.get(p.kind, gated)(p)
    windows = {"every": WINDOW, "average": True} if p.kind == "bold" else {}
    inputs = {name: torch.tensor(values) for name, values in inputs.items()}
    target, last = torch.tensor(p.target), []

    def loss(outputs):
        last[:] = [((outputs[key] - target) ** 2).mean()]
        return last[0]

    if interface == "train":
        batches = (inputs for _ in turns(WARM, p.block, lambda: last[0].item()))
        rs.train(
            net, lambda epoch: batches, loss, steps=p.steps, lr=RATE, progress=False, **windows
        )
        return
    module = net.to_torch(dtype="float32")
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)

    def update():
        optimizer.zero_grad()
        loss(module(p.steps, inputs, record=[key], **windows)).backward()
        optimizer.step()
        return last[0].item()

    serve(lambda: update, WARM, p.block)


if __name__ == "__main__":
    main(chosen(), sys.argv[2])
