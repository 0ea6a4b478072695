"""All the fixed points and no others, whatever the units, gates and kinks."""

import itertools

import numpy as np
import pint
import pytest
import torch
from scipy import optimize, sparse
from support import recurrent, system

import ratesim as rs
from ratesim import analyses, ms

pytestmark = [
    pytest.mark.filterwarnings("error::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore:At .* points, steps of dt"),
]
UP = optimize.brentq(lambda x: np.tanh(2 * x) - x, 0.5, 1, xtol=1e-15)


def assert_same_points(found, expected, tolerance=1e-7):
    found, expected = np.asarray(found), np.reshape(expected, (-1, np.shape(found)[1]))
    assert len(found) == len(expected)
    for point in expected:
        assert np.abs(found - point).max(1).min() < tolerance


@pytest.mark.parametrize("sizes", [[1, 1, 1], [1e-9, 1, 1e6], [1e-12] * 4])
def test_every_combination_of_switches(sizes):
    net = system("dx/dt = -x + s * tanh(2 * x / s)", size=len(sizes), s=np.array(sizes))
    points = analyses.fixed_points(net)
    assert_same_points(points.state / sizes, [*itertools.product([-UP, 0, UP], repeat=len(sizes))])
    assert points.stable.sum() == 2 ** len(sizes)


@pytest.mark.parametrize(
    "gate",
    [
        "sigmoid(6 * u)",
        "1 / (1 + exp(-30 * u))",
        "0.5 + 0.5 * tanh(5 * u)",
        "1 - exp(-u**2 - 0.1)",
        "u**20 / (1 + u**20)",
    ],
)
def test_a_closed_gate_is_no_fixed_point(gate):
    step = system(f"u = prev(h) \n z = {gate} \n h = z * u + (1 - z) * tanh(2 * u)", dt=1)
    flow = system(f"z = {gate} \n du/dt = (1 - z) * (tanh(2 * u) - u)")
    cancelling = system(f"z = {gate} \n du/dt = -u + z * u + (1 - z) * tanh(u / 2)")
    assert_same_points(analyses.fixed_points(cancelling).state, [0])
    assert_same_points(analyses.fixed_points(step).state, [-UP, 0, UP], 1e-5)
    assert_same_points(
        analyses.fixed_points(flow, bounds={"P.u": (-50, 50)}).state, [-UP, 0, UP], 1e-5
    )
    with pytest.raises(rs.RatesimError, match="not a fixed point"):
        analyses.stability(step, [20.0])


@pytest.mark.parametrize(
    ("rate", "roots", "kinds"),
    [
        ("1 - tanh(x)", [], ""),
        ("exp(-x)", [], ""),
        ("sigmoid(x) - sigmoid(x - 1)", [], ""),
        ("1e-12 + x**2", [], ""),
        ("sqrt(abs(x)) + 1", [], ""),
        ("log(x)", [1], "u"),
        ("x * exp(-x**2)", [0], "u"),
        ("x**2 - 2 * x + 1", [1], "m"),
        ("-x + tanh(x)", [0], "m"),
        ("sqrt(x) - x", [0, 1], "us"),
        ("-x + relu(2 * x)", [0], "u"),
        ("-x + relu(-2 * x)", [0], "s"),
        ("-x + sign(x)", [-1, 0, 1], "sus"),
        ("(x - 1000) * (x - 1001) * (1002 - x)", [1000, 1001, 1002], "sus"),
        ("-x + 16 * sigmoid(100 * (x - 8))", [0, 8, 16], "sus"),
    ],
)
def test_awkward_roots(rate, roots, kinds):
    points = analyses.fixed_points(system(f"dx/dt = {rate}"))
    np.testing.assert_allclose(points["P.x"], roots, atol=1e-6)
    assert "".join(kind[0] for kind in points.kind.values) == kinds


def test_a_continuum_is_kept_and_a_slow_drift_or_leak_along_it_is_seen():
    def points(extra):
        return analyses.fixed_points(system(f"dx/dt = y - x + {extra} \n dy/dt = x - y"))

    line = points("0")
    assert line.sizes["point"] > 20
    assert set(line.kind.values) == {"marginal"}
    np.testing.assert_allclose(line["P.x"], line["P.y"], atol=1e-10)
    assert points("1e-9").sizes["point"] == 0
    assert_same_points(points("1e-7 * (1 - x)").state, [1, 1])


def test_a_search_that_does_not_end_says_so():
    with pytest.warns(UserWarning, match="still finding"):
        analyses.fixed_points(system("dx/dt = sin(x)", size=60))
    points = analyses.fixed_points(system("dx/dt = sin(x)"), bounds={"P.x": (-10, 10)})
    assert_same_points(points.state, np.pi * np.arange(-3, 4))


