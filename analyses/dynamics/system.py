"""A network's vector field on NumPy arrays, with derivatives by autograd and labelled states."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pint
import xarray as xr

from ratesim.equations.expression import names
from ratesim.equations.parser import parse_equations
from ratesim.errors import RatesimError, line_error, suggest
from ratesim.units import ONE, magnitude_in, parse_unit, unit_label

if TYPE_CHECKING:
    from ratesim import Network

JACOBIAN_ROWS_AT_ONCE = 128


class System:
    """The noise-free dynamics of a network under constant inputs.

    With `parameter`, every call takes that parameter's value as well.
    """

    def __init__(
        self,
        net: Network,
        inputs: Mapping[str, Any] | None,
        ignore_delays: bool,
        parameter: str | None = None,
    ) -> None:
        _require_autonomous(net)
        self.net, self.parameter = net, parameter
        self.field = net.vector_field(
            inputs=inputs,
            parameters=[parameter] if parameter else [],
            ignore_delays=ignore_delays,
        )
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

    def __call__(self, state: np.ndarray, value: float = 0.0) -> np.ndarray:
        """The derivative, or for a discrete model the next state."""
        import torch

        with torch.no_grad():
            return self._evaluate(torch.tensor(state), torch.tensor(np.float64(value))).numpy()

    def jacobian(self, state: np.ndarray, value: float = 0.0) -> np.ndarray:
        """The derivative of a call with respect to the state."""
        import torch

        matrix = np.zeros((self.size, self.size))
        # Each row gets its own copy of the state, so that one backward pass gives many rows.
        for first in range(0, self.size, JACOBIAN_ROWS_AT_ONCE):
            count = min(JACOBIAN_ROWS_AT_ONCE, self.size - first)
            with torch.enable_grad():
                copies = torch.tensor(np.tile(state, (count, 1)), requires_grad=True)
                result = self._evaluate(copies, torch.tensor(np.float64(value)))
                if result.requires_grad:
                    (rows,) = torch.autograd.grad(result.diagonal(first).sum(), copies)
                    matrix[first : first + count] = rows.numpy()
        return matrix

    def sensitivity(self, state: np.ndarray, value: float) -> np.ndarray:
        """The derivative of a call with respect to the parameter."""
        import torch

        fixed, at = torch.tensor(state), torch.tensor(np.float64(value))
        _, slope = torch.autograd.functional.jvp(lambda p: self._evaluate(fixed, p), at)
        return slope.numpy()

    def motion(self, state: np.ndarray, value: float = 0.0) -> np.ndarray:
        """What is zero at a fixed point: the derivative, or the change in one step."""
        return self(state, value) - state if self.discrete else self(state, value)

    def motion_jacobian(self, state: np.ndarray, value: float = 0.0) -> np.ndarray:
        """The Jacobian of `motion`."""
        matrix = self.jacobian(state, value)
        return matrix - np.eye(self.size) if self.discrete else matrix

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
        if not isinstance(value, pint.Quantity):
            return np.asarray(value, float)
        return magnitude_in(value, parse_unit(self.unit_attrs(key)["units"]), f"'{key}'")

    def duration(self, value: Any, name: str) -> float:
        """A time in the unit of dt."""
        return float(magnitude_in(value, self.net.clock.unit, f"{name}, like dt,"))

    def place(self, key: str) -> slice:
        """Where a variable ("E.r") or one unit of it ("E.r[3]") lies in the flat state."""
        if key in self.variables:
            return self.variables[key]
        if key not in self.components:
            known = self.components if "[" in key and self.size <= 20 else self.variables
            raise RatesimError(f"'{key}' is no state variable. {suggest(key, known)}")
        index = self.components.index(key)
        return slice(index, index + 1)

    def state(self, given: Any) -> np.ndarray:
        """A flat state from a fixed point, a recording's end, a mapping by name, or an array."""
        if isinstance(given, xr.DataTree):
            given = {key: _final_value(given, key) for key in self.variables}
        elif isinstance(given, xr.Dataset) and "state" in given:
            given = given["state"]
        flat = self.initial.copy()
        if isinstance(given, Mapping):
            for key, value in given.items():
                part, numbers = flat[self.place(key)], self.number(key, value).ravel()
                if numbers.size not in (1, part.size):
                    raise RatesimError(
                        f"'{key}' has {part.size} values, not {numbers.size}. From a batch, "
                        "select one element."
                    )
                part[:] = numbers
        elif given is not None:
            flat = np.array(given, float).ravel()
            if flat.size != self.size:
                raise RatesimError(
                    f"A state has {self.size} values, not {flat.size}. From several fixed points, "
                    "select one, as in points.isel(point=0)."
                )
        if not np.isfinite(flat).all():
            raise RatesimError("The state holds NaN or infinite values.")
        return flat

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

    def _evaluate(self, state: Any, value: Any) -> Any:
        return self.field(state, {self.parameter: value} if self.parameter else None)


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


def _final_value(rec: xr.DataTree, key: str) -> xr.DataArray:
    """From a run's `final`, or from the result of `settle`."""
    owner, _, name = key.partition(".")
    end = rec.children.get("final", rec)
    if owner in end.children:
        dataset = end.children[owner].to_dataset()
        for stored in (name, f"{name}_"):
            if stored in dataset.data_vars:
                return dataset[stored]
    raise RatesimError(f"The recording holds no final value of '{key}'.")
