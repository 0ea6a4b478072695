"""What populations and synapses share: named variables that can be read and set."""

import copy
import keyword
from collections.abc import Iterable, Mapping, Set
from typing import Any, Self

import numpy as np

from ratesim.description.layout import Layout
from ratesim.description.links import Link
from ratesim.equations.functions import is_noise, names_outside_reductions
from ratesim.equations.parser import (
    SPIKING,
    Equation,
    Kind,
    name_problem,
    normalise,
    parse_functions,
)
from ratesim.equations.signs.cell import Cell
from ratesim.equations.user_functions import Function
from ratesim.errors import RatesimError, suggest
from ratesim.units import ONE, Unit, magnitude_in, split_unit, with_unit

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-np.inf, np.inf)

_SPIKING_ARGUMENTS = {"refractory", "events", "on_pre", "on_post", "on_event"}
_MOVED_ARGUMENTS = {
    "method": "Give method= to the Network.",
    "dt": "Give dt= to the Network.",
    **dict.fromkeys(("threshold", "reset"), "Give threshold= and reset= to a Population."),
    "namespace": "Give those values as params=.",
}


class UnknownVariable(RatesimError, AttributeError):
    """Also an AttributeError, so that `hasattr` and `copy` behave."""


def check_object_name(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise RatesimError(
            f"{name!r} cannot name an object: use letters, digits and underscores, as in 'L4_E'."
        )
    if name in ("time", "final"):
        raise RatesimError(f"'{name}' is a part of every recording. Choose another name.")
    return name


def refuse_arguments(owner: str, arguments: Iterable[str]) -> None:
    """Explain the arguments of Brian's classes that do not exist here."""
    for argument in arguments:
        if argument in _SPIKING_ARGUMENTS:
            raise RatesimError(f"In '{owner}': {argument}= {SPIKING}")
        hint = _MOVED_ARGUMENTS.get(argument, "Values of the equations go in params=.")
        raise RatesimError(f"In '{owner}': unknown argument {argument}=. {hint}")


def parse_bounds(bounds: Any, unit: Unit, what: str) -> Bounds:
    if bounds is None:
        return UNBOUNDED
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise RatesimError(f"{what} must be a pair (low, high), with None for no bound.")
    low, high = (
        np.asarray(default) if bound is None else magnitude_in(bound, unit, what)
        for bound, default in zip(bounds, UNBOUNDED, strict=True)
    )
    if low.ndim or high.ndim or not low <= high:
        raise RatesimError(f"{what} must be two numbers with low <= high, not {bounds}.")
    return float(low), float(high)


class Component:
    """Holds each value as plain numbers in the unit that it was declared or first given in."""

    name: str
    equations: str
    declared: dict[str, Equation]
    units: dict[str, Unit]
    stored: dict[str, Any]
    trainable: dict[str, Bounds]
    shared: Set[str]  # the (shared) lines, and the params that they read
    _cells: dict[Unit, Cell]
    _links: dict[str, Link]
    _functions: dict[str, Function]

    def _define(self, **attributes: Any) -> None:
        self.__dict__.update(attributes)

    def _declare(self, equations: Iterable[Equation], params: Mapping[str, Any] | None) -> None:
        declared = {equation.name: equation for equation in equations}
        if params is not None and not isinstance(params, Mapping):
            raise RatesimError(f"params of '{self.name}' must be a dict of names and values.")
        params = {normalise(str(key)): value for key, value in (params or {}).items()}
        links = {name: value for name, value in params.items() if isinstance(value, Link)}
        self._define(_links=links, _functions=parse_functions(self.equations, self.name))
        for name, link in links.items():
            try:
                declared[name] = link.declaration(
                    name, declared.get(name), vars(self).get("layout")
                )
            except RatesimError as error:
                problem = f"'{self.name}.{name}' cannot be linked to {link!r}: {error}"
                raise RatesimError(problem) from None
        units = {name: equation.unit for name, equation in declared.items()}
        shared = {name for name, line in declared.items() if "shared" in line.flags}
        read = {n for name in shared for n in names_outside_reductions(declared[name].expression)}
        self._define(
            declared=declared, units=units, stored={}, shared=shared | read - set(declared)
        )
        self._define(_cells={})
        for name, value in params.items():
            if fault := name_problem(name):
                raise RatesimError(f"In params of '{self.name}': {fault}")
            if name in self._functions:
                raise RatesimError(f"In '{self.name}': '{name}' is both in params and a function.")
            if name in links:
                continue
            if name in declared and declared[name].kind is not Kind.PARAMETER:
                raise RatesimError(
                    f"In '{self.name}': '{name}' is both in params and given by the line\n"
                    f"    {declared[name].line}\nRemove one. Set an initial value as an attribute."
                )
            if name not in units:
                unit = split_unit(value)[1]
                units[name] = ONE if unit is None else unit
            self.set(name, value)

    def _declare_trainable(self, trainable: Any) -> None:
        names = [trainable] if isinstance(trainable, str) else trainable
        if not isinstance(names, Iterable):
            raise RatesimError(f"trainable of '{self.name}' must list names, as in ['tau'].")
        bounds = {}
        for key in names:
            name = self.known(key)
            is_weights = name == "w" and "site" in vars(self)  # whose first values can be
            if self.kind(name) is Kind.DEFINITION and not is_weights:
                role = "a link" if name in self._links else "a definition"
                raise RatesimError(f"'{self.name}.{name}' is {role} and cannot be trained.")
            given = trainable[key] if isinstance(trainable, Mapping) else None
            bounds[name] = parse_bounds(given, self.units[name], f"The bounds of '{name}'")
        self._define(trainable=bounds)

    def known(self, name: str) -> str:
        """The normal spelling of one of this object's names. Any other name raises."""
        name = normalise(str(name))
        if name not in self.units:
            raise UnknownVariable(
                f"'{self.name}' has no variable or parameter '{name}'. {suggest(name, self.units)}"
            )
        return name

    def kind(self, name: str) -> Kind:
        return self.declared[name].kind if name in self.declared else Kind.PARAMETER

    def unit_of(self, name: str, time: Unit) -> Unit | None:
        """The unit of any name that this object's equations may read."""
        if name in self.units:
            return self.units[name]
        if is_noise(name):
            return time**-0.5
        if name in ("t", "dt"):
            return time
        return ONE if name in ("i", "N") else None

    def cell(self, time: Unit) -> Cell:
        """The equations as the sign analysis reads them. Equations and units never change."""
        if time not in self._cells:
            self._cells[time] = self._read_cell(time)
        return self._cells[time]

    def has_flag(self, name: str, flag: str) -> bool:
        return name in self.declared and flag in self.declared[name].flags

    @property
    def params(self) -> dict[str, Any]:
        """The current values of the names that came from `params=`."""
        return {name: self.get(name) for name in self.units if name not in self.declared}

    def get(self, name: str) -> Any:
        """A parameter or initial value. The same as reading the attribute."""
        name = self.known(name)
        if name not in self.stored:
            self.stored[name] = self._unset(name)
        value = self.stored[name]
        return with_unit(float(value) if value.ndim == 0 else value, self.units[name])

    def set(self, name: str, value: Any) -> None:
        """Set a parameter or initial value. The same as assigning to the attribute."""
        name = self.known(name)
        what = f"'{self.name}.{name}'"
        if isinstance(value, Link):
            raise RatesimError(f"{what} can only be linked when it is made, in params=.")
        numbers = self._fit(magnitude_in(self._ordered(value, what), self.units[name], what), what)
        if numbers.ndim and name in self.shared:
            raise RatesimError(f"{what} belongs to a (shared) line, so it takes one number.")
        self.stored[name] = numbers.astype(np.float64)

    def layout_of(self, name: str) -> Layout:
        """The dimensions of a variable. It has none if one value stands for the whole object."""
        raise NotImplementedError

    def _read_cell(self, time: Unit) -> Cell:
        raise NotImplementedError

    def _unset(self, name: str) -> np.ndarray:
        return np.zeros(())

    def _ordered(self, value: Any, what: str) -> Any:
        """Lay a labelled array out as this object's values are."""
        raise NotImplementedError

    def _fit(self, numbers: Any, what: str) -> Any:
        """Check the shape of a value."""
        raise NotImplementedError

    def _copy(self) -> Self:
        twin = copy.copy(self)
        twin._define(stored={name: value.copy() for name, value in self.stored.items()})
        return twin

    def __getattr__(self, name: str) -> Any:
        if "units" not in self.__dict__ or name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "w" and (name in self.__dict__ or hasattr(type(self), name)):
            hint = f" For the variable, call .set('{name}', value)." if name in self.units else ""
            raise RatesimError(f"'{self.name}.{name}' is fixed once the object is made.{hint}")
        self.set(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self.units})
