"""The vocabulary of a plan: arrays, and the few operations that fill them.

Every array is (batch, size). Either length may be 1, and then stands for all.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

import numpy as np

from ratesim.description.clock import Clock
from ratesim.description.wiring import Wiring
from ratesim.equations.expression import ZERO, Expression, Number, call, leaves, map_leaves

Side = Literal["row", "column"]
Part = Literal["all", "positive", "negative"]
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Space:
    """What an array has one value for: some units, or the synapses of a wiring."""

    name: str
    size: int
    wiring: Wiring | None = None
    shape: tuple[int, ...] = ()  # of a population's grid


SCALAR = Space("scalar", 1)


@dataclass(frozen=True)
class Slot(Expression):
    """A named array, of the run's dtype or, if it is wide, of float64."""

    name: str
    space: Space = field(compare=False, repr=False)
    wide: bool = field(default=False, compare=False, repr=False)

    def __hash__(self) -> int:
        return hash(self.name)

    def derived(self, label: str, space: Space | None = None) -> "Slot":
        return Slot(f"{self.name} {label}", space or self.space, self.wide)

    @property
    def twin(self) -> "Slot":
        owner, _, name = self.name.partition(".")
        return Slot(f"{owner}.float64({name})", self.space, wide=True)

    def dtype(self, of_run: np.dtype) -> np.dtype:
        return np.dtype(np.float64) if self.wide else of_run


@dataclass(frozen=True)
class Time(Expression):
    """The time at a fraction of the present step."""

    fraction: float = 0.0


@dataclass(frozen=True)
class StepSize(Expression):
    pass


@dataclass(frozen=True)
class Exact(Expression):
    """A number, the time or the step size in float64, whatever the run's dtype."""

    leaf: Number | Time | StepSize


@dataclass(frozen=True)
class At(Expression):
    """At a synapse: the value of the unit on one side of it."""

    slot: Slot
    side: Side


@dataclass(frozen=True, eq=False)
class History:
    """The last `depth` values of `source`. That of step k is row k % depth of `ring`."""

    ring: Slot
    source: Slot
    depth: int
    lag: np.ndarray  # in steps: one number, or one for each synapse


@dataclass(frozen=True)
class Delayed(Expression):
    """At a synapse: the value that its sending unit had that synapse's lag ago."""

    history: History


@dataclass(frozen=True)
class Operation:
    """Fills `target` from `operand`, if it has one. `line` is the equation that it serves."""

    target: Slot
    operand: Expression | None
    line: str = field(default="", kw_only=True, compare=False)

    @cached_property
    def leaves(self) -> list[Expression]:
        return [] if self.operand is None else leaves(self.operand)

    @property
    def is_local(self) -> bool:
        """Whether each unit's result depends on that unit alone."""
        return isinstance(self, Assign | Load | Window)

    def reads(self) -> Iterator[Slot]:
        for leaf in self.leaves:
            if isinstance(leaf, Slot | At):
                yield leaf.slot if isinstance(leaf, At) else leaf
            elif isinstance(leaf, Delayed):
                yield leaf.history.ring

    def reading(self, slots: Mapping[Slot, Slot]) -> Self:
        """The same operation on other slots, into the same target."""
        return replace(self.renamed(slots), target=self.target)

    def renamed(self, slots: Mapping[Slot, Slot], time: Time | None = None) -> Self:
        def change(leaf: Expression) -> Expression:
            if isinstance(leaf, At):
                return At(slots.get(leaf.slot, leaf.slot), leaf.side)
            if isinstance(leaf, Slot):
                return slots.get(leaf, leaf)
            return time if time and isinstance(leaf, Time) else leaf

        operand = None if self.operand is None else map_leaves(self.operand, change)
        return replace(self, target=slots.get(self.target, self.target), operand=operand)


@dataclass(frozen=True)
class Assign(Operation):
    """Evaluate an expression at every unit or synapse of the target's space."""

    operand: Expression


@dataclass(frozen=True)
class Reduce(Operation):
    operand: Slot
    function: str  # sum, mean or max


@dataclass(frozen=True)
class Window(Operation):
    """target[k] = operand[k + offset], and 0 where that lies outside."""

    operand: Slot
    offset: int


