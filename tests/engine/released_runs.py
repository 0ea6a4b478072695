"""Calls whose meaning has changed since 0.1.0. Run by that version, it writes formats/v1/begun/.

That holds a file of each call's first steps, the first part of a sweep, and the whole results.
"""

from operator import itemgetter
from pathlib import Path

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim import data, ms

FOLDER = Path(__file__).with_name("formats") / "v1" / "begun"
LEAK = "dr/dt = (u - r) / (10*ms) \n u : 1"
ADAPTING = "dr/dt = (1 + u - a - r) / (10*ms) \n da/dt = (r - a) / (20*ms) \n u : 1"
LEVELS = xr.DataArray([1.0, 2.0], {"level": [1, 2]})


def network(cell, **options):
    return rs.Network(rs.Population(3, cell, name="P"), dt=1 * ms, **options)


def sinusoid():
    wave = data.sinusoid(40 * rs.Hz, 8 * ms, 1 * ms, LEVELS)
    pulse = data.pulse(1 * ms, 7 * ms)
    return network(f"{LEAK} \n v : 1"), {"inputs": {"P.u": wave, "P.v": pulse}}


def lesion():
    cell = "dr/dt = (u + i - r - mean(r) - max(r) - sum(2 * r) / 9) / (10*ms) \n u : 1"
    return network(cell).lesion("P", [2]), {"inputs": {"P.u": LEVELS}}


def loop():
    return network(ADAPTING), {"inputs": {"P.u": LEVELS}}


def noise():
    cell = "dr/dt = (u - r) / (10*ms) + (1 + r) * xi / sqrt(10*ms) \n u : 1"
    return network(cell), {"inputs": {"P.u": LEVELS * xr.DataArray([1, 2, 3], dims="unit")}}


def warmed(**options):
    net = network(f"{ADAPTING} \n idle : 1".replace("20*ms", "tau") + "\n tau : ms", **options)
    net["P"].tau = 20 * ms
    return net, {"inputs": {"P.u": LEVELS}, "start": net.run(2 * ms, record=[], backend="numpy")}


CALLS = {call.__name__: call for call in (sinusoid, lesion, loop, noise, warmed)}
SWEPT = ("sinusoid", "lesion", "warmed")


def run(call, steps, **more):
    net, options = call
    return net.run(steps * ms, record=["P.r"], backend="numpy", **options, **more)


def sweep(call, to):
    net, options = call
    shared = {"reduce": itemgetter("P/r"), "part_size": 1, "workers": 1, "backend": "numpy"}
    return rs.sweep(net, 14 * ms, to=to, **shared, **options)


if __name__ == "__main__":
    from contextlib import suppress
    from unittest.mock import patch

    FOLDER.mkdir()
    np.savez(FOLDER / "whole.npz", **{n: run(call(), 14)["P"].r for n, call in CALLS.items()})
    for name, call in CALLS.items():
        run(call(), 4, to=FOLDER / f"{name}.nc")
    for name in SWEPT:
        stop = patch("ratesim.sweeping.store.Store.finish", side_effect=KeyboardInterrupt)
        with stop, suppress(KeyboardInterrupt):
            sweep(CALLS[name](), FOLDER / f"{name}_sweep.nc")
        next(FOLDER.glob(f"{name}_sweep.nc.parts/*-1-2.nc")).unlink()
