"""Resolve the names in one object's equations, and turn its lines into rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ratesim.description.component import Component
from ratesim.description.population import Population
from ratesim.equations.dimensions import UnknownName, WrongResultUnit, strip_units
from ratesim.equations.expression import UNITY, ZERO, Call, Expression, Name, Number, call, names
from ratesim.equations.functions import (
    BUILT_IN,
    DRAWS,
    FUNCTIONS,
    REDUCTIONS,
    is_noise,
    names_outside_reductions,
)
from ratesim.equations.linearity import is_linear
from ratesim.equations.parser import SPIKING, Equation, Kind
from ratesim.errors import RatesimError, line_error, suggest
from ratesim.plan.program import SCALAR, Assign, Load, Noise, Reduce, Slot, Space, StepSize, Time
from ratesim.plan.system import System, lesion_name, memory_name
from ratesim.units import ONE, Unit


def silenced(value: Expression, masks: Sequence[Expression], to: Expression = ZERO) -> Expression:
    for mask in masks:
        value = call("where", mask, to, value)
    return value


class Scope:
    """The part that is the same for populations and synapses."""

    def __init__(self, system: System, owner: Component, space: Space) -> None:
        self.system, self.owner, self.space = system, owner, space
        self.variables: dict[str, Slot] = {}
        self.lesions: list[Slot] = []
        self._equation: Equation | None = None

    def declare(self, name: str, space: Space) -> None:
        slot = self.variables[name] = self.system.constant(self.key(name), space, 0.0)
        self.system.declared.append(slot)
        self._load_if_timed(slot)

    def declare_lesions(self, count: int, space: Space) -> None:
        for position in range(count):
            slot = self.system.constant(lesion_name(self.owner.name, position), space, 0.0)
            self.lesions.append(slot)
            self._load_if_timed(slot)

    def key(self, name: str) -> str:
        return f"{self.owner.name}.{name}"

    def lower_equations(self) -> None:
        for name, equation in self.owner.declared.items():
            if equation.expression is not None:
                self.guarded(equation, self._lower_line, self.variables[name], equation)

    def guarded(self, equation: Equation, work: Any, *arguments: Any) -> Any:
        """Do some work on a line, and make any error quote it."""
        self._equation = equation
        try:
            return work(*arguments)
        except UnknownName as error:
            problem = f"{error} {self._hint(error.name)}"
        except WrongResultUnit as error:
            problem = f"{error} {self._unit_hint(equation)}"
        except RatesimError as error:
            problem = str(error)
        raise line_error(self.owner.name, equation.line, problem)

    def unit_of(self, name: str) -> Unit | None:
        return self.owner.unit_of(name, self.system.clock.unit)

    def known_names(self) -> set[str]:
        return set(self.owner.units) | BUILT_IN

    def lower(self, expression: Expression) -> Expression:
        """The expression over slots, as it is evaluated in this object's own space."""
        raise NotImplementedError

    def own(self, expression: Expression) -> Expression:
        """Lower a name, prev(name) or a random draw that belongs to this object."""
        match expression:
            case Call("prev", (Name(name),)):
                return self.memory(name)
            case Call(function):
                return self._draw(function)
            case Name("t"):
                return Time()
            case Name("dt"):
                return StepSize()
            case Name(name) if name in self.variables:
                return self.variables[name]
            case Name(name) if is_noise(name):
                return self._white_noise(name)
            case Name(name):
                return self.counter(name)
        raise RatesimError("prev() takes the name of a variable.")

    def memory(self, name: str) -> Slot:
        if name not in self.variables:
            raise RatesimError(f"prev() takes the name of a variable, and '{name}' is not one.")
        source = self.variables[name]
        slot = self.system.slot(self.key(memory_name(name)), source.space)
        self.system.memories[slot] = source
        return slot

    def counter(self, name: str) -> Slot:
        """`i` or `N`."""
        raise NotImplementedError

    @property
    def line(self) -> str:
        return self._equation.line if self._equation else ""

    def _load_if_timed(self, slot: Slot) -> None:
        if slot.name in self.system.variant.timed:
            self.system.add(Load(slot))

    def _lower_line(self, slot: Slot, equation: Equation) -> None:
        assert equation.expression is not None
        is_state = equation.kind is Kind.STATE
        unit = equation.unit / self.system.clock.unit if is_state else equation.unit
        stripped = strip_units(equation.expression, unit, self.unit_of)
        if is_state and not is_linear(stripped, is_noise):
            raise RatesimError(
                "White noise must enter a differential equation as a term 'g * xi'. For a noisy "
                "input that is held over each step, put xi in a definition."
            )
        if "shared" in equation.flags:
            self._check_shared(stripped)
        rule = Assign(slot, self.lower(stripped), line=equation.line)
        if not is_state:
            self.system.add(rule)
        elif self.is_integrated(equation.name):
            self.system.derivatives[slot] = rule
        if "constant over dt" in equation.flags:
            self.system.held.add(slot)

    def is_integrated(self, name: str) -> bool:
        return self.owner.kind(name) is Kind.STATE

    def differs_by_unit(self, name: str) -> bool:
        return name == "i" or (name in self.variables and name not in self.owner.shared)

    def _check_shared(self, expression: Expression) -> None:
        for name in filter(self.differs_by_unit, names_outside_reductions(expression)):
            raise RatesimError(f"A (shared) line cannot read '{name}', which is not shared.")

    def _noise(self, label: str, uniform: bool = False) -> Slot:
        shared = self._equation is not None and "shared" in self._equation.flags
        stream = self.key(f"shared({label})" if shared else label)
        slot = self.system.slot(stream, SCALAR if shared else self.space)
        self.system.noises[slot] = Noise(slot, stream, shared, uniform, is_noise(label))
        return self.system.add(Load(slot))

    def _white_noise(self, name: str) -> Expression:
        self.system.white_noise = self.system.white_noise or (self.owner.name, self.line)
        return call("div", self._noise(name), call("sqrt", StepSize()))

    def _draw(self, function: str) -> Slot:
        assert self._equation is not None
        if self._equation.kind is Kind.STATE:
            raise RatesimError(
                f"{function}() in a differential equation would not scale with dt. Use xi, or "
                "put the draw in a definition."
            )
        prefix = f"{function}({self._equation.name},"
        earlier = sum(prefix in slot.name for slot in self.system.noises if self._owns(slot))
        return self._noise(f"{prefix}{earlier})", uniform=function == "rand")

    def _owns(self, slot: Slot) -> bool:
        return slot.name.startswith(self.key(""))

    def _hint(self, name: str) -> str:
        if name in ("lastspike", "not_refractory", "lastupdate"):
            return f"It {SPIKING}"
        if name == "e":
            return "Declare it with a line 'e : unit', or write exp(1) for Euler's number."
        if name in FUNCTIONS:
            return f"It is a function: write {name}(...)."
        nearest = suggest(name, self.known_names())
        return f"{nearest} Give a new name in params=, or declare it with a line '{name} : unit'."

    def _unit_hint(self, equation: Equation) -> str:
        if equation.kind is not Kind.STATE:
            return "Change the unit after the colon, or the expression."
        if self.system.clock.unit == ONE:
            return "dt is a plain number, so time has no unit. Give dt a unit, or tau none."
        assert equation.expression is not None
        if any(is_noise(name) for name in names(equation.expression)):
            return "xi is in 1/sqrt(time): write sigma * xi / sqrt(tau)."
        return "Divide by a time constant that has a unit, such as tau = 10*ms."


