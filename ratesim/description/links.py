"""A name in one object's equations that stands for a variable of another population."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ratesim.description.layout import Layout
from ratesim.description.subgroup import Subgroup
from ratesim.equations.parser import Equation, Kind
from ratesim.errors import RatesimError
from ratesim.units import Unit, conversion, unit_label


@dataclass(frozen=True)
class Link:
    source: Subgroup
    variable: str

    @property
    def is_one(self) -> bool:
        """Whether one value stands for all that read it."""
        return self.source.size == 1 or self.variable in self.source.population.shared

    @property
    def unit(self) -> Unit:
        return self.source.population.units[self.variable]

    def __repr__(self) -> str:
        return f"{self.source!r}.{self.variable}"

    def onto(self, population: Any) -> "Link":
        """The same units of a copy of its population."""
        return replace(self, source=Subgroup(population, self.source.selection))

    def declaration(self, name: str, line: Equation | None, units: Layout | None) -> Equation:
        """The line that stands for it, in an object with those units. Synapses have none."""
        if line and (line.kind is not Kind.PARAMETER or "constant" in line.flags):
            raise RatesimError(f"it is also given by the line\n    {line.line}")
        if line and conversion(self.unit, line.unit) is None:
            raise RatesimError(f"that is in {unit_label(self.unit)}, but it has: {line.line}")
        if not self.is_one:
            self._check_fits(None if line and "shared" in line.flags else units)
        flags = frozenset({"shared"} if self.is_one else ())
        unit = line.unit if line else self.unit
        return Equation(Kind.DEFINITION, name, None, unit, flags, f"{name} = {self!r} (linked)")

    def _check_fits(self, units: Layout | None) -> None:
        theirs = self.source.layout
        if units is None or units.shape != theirs.shape:
            own = f", or from units of shape {units.shape}" if units else ""
            raise RatesimError(
                f"that has shape {theirs.shape}. A link comes from one unit or a (shared) "
                f"variable{own}. For any other mapping, use Synapses."
            )
        for key in set(units.labels) & set(theirs.labels):
            if not np.array_equal(units.labels[key], theirs.labels[key]):
                raise RatesimError(
                    f"their labels '{key}' differ. Give both the same, in one order."
                )


def link(population: Any, variable: str) -> Link:
    """Another population's variable, as an entry of `params`.

    One unit's value, or a (shared) one, is read by all units or synapses. A population or subgroup
    of the reader's own shape is read unit by unit. A lesioned unit reads as 0.

    Examples
    --------
    >>> import ratesim as rs
    >>> vta = rs.Population(1, "r = 2", name="vta")
    >>> cells = rs.Population(2, "x = i * gain", name="E", params={"gain": rs.link(vta, "r")})
    >>> rs.Network(vta, cells, dt=1).run(1)["E"].x.values
    array([[0., 2.]])
    """
    source = population[:] if hasattr(type(population), "unit_signs") else population
    if not isinstance(source, Subgroup):
        raise RatesimError(f"A link comes from a Population or a subgroup, not {population!r}.")
    return Link(source, source.population.known(variable))
