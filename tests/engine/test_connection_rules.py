import tracemalloc

import numpy as np
import pytest
import scipy.stats
from support import CURRENT

import ratesim as rs
from ratesim import connect


def wired(rule, shape=200, other=None, seed=0, groups=lambda a, b: (a, b)):
    source = rs.Population(shape, "r \n I", name="A")
    target = source if other is None else rs.Population(other, "I", name="B")
    synapses = rs.Synapses(*groups(source, target), CURRENT, w=rule)
    rs.Network(*{source, target}, synapses, dt=1, seed=seed)
    return synapses.w if isinstance(synapses.w, np.ndarray) else synapses.w.toarray()


def test_fixed_probability_is_binomial_in_every_row_and_column():
    w = wired(connect.random(0.2, weight=3), 400, 500)
    assert set(np.unique(w)) == {0, 3}
    assert scipy.stats.binomtest(np.count_nonzero(w), w.size, 0.2).pvalue > 0.001
    for axis, count in enumerate(w.shape):
        degrees = np.count_nonzero(w, axis)
        assert degrees.var() == pytest.approx(count * 0.2 * 0.8, rel=0.25)
    assert not wired(connect.random(0)).any()
    assert wired(connect.random(1)).all()


@pytest.mark.parametrize("k", [0, 7, 150, 199])
def test_fixed_in_degree(k):
    w = wired(connect.fixed_in_degree(k, self_connections=False))
    assert (w.sum(1) == k).all()
    assert w.max() <= 1
    assert not w.diagonal().any()
    assert k == 0 or scipy.stats.chisquare(w.sum(0)).pvalue > 0.001


def test_self_connections_are_those_of_the_same_unit():
    rule = connect.all_to_all(self_connections=False)
    np.testing.assert_array_equal(wired(rule, 4), 1 - np.eye(4))
    np.testing.assert_array_equal(wired(rule, 4, 4), np.ones((4, 4)))
    np.testing.assert_array_equal(
        wired(rule, 4, groups=lambda a, b: (a[1:], b[:3])), 1 - np.eye(3, k=-1)
    )
    np.testing.assert_array_equal(wired(connect.one_to_one([1, 2, 3]), 3), np.diag([1, 2, 3]))


@pytest.mark.parametrize("shape", [(12,), (5, 7), (2, 4, 3)])
@pytest.mark.parametrize("periodic", [True, False])
def test_by_distance_on_rings_and_sheets(shape, periodic):
    places = np.indices(shape).reshape(len(shape), -1)[-2:].T
    offsets = np.abs(places[:, None] - places)
    offsets = np.minimum(offsets, shape[-2:] - offsets) if periodic else offsets
    distance = np.linalg.norm(offsets, axis=2)
    rule = connect.by_distance(lambda d: np.exp(-d), radius=2, periodic=periodic)
    np.testing.assert_allclose(wired(rule, shape), np.exp(-distance) * (distance <= 2))
    chance = wired(connect.by_distance(p=lambda d: 1.0 * (d > 1), periodic=periodic), shape)
    np.testing.assert_array_equal(chance, distance > 1)


def test_weights_follow_a_scipy_distribution():
    law = scipy.stats.lognorm(0.5, scale=0.1)
    w = wired(connect.random(0.1, law))
    assert scipy.stats.kstest(w[w != 0], law.cdf).pvalue > 0.001


def test_one_seed_fixes_all_wiring_whatever_else_is_in_the_network():
    cells = rs.Population(30, "r \n I", name="A")
    first, second = (
        rs.Synapses(cells, cells, CURRENT, w=connect.random(0.5, scipy.stats.norm()), name=n)
        for n in "XY"
    )
    one = rs.Network(cells, first, second, dt=1, seed=1)
    kept = one["X"].w.toarray()
    two = rs.Network(cells, first, dt=1, seed=2)
    assert not np.array_equal(two["X"].w.toarray(), kept)
    assert not np.array_equal(one["Y"].w.toarray(), kept)
    np.testing.assert_array_equal(one.run(1, seed=9)["final/X"].w, kept)
    again = rs.Synapses(cells, cells, CURRENT, w=connect.random(0.5, scipy.stats.norm()), name="X")
    rs.Network(again, cells, dt=1, seed=1)
    np.testing.assert_array_equal(again.w.toarray(), kept)


@pytest.mark.parametrize(
    "rule", [connect.random(1e-5), connect.fixed_in_degree(2), connect.by_distance(radius=1)]
)
def test_memory_follows_the_synapses_and_not_the_pairs(rule):
    cells = rs.Population(200_000, "r \n I", name="A")
    tracemalloc.start()
    network = rs.Network(cells, rs.Synapses(cells, cells, f"{CURRENT} \n dw/dt = 1", w=rule), dt=1)
    final = network.run(2, record=[], backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    assert final["final/A_to_A"].w.dims == ("synapse",)
    assert (network.with_state(final)["A_to_A"].w.data == 3).all()
