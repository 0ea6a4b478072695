"""The sign of the first change that a variable makes in a cell's output."""

from collections.abc import Collection, Iterable
from functools import lru_cache

from ratesim.equations.expression import Call, Expression, Name, Number, factors, names, nodes
from ratesim.equations.signs.cell import Cell
from ratesim.equations.signs.intervals import ANY, NOTHING, Interval, hull, point
from ratesim.equations.signs.slopes import Bounds, Kicks, Response

# By its equation alone, a linear unit's rate cannot be told from a synaptic filter.
_RATE_NAMES = frozenset({"r", "rate", "R"})


def first_change(bounds: Bounds, source: str, outputs: Iterable[str]) -> Interval:
    """Bounds on the first derivative of any output that a small kick to `source` changes.

    The kick passes one state or prev() in each round. So the shortest paths decide, unless they
    cancel, and feedback comes too late to count.
    """
    changes, rounds = _first_changes(bounds, source, list(outputs))
    found = hull(bound for change in changes.values() for bound in change) if changes else NOTHING

    def is_opposed(seen: Bounds, flat: Expression | None = None) -> bool:
        later = _first_changes(seen, source, list(changes), flat)[0].values()
        return any(change.sign != found.sign for change in later)

    # Behind a gate that is shut, or a gain that is zero for some units, a longer path is the first.
    for response in rounds if found.sign else ():
        for gate in response.gates:
            if is_opposed(bounds, gate) and (
                gate.function != "relu" or bounds.value(gate.arguments[0]).low < 0
            ):
                return ANY
        for part, setting in response.switches:
            low, high = bounds.value(part)
            is_open = low < high and low <= setting.low <= high
            has_state = not bounds.cell.upstream(names(part)).isdisjoint(bounds.cell.updates)
            if is_open and not has_state and is_opposed(bounds.pin(part, setting)):
                return ANY
    return found


def _first_changes(
    bounds: Bounds, source: str, outputs: list[str], flat: Expression | None = None
) -> tuple[dict[str, Interval], list[Response]]:
    """The outputs that change first, and the rounds that it took."""
    cell, rounds = bounds.cell, list[Response]()
    between = cell.downstream([source]) & cell.upstream(outputs)
    states = [name for name in cell.updates if name in between]
    kicks: Kicks = [(Name(source), point(1.0))]
    for _ in range(len(states) + 1):
        rounds.append(response := Response(bounds, kicks, flat))
        changes = {end: change for end in outputs if (change := response.of(Name(end))) != NOTHING}
        if changes:
            return changes, rounds if states else []  # with no state, there is no longer path
        moved = ((Name(state), response.of(cell.updates[state])) for state in states)
        kicks = [kick for kick in moved if kick[1] != NOTHING]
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
    rates = _RATE_NAMES.intersection(own)
    after_transfer = cell.downstream(transfers)
    rate_like = {name for name in transfers if not _is_cost(lines[name], inputs[name], alone)}

    def is_no_output(name: str) -> bool:
        onward = cell.downstream([name]) - {name}
        if name in rates:
            return False
        if name in cell.rates and any(_modulates(cell, name, rate) for rate in rates):
            return True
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


def _modulates(cell: Cell, state: str, rate: str) -> bool:
    """Whether the rate drives a state that acts back on it, or uses it up as depression does."""
    if rate not in cell.upstream(cell.reads[state], cell.definitions.__contains__):
        return False
    products = (names(n) for n in nodes(cell.rates[state]) if getattr(n, "function", "") == "mul")
    is_used_up = any(state in read and rate in read for read in products)
    return is_used_up or state in cell.upstream([rate])


def _is_cost(line: Expression, inputs: Collection[str], alone: Bounds) -> bool:
    """Whether it is the square or the size of something linear, which may be the output itself."""
    for factor, _ in factors(line):
        match factor:
            case Call("abs", (inner,)) | Call("pow", (inner, Number(2.0))):
                return all(alone.is_linear(inner, name) for name in inputs)
    return False