class PopulationScope(Scope):
    owner: Population

    def __init__(self, system: System, population: Population, lesions: int) -> None:
        space = Space(population.name, population.size, shape=population.layout.shape)
        super().__init__(system, population, space)
        for name in population.units:
            space = SCALAR if name in population.shared else self.space
            self.declare(name, space)
        self.declare_lesions(lesions, self.space)
        self._reductions: dict[Expression, Slot] = {}

    def lower(self, expression: Expression) -> Expression:
        if isinstance(expression, Call) and expression.function in REDUCTIONS:
            return self._over_intact(expression.function, self.lower(expression.arguments[0]))
        if isinstance(expression, Call) and expression.function not in ("prev", *DRAWS):
            return Call(expression.function, tuple([self.lower(a) for a in expression.arguments]))
        return self.own(expression) if isinstance(expression, Name | Call) else expression

    def counter(self, name: str) -> Slot:
        if name == "N":
            return self.system.constant(self.key(name), SCALAR, self.space.size)
        return self.system.constant(self.key(name), self.space, np.arange(self.space.size))

    def _over_intact(self, function: str, operand: Expression) -> Expression:
        """A lesioned unit adds nothing. To `max` even 0 would be something, unless none is left."""
        if function != "max" or not self.lesions:
            return self._reduction(function, silenced(operand, self.lesions))
        largest = self._reduction("max", silenced(operand, self.lesions, Number(-np.inf)))
        return call("where", self._reduction("max", silenced(UNITY, self.lesions)), largest, ZERO)

    def _reduction(self, function: str, operand: Expression) -> Slot:
        key = call(function, operand)
        if key not in self._reductions:
            name = self.key(f"{function}({len(self._reductions)})")
            source = self.system.array(f"{name} of", self.space, operand, self.line)
            rule = Reduce(self.system.slot(name, SCALAR), source, function, line=self.line)
            self._reductions[key] = self.system.add(rule)
        return self._reductions[key]
