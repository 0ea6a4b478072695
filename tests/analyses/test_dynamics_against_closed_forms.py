"""Fixed points, bifurcations and exponents of systems whose answers are known."""

import numpy as np
import pint
import pytest
from scipy import optimize
from support import system

import ratesim as rs
from ratesim import Hz, analyses, ms

LORENZ = "dx/dt = 10 * (y - x) \n dy/dt = x * (rho - z) - y \n dz/dt = x * y - 8 / 3 * z"
LOGISTIC = "x = a * prev(x) * (1 - prev(x))"
LINE = "I_post = w * r_pre (summed)"

pytestmark = pytest.mark.filterwarnings("ignore:At .* points, steps of dt")


def ei_pair(w_ee):
    cell = "dr/dt = (-r + relu(I + drive)) / tau : Hz \n I : Hz \n drive : Hz"
    E = rs.Population(1, cell, name="E", params={"tau": 20 * ms})
    I = rs.Population(1, cell, name="I", params={"tau": 0.005 * rs.second})
    E.drive = 10 * Hz
    weights = [(E, E, w_ee), (E, I, 2), (I, E, -2), (I, I, -1)]
    synapses = [rs.Synapses(a, b, "I_post = w * r_pre : Hz (summed)", w=w) for a, b, w in weights]
    return rs.Network(E, I, *synapses, dt=0.1 * ms)


def test_a_double_well_has_three_fixed_points():
    net = system("dx/dt = x - x**3 \n dy/dt = -2 * y")
    points = analyses.fixed_points(net)
    np.testing.assert_allclose(points["P.x"], [-1, 0, 1], atol=1e-10)
    np.testing.assert_allclose(points.growth_rate, [-2, 1, -2])
    assert list(points.kind) == ["stable node", "saddle", "stable node"]
    assert analyses.fixed_points(net, bounds={"P.x": (0.5, 3)}).sizes["point"] == 1


@pytest.mark.parametrize("lines", ["dx/dt = 1 + x**2", "dx/dt = 1e-12 * (1 + x**2)", "dx/dt = 1"])
def test_slow_motion_is_no_fixed_point(lines):
    assert analyses.fixed_points(system(lines), samples=8).sizes["point"] == 0


def test_jacobian_of_a_random_network():
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(150, 150)), rng.normal(size=150)
    cells = rs.Population(150, "dx/dt = -x + I \n r = tanh(x) \n I : 1", name="P")
    net = rs.Network(cells, rs.Synapses(cells, cells, LINE, w=w), dt=0.1)
    matrix = analyses.jacobian(net, {"P.x": x})
    np.testing.assert_allclose(matrix, w / np.cosh(x) ** 2 - np.eye(150), atol=1e-12)
    assert matrix.sel(of="P.x[140]", by="P.x[2]") == matrix[140, 2]


@pytest.mark.parametrize("w_ee", [0.5, 2.0])
def test_inhibition_stabilises_when_excitation_alone_runs_away(w_ee):
    result = analyses.inhibition_stabilization(ei_pair(w_ee))
    matrix = np.array([[w_ee - 1, -2], [2, -2]]) / [[20], [5]]
    assert result["E.r"] == pytest.approx(10 / (3 - w_ee))
    assert result.growth_rate == pytest.approx(np.linalg.eigvals(matrix).real.max())
    assert result.clamped_growth_rate == pytest.approx((w_ee - 1) / 20)
    assert result.inhibition_stabilized == (w_ee > 1)
    assert (result["E.r"].units, result.growth_rate.units) == ("Hz", "1/ms")


def test_inhibitory_units_within_one_population_are_found():
    cells = rs.Population(2, "dr/dt = -r + relu(I + 1) \n I : 1", name="P")
    net = rs.Network(cells, rs.Synapses(cells, cells, LINE, w=[[2, -2], [2, -1]]), dt=0.1)
    result = analyses.inhibition_stabilization(net)
    assert list(result.clamped) == [False, True]


def test_stability_takes_the_end_of_a_run_but_not_a_moving_state():
    net = ei_pair(2.0)
    assert analyses.stability(net, net.run(300 * ms, record=[], backend="numpy")).stable
    with pytest.raises(rs.RatesimError, match="not a fixed point"):
        analyses.stability(net, {"E.r": 3 * Hz})


@pytest.mark.parametrize("ends", [(-1, 1), (1, -1)])
def test_folds_of_the_cubic(ends):
    branch = analyses.fixed_point_branch(system("dx/dt = p + x - x**3", p=0), "P.p", *ends)
    fold = 2 / 3**1.5
    assert list(branch.bifurcation_kind) == ["fold", "fold"]
    np.testing.assert_allclose(branch.bifurcation_parameter, [-ends[0] * fold, ends[0] * fold])
    np.testing.assert_allclose(branch["P.x"] ** 3 - branch["P.x"], branch.parameter, atol=1e-10)
    np.testing.assert_allclose(branch.parameter[[0, -1]], ends)


