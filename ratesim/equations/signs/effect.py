"""The sign of the first change that a variable makes in a cell's output."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from ratesim.equations.expression import Call, Expression, Name, Number, factors
from ratesim.equations.signs.cell import Cell
from ratesim.equations.signs.intervals import ANY, NOTHING, Interval, hull, point
from ratesim.equations.signs.slopes import Bounds, Kicks, Response


def first_change(bounds: Bounds, source: str, outputs: Iterable[str]) -> Interval:
    """Bounds on the first derivative of any output that a small kick to `source` changes.

    The kick passes one state or prev() in each round. So the shortest paths decide, unless they
    cancel, and feedback comes too late to count.
    """
    changes, gates = _first_changes(bounds, source, list(outputs), None)
    found = [bound for change in changes.values() for bound in change]
    # Behind a gate that is shut, a longer path to the same output is the first.
    for gate in gates if found and hull(found).sign else ():
        later = _first_changes(bounds, source, list(changes), gate)[0].values()
        opposed = [change for change in later if change.sign != hull(found).sign]
        if opposed and (gate.function != "relu" or bounds.value(gate.arguments[0]).low < 0):
            return ANY
    return hull(found) if found else NOTHING


def _first_changes(
    bounds: Bounds, source: str, outputs: list[str], flat: Expression | None
) -> tuple[dict[str, Interval], list[Call]]:
    """The outputs that change first, and the gates that the kick has met by then."""
    cell, gates = bounds.cell, list[Call]()
    between = cell.downstream([source]) & cell.upstream(outputs)
    states = [name for name in cell.updates if name in between]
    kicks: Kicks = [(Name(source), point(1.0))]
    for _ in range(len(states) + 1):
        response = Response(bounds, kicks, flat)
        changes = {end: change for end in outputs if (change := response.of(Name(end))) != NOTHING}
        if changes:
            return changes, gates + response.gates
        moved = ((Name(state), response.of(cell.updates[state])) for state in states)
        kicks = [kick for kick in moved if kick[1] != NOTHING]
        gates += response.gates
    return {}, []


def effect(bounds: Bounds, source: str, sent: Collection[str], pooled: Collection[str]) -> Interval:
    """By the variables that the cell sends, or else by all that could be its output."""
    if not bounds.cell.downstream([source]).isdisjoint(sent):
        return first_change(bounds, source, sent)
    outputs = possible_outputs(bounds.cell, source, frozenset(pooled))
    return hull(bound for name in outputs for bound in first_change(bounds, source, [name]))


@lru_cache(maxsize=256)
def possible_outputs(cell: Cell, source: str, pooled: frozenset[str]) -> list[str]:
    """All that `source` acts on, but for currents, filters, feedback and population totals."""
    reached, lines = cell.downstream([source]), cell.definitions | cell.updates
    own = sorted(reached - {source} - set(cell.memories) - pooled)
    inputs = {name: reached.intersection(cell.reads[name]) - {name} for name in own}
    alone = Bounds(Cell(), lambda name: ANY)  # so that each line is judged by itself
    transfers = {n for n in own if not all(alone.is_linear(lines[n], read) for read in inputs[n])}
    after_transfer = cell.downstream(transfers)
    rate_like = {name for name in transfers if not _is_cost(lines[name], inputs[name], alone)}

    def is_no_output(name: str) -> bool:
        onward = cell.downstream([name]) - {name}
        if name in transfers:
            return False
        if inputs[name] <= transfers & onward:  # it follows the rate, and acts back on it
            return name in cell.rates
        if name not in after_transfer and onward & rate_like:  # it filters the input
            return True
        before = cell.upstream([name], cell.definitions.__contains__)
        is_current = source in before and before.isdisjoint(transfers & set(cell.definitions))
        return is_current and not onward.isdisjoint({*cell.rates, *rate_like})

    return [name for name in own if not is_no_output(name)] or own or [source]


def _is_cost(line: Expression, inputs: Collection[str], alone: Bounds) -> bool:
    """Whether it is the square or the size of something linear, which may be the output itself."""
    for factor, _ in factors(line):
        match factor:
            case Call("abs", (inner,)) | Call("pow", (inner, Number(2.0))):
                return all(alone.is_linear(inner, name) for name in inputs)
    return False
