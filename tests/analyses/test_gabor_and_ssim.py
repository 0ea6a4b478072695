import numpy as np
import pytest
from skimage.filters import gabor_kernel
from skimage.metrics import structural_similarity

import ratesim as rs
from ratesim.analyses import add_noise, fit_gabors, ssim

Y, X = np.mgrid[-4:5, -4:5]


def test_fits_recover_scikit_images_gabor_kernels():
    rng = np.random.default_rng(0)
    for _ in range(12):
        angle, frequency, phase = rng.uniform([-90, 0.15, 0], [90, 0.35, 6])
        # scikit-image's angle is that of the wave, clockwise as displayed.
        kernel = gabor_kernel(
            frequency, np.radians(90 - angle), sigma_x=1.5, sigma_y=2.2, offset=phase
        )
        atom = kernel.real * rng.normal(size=(3, 1, 1))
        fit = fit_gabors(atom[None]).isel(channel=0)
        assert abs((fit.orientation - angle + 90) % 180 - 90) < 0.1
        np.testing.assert_allclose(
            [fit.frequency, fit.width, fit.length], [frequency, 1.5, 2.2], 0.01
        )
        assert fit.r2 > 0.999
        assert fit.oriented


def test_a_line_that_rises_to_the_right_has_a_positive_angle():
    line = np.eye(9)[::-1] - np.eye(9, k=1)[::-1]
    assert fit_gabors([line]).orientation.item() == pytest.approx(45, abs=1)


def test_blobs_plaids_noise_and_blanks_are_not_oriented():
    blob = np.exp(-(X**2 + Y**2) / 8)
    noise = np.random.default_rng(0).normal(size=(9, 9))
    fits = fit_gabors([blob, blob * np.cos(2 * X) * np.cos(2 * Y), noise, 0 * blob, 1 + 0 * blob])
    assert not fits.oriented.any()
    assert fits.r2[0] > 0.99


def test_noise_has_the_stated_deviation_and_lowers_ssim():
    clean = np.random.default_rng(1).normal(size=(3, 2, 30, 40))
    noisy = add_noise(clean, [0, 1, 5])
    np.testing.assert_allclose((noisy.values - clean).std((1, 2, 3, 4)), [0, 1, 5], rtol=0.03)
    scores = ssim(clean, 0.01 * noisy)
    np.testing.assert_allclose(scores.sel(noise=0), 1)
    assert (scores.diff("noise") < 0).all()
    pair = [image / abs(image).max() for image in (clean[2], noisy.values[1, 2])]
    expected = structural_similarity(*pair, data_range=2, channel_axis=0)
    assert scores.sel(noise=1)[2] == pytest.approx(expected)


def test_ssim_copes_with_a_blank_image_and_refuses_other_sizes():
    image = np.random.default_rng(0).normal(size=(1, 1, 20, 20))
    assert abs(ssim(image, 0 * image)) < 0.05
    with pytest.raises(rs.RatesimError, match="differ in size"):
        ssim(image, image[..., :10])
