"""Two projections that share one set of weights, in opposite directions."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ratesim.description.component import UNBOUNDED
from ratesim.description.synapse_lines import PLAIN_WEIGHTS
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses


@dataclass(frozen=True)
class Transpose:
    """``synapses.T``: the same weights, used in the other direction."""

    owner: "Synapses"


def tie(synapses: "Synapses", owner: "Synapses") -> None:
    """Check that new synapses can use the owner's weights, and give them their unit."""
    name, site, other = synapses.name, synapses.site, owner.site
    if (site.pre.size, site.post.size) != (other.post.size, other.pre.size):
        raise RatesimError(
            f"'{name}' is the transpose of '{owner.name}', so it must join {other.post.size} "
            f"units to {other.pre.size}, not {site.pre.size} to {site.post.size}."
        )
    if synapses.declared["w"].line != PLAIN_WEIGHTS.line and site.unit != other.unit:
        raise RatesimError(f"'{name}' must declare w in the same unit as '{owner.name}'.")
    is_limited = synapses.bounds != UNBOUNDED or synapses.normalize
    if synapses.is_plastic or is_limited or "w" in set(synapses.trainable) - set(owner.trainable):
        raise RatesimError(
            f"'{name}' shares the weights of '{owner.name}'. Put dw/dt, trainable=, bounds= and "
            "normalize= there."
        )
    if synapses.allowed_pairs:
        raise RatesimError(f"'{name}' shares the synapses of '{owner.name}'. Put mask= there.")
    synapses.units["w"] = other.unit
    synapses.trainable.pop("w", None)
    synapses._define(site=replace(site, unit=other.unit))
