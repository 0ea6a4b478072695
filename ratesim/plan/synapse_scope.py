"""Names in synaptic equations: those of the synapse, and those of the units at its two ends."""

from typing import Literal

import numpy as np
import scipy.sparse

from ratesim.description.connection import per_synapse
from ratesim.description.synapse_lines import DEGREES, ENDS, End
from ratesim.description.synapses import Synapses
from ratesim.description.wiring import Convolution, Implicit, degrees
from ratesim.equations.expression import Call, Expression, Name, call, names, nodes
from ratesim.equations.functions import DRAWS, REDUCTIONS, is_noise
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError
from ratesim.plan.program import (
    SCALAR,
    At,
    Delayed,
    Gather,
    History,
    Picks,
    Recall,
    Side,
    Slot,
    Space,
    Window,
)
from ratesim.plan.scope import PopulationScope, Scope, silenced
from ratesim.plan.system import System, in_steps, memory_name
from ratesim.units import magnitude_in

Place = Literal["pre", "post", "synapse"]


class SynapseScope(Scope):
    owner: Synapses

    def __init__(
        self,
        system: System,
        synapses: Synapses,
        populations: dict[str, PopulationScope],
        tied_to: "SynapseScope | None",
        lesions: int,
    ) -> None:
        self.wiring = synapses.connection.wiring
        known = None if isinstance(self.wiring, Implicit) else self.wiring
        space = tied_to.space if tied_to else Space(synapses.name, self.wiring.size, known)
        super().__init__(system, synapses, space)
        self.groups = {"pre": synapses.site.pre, "post": synapses.site.post}
        self.scopes = {end: populations[self.groups[end].name] for end in ENDS}
        self.spaces = {end: self._space_of(end) for end in ENDS}
        self.sides: dict[End, Side] = {"pre": "column", "post": "row"}
        self.tied_to = tied_to
        if tied_to:
            self.sides = {"pre": "row", "post": "column"}
            self.variables["w"] = tied_to.variables["w"]
        else:
            self.declare("w", self.space)
        for name in synapses.units:
            if name != "w":
                self._declare_own(name)
        self.declare_lesions(lesions, SCALAR)
        given = {lags.owner: lags for lags in system.variant.lags}.get(synapses.name)
        self.lag = given.steps if given else self._lag_in_steps()
        self._depth = given.depth if given else int(self.lag.max())
        if given:
            system.constant(self.key("delay"), self.space, 0.0)  # which only the plan depends on
        self._histories: dict[str, History] = {}
        self._hears_lesions = False

    @property
    def has_uneven_lags(self) -> bool:
        return self.lag.size > 1

    def is_integrated(self, name: str) -> bool:
        return super().is_integrated(name) and (name != "w" or self.system.variant.plastic)

    @property
    def learns_by_steps(self) -> bool:
        """Whether a line `w = prev(w) + ...` is in force."""
        return self.owner.kind("w") is Kind.DEFINITION and self.system.variant.plastic

    def memory(self, name: str) -> Slot:
        holder = self.tied_to or self
        if name == "w" and holder.owner.kind("w") is Kind.DEFINITION:
            return Scope.memory(holder, name) if holder.learns_by_steps else self.variables[name]
        return super().memory(name)

    def lower_equations(self) -> None:
        # To the synapse's own state, such as a learning rule, a lesioned unit is silent.
        self._hears_lesions = True
        super().lower_equations()
        self._hears_lesions = False
        if self.learns_by_steps:
            self.system.held.add(self.variables["w"])
        elif self.owner.kind("w") is Kind.DEFINITION:
            del self.system.rules[self.variables["w"]]

    def known_names(self) -> set[str]:
        ends = {f"{name}_{end}" for end in ENDS for name in self.scopes[end].variables}
        return super().known_names() | ends

    def differs_by_unit(self, name: str) -> bool:
        return bool(self.places(Name(name))) and not is_noise(name)

    def places(self, expression: Expression) -> set[Place]:
        """Where the values that an expression reads belong. Uniform values belong nowhere."""
        found: set[Place] = set()
        for node in nodes(expression):
            if isinstance(node, Call) and node.function in REDUCTIONS:
                raise RatesimError(
                    f"{node.function}() runs over a population's units. Define m = "
                    f"{node.function}(...) in the population, and read m_pre or m_post here."
                )
            if isinstance(node, Call) and node.function in DRAWS:
                found.add("synapse")
            if not isinstance(node, Name):
                continue
            if split := self.owner.split_name(node.name):
                uneven = self.has_uneven_lags and self._is_delayed(*split)
                found |= {"pre", "synapse"} if uneven else {split[0]}
            elif is_noise(node.name) or self._is_per_synapse(node.name):
                found.add("synapse")
        return found

    def is_fixed(self, expression: Expression, depth: int = 0) -> bool:
        """Whether it is constant and the same for the whole batch, and so can be a weight."""
        if any(isinstance(n, Call) and n.function in ("prev", *DRAWS) for n in nodes(expression)):
            return False
        variant = self.system.variant
        for name in names(expression):
            holder = self.tied_to if self.tied_to and name == "w" else self
            if name not in self.variables or holder.is_integrated(name) or depth > 20:
                return False
            if holder.key(name) in variant.timed or holder.key(name) in variant.batched:
                return False
            if name in holder.owner._links or (name == "w" and holder.learns_by_steps):
                return False
            line = holder.owner.declared.get(name) if name != "w" else None
            defined = line.expression if line and line.kind is Kind.DEFINITION else None
            if defined is not None and not self.is_fixed(defined, depth + 1):
                return False
        return True

    def lower(self, expression: Expression) -> Expression:
        places = self.places(expression)
        for end in ENDS:
            if places == {end}:  # work that is the same for all of a unit's synapses is done once
                per_unit = self.at_end(expression, end)
                name = self.key(f"({end} term)")
                return At(self.system.array(name, self.spaces[end], per_unit), self.sides[end])
        if isinstance(expression, Call) and expression.function not in ("prev", *DRAWS):
            return Call(expression.function, tuple([self.lower(a) for a in expression.arguments]))
        if "pre" in places:
            return self._unevenly_delayed(expression)
        return self.own(expression) if isinstance(expression, Name | Call) else expression

    def at_end(self, expression: Expression, end: End) -> Expression:
        """Lower an expression that reads only the units at one end, and uniform values."""
        if isinstance(expression, Call) and expression.function != "prev":
            arguments = [self.at_end(argument, end) for argument in expression.arguments]
            return Call(expression.function, tuple(arguments))
        if not self.places(expression):
            return self.own(expression) if isinstance(expression, Name | Call) else expression
        stem, slot = self._unit_value(expression)
        if not self._is_delayed(end, stem):
            return slot
        history = self._history(expression, slot) if self._depth else None
        if history and self.lag.any():
            delayed = self.system.slot(f"{history.ring.name} delayed", slot.space)
            slot = self.system.add(Recall(delayed, history.ring, history))
        return silenced(slot, self.pre_lesions()) if self._is_silenced(stem) else slot

    def is_sent_variable(self, expression: Expression) -> bool:
        """Whether it is just `x_pre` or `prev(x_pre)`."""
        if isinstance(expression, Call) and expression.function == "prev":
            expression = expression.arguments[0]
        split = self.owner.split_name(expression.name) if isinstance(expression, Name) else None
        return split is not None and self._is_delayed(*split)

    def present_and_past(self, sent_variable: Expression) -> tuple[Slot, History]:
        present = self._unit_value(sent_variable)[1]
        return present, self._history(sent_variable, present)

    def undelayed(self) -> Slot:
        """1 at each synapse without a lag."""
        return self.system.constant(self.key("(undelayed)"), self.space, self.lag == 0)

    def pre_lesions(self) -> list[Slot]:
        return [self._in_group(mask, "pre") for mask in self.scopes["pre"].lesions]

    def in_population(self, name: str, expression: Expression, end: End) -> Expression:
        """A value over one end's subgroup, with zeros for the population's other units."""
        group = self.groups[end]
        if group.is_whole:
            return expression
        inner = self.system.array(self.key(f"({name} in group)"), self.spaces[end], expression)
        outer = self.system.slot(self.key(f"({name} in population)"), self.scopes[end].space)
        if isinstance(group.span, slice):
            return self.system.add(Window(outer, inner, -group.span.start))
        places = np.full(group.population.size, -1)
        places[group.span] = np.arange(group.size)
        return self.system.add(Gather(outer, inner, Picks.single(places)))

    def counter(self, name: str) -> Slot:
        count = self.wiring.synapse_count if isinstance(self.wiring, Implicit) else self.wiring.size
        return self.system.constant(self.key(name), SCALAR, count)

    def _space_of(self, end: End) -> Space:
        group = self.groups[end]
        return self.scopes[end].space if group.is_whole else Space(self.key(end), group.size)

    def _declare_own(self, name: str) -> None:
        if not self.owner.is_per_synapse(name):
            return self.declare(name, SCALAR)
        self._refuse_on_shared_weights(f"a value of '{name}' at each synapse")
        return self.declare(name, self.space)

    def _refuse_on_shared_weights(self, what: str) -> None:
        if self.tied_to or isinstance(self.wiring, Convolution | Implicit):
            kind = "a transpose" if self.tied_to else getattr(self.wiring, "kind", "convolutional")
            raise RatesimError(
                f"'{self.owner.name}' is {kind}, and cannot have {what}. Use one value for all: a "
                "number in params= or delay=, or a line flagged (shared)."
            )

    def _lag_in_steps(self) -> np.ndarray:
        if self.owner.delay is None or not self.system.variant.delays:
            return np.zeros(1, np.int32)
        clock, what = self.system.clock, f"The delay of '{self.owner.name}'"
        delay = magnitude_in(self.owner.delay, clock.unit, f"{what}, like dt,")
        if scipy.sparse.issparse(delay) or delay.ndim:
            self._refuse_on_shared_weights("a delay for each synapse")
        return in_steps(
            per_synapse(delay, self.wiring), clock, what, clock.dt in self.owner.excused
        )

    def _is_per_synapse(self, name: str) -> bool:
        return name in self.variables and self.variables[name].space is self.space

    def _is_delayed(self, end: End, stem: str) -> bool:
        return end == "pre" and stem in self.scopes[end].variables

    def _is_silenced(self, stem: str) -> bool:
        """Activity is silenced, and settings such as a time constant are not."""
        sender = self.scopes["pre"].owner
        is_input_layer = all(line.kind is Kind.PARAMETER for line in sender.declared.values())
        is_activity = (
            sender.kind(stem) is not Kind.PARAMETER
            or f"{sender.name}.{stem}" in self.system.driven
            or (
                is_input_layer and stem in sender.declared and not sender.has_flag(stem, "constant")
            )
        )
        return self._hears_lesions and is_activity

    def _unit_value(self, expression: Expression) -> tuple[str, Slot]:
        """The undelayed array behind `x_pre`, `x_post` or prev() of one."""
        split = self.owner.split_name(names(expression)[0])
        assert split is not None
        end, stem = split
        scope, space = self.scopes[end], self.spaces[end]
        if isinstance(expression, Call):
            return stem, self._in_group(scope.memory(stem), end)
        if stem in scope.variables:
            return stem, self._in_group(scope.variables[stem], end)
        value = np.arange(space.size) if stem == "i" else space.size
        if stem in DEGREES:  # at least 1, so that dividing by it is safe where there is no synapse
            value = np.maximum(degrees(self.wiring, at_rows=self.sides[end] == "row"), 1)
        return stem, self.system.constant(self.key(f"{stem}_{end}"), space, value)

    def _in_group(self, slot: Slot, end: End) -> Slot:
        group = self.groups[end]
        if slot.space is SCALAR:
            return self.system.array(self.key(f"({slot.name} at {end})"), self.spaces[end], slot)
        if group.is_whole:
            return slot
        part = self.system.slot(self.key(f"({slot.name} of {end})"), self.spaces[end])
        if isinstance(group.span, slice):
            return self.system.add(Window(part, slot, group.span.start))
        return self.system.add(Gather(part, slot, Picks.single(group.span)))

    def _history(self, expression: Expression, source: Slot) -> History:
        name = names(expression)[0]
        name = self.key(f"history({memory_name(name) if isinstance(expression, Call) else name})")
        if name not in self._histories:
            depth = self._depth
            ring = self.system.slot(name, Space(name, depth * source.space.size))
            self._histories[name] = History(ring, source, depth, self.lag)
            self.system.histories.append(self._histories[name])
        return self._histories[name]

    def _unevenly_delayed(self, expression: Expression) -> Expression:
        stem, slot = self._unit_value(expression)
        value: Expression = Delayed(self._history(expression, slot))
        if not self.lag.all():
            value = call("where", self.undelayed(), At(slot, "column"), value)
        masks: list[Expression] = [At(mask, "column") for mask in self.pre_lesions()]
        return silenced(value, masks) if self._is_silenced(stem) else value

    def _hint(self, name: str) -> str:
        ends = [f"'{name}_{end}'" for end in ENDS if name in self.scopes[end].variables]
        if ends:
            return f"Say which end of the synapse it belongs to: {' or '.join(ends)}."
        stem, _, suffix = name.rpartition("_")
        for end in ENDS:
            if suffix == end:
                owner = self.scopes[end].owner.name
                nearest = super()._hint(name).partition(" Give a new")[0]
                return f"'{owner}' has no variable '{stem}'. {nearest}"
        return super()._hint(name)
