import numpy as np
import pint
import pytest
import xarray as xr
from scipy.spatial.distance import pdist, squareform
from skimage.filters import gabor_kernel

import ratesim as rs
from ratesim import data


def between(a, b):
    return np.abs((np.asarray(a) - np.asarray(b) + 90) % 180 - 90)


@pytest.mark.parametrize("angle", [0, 25, -70])
def test_a_patch_is_scikit_images_gabor_kernel(angle):
    layout = data.flanked_target(12, 9, angle, 3, target=2, flankers=0)
    image = data.draw_patches(layout, (19, 30), wavelength=5, sigma=2)
    # Its angle lies across the stripes, and turns clockwise as displayed.
    kernel = gabor_kernel(1 / 5, np.radians(90 - angle), sigma_x=2, sigma_y=2, n_stds=4).real
    reach = len(kernel) // 2
    window = image[9 - reach : 10 + reach, 12 - reach : 13 + reach]
    np.testing.assert_allclose(window, 2 * kernel / kernel.max(), atol=1e-12)


def test_flankers_lie_where_the_words_say():
    line = data.flanked_target(10, 20, 90, 4, target=0.5)
    np.testing.assert_allclose([line.x, line.y], [[10, 10, 10], [20, 24, 16]])
    assert line.amplitude.values.tolist() == [0.5, 1, 1]
    beside = data.flanked_target(10, 20, 0, 4, bearing=pint.Quantity(np.pi / 2, "rad"), turn=30)
    np.testing.assert_allclose([beside.x, beside.y], [line.x, line.y])
    np.testing.assert_allclose(beside.orientation, [0, 30, 30])


def test_bent_flankers_are_tangent_to_one_circle():
    bend = xr.DataArray([10.0, 45, 80], dims="bend")
    layout = data.flanked_target(0, 0, 20, 7, bend=bend)
    radius = 7 / (2 * np.sin(np.radians(bend) / 2))
    dx, up = layout.x + radius * np.sin(np.radians(20)), -layout.y - radius * np.cos(np.radians(20))
    np.testing.assert_allclose(np.hypot(dx, up) / radius, 1)
    np.testing.assert_allclose(between(np.degrees(np.arctan2(up, dx)), layout.orientation), 90)


@pytest.mark.parametrize(
    ("seed", "bend", "jitter"), [(0, 0, 0), (1, 30, 0), (2, 75, 0), (3, 0, 20)]
)
def test_a_path_has_its_spacing_bend_and_jitter_and_the_control_the_same_parts(seed, bend, jitter):
    layouts = data.contour_path(
        (50, 80), 7, length=6, bend=bend, jitter=jitter, trials=4, seed=seed
    )
    assert layouts.on_path.sum() == 6
    for trial in range(4):
        both = layouts.isel(trial=trial).dropna("patch")
        shown, control = both.sel(path="present"), both.sel(path="absent")
        x, y, angle = shown.x.values, shown.y.values, shown.orientation.values
        assert 3 <= x.min() < x.max() <= 76
        assert 3 <= y.min() < y.max() <= 46
        dx, up = np.diff(x[:6]), -np.diff(y[:6])
        np.testing.assert_allclose(np.hypot(dx, up), 7)
        for ends in (angle[:5], angle[1:6]):
            off = between(ends, np.degrees(np.arctan2(up, dx)))
            np.testing.assert_allclose(off, bend / 2 + jitter, atol=1e-9)
        nearest = np.sort(squareform(pdist(np.c_[x, y])))[:, 1]
        assert nearest.min() >= 0.9 * 7
        assert abs(nearest[6:].mean() / 7 - 1) < 0.06
        np.testing.assert_array_equal([control.x, control.y], [x, y])
        np.testing.assert_array_equal(np.sort(control.orientation), np.sort(angle))
        assert (control.orientation != angle).sum() == 12


def test_a_trial_and_its_image_do_not_depend_on_the_others():
    few, many = (data.contour_path((40, 40), 6, trials=n, seed=5) for n in (1, 6))
    assert many.x.isnull().any()
    images = data.draw_patches(many, (40, 40), 4, 1.5)
    assert images.dims == ("path", "trial", "y", "x")
    np.testing.assert_allclose(images[:, :1], data.draw_patches(few, (40, 40), 4, 1.5), atol=1e-12)


LINE = data.flanked_target(8, 8, 0, 6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.contour_path((20, 20), 8), "leaves the image"),
        (lambda: data.contour_path((300, 300), 8, length=30, bend=170), "runs into itself"),
        (lambda: data.contour_path((14, 44), 8), "no room"),
        (lambda: data.contour_path((3, 64, 64), 8), "rows, columns"),
        (lambda: data.contour_path((64, 64), 8, bend=[0, 30]), "one finite angle"),
        (lambda: data.contour_path((64, 64), 8, length=2.5), "`length`"),
        (lambda: data.flanked_target(0, 0, 5 * rs.ms, 3), "no angle"),
        (lambda: data.flanked_target(0, 0, [0, 90], 3), "DataArray"),
        (lambda: data.flanked_target(0, 0, 0, -3), "`spacing`"),
        (lambda: data.draw_patches(LINE, (16, 12), 4, 1), "outside"),
        (lambda: data.draw_patches(LINE, (16, 16), 0, 1), "`wavelength`"),
        (lambda: data.draw_patches(LINE.drop_vars("y"), (16, 16), 4, 1), "layout"),
    ],
)
def test_bad_stimuli_are_refused(call, message):
    with pytest.raises(rs.RatesimError, match=message):
        call()
