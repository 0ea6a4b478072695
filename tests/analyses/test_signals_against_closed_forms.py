"""Spectra against known signals, and connectivity against NumPy's correlations."""

import numpy as np
import pytest
import torch
import xarray as xr

from ratesim import RatesimError, analyses, ms, second

TIME = xr.DataArray(2.0 * np.arange(4000), dims="time", attrs={"units": "ms"})
VALUES = np.random.default_rng(0).normal(size=(2, 4000, 4))
NOISE = xr.DataArray(
    VALUES, {"time": TIME, "region": list("abcd"), "trial": [7, 8]}, ("trial", "time", "region"),
    attrs={"units": "mV"},
)  # fmt: skip


def test_a_sine_and_white_noise():
    sine = (3 * np.sin(2 * np.pi * 0.04 * NOISE.time)).drop_attrs(deep=False)
    power = analyses.spectrum(sine, segment=1 * second)
    assert power.idxmax() == 40
    assert power.integrate("frequency") == pytest.approx(9 / 2)
    flat = analyses.spectrum(NOISE)
    assert flat.dims == ("trial", "frequency", "region")
    assert flat.frequency.attrs["units"] == "Hz"
    assert flat.mean() == pytest.approx(1 / 250, rel=0.03)
    assert analyses.spectrum(sine.drop_vars("time"), 500).idxmax() == pytest.approx(0.08)


def test_connectivity():
    matrix = analyses.functional_connectivity(NOISE)
    np.testing.assert_allclose(matrix.sel(trial=8), np.corrcoef(VALUES[1].T), atol=1e-14)
    assert list(matrix.pre) == list("abcd")
    xr.testing.assert_allclose(analyses.functional_connectivity(NOISE[1].T), matrix[1])
    assert analyses.functional_connectivity(0 * NOISE + 0.1).isnull().all()
    tensor = torch.tensor(VALUES[:, :9], requires_grad=True)
    assert torch.allclose(analyses.functional_connectivity(tensor)[0], torch.corrcoef(tensor[0].T))
    assert torch.autograd.gradcheck(analyses.functional_connectivity, tensor)


def test_connectivity_dynamics():
    found = analyses.fcd(NOISE, 2 * second, 1000 * ms)
    pairs = np.triu_indices(4, 1)
    patterns = [np.corrcoef(VALUES[0, k : k + 1000].T)[pairs] for k in range(0, 3001, 500)]
    np.testing.assert_allclose(found.sel(trial=7), np.corrcoef(patterns), atol=1e-12)
    assert list(found.window) == list(range(0, 6001, 1000))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: analyses.spectrum(VALUES), "labelled"),
        (lambda: analyses.spectrum(NOISE.isel(time=[0, 1, 5])), "even steps"),
        (lambda: analyses.fcd(NOISE, 9 * second, 1 * second), "must span"),
        (lambda: analyses.fcd(NOISE, 30, 5), "like the signal's time"),
        (lambda: analyses.functional_connectivity(NOISE.transpose(..., "time")), "dim="),
    ],
)
def test_bad_use_names_its_cause(call, cause):
    with pytest.raises(RatesimError, match=cause):
        call()
