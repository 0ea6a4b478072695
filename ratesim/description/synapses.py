"""Projections from one group of units to another."""

import copy
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from ratesim.description.admission import admitted, check_arguments, checked_delay
from ratesim.description.component import (
    Bounds,
    Component,
    check_object_name,
    parse_bounds,
    refuse_arguments,
)
from ratesim.description.connection import (
    Connection,
    Rule,
    Site,
    kernel_in_order,
    refilled,
    without_masked,
)
from ratesim.description.correlation import correlate
from ratesim.description.layout import Layout
from ratesim.description.masks import read_mask
from ratesim.description.pair_labels import matrix_layout, order_of, ordered
from ratesim.description.population import Population, as_subgroup
from ratesim.description.signs import ask_for_effect, lone_signs
from ratesim.description.subgroup import Subgroup
from ratesim.description.synapse_lines import End, adds_weights, at_end, read_lines, summed_from
from ratesim.description.ties import Transpose, tie
from ratesim.description.weights import Weights
from ratesim.description.wiring import Shared, Sparse
from ratesim.equations.expression import names
from ratesim.equations.parser import Equation, Kind
from ratesim.equations.signs.cell import Cell
from ratesim.errors import RatesimError
from ratesim.units import ONE, Unit, magnitude_in, with_unit


