"""The label that the summary and the diagram give a projection."""

from enum import StrEnum
from functools import partial
from typing import TYPE_CHECKING, Any

from ratesim.description.conditions import Conditions
from ratesim.description.judge import positive_part, slightly, value_range
from ratesim.description.population import Population
from ratesim.description.signs import Signs
from ratesim.equations.expression import Name
from ratesim.equations.signs.cell import SUMMED
from ratesim.equations.signs.intervals import NOTHING, Interval

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses


class Action(StrEnum):
    """What more activity in a projection's source does to its target."""

    EXCITATORY = "excitatory"
    INHIBITORY = "inhibitory"
    MIXED = "both signs"
    VARYING = "sign depends on the state"
    NONE = "delivers nothing"


def action(signs: Signs, synapses: "Synapses") -> Action:
    if synapses.target is None:
        return Action.NONE
    post, target, owner = synapses.post.name, synapses.target, synapses.tied_to or synapses
    learns = owner.is_plastic or "w" in owner.trainable
    units = synapses.site.pre.population.unit_signs()
    if learns and units is not None and signs._read(owner.name, "w", None) == NOTHING:
        by_law = {1: Action.EXCITATORY, -1: Action.INHIBITORY, None: Action.MIXED}
        return by_law[value_range(units[synapses.site.pre.span]).sign]

    def delivery(known: Conditions) -> Interval:
        # The receiving unit's state is left open, as a run may start or drive it anywhere.
        receiver = signs._conditions(known.read, False).bounds(post, {})
        ends = {f"{name}_post": name for name in signs._objects[post].units}
        reads = known.bounds(synapses.name, {}).cell.upstream([SUMMED])
        held = {read: receiver.value(Name(ends[read])) for read in reads if read in ends}
        return signs._delivery(known, synapses, known.read(owner.name, "w", None), held)

    def undriven(owner: str, name: str, rows: Any) -> Interval:
        is_input = isinstance(item := signs._objects[owner], Population) and name in item.declared
        return (slightly(signs._read) if is_input else signs._read)(owner, name, rows)

    delivered, acts = signs._sign(delivery, undriven), signs.effect(synapses)
    if delivered == 0:
        return Action.NONE
    if delivered and acts:
        return Action.EXCITATORY if delivered == acts else Action.INHIBITORY
    delivered = signs._sign(delivery, positive_part(undriven))
    acts = acts or signs._sign(
        partial(signs._effect, post, target, None), positive_part(signs._read)
    )
    return Action.MIXED if delivered and acts else Action.VARYING
