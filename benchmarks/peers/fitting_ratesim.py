"""Updates in ratesim: `python fitting_ratesim.py WORKLOAD train|module`."""

import sys

import numpy as np
import scipy.sparse
import torch
from fitting_workloads import GATES, INPUTS, LEAK, OUTPUTS, RATE, WARM, chosen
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


def link(pre, post, w, target="I", sent="r_pre", **options):
    line, name = f"{target}_post = w * {sent} (summed)", f"{pre.name}_to_{post.name}_{target}"
    return rs.Synapses(pre, post, line, w=w, name=name, **{"trainable": True} | options)


def ends():
    return rs.Population(INPUTS, "r", name="source"), rs.Population(OUTPUTS, "I", name="readout")


def rnn(p):
    noise = f" + {p.noise} * xi" if p.noise else ""
    cell = f"dh/dt = {LEAK} * (-h + I + b){noise} \n r = tanh(h) \n I \n b"
    source, readout = ends()
    cells = rs.Population(p.units, cell, name="cells", sign=p.sign, trainable=["b"])
    w = p.w if p.mask is None else scipy.sparse.csr_array(p.w)
    links = link(source, cells, p.w_in), link(cells, cells, w), link(cells, readout, p.w_out)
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


def main(p, interface):
    net, inputs, key = {"rnn": rnn, "conv": conv, "brain": brain}.get(p.kind, gated)(p)
    inputs = {name: torch.tensor(values) for name, values in inputs.items()}
    target, last = torch.tensor(p.target), []

    def loss(outputs):
        last[:] = [((outputs[key] - target) ** 2).mean()]
        return last[0]

    if interface == "train":
        batches = (inputs for _ in turns(WARM, p.block, lambda: last[0].item()))
        rs.train(net, lambda epoch: batches, loss, steps=p.steps, lr=RATE, progress=False)
        return
    module = net.to_torch(dtype="float32")
    optimizer = torch.optim.Adam(module.parameters(), RATE, fused=True)

    def update():
        optimizer.zero_grad()
        loss(module(p.steps, inputs, record=[key])).backward()
        optimizer.step()
        return last[0].item()

    serve(lambda: update, WARM, p.block)


if __name__ == "__main__":
    main(chosen(), sys.argv[2])
