"""The order in which a step's rules can be computed."""

from collections.abc import Collection, Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

from ratesim.errors import RatesimError
from ratesim.plan.program import Operation, Operations, Slot


def in_order(rules: Mapping[Slot, Operation]) -> Operations:
    """Each rule after those that it reads."""
    graph = {slot: [s for s in rule.reads() if s in rules] for slot, rule in rules.items()}
    try:
        return tuple(rules[slot] for slot in TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise _cycle_error([rules[slot] for slot in error.args[1][:-1]]) from None


def needed(ordered: Operations, wanted: Iterable[Slot], known: Collection[Slot] = ()) -> Operations:
    """The ordered rules that it takes to compute `wanted`, given `known`."""
    open_slots, kept = set(wanted), []
    for rule in reversed(ordered):
        if rule.target in open_slots and rule.target not in known:
            kept.append(rule)
            open_slots.update(rule.reads())
    return tuple(reversed(kept))


def _cycle_error(cycle: list[Operation]) -> RatesimError:
    variables = [rule.target.name for rule in cycle if "(" not in rule.target.name]
    lines = dict.fromkeys(
        f"    {rule.target.name.partition('.')[0]}: {rule.line}" for rule in cycle if rule.line
    )
    return RatesimError(
        f"These variables form a cycle within one step: {' -> '.join(variables + variables[:1])}\n"
        + "\n".join(lines)
        + "\nBreak it with prev(...), a delay, or a state variable (dx/dt = ...)."
    )
