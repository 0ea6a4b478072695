import zipfile

import numpy as np
import pytest
import xarray as xr
from scipy import optimize

import ratesim as rs
from ratesim import Hz, data, models, ms, second

TAU, OMEGA = 20.0, 2 * np.pi / 100  # ms, and rad/ms


@pytest.mark.parametrize(("delay", "sign"), [(10.0, 1), (20.0, 1), (45.0, -1)])
def test_two_regions_lock_at_the_analytic_frequency(delay, sign):
    """In phase (sign 1) or in antiphase, the frequency W solves W = w - sign K sin(W delay)."""
    net = models.hopf_connectome(
        [[0, 1], [1, 0]], delay * ms, a=1.0, coupling=0.3, noise=0, dt=0.02 * ms
    )
    net["regions"].x, net["regions"].y = [1, 0], [0, 1]
    late = net.run(4 * second, every=1 * ms)["regions"].sel(time=slice(3000, None))
    z = (late.x + 1j * late.y).values
    expected = optimize.brentq(lambda f: OMEGA - sign * 0.3 / TAU * np.sin(f * delay) - f, 0, 1)
    assert abs(expected / OMEGA - 1) > 0.03
    np.testing.assert_allclose(np.angle(z[1:] / z[:-1]), expected, rtol=3e-4)
    np.testing.assert_allclose(z[:, 0], sign * z[:, 1], atol=1e-4)


def linear_theory(weights, delays, a, coupling):
    """The correlations of small fluctuations, from the integral of their cross-spectrum."""
    w = coupling * weights / weights.sum(axis=1).mean()
    f = np.linspace(-3, 3, 12_001)[:, None, None]
    own = np.eye(len(w)) * (1j * (f - OMEGA) * TAU - a + w.sum(axis=1))
    response = np.linalg.inv(own - w * np.exp(-1j * f * delays))
    covariance = (response @ response.conj().transpose(0, 2, 1)).sum(axis=0).real
    return covariance / np.sqrt(np.outer(np.diag(covariance), np.diag(covariance)))


def test_functional_connectivity_from_a_file_is_that_of_linear_theory(tmp_path):
    weights = np.array([[0, 3, 0, 0], [2, 0, 0, 0.5], [0, 0, 0, 2], [1, 0, 3, 0]])
    lengths = np.array([[0, 10, 0, 0], [10, 0, 0, 60], [0, 0, 0, 225], [40, 0, 225, 0]])
    with zipfile.ZipFile(tmp_path / "brain.zip", "w") as archive:
        for name, matrix in {"weights": weights + np.eye(4), "tract_lengths": lengths}.items():
            with archive.open(f"{name}.txt", "w") as file:
                np.savetxt(file, matrix)
        archive.writestr("centres.txt", "V1 0 0 0\nV2 1 0 0\nM1 0 1 0\nA1 0 0 1\n")
    brain = data.read_connectome(tmp_path / "brain.zip")
    delays = data.conduction_delays(brain.lengths, speed=5)
    net = models.hopf_connectome(brain.weights, delays, a=-0.3, noise=0.002)
    x = net.run(300 * second, record=["regions.x"], every=10 * ms)["regions"].x
    assert list(x.region.values) == ["V1", "V2", "M1", "A1"]
    expected = linear_theory(weights, lengths / 5, a=-0.3, coupling=1)
    assert expected[0, 1] > 0.5
    assert expected[2, 3] < -0.1  # half a period apart
    np.testing.assert_allclose(np.corrcoef(x.T), expected, atol=0.04)


def test_a_lone_region_has_the_stated_amplitude_and_frequency():
    net = models.hopf_connectome([[0]], a=0.25, frequency=4 * Hz, noise=0)
    late = net.run(2 * second)["regions"].sel(time=slice(1500, None), region=0)
    z = (late.x + 1j * late.y).values
    np.testing.assert_allclose(abs(z), 0.5, rtol=1e-4)
    np.testing.assert_allclose(np.angle(z[1:] / z[:-1]) / (2 * np.pi * 0.5e-3), 4, rtol=1e-4)


def test_labelled_weights_are_matched_by_name():
    weights = xr.DataArray([[0, 1], [3, 0]], coords={"post": ["a", "b"], "pre": ["a", "b"]})
    for given in (weights, weights.T, weights.sel(pre=["b", "a"])):
        w = models.hopf_connectome(given)["tracts_x"].w.toarray()
        np.testing.assert_array_equal(w, [[0, 0.5], [1.5, 0]])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones((2, 3)), "square"),
        ([[0, np.nan], [1, 0]], "NaN"),
        (xr.Dataset(), "brain.weights"),
        ("brain.zip", "read_connectome"),
        (xr.DataArray(np.eye(2), coords={"post": ["a", "b"], "pre": ["a", "c"]}), "same regions"),
    ],
)
def test_bad_weights_are_explained(weights, message):
    with pytest.raises(rs.RatesimError, match=message):
        models.hopf_connectome(weights)
