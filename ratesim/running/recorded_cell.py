"""What a recorded population's equations say of its inputs."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.clock import Clock
from ratesim.description.conditions import Conditions
from ratesim.description.judge import value_range
from ratesim.description.population import Population
from ratesim.equations.dimensions import measure, strip_units
from ratesim.equations.expression import Call, Expression, Name, names, times
from ratesim.equations.functions import REDUCTIONS, as_text
from ratesim.equations.inputs import InputFinder
from ratesim.equations.numeric import evaluate
from ratesim.equations.parser import Kind
from ratesim.equations.signs.effect import effect, possible_outputs
from ratesim.equations.signs.intervals import ANY, Interval, hull
from ratesim.errors import RatesimError, suggest
from ratesim.units import Unit, conversion, mV, parse_unit, unit_label, with_unit

_ADVICE = "Choose the inputs with external=, such as external={'name': values} or external=[]."


@dataclass(frozen=True)
class CellInputs:
    """The sum in which a cell's inputs meet, positive where it raises the cell's output.

    `gains` multiplies each target variable's `exc` and `inh`, and is None where it is 1.
    `external` holds the other terms, and `stimuli` names those that are no bias or background.
    """

    gains: dict[str, xr.DataArray | None]
    external: dict[str, xr.DataArray]
    stimuli: list[str]
    units: str


class RecordedCell:
    """One population of a recording, for analyses that must know what its variables do."""

    def __init__(self, recording: xr.DataTree, population: str) -> None:
        trees = [recording, *(node for name, node in recording.children.items() if name == "final")]
        self._nodes = [tree.children[population] for tree in trees if population in tree.children]
        described = {name: node.attrs for tree in trees for name, node in tree.children.items()}
        if "dims" not in (attrs := described.get(population, {})):
            known = [name for name, found in described.items() if "dims" in found]
            raise RatesimError(
                f"The recording has no population '{population}'. {suggest(population, known)}"
            )
        self.name, self._dims = population, attrs["dims"].split()
        self._params = json.loads(attrs["parameters"])
        keys = (key.partition(".") for key in json.loads(recording.attrs["inputs"]))
        self._given = {name for owner, _, name in keys if owner == population}
        self._given |= {name for name, param in self._params.items() if "link" in param}
        self._clock = Clock(float(recording.attrs["dt"]), parse_unit(recording.attrs["time_units"]))
        self._arriving = {
            found["target"]: found.get("effect")
            for found in described.values()
            if found.get("post") == population and found["target"]
        }
        ends = {end: {found.get(end) for found in described.values()} for end in ("pre", "post")}
        # With no input to the run and no input layer, a stimulus can only have been set on a cell.
        self._is_closed = ends["pre"] <= ends["post"] and not json.loads(recording.attrs["inputs"])
        self._sends = attrs.get("sends", "").split()
        self._labelled = next(
            (n for tree in trees for n in tree.leaves if "time" in n.coords), None
        )
        units = {n: with_unit(0.0, parse_unit(param["units"])) for n, param in self._params.items()}
        shape = [self._nodes[-1].sizes.get(dim, 1) for dim in self._dims]
        self._population = Population(
            shape, attrs["equations"], name=population, params=units, dims=self._dims,
            threshold=attrs.get("threshold"), reset=attrs.get("reset"),
        )  # fmt: skip
        self._population._define(_limits=json.loads(attrs.get("bounds", "{}")))
        self._cell = self._population.cell(self._clock.unit)

    def value(self, name: str) -> xr.DataArray:
        """A variable over the run. A parameter that no input set need not have been recorded."""
        name = self._population.known(name)
        for node in self._nodes:
            for array in node.to_dataset().data_vars.values():
                is_fixed = array.attrs.get("kind") == "parameter" and name not in self._given
                is_final = node.parent is not None and node.parent.name == "final"
                if array.attrs.get("variable") == name and (is_fixed or not is_final):
                    return array
        if isinstance(number := self._params.get(name, {}).get("value"), float):
            return xr.DataArray(number, attrs={"units": self._params[name]["units"]})
        raise RatesimError(f"'{self.name}.{name}' is not in the recording: add it to record=.")

    def effect(self, name: str) -> int | None:
        """+1 or -1: how a variable acts on the cell's output. None if it has no one sign."""
        name = self._population.known(name)
        if name in self._arriving:
            return self._arriving[name]
        known = Conditions({self.name: self._population}, {}, self._clock, self._range, False)
        with np.errstate(all="ignore"):
            found = effect(known.bounds(self.name, {}), name, self._sends, self._population.shared)
        return found.sign or None

    def targets(self) -> list[str]:
        """The summed variables that act on the cell's output, as a teaching signal does not."""
        reaching = self._cell.upstream(self._sends)
        read = {name for names_read in self._cell.reads.values() for name in names_read}
        moving = self._cell.upstream(self._cell.updates)
        found = ([t for t in self._arriving if t in names] for names in (reaching, moving, read))
        return next(filter(None, found), list(self._arriving))

    def is_stimulus(self, *variables: str) -> bool:
        """Whether the run's inputs or time drive them, or else they alone can be the stimulus."""
        sources, declared = self._cell.upstream(variables), self._population.declared
        given = set(filter(self._is_setting, self._given))
        if self._is_closed and len(per_unit := set(filter(self._is_set, declared))) == 1:
            given = per_unit
        if "t" in sources or sources & given & set(declared):
            return True
        # An entry of params is a setting, unless it changes or the run gave the cell nothing else.
        is_direct = sources.isdisjoint(self._cell.updates) and given.isdisjoint(declared)
        return any(is_direct or self._changes(name) for name in sources & given)

    def inputs(self, targets: Collection[str], external: bool = True) -> CellInputs | None:
        """The sum that holds these summed variables, or None if they meet in none."""
        lines, cell = self._population.declared, self._cell
        given = set(filter(self._is_setting, self._given))
        driven = {"t", *given & set(lines), *set(cell.updates) - cell.downstream(self._arriving)}
        varied = (
            driven | given | {name for name in lines if name not in given and self._is_set(name)}
        )
        finder = InputFinder(lines, cell, self._arriving, varied, driven)
        outputs = [name for name in self._sends if name in cell.downstream(targets)] or [
            name
            for target in targets
            for name in possible_outputs(cell, target, frozenset(self._population.shared))
        ]
        if (found := finder.find(targets, outputs, external)) is None:
            return None
        for term in finder.strays(found, outputs) if external else ():
            raise RatesimError(
                f"In '{self.name}', '{as_text(term)}' is an external input, but it is added to a "
                f"function of the synaptic input, and so is on another scale. {_ADVICE}"
            )
        first = next(iter(targets))
        unit = measure(times(found.synaptic[first], Name(first)), self._unit_of)[1]
        declared = (self._population.units[name] for name in (first, *lines))
        unit = next((other for other in declared if conversion(unit, other)), unit)
        gains = {
            name: self._evaluated(gain, unit / self._population.units[name])
            * (self.effect(name) or 1)
            for name, gain in found.synaptic.items()
        }
        rises = -1 if float(gains[first].mean()) < 0 else 1
        terms = {
            as_text(term): rises * self._evaluated(times(gain, term), unit, term)
            for term, gain in found.external.items()
        }
        if conversion(unit, mV):
            constants = (
                as_text(t) for t in found.external if varied.isdisjoint(cell.upstream(names(t)))
            )
            for name in [name for name in constants if _is_resting(terms[name], unit)]:
                del terms[name]
        return CellInputs(
            {n: None if not g.ndim and abs(g) == 1 else rises * g for n, g in gains.items()},
            terms,
            [as_text(term) for term in found.external if self.is_stimulus(*names(term))],
            unit_label(unit),
        )

    def _is_setting(self, name: str) -> bool:
        return self._population.kind(name) is Kind.PARAMETER and name not in self._arriving

    def _changes(self, name: str) -> bool:
        values = self.value(name)
        return "time" in values.dims and bool((values.max("time") > values.min("time")).any())

    def _is_set(self, name: str) -> bool:
        return self._is_setting(name) and self._range(self.name, name) != (0, 0)

    def _unit_of(self, name: str) -> Unit | None:
        return self._population.unit_of(name, self._clock.unit)

    def _range(self, owner: str, name: str, rows: Any = None) -> Interval:
        with suppress(RatesimError):
            if self._is_setting(name) and name in self._given:
                return hull([float(self.value(name).min()), float(self.value(name).max())])
            if self._is_setting(name):
                return value_range(self.value(name).isel(time=slice(1), missing_dims="ignore"))
        return ANY

    def _evaluated(self, node: Expression, unit: Unit, term: Any = None) -> xr.DataArray:
        def leaf(part: Expression) -> xr.DataArray:
            if isinstance(part, Name) and part.name in self._population.units:
                return self.value(part.name).drop_attrs(deep=False)
            if isinstance(part, Call) and part.function in set(REDUCTIONS) - {"argmax"}:
                return getattr(computed(part.arguments[0]), part.function)(self._dims)
            if part == Name("t") and self._labelled is not None:
                return self._labelled.to_dataset().time.drop_attrs(deep=False)
            if part == Name("dt"):
                return xr.DataArray(self._clock.dt)
            raise RatesimError(
                f"In '{self.name}', '{as_text(term or node)}' is a part of the input, but it is "
                f"not recorded. Give it a definition of its own. {_ADVICE}"
            )

        def computed(part: Expression) -> xr.DataArray:
            return xr.DataArray(evaluate(part, leaf, _on_labelled))

        return computed(strip_units(node, unit, self._unit_of))


def _is_resting(values: xr.DataArray, unit: Unit) -> bool:
    millivolts = values * (conversion(unit, mV) or 0)
    return bool(((millivolts > -100) & (millivolts < -40)).all())


def _on_labelled(function: Any, *arguments: Any) -> Any:
    return xr.apply_ufunc(function, *arguments, dask="parallelized", keep_attrs=False)