@pytest.mark.parametrize("seed", range(8))
def test_threshold_linear_networks_against_every_set_of_active_units(seed):
    rng, n = np.random.default_rng(seed), 5
    w, size = -rng.uniform(0.5, 2, (n, n)) * (1 - np.eye(n)), 10.0 ** rng.integers(-10, 6)
    drive = rng.uniform(0.8, 1.2, n)
    expected, stable = [], 0
    for active in itertools.product([0, 1], repeat=n):
        matrix = np.diag(active) @ w - np.eye(n)
        r = np.linalg.solve(matrix, -drive * active)
        if np.array_equal(w @ r + drive > 0, active):
            expected.append(r)
            stable += np.linalg.eigvals(matrix).real.max() < 0
    cells = rs.Population(
        n, "dr/dt = -r + relu(I + b) \n I : 1", name="P", params={"b": drive * size}
    )
    net = rs.Network(cells, rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=w), dt=1e-3)
    points = analyses.fixed_points(net)
    assert_same_points(points.state / size, expected)
    assert points.stable.sum() == stable


@pytest.mark.parametrize(("a", "b"), [(1, 1), (1e-9, 1e3), (1e6, 1e-6)])
def test_competing_species_in_any_units(a, b):
    lines = "dx/dt = x * (1 - x / a - 2 * y / b) \n dy/dt = y * (1 - y / b - 2 * x / a)"
    points = analyses.fixed_points(system(lines, a=a, b=b))
    assert_same_points(points.state / [a, b], [0, 0, 0, 1, 1, 0, 1 / 3, 1 / 3])


def test_every_analysis_of_a_current_declared_in_amp():
    nA = pint.Unit("nA")
    lines = """dx/dt = (nA * tanh(2 * v / mV) - x + p) / (10*ms) : amp
               dv/dt = (x * Mohm - v) / ms : volt
               p : amp"""
    net = system(lines, dt=0.01 * ms)
    for bounds in (None, {"P.x": (-3 * nA, 3 * nA)}):
        points = analyses.fixed_points(net, bounds=bounds)
        assert_same_points(points.state / [1e-9, 1e-3], np.outer([-UP, 0, UP], [1, 1]))
    assert analyses.stability(net, [0.955e-9, 0.955e-3]).stable
    with pytest.raises(rs.RatesimError, match="not a fixed point"):
        analyses.stability(net, [0.5e-9, UP * 1e-3])
    branch = analyses.fixed_point_branch(net, "P.p", -1 * nA, 1 * nA, step=0.1)
    fold = 0.5**0.5 - np.arctanh(0.5**0.5) / 2
    assert list(branch.bifurcation_kind) == ["fold", "fold"]
    np.testing.assert_allclose(branch.bifurcation_parameter * 1e9, [fold, -fold])
    exponent = analyses.lyapunov_exponent(net, 500 * ms).exponent
    assert exponent == pytest.approx(points.run_growth_rate[0].item(), rel=1e-3)


def test_inhibition_stabilisation_in_a_tiny_unit():
    lines = """de/dt = -e + s * sigmoid((12 * e - 12 * h) / s)
               dh/dt = 5 * (-h + s * sigmoid(6 * e / s - 3))"""
    result = analyses.inhibition_stabilization(system(lines, s=1e-10), inhibitory="P.h")
    np.testing.assert_allclose(result.state, 0.5e-10)
    assert result.clamped_growth_rate == pytest.approx(2)
    assert result.inhibition_stabilized


def test_a_third_variable_is_at_rest_unless_it_is_held():
    net = system("dx/dt = -x + z \n dy/dt = -y + x \n dz/dt = (1 + y**2 / 5 - z) * 100", dt=0.001)
    ranges = {"P.x": (0, 2), "P.y": (0, 2)}
    plane = analyses.phase_plane(net, ranges, resolution=5)
    np.testing.assert_allclose(plane.dx, 1 + plane.y**2 / 5 - plane.x, atol=1e-10)
    assert plane["P.x"].item() == pytest.approx((5 - 5**0.5) / 2)
    held = analyses.phase_plane(net, ranges, state={"P.z": 3}, resolution=5)
    np.testing.assert_allclose(held.dx[0], 3 - held.x)
    for third in ("1", "z", "0 * z"):
        with pytest.raises(rs.RatesimError, match=r"P\.z.*state="):
            analyses.phase_plane(system(f"dx/dt = z \n dy/dt = x \n dz/dt = {third}"), ranges)


@pytest.mark.parametrize("method", ["euler", "rk4", "exponential_euler"])
@pytest.mark.parametrize(
    "wiring",
    [
        {},
        {"line": "I_post = w * sin(r_pre - r_post) (summed)", "effect": 1},
        {"line": "I_post = w * s (summed) \n ds/dt = r_pre - s"},
        {"w": sparse.csr_array(np.eye(4, k=1))},
    ],
    ids=["product", "pairwise", "filtered", "sparse"],
)
def test_batched_jacobians_against_autograd(method, wiring):
    cell = """dr/dt = (-r + tanh(I + drive) / (1 + m**2) - a * max(r)) / tau
              da/dt = mean(r) - a : 1 (shared)
              m = sum(r * drive) : 1 (shared)
              I : 1 \n drive : 1"""
    net = recurrent(4, cell=cell, method=method, **{"effect": 1, **wiring})
    net = net.lesion("P", [1])
    for field in (net.vector_field(), net.vector_field().stepped()):
        states = torch.tensor(np.random.default_rng(0).normal(size=(3, len(field.initial))))
        expected = [torch.autograd.functional.jacobian(field, state) for state in states]
        np.testing.assert_allclose(field.jacobian(states), torch.stack(expected), atol=1e-12)
