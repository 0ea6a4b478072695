"""The checks of what a projection is given: its options, weights and delay."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse

from ratesim.description.connection import Connection, Site
from ratesim.description.constraints import (
    NORM_ORDERS,
    check_bounds,
    check_options_fit,
    check_signs,
    normalised,
    weight_signs,
)
from ratesim.description.masks import masked
from ratesim.description.signs import lone_signs
from ratesim.errors import RatesimError
from ratesim.units import ONE, as_numbers, split_unit, with_unit

if TYPE_CHECKING:
    from ratesim.description.synapses import Synapses


def check_arguments(name: str, w: Any, effect: Any, normalize: Any, params: Any) -> None:
    if w is None:
        raise RatesimError(
            f"'{name}' needs w=: a [post, pre] array, or a rule such as "
            "rs.connect.random(p=0.1, weight=0.5). There is no separate connect() step."
        )
    if isinstance(effect, np.ndarray) or effect not in (None, 1, -1):
        raise RatesimError(f"effect of '{name}' must be +1 or -1, not {effect!r}.")
    if normalize not in (None, *NORM_ORDERS):
        raise RatesimError(f"normalize of '{name}' must be 'l1' or 'l2', not {normalize!r}.")
    if params and "w" in params:
        raise RatesimError(f"The weights of '{name}' are given as w=, not in params.")


def admitted(synapses: "Synapses", connection: Connection) -> Connection:
    """New weights, masked, checked and normalised."""
    if synapses.allowed_pairs:
        connection = masked(connection, synapses.allowed_pairs, synapses.site)
    check_options_fit(connection.wiring, synapses)
    check_bounds(connection.weights, synapses)
    if synapses.obeys_dale and not synapses.saved_polarity:  # the network checks what is open here
        signs = lone_signs(synapses)
        positive, negative = (signs.polarity(synapses, w, connected=False) or 0 for w in (1, -1))
        is_plain = positive == -negative
        if factor := is_plain and positive * (signs.certain_effect(synapses) or 0):
            wanted = weight_signs(synapses, connection.wiring, factor)
            check_signs(connection.weights, wanted, synapses, connection.wiring)
    if synapses.normalize is None:
        return connection
    order = NORM_ORDERS[synapses.normalize]
    return Connection(connection.wiring, normalised(connection.weights, connection.wiring, order))


def checked_delay(delay: Any, site: Site, what: str) -> Any:
    magnitude, unit = split_unit(delay)
    numbers = as_numbers(magnitude, what).copy()
    if numbers.ndim:
        site.check_shape(numbers.shape, what)
    stored = numbers.tocoo().data if scipy.sparse.issparse(numbers) else numbers
    if not np.all((stored >= 0) & (stored < np.inf)):
        raise RatesimError(f"{what} must be finite and not negative.")
    return with_unit(numbers if numbers.ndim else float(numbers), unit or ONE)


def check_weights_are_read(
    projections: Collection["Synapses"], given: Collection[str] = ()
) -> None:
    """Weights that no equation reads may only be ones. `given` are the keys of the inputs."""
    read = {(s.tied_to or s).name for s in projections if s.uses_weights}
    for own in (s for s in projections if s.name not in read and s.tied_to is None):
        matters = "w" in own.trainable or (own.connection.weights != 1).any()
        if f"{own.name}.w" in given or (matters and "w" not in own.excused):
            raise RatesimError(
                f"No equation of '{own.name}' reads w, so its weights would have no effect. "
                "Multiply by it, as in 'I_post = w * r_pre (summed)'. To say only which synapses "
                "exist, give fixed ones: w=1, a rule without weight=, or a sparse matrix of ones."
            )
