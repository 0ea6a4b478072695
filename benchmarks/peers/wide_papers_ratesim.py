"""Models from papers in ratesim: `python wide_papers_ratesim.py WORKLOAD`."""

import tempfile

import numpy as np
import xarray as xr
from wide_papers_workloads import DATA
from wide_ratesim import SUM, final, runner
from wide_workloads import main

import ratesim as rs
from ratesim import analyses

JANSEN_RIT = """
    dy0/dt = y3
    dy1/dt = y4
    dy2/dt = y5
    dy3/dt = 0.325 * r - 0.2 * y3 - 0.01 * y0
    dy4/dt = 0.325 * (drive + I + 108 * 0.005 * sigmoid(0.56 * (135*y0 - 6))) - 0.2*y4 - 0.01*y1
    dy5/dt = 1.1 * 33.75 * 0.005 * sigmoid(0.56 * (33.75*y0 - 6)) - 0.1 * y5 - 0.0025 * y2
    v = y1 - y2
    r = 0.005 * sigmoid(0.56 * (v - 6))
    I \n drive
"""


def looped(p, equations, shape=None, line=SUM, method=None, **options):
    cells = rs.Population(shape or p.units, equations, name="P")
    loop = rs.Synapses(cells, cells, line, **options if "w" in options else {"w": p.w} | options)
    return cells, rs.Network(cells, loop, dt=p.dt, method=method)


def settler(net, p, inputs):
    inputs = {key: xr.DataArray(value, dims=("trial", "unit")) for key, value in inputs.items()}
    return lambda: net.settle(inputs=inputs, tol=p.tol, max_steps=100_000, progress=False)


def supralinear(p):
    cell = "dr/dt = (-r + 0.04 * relu(h + from_E - from_I)**n) / tau \n h \n from_E \n from_I"
    groups = {
        name: rs.Population(p.units, cell, name=name, params={"tau": tau, "n": 2.2})
        for name, tau in (("E", 20), ("I", 10))
    }
    links = [
        rs.Synapses(groups[pre], groups[post], f"from_{pre}_post = w * r_pre (summed)", w=w)
        for (post, pre), w in p.w.items()
    ]
    net = rs.Network(*groups.values(), *links, dt=p.dt)
    return settler(net, p, {"E.h": p.drive, "I.h": p.drive}), lambda steady: steady["E"].r


def montbrio(p):
    cell = "dr/dt = 1/pi + 2*r*v \n dv/dt = v**2 + eta + 15*r + I - (pi*r)**2 \n I \n eta"
    cells, net = looped(p, cell)
    cells.eta, cells.v = p.eta, -2
    return runner(net, p, record=["P.r"], every=10 * p.dt), lambda rec: rec["P"].r


def depression(p):
    cell = "dr/dt = (-r + relu(I + drive)) / 10 \n I \n drive"
    line = "I_post = w * U * x * r_pre (summed) \n dx/dt = (1 - x) / 200 - 0.05 * U * x * r_pre"
    cells, net = looped(p, cell, line=line, params={"U": p.use}, name="S")
    cells.drive, net["S"].x = p.drive, 1
    return runner(net, p, record=["P.r"]), lambda rec: rec["P"].r


def grid_cells(p):
    cell = "dr/dt = (-r + relu(I + 1 + ey*vy + ex*vx)) / 10 \n I \n ey \n ex \n vy \n vx"
    ways = p.ways[p.way]
    columns = [np.roll(p.kernel, ways[at] + at, (0, 1)).ravel() for at in np.ndindex(p.way.shape)]
    cells, net = looped(p, cell, p.way.shape, w=np.stack(columns, 1))
    cells.r, cells.ey, cells.ex = p.start, ways[..., 0], ways[..., 1]
    vy, vx = (xr.DataArray(v, dims="time") for v in p.velocity.T)
    return runner(net, p, record=[], inputs={"P.vy": vy, "P.vx": vx}), final


def peak(rec):
    return rec["P"].rate.max("time")


def normalisation(p):
    cell = """
        dr/dt = (-r + drive / (1 + g)) / 20
        dg/dt = (-g + strength * rate) / 40
        rate = mean(r) (shared)
        drive
    """
    cells = rs.Population(p.units, cell, name="P", params={"strength": 1})
    cells.drive, net = p.drive, rs.Network(cells, dt=1, method="euler")
    inputs = {"P.strength": xr.DataArray(p.strength, coords={"setting": p.strength})}
    options = {"inputs": inputs, "record": ["P.rate"], "reduce": peak, "progress": False}
    return lambda: rs.sweep(net, p.steps, **options), lambda peaks: peaks


def bcm(p):
    source = rs.Population(p.inputs, "r", name="X")
    cells = rs.Population(p.units, "r = relu(I) \n dtheta/dt = (r**2 - theta) / 50 \n I", name="P")
    rule = SUM + "\n dw/dt = rate * r_pre * r_post * (r_post - theta_post)"
    link = rs.Synapses(source, cells, rule, w=p.w, params={"rate": p.rate}, name="S")
    inputs = {"X.r": xr.DataArray(p.patterns, dims=("time", "unit"))}
    net = rs.Network(source, cells, link, dt=1)
    return runner(net, p, record=[], inputs=inputs), lambda rec: rec["final/S"].w


def jansen_rit(p):
    cells, net = looped(p, JANSEN_RIT, method="heun", delay=p.delay * p.dt)
    cells.drive, p.folder = p.drive, tempfile.TemporaryDirectory()
    options = {"to": f"{p.folder.name}/run.nc", "overwrite": True}
    return runner(net, p, record=["P.v"], **options), lambda rec: rec["P"].v


def hopfield(p):
    _, net = looped(p, "du/dt = -u + I \n r = tanh(3 * u) \n I")
    return settler(net, p, {"P.u": p.probes}), lambda steady: steady["P"].u


def softplus(p):
    source, out = rs.Population(p.u.shape[2], "r", name="X"), rs.Population(4, "I", name="Y")
    cells = rs.Population(p.units, "dr/dt = 0.2 * (-r + softplus(I)) \n I", name="P")
    ends = (source, cells, p.w_in), (cells, cells, p.w), (cells, out, p.w_out)
    links = [rs.Synapses(pre, post, SUM, w=w) for pre, post, w in ends]
    inputs = {"X.r": xr.DataArray(p.u, dims=("trial", "time", "unit"))}
    net = rs.Network(source, cells, out, *links, dt=1)
    return runner(net, p, record=["Y.I"], inputs=inputs), lambda rec: rec["Y"].I


def lattice(p):
    cell = "dv/dt = v - v**3 / 3 - u + 0.5 + I \n du/dt = 0.08 * (v + 0.7 - 0.8 * u) \n I"
    wiring, line = rs.connect.by_distance(0.2, radius=1), "I_post = w * (v_pre - v_post) (summed)"
    cells, net = looped(p, cell, p.start.shape, line, "euler", w=wiring)
    cells.v = p.start
    return runner(net, p, record=[]), lambda rec: rec["final/P"].v


def adaptation(p):
    cell = "dx/dt = -x - a + I \n da/dt = 0.02 * (0.2 * x - a) \n r = tanh(x) \n I"
    cells, net = looped(p, cell, method="euler")
    cells.x = p.start
    return lambda: analyses.lyapunov_exponent(net, p.steps * p.dt), lambda found: found.exponent


if __name__ == "__main__":
    main({kind: globals()[kind] for kind in DATA}, DATA)
