"""Angles as the analyses hold them: degrees, anticlockwise as an image is displayed."""

from typing import Any

import xarray as xr

from ratesim.units import ONE, magnitude_in, registry, split_unit, with_unit

DEGREES = {"units": "degree"}


def in_degrees(angles: Any, what: str) -> Any:
    """Plain numbers, with their labels if they had any. Numbers without a unit are degrees."""
    numbers, unit = split_unit(angles)
    if unit is not None and unit != ONE:
        numbers = magnitude_in(with_unit(numbers, unit), registry.degree, what)
    if isinstance(angles, xr.DataArray):
        return xr.DataArray(numbers, angles.coords, angles.dims)
    return numbers


def angles_of(labelled: xr.Dataset | xr.DataArray, name: str) -> xr.DataArray:
    """A variable or coordinate, in degrees."""
    return in_degrees(labelled[name], f"'{name}'")


def as_orientation(degrees: Any) -> Any:
    """From -90 to 90, since a line turned by 180 degrees is the same line."""
    return (degrees + 90) % 180 - 90
