"""The kinds of wiring in ratesim: `python wide_wirings_ratesim.py WORKLOAD`."""

from wide_ratesim import SUM, final, runner
from wide_wirings_workloads import DATA
from wide_workloads import main

import ratesim as rs


def population(p):
    cells = rs.Population(p.shape, "dr/dt = -r + relu(I + drive) \n I \n drive", name="P")
    cells.r, cells.drive = p.start, p.drive
    return cells


def looped(p, **options):
    cells = population(p)
    net = rs.Network(cells, rs.Synapses(cells, cells, SUM, **options), dt=p.dt, method="euler")
    return runner(net, p, record=[]), final


def mask(p):
    return looped(p, w=p.w, mask=p.mask)


def low_rank(p):
    return looped(p, w=rs.connect.low_rank(p.m, p.n))


def torus(p):
    options = {"padding_mode": "circular", "dilation": p.dilation, "groups": p.groups}
    return looped(p, w=rs.connect.conv2d(p.kernel, padding="same", **options))


def pooling(p):
    cells, (channels, height, width) = population(p), p.shape
    pools = rs.Population((channels, height // 2, width // 2), "dr/dt = -r + I / 2 \n I", name="Q")
    up = rs.Synapses(cells, pools, SUM, w=rs.connect.max_pool2d(2))
    down = rs.Synapses(pools, cells, SUM, w=up.T)
    return runner(rs.Network(cells, pools, up, down, dt=p.dt, method="euler"), p, record=[]), final


BUILDERS = {f.__name__: f for f in (mask, low_rank, pooling)}
BUILDERS |= dict.fromkeys(("torus", "dilated", "depthwise"), torus)

if __name__ == "__main__":
    main(BUILDERS, DATA)
