"""A network's vector field on NumPy arrays, with derivatives by autograd and labelled states."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pint
import xarray as xr

from ratesim.analyses.dynamics.scales import Scales, find_scales
from ratesim.equations.expression import names
from ratesim.equations.parser import parse_equations
from ratesim.errors import RatesimError, line_error, suggest
from ratesim.units import ONE, magnitude_in, parse_unit, unit_label, unmasked

if TYPE_CHECKING:
    from ratesim import Network

JACOBIAN_ENTRIES_AT_ONCE = 2**19  # these stay in the cache


class Dynamics:
    """The noise-free dynamics of a network under constant inputs.

    States are (..., size). With `parameter`, `at` gives the system at one value of it.
    """

    def __init__(
        self,
        net: Network,
        inputs: Mapping[str, Any] | None,
        ignore_delays: bool,
        parameter: str | None = None,
    ) -> None:
        _require_autonomous(net)
        self.net, self.inputs, self.parameter = net, inputs, parameter
        self.field = net.vector_field(
            inputs=inputs,
            parameters=[parameter] if parameter else [],
            ignore_delays=ignore_delays,
        )
        self._values: dict[str, float] = {}
        self._fields: dict[str, Any] = {}
        self.variables: dict[str, slice] = self.field.variables
        self.initial = np.array(self.field.initial, float)
        self.discrete = bool(self.field.discrete)
        self.size = len(self.initial)
        self.dt = net.clock.dt
        self.time_unit = "" if net.clock.unit == ONE else unit_label(net.clock.unit)
        self.components = [""] * self.size
        for name, place in self.variables.items():
            count = place.stop - place.start
            self.components[place] = [f"{name}[{k}]" for k in range(count)] if count > 1 else [name]

    def at(self, value: float) -> Dynamics:
        """The system at this value of its parameter."""
        assert self.parameter
        twin = copy.copy(self)
        twin._values = {self.parameter: float(value)}
        return twin

    def stepped(self) -> Dynamics:
        """The map that `run` iterates."""
        return self if self.discrete else self._variant("stepped")

    def unsaturated(self) -> Dynamics:
        """The system with no smooth gate quite closed."""
        return self._variant("unsaturated")

    @cached_property
    def scales(self) -> Scales:
        """How large each component is, whatever unit it was declared in."""
        return find_scales(self)

    def reach(self, states: np.ndarray) -> np.ndarray:
        """What an error in each component is measured against."""
        return self.scales.size + np.abs(states)

    def by_variable(self, sizes: np.ndarray) -> np.ndarray:
        """For each component, the largest among the units of its variable."""
        parts = [np.full(len(sizes[p]), sizes[p].max()) for p in self.variables.values()]
        return np.concatenate(parts)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        """The derivative, or for a discrete model the next state."""
        import torch

        rows, limit = states.reshape(-1, self.size), self.field.batch_limit
        result = np.empty(rows.shape)
        with torch.no_grad():
            for first in range(0, len(rows), limit):
                part = slice(first, first + limit)
                result[part] = self.field(rows[part], self._values).numpy()
        return result.reshape(states.shape)

    def jacobian(self, states: np.ndarray) -> np.ndarray:
        """The derivative of a call with respect to the state."""
        return self.field.jacobian(states, self._values).numpy()

    def sensitivity(self, state: np.ndarray) -> np.ndarray:
        """The derivative of a call with respect to the parameter."""
        import torch

        ((key, value),) = self._values.items()
        at = torch.tensor(value, dtype=torch.float64)
        return torch.autograd.functional.jvp(lambda p: self.field(state, {key: p}), at)[1].numpy()

    def motion(self, states: np.ndarray) -> np.ndarray:
        """What is zero at a fixed point: the derivative, or the change in one step."""
        return self(states) - states if self.discrete else self(states)

    def motion_jacobian(self, states: np.ndarray) -> np.ndarray:
        """The Jacobian of `motion`."""
        matrix = self.jacobian(states)
        np.einsum("...ii->...i", matrix)[...] -= self.discrete
        return matrix

    def motion_along(self, states: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`motion`, and its derivative along a step from each state."""
        import torch

        rows, along = (
            torch.tensor(array).reshape(-1, self.size).split(self.field.batch_limit)
            for array in (states, steps)
        )
        field = partial(self.field, values=self._values)
        parts = [
            torch.autograd.functional.jvp(field, *pair) for pair in zip(rows, along, strict=True)
        ]
        value, slope = (
            torch.cat(side).numpy().reshape(states.shape) for side in zip(*parts, strict=True)
        )
        return (value - states, slope - steps) if self.discrete else (value, slope)

    def pieces(self, count: int) -> list[slice]:
        """Parts of a batch whose Jacobians are best taken together."""
        length = 1 + JACOBIAN_ENTRIES_AT_ONCE // self.size**2
        return [slice(first, first + length) for first in range(0, count, length)]

    def rates(self, eigenvalues: np.ndarray) -> np.ndarray:
        """Eigenvalues as exponents: the real part is growth, the imaginary an angular frequency."""
        values = np.asarray(eigenvalues, complex)
        if not self.discrete:
            return values
        with np.errstate(divide="ignore"):
            return np.log(np.abs(values)) / self.dt + 1j * np.angle(values) / self.dt

    @property
    def rate_attrs(self) -> dict[str, str]:
        """Attributes of something measured per unit of time."""
        return {"units": f"1/{self.time_unit}" if self.time_unit else "1"}

    def unit_attrs(self, key: str) -> dict[str, str]:
        """Attributes with the unit of a variable or parameter such as "E.r"."""
        owner, _, name = key.partition("[")[0].partition(".")
        name = name.removeprefix("prev(").removesuffix(")")
        return {"units": unit_label(self.net[owner].units.get(name, ONE))}

    def number(self, key: str, value: Any) -> np.ndarray:
        """A value of `key` in its declared unit, which plain numbers are taken to be in."""
        layout = getattr(self.net[key.partition(".")[0]], "layout", None)
        if layout and "[" not in key:
            value = layout.labelled(value, f"'{key}'") if isinstance(value, pd.Series) else value
            if isinstance(value, xr.DataArray) and set(layout.dims) <= set(value.dims):
                value = layout.arrange(value, f"'{key}'")
        value = unmasked(value, f"'{key}'")
        if not isinstance(value, pint.Quantity) and "units" not in getattr(value, "attrs", ()):
            return as_array(value, f"'{key}'")
        return magnitude_in(value, parse_unit(self.unit_attrs(key)["units"]), f"'{key}'")

    def duration(self, value: Any, name: str) -> float:
        """A time in the unit of dt."""
        return float(magnitude_in(value, self.net.clock.unit, f"{name}, like dt,"))

    def limits(self, key: str, pair: Any) -> tuple[float, float]:
        """A variable's (low, high) as numbers."""
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise RatesimError(f"Give the range of '{key}' as (low, high); got {pair}.")
        low, high = (float(self.number(key, end)) for end in pair)
        if not -np.inf < low < high < np.inf:
            raise RatesimError(f"The range of '{key}' must be finite, with low < high; got {pair}.")
        return low, high

    def place(self, key: str) -> slice:
        """Where a variable ("E.r") or one unit of it ("E.r[3]") lies in the flat state."""
        if key in self.variables:
            return self.variables[key]
        if key not in self.components:
            known = self.components if "[" in key and self.size <= 20 else self.variables
            raise RatesimError(f"'{key}' is no state variable. {suggest(key, known)}")
        index = self.components.index(key)
        return slice(index, index + 1)

    def labelled(self, states: np.ndarray) -> xr.Dataset:
        """States over `point`: flat as `state`, and each variable under its own name."""
        result = xr.Dataset(
            {"state": (("point", "component"), states)}, coords={"component": self.components}
        )
        for key, place in self.variables.items():
            values, attrs = states[:, place], self.unit_attrs(key)
            if values.shape[1] == 1:
                result[key] = ("point", values[:, 0], attrs)
            else:
                result[key] = (("point", key.partition(".")[0] + "_unit"), values, attrs)
        return result

    def _variant(self, name: str) -> Dynamics:
        if name not in self._fields:
            self._fields[name] = getattr(self.field, name)()
        twin = copy.copy(self)
        twin.field, twin._fields = self._fields[name], {}
        twin.discrete = bool(twin.field.discrete)
        return twin


def check_count(name: str, value: Any, least: int) -> None:
    """Raise unless it is an integer of at least `least`."""
    if not isinstance(value, Integral) or int(value) < least:
        raise RatesimError(f"{name} must be an integer of at least {least}, not {value!r}.")


def as_array(value: Any, what: str) -> np.ndarray:
    """Plain numbers, also from a tensor."""
    try:
        return np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value, float)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RatesimError(f"{what} must be an array of numbers: {error}") from None


def _require_autonomous(net: Network) -> None:
    for owner in net.objects.values():
        for equation in parse_equations(owner.equations, owner.name):
            if equation.expression and "t" in names(equation.expression):
                raise line_error(
                    owner.name,
                    equation.line,
                    "This depends on time, and the analysis needs constant inputs. Make the term "
                    "a parameter.",
                )
