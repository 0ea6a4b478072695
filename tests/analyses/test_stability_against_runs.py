"""A network at a coarse step is a map, and its stability and exponent are that map's."""

import numpy as np
import pytest
from support import recurrent, system

import ratesim as rs
from ratesim import analyses


@pytest.mark.parametrize(
    ("lines", "dt", "method"),
    [
        ("dx/dt = -x - 1.5 * tanh(x)", 1, "euler"),
        ("dx/dt = -x - 1.5 * tanh(x)", 1, "heun"),
        ("dx/dt = -x - 2 * tanh(x)", 1, "rk4"),
        ("dx/dt = -x - 3 * tanh(x)", 1, "exponential_euler"),
        ("dx/dt = -0.1 * x - y \n dy/dt = x - 0.1 * y", 0.5, "euler"),
    ],
)
def test_a_point_that_the_step_makes_unstable(lines, dt, method):
    net = system(lines, dt, {"x": 1e-12}, method=method)
    with pytest.warns(UserWarning, match="dt = "):
        point = analyses.stability(net, {"P.x": 0})
    states = net.run(12 * dt, backend="numpy")["P"].to_dataset().to_array()
    growth = np.diff(np.log(np.sqrt((states**2).sum("variable"))).values.ravel())[-1] / dt
    assert point.growth_rate == point.run_growth_rate == pytest.approx(growth)
    assert point.eigenvalues.real.max() < 0 < growth
    assert point.step_matters
    assert not point.stable


@pytest.mark.filterwarnings("error")
def test_a_fine_step_changes_nothing():
    point = analyses.stability(system("dx/dt = 1 - 2 * x"))
    assert point.growth_rate == -2
    assert point.multipliers.item() == pytest.approx(0.98)
    assert not point.step_matters


def test_the_branch_of_the_map():
    net = system("dx/dt = -x - p * tanh(x)", dt=0.5, p=0)
    with pytest.warns(UserWarning, match="stepped=True"):
        branch = analyses.fixed_point_branch(net, "P.p", 0, 4, step=0.2)
    assert branch.step_matters[branch.parameter > 3].all()
    branch = analyses.fixed_point_branch(net, "P.p", 0, 4, step=0.2, stepped=True)
    assert list(branch.bifurcation_kind) == ["period doubling"]
    assert branch.bifurcation_parameter.item() == pytest.approx(3)
    assert analyses.jacobian(net, inputs={"P.p": 2}, stepped=True).item() == -0.5


@pytest.mark.parametrize("size", [1, 1e-9])
def test_euler_steps_make_logistic_growth_chaotic(size):
    """At dt = 3 they are the logistic map with a = 4."""
    net = system("dx/dt = x * (1 - x / k)", 3, {"x": 0.3 * size}, k=size)
    assert analyses.lyapunov_exponent(net, 30_000).exponent == pytest.approx(np.log(2) / 3, 0.01)
    with pytest.warns(UserWarning, match="a run has 0.2"):
        equations = analyses.lyapunov_exponent(net, 300, rtol=1e-3)
    assert equations.exponent == pytest.approx(-1, 0.01)
    assert equations.step_matters


@pytest.mark.parametrize(
    "options",
    [
        {"dt": 0.9},
        {"method": "rk4"},
        {"line": "I_post = w * s (summed) \n ds/dt = r_pre - s"},
        {"cell": "dr/dt = -r + tanh(I + drive - mean(r)) + xi \n I : 1 \n drive : 1"},
        {"cell": "dr/dt = -r + relu(I + drive - u) \n u = prev(r) \n I : 1 \n drive : 1"},
    ],
)
def test_the_exponent_against_a_product_of_jacobians(options):
    net = recurrent(6, **options)
    field = net.vector_field().stepped()
    state, direction, logs = field.initial, np.ones_like(field.initial), []
    for _ in range(1200):
        state, direction = field(state), field.jacobian(state).numpy() @ direction
        logs.append(np.log(np.linalg.norm(direction)))
        direction /= np.linalg.norm(direction)
    result = analyses.lyapunov_exponent(net, 1000)
    assert result.exponent == pytest.approx(np.mean(logs[200:]) / net.dt, abs=0.02)


def test_growth_forgetting_and_divergence():
    growing = system("dx/dt = x", 0.5, {"x": 1})
    assert analyses.lyapunov_exponent(growing, 50).exponent == pytest.approx(2 * np.log(1.5))
    assert analyses.lyapunov_exponent(system("x = relu(prev(x) - 1)", 1), 20).exponent == -np.inf
    with pytest.raises(rs.RatesimError, match="diverges"):
        analyses.lyapunov_exponent(growing, 5000)