@dataclass(frozen=True, eq=False)
class Picks:
    """For each unit, a row of int32 places in another array. In rows of one, -1 picks nothing."""

    places: np.ndarray

    @classmethod
    def single(cls, places: np.ndarray) -> "Picks":
        return cls(np.ascontiguousarray(places, np.int32).reshape(-1, 1))


@dataclass(frozen=True)
class Picking(Operation):
    """With `by`, only the first place in each row at which that array is largest counts."""

    operand: Slot
    picks: Picks
    by: Slot | None = None

    @property
    def is_local(self) -> bool:
        return isinstance(self, Gather) and self.picks.places.shape[1] == 1

    def reads(self) -> Iterator[Slot]:
        yield from filter(None, (self.operand, self.by))

    def renamed(self, slots: Mapping[Slot, Slot], time: Time | None = None) -> Self:
        return replace(super().renamed(slots), by=self.by and slots.get(self.by, self.by))

    def transposed(self, target: Slot, operand: Slot) -> "Picking":
        opposite = Scatter if isinstance(self, Gather) else Gather
        return opposite(target, operand, self.picks, self.by, line=self.line)


class Gather(Picking):
    """target[k] = the sum of the operand at row k's places."""


class Scatter(Picking):
    """The transpose of `Gather`: operand[k] adds to the target at row k's places."""


@dataclass(frozen=True)
class Product(Operation):
    """Sum weight * operand into one side of a wiring: all of the terms, or those of one sign.

    The weights are constant, and shared by the whole batch.
    """

    operand: Slot
    weight: Slot
    into: Side
    part: Part = "all"

    def reads(self) -> Iterator[Slot]:
        yield from (self.operand, self.weight)


@dataclass(frozen=True)
class SynapseSum(Operation):
    """Evaluate an expression at every synapse of `over`, and sum it into one side."""

    operand: Expression
    over: Space
    into: Side


@dataclass(frozen=True)
class DelayedProduct(Product):
    """A product in which each synapse has its own lag.

    With the history's ring as its operand, it sums the synapses that have a lag. With the present
    values, it sums the others, which `undelayed` marks if there are any.
    """

    history: History = field(kw_only=True)
    undelayed: Slot | None = field(kw_only=True)

    @property
    def reads_the_past(self) -> bool:
        return self.operand == self.history.ring

    def reads(self) -> Iterator[Slot]:
        yield from super().reads()
        if self.undelayed:
            yield self.undelayed

    def as_loop(self) -> SynapseSum:
        sent: Expression = (
            Delayed(self.history) if self.reads_the_past else At(self.operand, "column")
        )
        if self.undelayed:
            choices = (ZERO, sent) if self.reads_the_past else (sent, ZERO)
            sent = call("where", self.undelayed, *choices)
        term = call("mul", self.weight, sent)
        if self.part != "all":
            term = call("maximum" if self.part == "positive" else "minimum", term, ZERO)
        return SynapseSum(self.target, term, self.weight.space, self.into, line=self.line)


@dataclass(frozen=True)
class Load(Operation):
    """Take this step's value from outside: an input, a lesion mask or noise."""

    operand: None = None


@dataclass(frozen=True)
class Recall(Operation):
    """The value of a history's source, one uniform lag ago. The operand is its ring."""

    operand: Slot
    history: History


@dataclass(frozen=True)
class Push(Operation):
    """Write this step's value into the ring that is the target, or with `fill` into all of it."""

    operand: Slot
    history: History
    fill: bool = False


@dataclass(frozen=True)
class Accumulate(Operation):
    """Add an expression, at every entry of `over`, to a total that lasts from step to step.

    With a history, each entry adds to the place in that ring which it would read.
    """

    operand: Expression
    over: Space
    history: History | None = None

    def reads(self) -> Iterator[Slot]:
        yield from (*super().reads(), self.target)


