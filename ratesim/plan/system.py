"""A network's equations over plain arrays, before any order or integrator is chosen."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ratesim.description.clock import Clock
from ratesim.equations.expression import Expression
from ratesim.plan.program import Assign, History, Noise, Operation, Slot, Space


@dataclass(frozen=True)
class Variant:
    """What a run's inputs and options change in the program, as opposed to in its values."""

    timed: Collection[str] = ()  # names whose values come step by step
    batched: Collection[str] = ()  # names whose values differ across the batch
    plastic: bool = True
    delays: bool = True


@dataclass
class System:
    clock: Clock
    variant: Variant
    driven: Collection[str]  # the parameters that inputs or synapses set at every step
    slots: dict[str, Slot] = field(default_factory=dict)
    values: dict[Slot, np.ndarray] = field(default_factory=dict)
    declared: list[Slot] = field(default_factory=list)  # whose values are bound for each call
    rules: dict[Slot, Operation] = field(default_factory=dict)  # true at every instant
    derivatives: dict[Slot, Assign] = field(default_factory=dict)
    memories: dict[Slot, Slot] = field(default_factory=dict)
    histories: list[History] = field(default_factory=list)
    noises: dict[Slot, Noise] = field(default_factory=dict)
    held: set[Slot] = field(default_factory=set)  # computed once a step, not in every stage
    products: dict[tuple, Slot] = field(default_factory=dict)
    sum_targets: set[Slot] = field(default_factory=set)
    delayed_sums: set[Slot] = field(default_factory=set)
    after_step: list[Operation] = field(default_factory=list)
    white_noise: tuple[str, str] | None = None  # the object and line of its first use

    def slot(self, name: str, space: Space) -> Slot:
        return self.slots.setdefault(name, Slot(name, space))

    def constant(self, name: str, space: Space, value: np.ndarray | float) -> Slot:
        slot = self.slot(name, space)
        self.values[slot] = np.asarray(value, np.float64).reshape(1, np.size(value))
        return slot

    def add(self, rule: Operation) -> Slot:
        self.rules[rule.target] = rule
        return rule.target

    def array(self, name: str, space: Space, expression: Expression, line: str = "") -> Slot:
        """A slot that holds the expression: a new one, unless it already is one."""
        if isinstance(expression, Slot) and expression.space is space:
            return expression
        known = self.rules.get(Slot(name, space))
        if known is not None and known.operand != expression:
            return self.array(f"{name}'", space, expression, line)
        return self.add(Assign(self.slot(name, space), expression, line=line))


def memory_name(variable: str) -> str:
    """The name under which the last step's value of a variable is kept."""
    return f"prev({variable})"


def lesion_name(owner: str, position: int) -> str:
    return f"{owner}.lesion({position})"