def test_folds_at_the_kinks_of_a_threshold_linear_unit():
    net = system("dr/dt = -r + clip(3 * r + p, 0, 1)", p=0)
    branch = analyses.fixed_point_branch(net, "P.p", -3, 1)
    assert list(branch.bifurcation_kind) == ["fold", "fold"]
    np.testing.assert_allclose(branch.bifurcation_parameter, [0, -2], atol=1e-5)


def test_hopf_point_and_pitchfork_of_the_lorenz_system():
    net = system(LORENZ, rho=2)
    branch = analyses.fixed_point_branch(net, "P.rho", 2, 30, state=[1.6, 1.6, 1])
    assert list(branch.bifurcation_kind) == ["hopf"]
    assert branch.bifurcation_parameter.item() == pytest.approx(470 / 19)
    assert branch.bifurcation_frequency.item() == pytest.approx(np.sqrt(8 / 3 * (10 + 470 / 19)))
    origin = analyses.fixed_point_branch(net, "P.rho", 0, 2)
    assert list(origin.bifurcation_kind) == ["branch point"]
    assert origin.bifurcation_parameter.item() == pytest.approx(1)


def test_a_branch_along_a_time_constant_has_units():
    branch = analyses.fixed_point_branch(ei_pair(2.0), "I.tau", 5 * ms, 60 * ms)
    assert list(branch.bifurcation_kind) == ["hopf"]
    at = pint.Quantity(branch.bifurcation_parameter.item(), branch.parameter.units)
    assert at.to("ms").magnitude == pytest.approx(40)


def test_a_branch_that_runs_away_says_so():
    with pytest.warns(UserWarning, match="without bound"):
        branch = analyses.fixed_point_branch(system("dr/dt = (p - 1) * r + 1", p=0), "P.p", 0, 2)
    assert branch.parameter[-1] == pytest.approx(1, abs=1e-4)


def test_the_logistic_map():
    net = system(LOGISTIC, dt=1, initial={"x": 0.3}, a=4)
    np.testing.assert_allclose(analyses.fixed_points(net).eigenvalues[:, 0], [4, -2])
    branch = analyses.fixed_point_branch(net, "P.a", 1.5, 3.5)
    assert list(branch.bifurcation_kind) == ["period doubling"]
    assert branch.bifurcation_parameter.item() == pytest.approx(3)
    assert analyses.lyapunov_exponent(net, 2000).exponent == pytest.approx(np.log(2), abs=0.01)


def test_lyapunov_exponent_at_a_fixed_point_is_its_growth_rate():
    net = ei_pair(0.5)
    result = analyses.lyapunov_exponent(net, 20_000 * ms)
    assert result.exponent == pytest.approx(float(analyses.stability(net).run_growth_rate), 2e-3)
    result = analyses.lyapunov_exponent(net, 1000 * ms, rtol=1e-5)
    assert result.exponent == pytest.approx(float(analyses.stability(net).growth_rate), rel=1e-2)
    assert not result.step_matters


def test_lyapunov_exponent_of_the_lorenz_attractor():
    """Sprott gives 0.9056. The start is the unstable origin, whose own exponent is 11.8."""
    result = analyses.lyapunov_exponent(system(LORENZ, rho=28), 100, transient=30, rtol=1e-4)
    assert result.exponent == pytest.approx(0.9056, abs=0.1)


def test_phase_plane_of_fitzhugh_nagumo():
    net = system("dv/dt = v - v**3 / 3 - u + 0.5 \n du/dt = 0.08 * (v + 0.7 - 0.8 * u)")
    plane = analyses.phase_plane(net, {"P.u": (-1, 2), "P.v": (-2, 2)}, resolution=11)
    u, v = np.meshgrid(plane.x, plane.y)
    np.testing.assert_allclose(plane.dy, v - v**3 / 3 - u + 0.5, atol=1e-12)
    root = optimize.brentq(lambda v: v - v**3 / 3 - (v + 0.7) / 0.8 + 0.5, -2, 2)
    assert plane["P.v"].item() == pytest.approx(root)
    assert plane.kind.item() == "unstable focus"


def test_errors_name_the_cause():
    net = ei_pair(2.0)
    with pytest.raises(rs.RatesimError, match=r"Did you mean 'E\.r'"):
        analyses.jacobian(net, {"e.r": 1})
    with pytest.raises(rs.RatesimError, match="duration, like dt, is in ms"):
        analyses.lyapunov_exponent(net, 100)
    with pytest.raises(rs.RatesimError, match="depends on time"):
        analyses.fixed_points(system("dx/dt = sin(t) - x"))
    with pytest.raises(rs.RatesimError, match="diverges"):
        analyses.lyapunov_exponent(system("dx/dt = 1 + x**2"), 10)
    with pytest.raises(rs.RatesimError, match="inhibitory="):
        analyses.inhibition_stabilization(system("dx/dt = -x"))


def test_a_hopf_point_is_told_from_a_real_crossing_however_large_the_state():
    net = system("dx/dt = p * (x - 1e6) - y \n dy/dt = x - exp(15 * p)", p=0)
    branch = analyses.fixed_point_branch(net, "P.p", -0.1, 0.1, step=0.2)
    assert list(branch.bifurcation_kind) == ["hopf"]
    assert branch.bifurcation_frequency.item() == pytest.approx(1)