@dataclass(frozen=True)
class Outer(Operation):
    """At each synapse, add (its row's value of `rows`) * (its column's of the operand) to a total.

    The whole batch adds to the one total. With a history, it covers the same synapses as a
    `DelayedProduct` of that operand.
    """

    operand: Slot
    rows: Slot
    history: History | None = None

    @property
    def reads_the_past(self) -> bool:
        return self.history is not None and self.operand == self.history.ring

    def reads(self) -> Iterator[Slot]:
        yield from (self.operand, self.rows)

    def renamed(self, slots: Mapping[Slot, Slot], time: Time | None = None) -> Self:
        return replace(super().renamed(slots), rows=slots.get(self.rows, self.rows))


@dataclass(frozen=True)
class Spread(Operation):
    """The transpose of a `DelayedProduct` of the past: it adds where that one reads."""

    operand: Slot
    weight: Slot
    history: History

    def reads(self) -> Iterator[Slot]:
        yield from (self.operand, self.weight)


@dataclass(frozen=True)
class Noise:
    """Independent draws for each trial, step and, unless `shared`, unit."""

    slot: Slot
    stream: str
    shared: bool = False
    uniform: bool = False
    is_white: bool = False


Operations = tuple[Operation, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything a backend needs to advance a network.

    A run from the initial values begins with `prime`, and every run then with `setup`. A step is:

    1. `evaluate`: the definitions and sums that the dynamics need;
    2. `observe`, on a recorded or the last step: what only the recording needs;
    3. on a recorded step, the `sampled` arrays are stored;
    4. `close`, on the last step: what only the final result needs;
    5. `derive`: each state's rate of change;
    6. `advance`: any further stages, then the new state, memories and histories.
    """

    clock: Clock
    values: Mapping[Slot, np.ndarray]  # initial values and parameters
    prime: Operations
    setup: Operations
    evaluate: Operations
    observe: Operations
    close: Operations
    derive: Operations
    advance: Operations
    rates: Mapping[Slot, Slot]  # each state's target in `derive`
    memories: Mapping[Slot, Slot]  # each prev(x), and its x
    histories: tuple[History, ...]
    noises: tuple[Noise, ...]
    recorded: tuple[Slot, ...]
    results: tuple[Slot, ...]  # what is read after the last step
    twinned: frozenset[Slot] = frozenset()  # the values and carried slots that have a wide twin
    window_sums: Mapping[Slot, Slot] = field(default_factory=dict)  # each, and what it adds up
    opening: Operations = ()  # before a call's first step: the rings that follow from others

    def with_twins(self, values: Mapping[Slot, Any]) -> dict[Slot, Any]:
        """A twin starts from its slot's value, unless it is given one of its own."""
        return {**{s.twin: values[s] for s in self.twinned if s in values}, **values}

    @cached_property
    def step(self) -> Operations:
        return (*self.evaluate, *self.observe, *self.close, *self.derive, *self.advance)

    @cached_property
    def carried(self) -> tuple[Slot, ...]:
        """What one step hands to the next."""
        states = (*self.rates, *self.memories)
        twins = (slot.twin for slot in states if slot in self.twinned)
        return (*states, *twins, *(history.ring for history in self.histories))

    @cached_property
    def varying(self) -> set[Slot]:
        return {operation.target for operation in self.step}

    @cached_property
    def sampled(self) -> tuple[Slot, ...]:
        """The recorded arrays that can change from step to step."""
        varying = self.varying
        return tuple(slot for slot in self.recorded if slot in varying)

    @cached_property
    def loaded(self) -> tuple[Slot, ...]:
        return tuple(operation.target for operation in self.step if isinstance(operation, Load))

    @cached_property
    def momentary(self) -> tuple[Slot, ...]:
        """The results that each step computes anew."""
        return tuple(s for s in self.results if s in self.varying and s not in self.carried)

    @cached_property
    def work(self) -> int:
        """Roughly how many values one step of one batch element computes."""
        spaces = ((op.target, *op.reads()) for op in (*self.evaluate, *self.derive))
        return 1 + sum(max(slot.space.size for slot in slots) for slots in spaces)

    @cached_property
    def compiled(self) -> dict[Any, Any]:
        """Where a backend keeps what it has made of this plan."""
        return {}

    def kept(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(plan, *arguments)`, made only once."""
        if (key := (make, *arguments)) not in self.compiled:
            self.compiled[key] = make(self, *arguments)
        return self.compiled[key]
