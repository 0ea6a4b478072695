"""The equations of one unit or one synapse, in the form that the sign analysis reads."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ratesim.equations.dimensions import UnitOf, strip_units
from ratesim.equations.expression import Call, Expression, Name, Number, call, names
from ratesim.equations.functions import DRAWS, REDUCTIONS, is_noise
from ratesim.equations.parser import Equation, Kind
from ratesim.units import Unit

SUMMED = "summed term"  # the name of a synapse's summed line
WHITE = "white "  # before the name of noise that stands in a differential equation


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

    @cached_property
    def updates(self) -> dict[str, Expression]:
        """What moves each thing that lasts from step to step."""
        return self.rates | {memory: Name(name) for memory, name in self.memories.items()}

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
            case Call(function, (argument,)) if function in REDUCTIONS:
                own, rest = self._named(argument, is_rate, size), f"others({len(self.others)})"
                self.others[rest] = own, 1 if function == "max" else size - 1
                whole = call("maximum" if function == "max" else "add", own, Name(rest))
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
