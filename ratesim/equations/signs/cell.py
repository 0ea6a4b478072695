"""The equations of one unit or one synapse, in the form that the sign analysis reads."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from ratesim.equations.dimensions import UnitOf, strip_units
from ratesim.equations.events import Event
from ratesim.equations.expression import Call, Expression, Name, Number, call, names
from ratesim.equations.functions import DRAWS, REDUCTIONS, is_noise
from ratesim.equations.parser import Equation, Kind
from ratesim.equations.signs.intervals import Interval
from ratesim.units import Unit

SUMMED = "summed term"  # the name of a synapse's summed line
WHITE = "white "  # before the name of noise that stands in a differential equation

_JOINS = {"max": "maximum", "min": "minimum"}


@dataclass(frozen=True, eq=False)
class Cell:
    """Lines over plain numbers, whose only leaves are names.

    `prev(x)` is a name, listed in `memories`. A reduction is one unit's own term and a name for
    all the others', which `others` maps to that term and to how many of them add up.
    """

    definitions: dict[str, Expression] = field(default_factory=dict)
    rates: dict[str, Expression] = field(default_factory=dict)
    memories: dict[str, str] = field(default_factory=dict)
    others: dict[str, tuple[Expression, int]] = field(default_factory=dict)
    limits: dict[str, Interval] = field(default_factory=dict)  # that a state is held within
    resets: dict[str, list[Expression]] = field(default_factory=dict)  # that a state may jump to
    jumps: dict[str, Expression] = field(default_factory=dict)  # its change by a reset
    imposed: dict[str, Interval] = field(default_factory=dict)  # by a clamp

    @classmethod
    def read(cls, equations: Iterable[Equation], unit_of: UnitOf, time: Unit, size: int) -> "Cell":
        cell = cls()
        for line in equations:
            if line.expression is not None:
                is_state = line.kind is Kind.STATE
                unit = line.unit / time if is_state else line.unit
                plain = cell._named(strip_units(line.expression, unit, unit_of), is_state, size)
                name = SUMMED if "summed" in line.flags else line.name
                (cell.rates if is_state else cell.definitions)[name] = plain
        return cell

    def with_event(self, event: Event, unit_of: UnitOf, size: int) -> "Cell":
        def plain(line: Equation) -> Expression:
            assert line.expression is not None
            return self._named(strip_units(line.expression, line.unit, unit_of), False, size)

        test, values = plain(event.condition), [(s.name, plain(s)) for s in event.statements]
        before = self.upstream(names(test))
        for name, value in values:
            self.resets.setdefault(name, []).append(value)
            if name not in before:  # for the others, a reset is feedback
                is_step = isinstance(value, Call) and value.function in ("add", "sub")
                change: Expression = call("sub", value, Name(name))
                if isinstance(value, Call) and is_step and value.arguments[0] == Name(name):
                    change = call(value.function, Number(0.0), value.arguments[1])
                earlier = self.jumps.get(name, Number(0.0))
                self.jumps[name] = call("add", earlier, call("mul", test, change))
        return replace(self)  # without what it has cached

    @cached_property
    def updates(self) -> dict[str, Expression]:
        """What moves each thing that lasts from step to step."""
        jumping = {name: call("add", self.rates[name], jump) for name, jump in self.jumps.items()}
        return self.rates | jumping | {memory: Name(name) for memory, name in self.memories.items()}

    @cached_property
    def reads(self) -> dict[str, list[str]]:
        return {name: names(line) for name, line in (self.definitions | self.updates).items()}

    def upstream(self, ends: Iterable[str], passes: Callable[[str], bool] = bool) -> set[str]:
        """`ends`, and all that acts on them through the lines that `passes` accepts."""
        return _closure(ends, {name: read for name, read in self.reads.items() if passes(name)})

    def downstream(self, sources: Iterable[str]) -> set[str]:
        """`sources`, and all that they act on."""
        return _closure(sources, self._readers)

    @cached_property
    def _readers(self) -> dict[str, list[str]]:
        readers: dict[str, list[str]] = {}
        for reader, read in self.reads.items():
            for name in read:
                readers.setdefault(name, []).append(reader)
        return readers

    def _named(self, node: Expression, is_rate: bool, size: int) -> Expression:
        match node:
            case Name(name) if is_rate and is_noise(name):
                return Name(WHITE + name)
            case Call("prev", (Name(name),)):
                self.memories[f"prev({name})"] = name
                return Name(f"prev({name})")
            case Call(function) if function in DRAWS:
                return Name(f"{function}()")
            case Call("eq", (Name("i"), Call("argmax", (x,))) | (Call("argmax", (x,)), Name("i"))):
                own, rest = self._named(x, is_rate, size), f"others({len(self.others)})"
                self.others[rest] = own, 1
                return call("ge", own, Name(rest))
            case Call(function, (argument,)) if function in REDUCTIONS:
                own, rest = self._named(argument, is_rate, size), f"others({len(self.others)})"
                self.others[rest] = own, size - 1 if function in ("sum", "mean") else 1
                if function == "argmax":  # an index, which may move either way
                    return call("mod", call("sub", own, Name(rest)), Number(size))
                whole = call(_JOINS.get(function, "add"), own, Name(rest))
                return call("div", whole, Number(size)) if function == "mean" else whole
            case Call(function, arguments):
                return Call(function, tuple(self._named(a, is_rate, size) for a in arguments))
        return node


def _closure(starts: Iterable[str], edges: Mapping[str, list[str]]) -> set[str]:
    found, pending = set(), list(starts)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += edges.get(name, ())
    return found
