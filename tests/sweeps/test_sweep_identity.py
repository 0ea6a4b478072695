"""A reduction is known again by what it computes, wherever it is written."""

import os
import subprocess
import sys

import pytest

from ratesim.storage import fingerprint

SOURCE = """
import functools, numpy as np, xarray as xr
import ratesim as rs
WINDOW = slice(1, 5)
NAMES = {"E", "I", "PV"}
WEIGHTS = xr.DataArray(np.ones(3), coords={"unit": [0, 1, 2]})
KEPT = np.ma.array([1, 2], mask=[False, True])
LIMIT = 5 * rs.Hz
CELLS = rs.Population(2, "dr/dt = -r", name="E", params={"tau": 1 * rs.ms})

class Scale:
    offset = 0.25
    def __init__(self, factor):
        self.factor = factor
    def __call__(self, x):
        return self.factor * x + self.offset

scale = Scale(2)

@functools.cache
def depth(n):
    return depth(n - 1) + 1 if n else 0

def summary(rec, how, power=2):
    rates = [rec[name].r.sel(time=WINDOW) @ WEIGHTS for name in NAMES]
    return scale(how(rates) ** power) + depth(3) > LIMIT * CELLS.size * KEPT.sum()

reduce = functools.partial(summary, how=np.mean)
"""


def identity_of(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return fingerprint(namespace["reduce"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("slice(1, 5)", "slice(1, 6)"),
        ('"PV"', '"SST"'),
        ("np.ones", "np.zeros"),
        ("[0, 1, 2]", "[0, 2, 1]"),
        ("rs.Hz", "rs.mV"),
        ("rs.ms", "rs.second"),
        ("False, True", "True, False"),
        ("0.25", "0.5"),
        ("* x", "/ x"),
        ("Scale(2)", "Scale(3)"),
        ("+ 1 if", "+ 2 if"),
        ("Population(2", "Population(3"),
        ("power=2", "power=3"),
        (".r.sel", ".v.sel"),
        ("np.mean", "np.median"),
    ],
)
def test_whatever_it_reads_counts(old, new):
    assert identity_of(SOURCE.replace(old, new)) != identity_of(SOURCE)


def test_its_place_and_its_process_do_not():
    script = f"# moved down\nunrelated = 1\n{SOURCE}\nCELLS.r, depth(2), WEIGHTS.sel(unit=1)\n"
    script += "from ratesim.storage import fingerprint\nprint(fingerprint(reduce))"
    env = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert printed.strip() == identity_of(SOURCE)


def test_a_global_that_is_named_like_an_attribute_does_not():
    assert identity_of(f"{SOURCE}\nr, sel, factor, size = 1, 2, 3, 4") == identity_of(SOURCE)
