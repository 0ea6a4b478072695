"""Gratings, fits, maps and plots turn the same way, in whatever unit an angle is stated."""

import numpy as np
import pint
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import ndimage

import ratesim as rs
from ratesim import analyses, data

DEGREES = np.array([-45.0, 0, 30, 80])
ACTIVITY = np.random.default_rng(0).random((2, 4, 16, 16))
RADIANS = ("channel", np.radians(DEGREES), {"units": "radian"})


@pytest.mark.parametrize("angle", [20, 40, -65])
def test_a_grating_is_the_upright_one_turned_anticlockwise_and_its_fit_says_so(angle):
    upright = np.tile(np.cos(2 * np.pi * np.arange(-30, 31) / 8), (61, 1))
    picture = ndimage.rotate(upright, angle, reshape=False)[20:-20, 20:-20]
    grating = data.grating((21, 21), 8, orientation=pint.Quantity(angle, "degree"))
    np.testing.assert_allclose(grating, picture, atol=0.01)
    fit = analyses.fit_gabors(grating.T.expand_dims("atom")).isel(channel=0)
    assert fit.direction == pytest.approx(angle, abs=0.1)
    assert (fit.orientation - angle) % 180 == pytest.approx(90, abs=0.1)
    np.testing.assert_allclose(
        data.grating((21, 21), 8, orientation=fit.direction), picture, 0, 0.02
    )


def test_a_grating_at_a_right_angle_drifts_up():
    movie = data.grating((8, 2), 8, orientation=np.pi / 2, frequency=1 / 8, duration=2, dt=1)
    np.testing.assert_allclose(movie[1], np.roll(movie[0], -1, axis=0), atol=1e-12)


@pytest.mark.parametrize(
    "angles",
    [
        pint.Quantity(np.radians(DEGREES), "radian"),
        [pint.Quantity(angle / 360, "turn") for angle in DEGREES],
        xr.DataArray(pint.Quantity(np.radians(DEGREES), "radian"), dims="channel"),
        xr.Dataset({"angle": RADIANS}).angle,
        xr.Dataset(coords={"channel": RADIANS}).channel,
    ],
)
def test_orientations_may_state_their_unit(angles):
    for measure in (analyses.interaction_maps, lambda *a: analyses.around_peaks(ACTIVITY, *a)):
        xr.testing.assert_allclose(measure(ACTIVITY, angles), measure(ACTIVITY, DEGREES))


def test_a_unit_that_is_no_angle_is_refused():
    with pytest.raises(rs.RatesimError, match=r"orientations.*deg.*mV"):
        analyses.interaction_maps(ACTIVITY, DEGREES * rs.mV)


def in_radians(dataset):
    angles = {name: v for name, v in dataset.variables.items() if v.attrs.get("units") == "degree"}
    return dataset.assign(
        {name: (v.dims, np.radians(v.values), {"units": "rad"}) for name, v in angles.items()}
    )


def bars(field):
    ax = analyses.plot_association_field(field.sel(centre=2), ax=Figure().subplots())
    return np.append(ax.collections[0].get_segments(), ax.lines[0].get_xy2())


def test_maps_and_fields_may_be_relabelled_in_radians():
    maps = analyses.interaction_maps(ACTIVITY, DEGREES)
    field = analyses.association_field(maps)
    assert in_radians(field).centre_orientation[2] == pytest.approx(np.pi / 6)
    assert "units" not in field.magnitude.attrs
    np.testing.assert_allclose(
        analyses.association_field(in_radians(maps)).orientation, field.orientation
    )
    for measure in (
        bars,
        analyses.zones,
        lambda field: analyses.alignment(field).to_array(),
        lambda field: analyses.axis_profile(field.magnitude),
    ):
        np.testing.assert_allclose(measure(in_radians(field)), measure(field), atol=1e-9)
    np.testing.assert_allclose(bars(field)[-2:], [np.sqrt(3) / 2, -0.5])  # right and up