class Synapses(Component):
    """A projection: equations that hold at each synapse from `pre` to `post`.

    The line ``x_post = ... : unit (summed)`` adds its value over each receiving unit's synapses
    into that unit's parameter ``x``. ``dw/dt = ...`` or ``w = prev(w) + ...`` makes the
    weights plastic.

    Parameters
    ----------
    pre, post
        Populations or subgroups. Their variables are read as ``x_pre`` and ``x_post``.
    equations
        At most one summed line, and any state, definitions and parameters of a synapse.
    w
        An array indexed [post, pre], a SciPy sparse matrix, a rule from `ratesim.connect`, or
        ``other.T``, which shares another projection's weights.
    mask
        A boolean [post, pre] array or sparse matrix. Where it is False there is no synapse.
    name
        By default ``"{pre}_to_{post}"``.
    params
        The value of each other name in the equations: a number, or a [post, pre] array.
    delay
        One time, or a [post, pre] array of times, by which every ``x_pre`` lags.
    effect
        +1 or -1: how the target variable acts on the cell. By default it is the sign of the
        first change that it makes in the cell's output.
    trainable
        True for the weights, or the names that training may change.
    bounds
        ``(low, high)`` for the weights, with None for no bound.
    normalize
        "l1" or "l2": hold the weights onto each unit, or each kernel, at norm 1.

    Examples
    --------
    >>> import ratesim as rs
    >>> cells = rs.Population(2, "dr/dt = -r + relu(1 - I) \\n I : 1", name="E")
    >>> mutual = rs.Synapses(cells, cells, "I_post = w * r_pre (summed)", w=[[0, 2], [2, 0]])
    >>> mutual.name, mutual.effect
    ('E_to_E', -1)
    """

    pre: Population | Subgroup
    post: Population | Subgroup
    site: Site
    summed: Equation | None
    delay: Any
    given_effect: int | None
    bounds: Bounds
    normalize: str | None
    tied_to: "Synapses | None"
    _weights: Weights
    _seed: int | None
    _network: Any  # a weak reference to the last network that handed it out
    saved_polarity: int | None  # for Dale's law, where a file's weights kept to another rule
    # What a file may hold although it has no effect: "w", and the dt at which delays vanish.
    excused: frozenset[str | float] = frozenset()
    allowed_pairs: Sparse | None = None  # from mask=
    _order: Mapping[str, Any] = {}  # the labels that w came with, for ends that have none

    def __init__(
        self,
        pre: Population | Subgroup,
        post: Population | Subgroup,
        equations: str,
        *,
        w: Any = None,
        mask: Any = None,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        delay: Any = None,
        effect: int | None = None,
        trainable: bool | Iterable[str] | Mapping[str, Any] = False,
        bounds: tuple[Any, Any] | None = None,
        normalize: str | None = None,
        **unsupported: Any,
    ) -> None:
        source, target = as_subgroup(pre, "pre"), as_subgroup(post, "post")
        name = check_object_name(f"{pre.name}_to_{post.name}" if name is None else name)
        refuse_arguments(name, unsupported)
        check_arguments(name, w, effect, normalize, params)
        own, summed = read_lines(equations, name, target.population)
        self._define(name=name, equations=equations, pre=pre, post=post, normalize=normalize)
        self._define(
            site=Site(name, source, target, own["w"].unit),
            summed=summed,
            given_effect=None if effect is None else int(effect),
            bounds=parse_bounds(bounds, own["w"].unit, f"bounds of '{name}'"),
            tied_to=w.owner if isinstance(w, Transpose) else None,
            _weights=Weights(),
            _seed=None,
            _network=None,
            saved_polarity=None,
        )
        if normalize and any(0 < abs(bound) < np.inf for bound in self.bounds):
            raise RatesimError(f"'{name}' is normalised, so its bounds can only be 0 or None.")
        self._define(_order=order_of(w, self.site))
        if mask is not None:
            mask = self._ordered(mask, f"The mask of '{name}'", may_repeat=True)
            self._define(allowed_pairs=read_mask(mask, self.site))
        self._declare(own.values(), params)
        self._declare_trainable(["w"] * trainable if isinstance(trainable, bool) else trainable)
        if delay is not None:
            what = f"The delay of '{name}'"
            delay = checked_delay(self._ordered(delay, what), self.site, what)
        self._define(delay=delay)
        if self.tied_to is None:
            self.set("w", w)
        else:
            tie(self, self.tied_to)

    @property
    def T(self) -> Transpose:
        """These weights transposed, as the `w` of a projection that shares them."""
        if self.tied_to is not None:
            raise RatesimError(f"'{self.name}' is itself a transpose of '{self.tied_to.name}'.")
        return Transpose(self)

    @property
    def target(self) -> str | None:
        """The variable of `post` that is summed into."""
        return self.summed.name.removesuffix("_post") if self.summed else None

    @property
    def effect(self) -> int:
        """+1 if the target variable raises the receiving cell, and -1 if it lowers it."""
        network = self._network and self._network()
        effect = (network.signs() if network else lone_signs(self)).effect(self)
        if effect is None:
            raise ask_for_effect(self)
        return effect

    @property
    def obeys_dale(self) -> bool:
        return self.summed is not None and self.site.pre.population.sign is not None

    @property
    def connection(self) -> Connection:
        """The wiring and weights. For a transpose these are its owner's, not transposed."""
        if self.tied_to is not None:
            return self.tied_to.seeded(self._seed).connection
        return self._weights.connection(self.site, self._seed, partial(admitted, self))

    def split_name(self, name: str) -> tuple[End, str] | None:
        """('pre', 'r') for 'r_pre'. As in Brian, `i` and `j` number the units at the two ends."""
        return None if name in self.units else at_end(name, self.site)

    def unit_of(self, name: str, time: Unit) -> Unit | None:
        if found := self.split_name(name):
            return getattr(self.site, found[0]).population.units.get(found[1], ONE)
        return super().unit_of(name, time)

    def sent_names(self) -> dict[str, str]:
        """The sender's variables that reach the summed line, other than by teaching the weights."""
        ends = {name: self.split_name(name) for name in summed_from(self.summed, self.declared)}
        return {name: end[1] for name, end in ends.items() if end and end[0] == "pre"}

    def reads(self, name: str) -> bool:
        lines = [*self.declared.values(), *filter(None, [self.summed])]
        return any(line.expression and name in names(line.expression) for line in lines)

    @cached_property
    def uses_weights(self) -> bool:
        return self.reads("w") or self.is_plastic

    @property
    def is_plastic(self) -> bool:
        """Whether a rule changes its weights: ``dw/dt = ...`` or ``w = prev(w) + ...``."""
        return self.kind("w") is not Kind.PARAMETER

    def is_per_synapse(self, name: str) -> bool:
        if name in self.declared:
            return name not in self.shared
        return bool(self.stored[name].ndim)

    def layout_of(self, name: str) -> Layout:
        if not self.is_per_synapse(name):
            return Layout()
        wiring = self.connection.wiring
        if isinstance(wiring, Shared):
            return Layout(wiring.dims, wiring.shape)
        return matrix_layout(self.site, self._order)

    def within(self, network: Any) -> Self:
        """These same synapses, as that network sees them."""
        view = self.seeded(network.seed)
        view._define(_network=weakref.ref(network))
        return view

    def seeded(self, seed: int | None) -> Self:
        """These same synapses, as a network with that seed sees them."""
        if seed == self._seed:
            return self
        view = copy.copy(self)
        view._define(_seed=seed)
        return view

    def get(self, name: str) -> Any:
        if name != "w":
            return super().get(name)
        connection = self.connection
        if self.tied_to is None:
            return with_unit(self._weights.lend(connection), self.site.unit)
        if isinstance(connection.wiring, Sparse):
            return with_unit(connection.as_given().T.copy(), self.site.unit)
        weights = self.tied_to._weights.lend(connection)
        return with_unit(weights.T if connection.is_matrix else weights, self.site.unit)

    def set(self, name: str, value: Any) -> None:
        if name != "w":
            return super().set(name, value)
        if self.tied_to is not None or isinstance(value, Transpose):
            owner = self.tied_to or value.owner
            raise RatesimError(
                f"A tie between '{self.name}' and '{owner.name}' is fixed when the synapses are "
                f"made, and its weights are set as '{owner.name}.w'."
            )
        self._define(excused=self.excused - {"w"})
        rule: Any = self._weights.rule
        if rule and self._seed is None and not isinstance(value, Rule) and np.ndim(value) == 0:
            value = replace(rule, weight=value)  # one weight for the synapses yet to be drawn
        if isinstance(value, Rule) and value.needs_seed:
            return self._weights.replace(value)
        if isinstance(value, Rule):
            connection = value.wire(self.site, np.random.default_rng(0))
        else:
            connection = value if isinstance(value, Connection) else self._connect(value)
        return self._weights.replace(admitted(self, connection))

    def correlate(self, pre: Any, post: Any) -> Any:
        """The Hebbian term ``post * pre`` at each synapse, averaged over the batch.

        `pre` and `post` are arrays or DataArrays of the two groups' shapes, after any batch
        dimensions. The result has the form of `w`. For a kernel, it is summed over positions.
        """
        wiring = self.connection.wiring
        flat = correlate(self.site, wiring, pre, post, transposed=self.tied_to is not None)
        result = Connection(wiring, flat).as_given()
        return result.T if self.tied_to is not None and self.connection.is_matrix else result

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_network": None}

    def __repr__(self) -> str:
        return f"Synapses('{self.name}', from {self.site.pre!r} to {self.site.post!r})"

    def _read_cell(self, time: Unit) -> Cell:
        lines = [*self.declared.values(), *filter(None, [self.summed])]
        lines = [line for line in lines if (line.name, line.kind) != ("w", Kind.DEFINITION)]
        return Cell.read(lines, lambda name: self.unit_of(name, time), time, 1)

    def _connect(self, value: Any) -> Connection:
        what, is_wired = f"'{self.name}.w'", self._weights.is_wired(self._seed)
        if is_wired and not self.connection.is_matrix:
            value = kernel_in_order(value)
        else:
            value = self._ordered(without_masked(value), what, adds_weights(self))
        numbers = magnitude_in(value, self.site.unit, what)
        wiring = self.connection.wiring if is_wired else self.allowed_pairs
        return refilled(wiring, numbers, self.site)

    def _ordered(self, value: Any, what: str, may_repeat: bool = False) -> Any:
        return ordered(value, self.site, self._order, what, may_repeat)

    def _fit(self, numbers: Any, what: str) -> Any:
        if numbers.ndim:
            self.site.check_shape(numbers.shape, what)
        return numbers

    def _copy_onto(self, twins: Mapping[str, Any]) -> Self:
        """A copy with its own weights, between the copies of its populations."""
        twin = self._copy()
        pre, post = (
            Subgroup(twins[group.name], group.selection)
            for group in (self.site.pre, self.site.post)
        )
        twin._define(
            site=Site(self.name, pre, post, self.site.unit),
            pre=pre.population if pre.is_whole else pre,
            post=post.population if post.is_whole else post,
        )
        if self.tied_to is not None:
            twin._define(tied_to=twins[self.tied_to.name])
        else:
            own = Connection(self.connection.wiring, self.connection.weights.copy())
            twin._define(_weights=Weights.given(own))
        return twin
