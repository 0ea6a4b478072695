import numpy as np
import pytest
import xarray as xr
from scipy import stats
from scipy.signal import fftconvolve

import ratesim as rs
from ratesim import analyses, data

# Channels at 0 and 90 degrees, and one that is not oriented. Their kernels are 7 pixels a side.
FITS = xr.Dataset(
    {"orientation": ("channel", [0, 90, 0.0]), "oriented": ("channel", [True, True, False])}
).assign(x0=("channel", [3.0] * 3), y0=("channel", [3.0] * 3))


def test_the_response_is_that_of_the_tuned_units_at_the_patch():
    activity = xr.DataArray(np.random.default_rng(0).random((3, 6, 9)), dims=("channel", "y", "x"))
    patches = data.flanked_target(11, 7, -80, 4, turn=90)
    found = analyses.patch_response(activity, FITS, patches.isel(patch=0), stride=2, radius=1)
    assert found == activity[1, 2, 4]
    found = analyses.patch_response(activity, FITS, patches, stride=2, radius=1)
    np.testing.assert_allclose(found, [activity[1, 2, 4], activity[0, 0, 4], activity[0, 4, 4]])


@pytest.mark.parametrize(
    ("bearing", "strength", "expected"), [(0, 0, 0), (0, 0.2, 0.4), (90, 0.2, 0)]
)
def test_facilitation_recovers_a_planted_colinear_gain(bearing, strength, expected):
    """Linear filters, whose gain rises with the drive 12 pixels away along their own axis."""
    one = data.flanked_target(3, 3, FITS.orientation, 1, flankers=0)
    kernels = data.draw_patches(one, (7, 7), 4, 1.2).values
    kernels /= np.sum(kernels**2, axis=(1, 2), keepdims=True)

    def respond(target, flankers):
        layout = data.flanked_target(
            18, 18, 0, 12, bearing=bearing, target=target, flankers=flankers
        )
        image = data.draw_patches(layout, (37, 37), 4, 1.2).values
        drive = np.array([fftconvolve(image, kernel, "valid") for kernel in kernels])
        drive[0] *= 1 + strength * (np.roll(drive[0], 12, 1) + np.roll(drive[0], -12, 1))
        activity = xr.DataArray(drive, dims=("channel", "y", "x"))
        return analyses.patch_response(activity, FITS, layout.isel(patch=0), radius=0.5)

    found = analyses.facilitation(respond(0.3, 1), respond(0.3, 0), respond(0, 1))
    assert found == pytest.approx(expected, abs=1e-9)


def test_what_the_flankers_evoke_alone_is_no_facilitation():
    assert analyses.facilitation(xr.DataArray(5.0), xr.DataArray(2.0), xr.DataArray(3.0)) == 0


def test_an_association_field_detects_a_path_until_it_is_jittered_and_a_lesion_does_not():
    def detect(strength, **options):
        layout = data.contour_path((40, 40), 6, trials=40, **options)
        other = layout.drop_vars("on_path").rename(patch="other")
        dx, up = other.x - layout.x, layout.y - other.y
        axis = np.arctan2(up, dx)
        a, b = (np.cos(np.radians(one.orientation) - axis) ** 8 for one in (layout, other))
        links = (a * b).where((np.hypot(dx, up) < 7) & (dx != 0)).sum("other")
        # Some orientations respond more, which the control has to cancel.
        total = (np.cos(np.radians(layout.orientation)) + strength * links).sum("patch").round(9)
        return analyses.detectability(total.sel(path="present"), total.sel(path="absent"))

    straight, jittered, lesioned = detect(1), detect(1, jitter=45), detect(0)
    assert straight.correct > 0.95
    assert straight.low > 1 > 0 > jittered.low
    assert (lesioned.correct, lesioned.d_prime) == (0.5, 0)


@pytest.mark.parametrize("true", [0, 1.5])
def test_d_prime_and_its_interval_on_gaussian_differences(true):
    noise = np.random.default_rng(0).standard_normal((200, 12))
    present = xr.DataArray(7 + 3 * (true + noise), dims=("run", "trial"))
    found = analyses.detectability(present, 0 * present + 7, confidence=0.8)
    assert ((found.low < true) & (true < found.high)).mean() == pytest.approx(0.8, abs=0.08)
    assert found.correct.mean() == pytest.approx(stats.norm.cdf(true), abs=0.03)
    test = stats.ttest_1samp(present, 7, axis=1)
    np.testing.assert_allclose(found.d_prime, test.statistic / 12**0.5)
    np.testing.assert_array_equal(found.low * found.high > 0, test.pvalue < 0.2)


MAPS = xr.DataArray(np.ones((3, 4, 4)), dims=("channel", "y", "x"))
PATCH = data.flanked_target(40, 4, 0, 1).isel(patch=0)
ROW = xr.DataArray([0.0, 1], {"trial": [0, 1]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analyses.patch_response(MAPS, FITS, PATCH), "near no receptive field"),
        (lambda: analyses.patch_response(MAPS[:2], FITS, PATCH), "2 channels"),
        (lambda: analyses.patch_response(MAPS.values, FITS, PATCH), "labelled"),
        (lambda: analyses.patch_response(MAPS, FITS.orientation, PATCH), "`fits`"),
        (lambda: analyses.facilitation(ROW, ROW), "no positive response"),
        (lambda: analyses.detectability(ROW, ROW[::-1]), "labels"),
        (lambda: analyses.detectability(ROW[:1], ROW[:1]), "2 pairs"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(rs.RatesimError, match=message):
        call()
