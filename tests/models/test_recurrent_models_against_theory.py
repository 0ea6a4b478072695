import numpy as np
import pytest
from scipy import optimize
from support import sweep

from ratesim import analyses, models, ms

TAU = 10  # ms


def test_below_gain_one_the_exponent_is_that_of_the_silent_state():
    net = models.random_tanh(200, gain=0.8)
    expected = -1 + 0.8 * np.linalg.eigvals(net["cells_to_cells"].w).real.max()
    exponent = analyses.lyapunov_exponent(net, 4000 * ms).exponent.item()
    assert exponent * TAU == pytest.approx(expected, abs=0.01)


def test_the_exponent_turns_positive_near_gain_one():
    # The transition is sharp only in the limit: with 1,000 units, some draws rest even at 1.5.
    below, above = (
        analyses.lyapunov_exponent(models.random_tanh(2000, gain), duration)
        for gain, duration in ((0.9, 500 * ms), (1.3, 1500 * ms))
    )
    assert below.high < 0 < above.exponent


def ring_theory(contrast, uniform=-8, tuned=8, depth=0.1):
    """The edge (in degrees) and the height of the bump A * relu(cos 2x - cos 2 edge)."""

    def amplitude(edge):
        return contrast * depth / (1 - tuned * (edge - np.sin(4 * edge) / 4) / np.pi)

    def mismatch(edge):
        mean = (np.sin(2 * edge) - 2 * edge * np.cos(2 * edge)) / np.pi
        return uniform * mean + np.cos(2 * edge) + (contrast * (1 - depth) - 1) / amplitude(edge)

    edge = optimize.brentq(mismatch, 0.05, np.pi / 2)
    return np.degrees(edge), amplitude(edge) * (1 - np.cos(2 * edge))


def tuning_curves(net, contrasts, **inputs):
    inputs = {"ring.contrast": sweep("contrast", contrasts), **inputs}
    return net.settle(inputs=inputs, tol=1e-8, max_steps=50_000)["ring"].r


def half_widths(curves):
    right = (curves / curves.max("orientation")).sel(orientation=slice(0, None))
    return np.array([np.interp(-0.5, -curve, right.orientation) for curve in right])


def test_the_rings_tuning_curves_are_the_analytic_ones():
    for curve in tuning_curves(models.ring(), [1.5, 3.0, 12.0]):
        edge, height = ring_theory(curve.contrast.item())
        bump = np.cos(2 * np.radians(curve.orientation)) - np.cos(2 * np.radians(edge))
        np.testing.assert_allclose(curve, height * bump.clip(0) / bump.max(), atol=2e-3 * height)


def test_tuning_width_depends_on_contrast_only_without_recurrence():
    contrasts = [1.5, 3.0, 6.0, 12.0]
    recurrent = half_widths(tuning_curves(models.ring(), contrasts))
    alone = half_widths(tuning_curves(models.ring(uniform=0, tuned=0, depth=0.5), contrasts))
    assert recurrent.max() / recurrent.min() < 1.05
    assert alone.max() / alone.min() > 1.5


def test_the_bump_follows_the_stimulus():
    curve = tuning_curves(models.ring(), [2.0], **{"ring.stimulus": -80.0})
    assert curve.idxmax("orientation").item() == -80
