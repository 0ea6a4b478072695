"""Weights as a function of the units' coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ratesim.description.connection import Connection, Rule, Site, from_matrix, without_masked
from ratesim.description.subgroup import Subgroup
from ratesim.errors import RatesimError, suggest
from ratesim.units import magnitude_in, parse_unit, with_unit


@dataclass(frozen=True, eq=False)
class from_function(Rule):
    """Join every pair, with the weights ``f(post, pre)``. Masked results are absent.

    Each argument is a [post, pre] array of that side's coordinate: its labels, with their unit, or
    else the units' numbers. With several dimensions it has one array of plain numbers for each, as
    in ``y, x = post``. ``post.name`` and ``post["name"]`` give any coordinate, with its unit.
    """

    f: Callable[[Any, Any], Any]
    is_random = False

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise RatesimError(
                f"connect.from_function needs a function f(post, pre), not {self.f!r}."
            )

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        shape, what = (site.post.size, site.pre.size), f"The function of '{site.name}'"
        sides = _coordinates(site.post, 0, shape), _coordinates(site.pre, 1, shape)
        try:
            result = self.f(*sides)
        except (AttributeError, TypeError, ValueError) as error:
            raise RatesimError(
                f"{what} failed: {str(error).rstrip('.')}. It is called once, as f(post, pre), "
                "with arrays of all pairs."
            ) from error
        if np.shape(result) not in ((), shape):
            raise RatesimError(
                f"{what} must give one weight for each pair, in the shape {shape}, not "
                f"{np.shape(result)}."
            )
        return from_matrix(magnitude_in(without_masked(result), site.unit, what), site)


class Coordinates(np.ndarray):
    """An array that also gives each coordinate by name. What is computed from it is plain."""

    named: dict[str, Any]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        return getattr(self, key) if isinstance(key, str) else np.asarray(self)[key]

    def __getattr__(self, name: str) -> Any:
        named = self.__dict__.get("named", {})
        if name not in named:
            raise AttributeError(f"These units have no coordinate '{name}'. {suggest(name, named)}")
        return named[name]


def _coordinates(group: Subgroup, axis: int, shape: tuple[int, int]) -> Any:
    population, named = group.population, {}
    places = dict(
        zip(population.dims, np.unravel_index(group.indices, population.shape), strict=True)
    )
    for name, label in population.coords.items():
        values = np.expand_dims(label.values[places[str(label.dims[0])]], 1 - axis)
        named[name] = np.broadcast_to(values, shape)
        if "units" in label.attrs:
            named[name] = with_unit(named[name], parse_unit(label.attrs["units"]))
    own = [named[dim] for dim in population.dims]
    plain = [getattr(values, "magnitude", values) for values in own]
    is_numeric = all(values.dtype.kind in "fiub" for values in plain)
    array = plain[0] if len(own) == 1 else np.array(plain, None if is_numeric else object)
    coordinates = array.view(Coordinates)
    coordinates.named = named
    if len(own) == 1 and hasattr(own[0], "units"):
        return with_unit(coordinates, own[0].units)  # a quantity hands names on to its magnitude
    return coordinates
