"""Minima of the speed, against closed forms and SciPy's minimiser."""

import numpy as np
import pytest
import torch
from scipy import optimize
from support import recurrent, system

import ratesim as rs
from ratesim import analyses, ms


@pytest.mark.parametrize("size", [1, 1e-9])
def test_the_ghost_of_a_fold(size):
    lines = "dx/dt = s * (0.01 + (x / s - 2)**2) \n dy/dt = x - y"
    starts = size * np.random.default_rng(0).uniform(0, 4, (20, 2))
    points = analyses.slow_points(system(lines, s=size), starts)
    np.testing.assert_allclose(points.state / size, [[2, 2]], atol=1e-5)
    assert points.speed.item() == pytest.approx(0.01 * size)
    assert not points.fixed.item()
    assert points.kind.item() == "marginal"


def test_a_fixed_point_and_a_ghost_but_not_the_maximum_between():
    top = 3**-0.5
    net = system("dx/dt = (p + x - x**3) / (10*ms)", 0.1 * ms, p=0)
    points = analyses.slow_points(net, [[-1.0], [top], [2.0]], inputs={"P.p": 0.5})
    root = optimize.brentq(lambda x: 0.5 + x - x**3, 1, 2)
    np.testing.assert_allclose(points["P.x"], [root, -top], atol=1e-6)
    np.testing.assert_allclose(points.speed, [0, (0.5 - top + top**3) / 10], atol=1e-12)
    assert (list(points.fixed), list(points.stable)) == ([True, False], [True, False])
    assert points.speed.units == "1/ms"


def test_a_minimum_on_a_crease():
    net = system("dx/dt = 0.1 + abs(x - y) \n dy/dt = 1 - x - y")
    points = analyses.slow_points(net, np.random.default_rng(0).normal(size=(20, 2)))
    np.testing.assert_allclose(points.state, [[0.5, 0.5]], atol=1e-4)


def test_a_closing_gate_holds_no_minimum():
    net = system("z = sigmoid(6 * prev(h)) \n h = z * prev(h) + (1 - z) * tanh(prev(h) / 2)", 1)
    points = analyses.slow_points(net, np.linspace(-2, 10, 40))
    np.testing.assert_allclose(points["P.h"], [0], atol=1e-9)


def test_scipy_finds_nothing_slower_nearby():
    w = 3 * np.random.default_rng(1).normal(size=(12, 12)) / 12**0.5
    net = recurrent(12, w=w, dt=0.01)
    points = analyses.slow_points(net, np.random.default_rng(0).uniform(-1, 1, (40, 12)))
    assert not points.fixed.all()

    def speed(r):
        return np.linalg.norm(np.tanh(w @ r + net["P"].drive) - r)

    for state, found in zip(points.state.values, points.speed.values, strict=True):
        assert found == pytest.approx(speed(state), abs=1e-12)
        assert optimize.minimize(lambda r: speed(r) ** 2, state + 1e-4).fun > found**2 - 1e-9


@pytest.mark.filterwarnings("ignore:At .* points, steps of dt")
def test_states_come_in_any_form():
    cells = rs.Population((2, 3), "dx/dt = -x + r \n r = tanh(2 * x)", name="P")
    signs = np.array([[1, -1, 1], [1, 1, -1]])
    cells.x = 0.8 * signs
    net = rs.Network(cells, dt=0.1)
    rec, outputs = net.run(0.5, trials=2, backend="numpy"), net.to_torch()(5)
    x = rec["P"].x_
    forms = [rec, rec.isel(time=slice(2)), rec["P"], rec["P"].to_dataset(), rec["final"], x, x.T]
    forms += [net.run(1, record=[], backend="numpy"), x.values, x.values.reshape(-1, 6), [rec, x]]
    forms += [outputs, outputs["P.x"], torch.tensor(x.values, requires_grad=True), x.rename(None)]
    for states in [*forms, analyses.slow_points(net, rec)]:
        np.testing.assert_allclose(
            analyses.slow_points(net, states).state, [0.957504 * signs.ravel()], 1e-6
        )
    for wrong in (rec["P"].r, net.run(1, record=["P.r"], backend="numpy")):
        with pytest.raises(rs.RatesimError, match=r"lack 'P\.x'"):
            analyses.slow_points(net, wrong)
    with pytest.raises(rs.RatesimError, match="must end in the 6 values"):
        analyses.slow_points(net, np.zeros((6, 5)))
