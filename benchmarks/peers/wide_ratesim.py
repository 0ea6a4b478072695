"""Assorted simulations in ratesim: `python wide_ratesim.py WORKLOAD`."""

import numpy as np
import scipy.sparse
import xarray as xr
from wide_workloads import LEAK, LESIONED, main

import ratesim as rs
from ratesim import analyses

CELL = f"dr/dt = {LEAK} * (-r + tanh(I + drive)) \n I \n drive"
SUM = "I_post = w * r_pre (summed)"
OU = "\n du/dt = -u/5 + sigma * xi_u \n dv/dt = -v/5 + sigma * xi_v"
WILSON_COWAN = """
    dx/dt = (-x + (1 - x) * sigmoid(1.5 * (16*x - 12*y + I + drive - 3)) + u) / 2.5
    dy/dt = (-y + (1 - y) * sigmoid(1.5 * (15*x - 3*y - 3)) + v) / 3.75
    drive : 1
"""
HOPF = """
    dx/dt = (0.25 - x**2 - y**2) * x - 0.2 * y + I + u
    dy/dt = (0.25 - x**2 - y**2) * y + 0.2 * x + v
"""
KURAMOTO = "dx/dt = omega + I + sigma * xi \n omega : 1"


def runner(net, p, **options):
    return lambda: net.run(p.steps * p.dt, dtype=p.dtype, progress=False, **options)


def brain(p):
    cell, term, record = {
        "wc": (WILSON_COWAN + OU, "w * x_pre", ["P.x", "P.y"]),
        "hopf": (HOPF + OU, "w * (x_pre - x_post)", ["P.x", "P.y"]),
    }.get(p.kind, (KURAMOTO, "w * sin(x_pre - x_post)", ["P.x"]))
    cells = rs.Population(p.units, cell + "\n I : 1", name="P", params={"sigma": p.sigma})
    cells.x = p.start
    if p.kind == "wc":
        cells.drive = p.drive
    if p.kind.startswith("kuramoto"):
        cells.omega = p.omega
    delay = {} if p.kind == "kuramoto" else {"delay": p.delay * p.dt}
    tracts = rs.Synapses(cells, cells, f"I_post = {term} (summed)", w=p.w, **delay)
    net = rs.Network(cells, tracts, dt=p.dt, method="euler")  # as the peers do
    if p.option == "lesion":
        net = net.lesion("P", [LESIONED])
    return runner(net, p, record=record), after_start


def ou(p):
    cells = rs.Population(p.units, f"dr/dt = -{LEAK} * r + 0.3 * xi", name="P")
    return runner(rs.Network(cells, dt=1), p, record=[]), final


def decision(p):
    cell = f"dr/dt = {LEAK} * (-r + sigmoid(I + drive)) + 0.02 * xi \n I \n drive"
    cells = rs.Population(2, cell, name="P")
    cells.drive = p.drive
    net = rs.Network(cells, rs.Synapses(cells, cells, SUM, w=p.w), dt=1)
    return runner(net, p, record=[], trials=p.trials), final


def batch(p):
    cells = rs.Population(p.units, CELL, name="P")
    net = rs.Network(cells, rs.Synapses(cells, cells, SUM, w=p.w), dt=1)
    record = None if p.option == "everything" else []
    inputs = {"P.drive": xr.DataArray(p.drive, dims=("trial", "unit"))}
    return runner(net, p, record=record, inputs=inputs), final


def field(p):
    cells = rs.Population((p.side, p.side), CELL, name="P")
    cells.drive = p.drive
    if p.kind == "field":
        wiring = rs.connect.conv2d(p.kernel, padding=15)
    else:
        wiring = rs.connect.by_distance(p.profile, radius=15.1)
    net = rs.Network(cells, rs.Synapses(cells, cells, SUM, w=wiring), dt=1)
    return runner(net, p, record=[]), final


def plastic(p):
    cells = rs.Population(p.units, CELL, name="P")
    cells.drive = p.drive
    w = scipy.sparse.csr_array((p.w.ravel(), p.pre.ravel(), np.arange(0, p.w.size + 1, 100)))
    rule = SUM + "\n dw/dt = 0.0001 * r_post * (r_pre - r_post * w)"
    net = rs.Network(cells, rs.Synapses(cells, cells, rule, w=w), dt=1)
    return runner(net, p, record=[]), final


def dense(p):
    return runner(recurrent(p, method="rk4" if p.kind == "rk4" else None), p, record=[]), final


def recurrent(p, **options):
    cells = rs.Population(p.units, CELL, name="P")
    cells.drive = p.drive
    return rs.Network(cells, rs.Synapses(cells, cells, SUM, w=p.w), dt=1, **options)


def lesion_map(p):
    net = recurrent(p)
    return (
        lambda: analyses.lesion_map(net, "P", lambda rec: rec["P"].r.mean(), p.steps),
        lambda result: result.effect,
    )


def modules(p):
    groups = [rs.Population(20, CELL, name=f"P{n}") for n in range(len(p.pre))]
    for group, drive in zip(groups, p.drive, strict=True):
        group.drive = drive
    links = [
        rs.Synapses(groups[pre], groups[post], SUM, w=p.w[post, k])
        for (post, k), pre in np.ndenumerate(p.pre)
    ]
    run = runner(rs.Network(*groups, *links, dt=1), p, record=[])
    return run, lambda rec: [rec[f"final/{group.name}"].r for group in groups]


def after_start(rec):
    return rec["P"].x[1:]


def final(rec):
    return rec["final/P"].r


BUILDERS = {f.__name__: f for f in (ou, decision, batch, field, plastic, modules, lesion_map)}
BUILDERS |= dict.fromkeys(("wc", "hopf", "kuramoto", "kuramoto_delay"), brain)
BUILDERS |= dict.fromkeys(("ring", "dense1201", "rk4"), dense) | {"field_periodic": field}

if __name__ == "__main__":
    main(BUILDERS)
