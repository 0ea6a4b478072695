"""A network's equations over plain arrays, before any order or integrator is chosen."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from ratesim.description.clock import Clock
from ratesim.equations.expression import Expression
from ratesim.errors import RatesimError
from ratesim.plan.program import Assign, History, Noise, Operation, Slot, Space

MAX_LAG = 10**8


@dataclass(frozen=True)
class Lags:
    """In place of a projection's own delay, and with a past of `depth` steps."""

    owner: str
    packed: bytes  # which can be hashed
    depth: int

    @property
    def steps(self) -> np.ndarray:
        return np.frombuffer(self.packed, np.int32).copy()


@dataclass(frozen=True)
class Variant:
    """What a run's inputs and options change in the program, as opposed to in its values."""

    timed: Collection[str] = ()  # names whose values come step by step
    batched: Collection[str] = ()  # names whose values differ across the batch
    plastic: bool = True
    delays: bool = True
    lags: tuple[Lags, ...] = ()
    average: bool = False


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
    bounds: dict[Slot, tuple[float, float]] = field(default_factory=dict)  # of states
    clamped: list[tuple[Slot, Slot, Slot]] = field(default_factory=list)  # state, mask, value
    clamp_masks: set[Expression] = field(default_factory=set)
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


def in_steps(delay: np.ndarray, clock: Clock, what: str, may_vanish: bool = False) -> np.ndarray:
    """Delays as whole steps: one number if they are all the same."""
    steps = np.floor(delay / clock.dt + 0.5 + 1e-9)
    if delay.any() and not steps.any() and not may_vanish:
        raise RatesimError(
            f"{what} is at most {clock.describe(delay.max())}, which rounds to no step of dt = "
            f"{clock.describe(clock.dt)}. Check its unit, use a smaller dt, or leave it out."
        )
    if steps.max(initial=0) > MAX_LAG:
        raise RatesimError(f"{what} is over {MAX_LAG:,} steps long. Check its unit.")
    uniform = not steps.size or np.ptp(steps) == 0
    return (np.array([steps.max(initial=0)]) if uniform else steps).astype(np.int32)


def memory_name(variable: str) -> str:
    """The name under which the last step's value of a variable is kept."""
    return f"prev({variable})"


def clamp_name(key: str, position: int, part: str) -> str:
    owner, _, variable = key.partition(".")
    return f"{owner}.clamp({variable}, {position}, {part})"


def lesion_name(owner: str, position: int) -> str:
    return f"{owner}.lesion({position})"
