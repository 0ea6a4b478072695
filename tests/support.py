"""Small helpers that several test files share."""

import sys

import numpy as np
import pytest
import xarray as xr

import ratesim as rs

CELL = "dr/dt = (-r + tanh(I + drive)) / tau \n I : 1 \n drive : 1"
CURRENT = "I_post = w * r_pre : 1 (summed)"

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and files")


def recurrent(n=5, *, w=None, cell=CELL, dt=0.1, method="euler", line=CURRENT, **synapse_options):
    """A seeded network of one population `P`, wired onto itself."""
    rng = np.random.default_rng(0)
    cells = rs.Population(n, cell, name="P", params={"tau": 1.0})
    cells.r, cells.drive = rng.uniform(-1, 1, n), rng.normal(size=n)
    w = rng.normal(size=(n, n)) / np.sqrt(n) if w is None else w
    synapses = rs.Synapses(cells, cells, line, w=w, **synapse_options)
    return rs.Network(cells, synapses, dt=dt, method=method)


def system(lines, dt=0.01, initial=None, size=1, method="euler", **params):
    """A network of one unwired population `P`."""
    cell = rs.Population(size, lines, name="P", params=params)
    for name, value in (initial or {}).items():
        cell.set(name, value)
    return rs.Network(cell, dt=dt, method=method)


def evaluate(equations, backend, size=1, dtype="float64", params=None, **values):
    """One step of a lone population, as a dataset without time."""
    cells = rs.Population(size, equations, name="P", params=params)
    for name, value in values.items():
        cells.set(name, value)
    return rs.Network(cells, dt=1).run(1, backend=backend, dtype=dtype)["P"].dataset.isel(time=0)


def sweep(name, values):
    return xr.DataArray(values, coords={name: values})


def assert_trees_close(actual, expected, tolerance=0.0):
    assert set(actual.groups) == set(expected.groups)
    for path, node in expected.subtree_with_keys:
        assert set(actual[path].data_vars) == set(node.data_vars)
        for name, array in node.data_vars.items():
            other = actual[path][name].transpose(*array.dims)
            np.testing.assert_allclose(
                other, array, rtol=tolerance, atol=tolerance, err_msg=f"{path}/{name}"
            )


def joined(first, second, name):
    return xr.concat([first[name].dataset, second[name].dataset], "time", data_vars="all")


def driven(cell, outputs="r", *, params=None, sign=None, w=1.0, dt=0.01, rule="", **options):
    """Each unit of `S`, at rate 1, sums into its own unit's J in `P`, which sends `outputs` on."""
    source = rs.Population(2, "r : 1", name="S", sign=sign)
    source.r = 1
    learned = options.pop("learned", ())
    cells = rs.Population(2, f"{cell} \n J : 1", name="P", params=params, trainable=learned)
    line = f"J_post = {options.pop('summand', 'w * r_pre')} (summed) \n {rule}"
    objects = [source, cells, rs.Synapses(source, cells, line, w=w * np.eye(2), **options)]
    if outputs:
        sink = rs.Population(1, "I : 1", name="Y")
        sent = " * ".join(f"{name}_pre" for name in outputs.split())
        objects += [sink, rs.Synapses(cells, sink, f"I_post = w * {sent} (summed)", w=1)]
    return rs.Network(*objects, dt=dt)
