"""A subgroup of any units acts as zeros outside its rows and columns of a full matrix do."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from engine.test_adjoint_against_autograd import assert_agree, both_ways
from support import CELL, CURRENT, assert_trees_close

import ratesim as rs
from ratesim import RatesimError

RECORD = ["P", "S", "S.exc_sent", "S.inh_sent"]
RNG = np.random.default_rng(0)
CHOICES = [
    (7, [5, 0, 3], [-1, 2]),
    (7, np.arange(7) % 3 == 0, slice(None, None, -1)),
    ((4, 3), [3, 1], RNG.random((4, 3)) < 0.5),
]


def pair(shape, pre, post, **options):
    """The network with subgroups, and that with the full matrix."""
    rng, numbers = np.random.default_rng(1), np.arange(np.prod(shape)).reshape(shape)
    columns, rows = numbers[pre].ravel(), numbers[post].ravel()
    cells = rs.Population(shape, CELL, name="P", params={"tau": 1.0})
    cells.r, cells.drive = rng.normal(size=(2, *cells.shape))
    w, full = rng.normal(size=(len(rows), len(columns))), np.zeros((cells.size, cells.size))
    full[np.ix_(rows, columns)] = w
    ends = (cells[pre], cells[post], w), (cells, cells, full)
    return [
        rs.Network(cells, rs.Synapses(a, b, CURRENT, w=w, name="S", **options), dt=0.1)
        for a, b, w in ends
    ]


@pytest.mark.parametrize("backend", ["numba", "numpy", "torch"])
@pytest.mark.parametrize("choice", CHOICES)
def test_runs_as_the_full_matrix(choice, backend):
    chosen, full = (net.lesion("P", [3]) for net in pair(*choice, delay=0.2))
    rec, expected = (
        chosen.run(1, record=RECORD, backend=backend),
        full.run(1, record=RECORD, backend="numpy"),
    )
    for name in "PS":
        xr.testing.assert_allclose(rec[name].dataset, expected[name].dataset, atol=1e-12)


def test_compiled_gradients():
    net = pair(*CHOICES[2], trainable=True)[0]
    assert_agree(*both_ways(net, 6, {"P.drive": RNG.normal(size=(3, 6, 4, 3))}, ["P.r"]))


@pytest.mark.parametrize("choice", CHOICES)
def test_files_keep_the_units_and_their_order(choice, tmp_path):
    net = pair(*choice)[0]
    net.save(tmp_path / "net.nc")
    loaded = rs.load(tmp_path / "net.nc")
    assert rs.storage.fingerprint(loaded) == rs.storage.fingerprint(net.copy())
    assert_trees_close(loaded.run(1, backend="numpy"), net.run(1, backend="numpy"))


def test_the_fingerprint_and_summary_tell_groups_apart():
    one, other = (pair(7, pre, [1, 2])[0] for pre in ([5, 0, 3], [0, 5, 3]))
    assert rs.storage.fingerprint(one) != rs.storage.fingerprint(other)
    assert "P[[5, 0, 3]] -> P[1:3]" in str(one)


def test_values_are_read_and_set_by_position_and_label():
    cells = rs.Population(4, "r", name="P", coords={"unit": list("abcd")})
    cells[[3, 0]].r = [1, 2]
    cells[pd.Series([True, False, False, True], list("cadb"))].r = pd.Series({"c": 4, "b": 3})
    np.testing.assert_array_equal(cells.r, [2, 3, 4, 1])
    np.testing.assert_array_equal(cells[[3, 0, 1]][1:].r, [2, 3])


def test_the_effect_is_judged_on_the_chosen_units():
    gain = np.array([1, -1, 1, -1])
    cells = rs.Population(4, "dr/dt = -r + tanh(g * I) \n I", name="P", params={"g": gain})
    effects = [rs.Synapses(cells, cells[gain == g], CURRENT, w=1).effect for g in (1, -1)]
    assert effects == [1, -1]


def test_no_unit_is_joined_to_itself():
    cells = rs.Population(6, CELL, name="P", params={"tau": 1.0})
    rule = rs.connect.all_to_all(self_connections=False)
    w = rs.Synapses(cells[[4, 1, 2]], cells[[2, 5, 4]], CURRENT, w=rule).w
    np.testing.assert_array_equal(w.toarray(), [[1, 1, 0], [1, 1, 1], [0, 1, 1]])


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ([0, 1, 1, 0], "more than once"),
        ([4], "only 4"),
        ([], "must hold some"),
        ([True, False], "mask of shape"),
        ([0.5], "list of them"),
        ((0, 1), "list of them"),
    ],
)
def test_bad_choices_name_the_cause(key, cause):
    with pytest.raises(RatesimError, match=cause):
        rs.Population(4, "r", name="P")[key]
