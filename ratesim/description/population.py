"""Populations of units."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from ratesim.description.component import Component, check_object_name, refuse_arguments
from ratesim.description.layout import Layout
from ratesim.description.subgroup import Subgroup
from ratesim.equations.parser import parse_equations
from ratesim.equations.signs.cell import Cell
from ratesim.errors import RatesimError, line_error
from ratesim.units import Unit, split_unit, unit_label, unmasked

_DEFAULT_DIMS = {1: ("unit",), 2: ("y", "x"), 3: ("channel", "y", "x")}
_SIGNS = {"excitatory": 1, "inhibitory": -1}


class Population(Component):
    """Units that share one set of equations.

    Variables and entries of `params` are attributes: ``pop.tau = 10 * ms`` sets one, and
    ``pop.r = 0.1`` sets an initial value. ``pop[a:b]``, ``pop[[0, 3, 5]]`` and ``pop[mask]`` are
    subgroups.

    Parameters
    ----------
    shape
        The number of units, or the shape of a sheet or a stack of maps.
    equations
        Lines of the form ``dx/dt = ... : unit``, ``x = ... : unit`` or ``x : unit``.
    name
        An identifier, unique in the network.
    params
        The value of each other name in the equations: a number, or one per unit.
    sign
        Dale's law for the outgoing synapses: "excitatory", "inhibitory", or +-1 per unit.
    dims, coords
        Names and labels of the unit dimensions in recordings. The default dims are ``unit``,
        ``(y, x)`` or ``(channel, y, x)``, numbered from 0.
    trainable
        The parameters and initial values that training may change. A dict gives each its
        ``(low, high)`` bounds.

    Examples
    --------
    >>> import ratesim as rs
    >>> cells = rs.Population(3, "dr/dt = -r / tau", name="E", params={"tau": 10 * rs.ms})
    >>> cells.r = [0, 1, 2]
    >>> cells[1:].r
    array([1., 2.])
    """

    shape: tuple[int, ...]
    layout: Layout
    sign: Any

    def __init__(
        self,
        shape: int | Sequence[int],
        equations: str,
        *,
        name: str,
        params: Mapping[str, Any] | None = None,
        sign: Any = None,
        dims: str | Sequence[str] | None = None,
        coords: Mapping[str, Any] | None = None,
        trainable: Iterable[str] | Mapping[str, Any] = (),
        **unsupported: Any,
    ) -> None:
        self._define(name=check_object_name(name), equations=equations)
        refuse_arguments(name, unsupported)
        sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        if not sizes or not all(isinstance(n, Integral) and n > 0 for n in sizes):
            raise RatesimError(f"The shape of '{name}' must be positive integers, not {shape!r}.")
        self._define(shape=tuple(int(n) for n in sizes))
        self._define(layout=self._make_layout(dims, {} if coords is None else coords))
        self._define(sign=self._check_sign(sign))
        parsed = parse_equations(equations, name)
        for equation in parsed:
            if "summed" in equation.flags:
                raise line_error(name, equation.line, "A (summed) line belongs in Synapses.")
        self._declare(parsed, params)
        self._declare_trainable(trainable)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def dims(self) -> tuple[str, ...]:
        return self.layout.dims

    @property
    def coords(self) -> dict[str, xr.Variable]:
        return dict(self.layout.coords)

    def layout_of(self, name: str) -> Layout:
        return Layout() if name in self.shared else self.layout

    def unit_signs(self) -> np.ndarray | None:
        """Dale's law as +-1 for each unit, flat."""
        if self.sign is None:
            return None
        signs = _SIGNS[self.sign] if isinstance(self.sign, str) else self.sign
        return np.broadcast_to(signs, self.shape).ravel().astype(np.int8)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Subgroup:
        return Subgroup.whole(self)[key]

    def __repr__(self) -> str:
        return f"Population('{self.name}', shape={self.shape}, variables={list(self.declared)})"

    def _make_layout(self, dims: str | Sequence[str] | None, coords: Mapping[str, Any]) -> Layout:
        if not isinstance(coords, Mapping) or not isinstance(dims, Sequence | None):
            raise RatesimError(
                f"In '{self.name}', dims must be names, as in ('y', 'x'), and coords a dict, as in "
                "{'unit': labels}."
            )
        names = (dims,) if isinstance(dims, str) else dims or _DEFAULT_DIMS.get(len(self.shape), ())
        valid = {d for d in names if isinstance(d, str) and d.isidentifier()} - {"time", "trial"}
        if not len(names) == len(valid) == len(self.shape):
            raise RatesimError(
                f"'{self.name}' needs dims= with {len(self.shape)} different identifiers, other "
                f"than 'time' and 'trial', for its shape {self.shape}."
            )
        sizes, labels = dict(zip(names, self.shape, strict=True)), {}
        for key, given in coords.items():
            dim, given = given if _is_along_dim(given, sizes) else (key, given)
            if isinstance(given, xr.DataArray | xr.Variable) and given.ndim == 1:
                dim = dim if dim in sizes else given.dims[0]
            values, unit = split_unit(given)
            if dim not in sizes or np.shape(values) != (sizes[dim],) or not key.isidentifier():
                raise RatesimError(
                    f"coords['{key}'] of '{self.name}' must have one label for each entry of one "
                    f"of its dims {sizes}. Write (dim, labels) for labels with another name."
                )
            attrs = {} if unit is None else {"units": unit_label(unit)}
            labels[key] = xr.Variable(dim, np.array(values), attrs)
        return Layout(tuple(names), self.shape, labels)

    def _check_sign(self, sign: Any) -> Any:
        if sign is None or (isinstance(sign, str) and sign in _SIGNS):
            return sign
        what = f"sign of '{self.name}'"
        signs = np.array(unmasked(self._ordered(sign, what), what))
        if signs.shape not in ((), self.shape) or not np.isin(signs, (1, -1)).all():
            raise RatesimError(
                f"{what} must be 'excitatory', 'inhibitory', or +1 or -1 for each "
                f"unit, in the shape {self.shape}."
            )
        return signs.astype(np.int8)

    def _read_cell(self, time: Unit) -> Cell:
        return Cell.read(self.declared.values(), lambda n: self.unit_of(n, time), time, self.size)

    def _unset(self, name: str) -> np.ndarray:
        return np.zeros(self.layout_of(name).shape)

    def _ordered(self, value: Any, what: str) -> Any:
        return self.layout.fixed_value(value, what)

    def _fit(self, numbers: Any, what: str) -> Any:
        if scipy.sparse.issparse(numbers) or numbers.shape not in ((), self.shape):
            raise RatesimError(
                f"{what} takes a number or an array of shape {self.shape}, not {numbers.shape}."
            )
        return numbers


def _is_along_dim(given: Any, sizes: Mapping[str, int]) -> bool:
    is_pair = isinstance(given, tuple) and len(given) == 2
    return is_pair and isinstance(given[0], str) and given[0] in sizes and np.ndim(given[1]) == 1


def as_subgroup(group: Any, role: str) -> Subgroup:
    if isinstance(group, Population):
        return Subgroup.whole(group)
    if not isinstance(group, Subgroup):
        raise RatesimError(f"{role} must be a Population or a subgroup of one, not {group!r}.")
    return group
