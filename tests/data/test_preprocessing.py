import numpy as np
import pytest
from scipy.signal import convolve2d

import ratesim as rs
from ratesim.data import fade_border, has_black_bars, normalize_contrast, preprocess, whiten

IMAGES = np.random.default_rng(0).random((4, 3, 24, 31))


@pytest.mark.parametrize(("fy", "fx"), [(0, 0.25), (0.25, 0), (0.15, 0.2), (0.05, 0), (0.45, 0.4)])
def test_whitening_scales_a_grating_by_its_frequency_alone(fy, fx):
    y, x = np.indices((40, 60)) + 0.5
    grating = (np.cos(2 * np.pi * fy * y) * np.cos(2 * np.pi * fx * x))[None]
    f = np.hypot(fy, fx)
    np.testing.assert_allclose(whiten(grating + 3), grating * f * np.exp(-16 * f**4), atol=1e-12)


def test_contrast_normalisation_matches_plain_convolutions():
    y, x = np.mgrid[-4:5, -4:5]
    window = np.exp(-(x**2 + y**2) / 8)

    def blur(image):
        return convolve2d(image.mean(0), window / window.sum(), "same", "symm")

    centred = IMAGES[0] - blur(IMAGES[0])
    deviation = np.sqrt(blur(centred**2))
    expected = centred / np.maximum(deviation, deviation.mean())
    np.testing.assert_allclose(normalize_contrast(IMAGES)[0], expected, atol=1e-12)


def test_the_border_fades_to_zero():
    (mask,) = fade_border(np.ones((1, 5, 9)))
    assert mask[2, 4] == 1
    assert mask[1, 1] == pytest.approx((1 - 0.5**10) * (1 - 0.75**10))
    assert not mask[[0, -1]].any()
    assert not mask[:, [0, -1]].any()


def test_the_chain_ignores_exposure_rotation_and_the_other_images():
    expected = preprocess(IMAGES)
    np.testing.assert_allclose(preprocess(200 * IMAGES + 7), expected, atol=1e-5)
    np.testing.assert_allclose(preprocess(IMAGES[2]), expected[2], atol=1e-5)
    turned = preprocess(np.rot90(IMAGES, axes=(2, 3)))
    np.testing.assert_allclose(turned, np.rot90(expected, axes=(2, 3)), atol=1e-5)


def test_a_blank_image_stays_blank():
    assert not preprocess(np.full((3, 23, 31), 0.3)).any()


def test_black_bars_are_found_on_every_edge():
    barred = IMAGES.copy()
    barred[0, :, :3] = barred[1, :, -3:] = barred[2, ..., :3] = barred[3, ..., -3:] = 0.01
    assert has_black_bars(barred).all()
    assert not has_black_bars(IMAGES).any()


@pytest.mark.parametrize(
    ("images", "message"),
    [(np.ones((9, 9)), "axes"), (np.ones((9, 9, 3)), "colours last"), (IMAGES * np.nan, "NaN")],
)
def test_bad_images_are_refused(images, message):
    with pytest.raises(rs.RatesimError, match=message):
        preprocess(images)
