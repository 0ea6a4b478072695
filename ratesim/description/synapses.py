"""Projections from one group of units to another."""

import copy
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import scipy.sparse
import xarray as xr

from ratesim.description.clock import Clock
from ratesim.description.component import (
    UNBOUNDED,
    Bounds,
    Component,
    check_object_name,
    parse_bounds,
    refuse_arguments,
)
from ratesim.description.connection import (
    KERNEL_DIMS,
    Connection,
    Rule,
    Site,
    from_matrix,
    kernel_in_order,
    refuse_repeats,
    without_masked,
)
from ratesim.description.constraints import NORM_ORDERS, check_signs, extremes, normalised
from ratesim.description.correlation import correlate
from ratesim.description.layout import Layout, is_labelled_sparse
from ratesim.description.population import Population, Subgroup, as_subgroup
from ratesim.description.signs import Signs, ask_for_effect
from ratesim.description.weights import Weights
from ratesim.description.wiring import Convolution, Sparse, Wiring
from ratesim.equations.expression import Name, factors, names
from ratesim.equations.parser import Equation, Kind, parse_equations
from ratesim.equations.signs.cell import Cell
from ratesim.errors import RatesimError, line_error, suggest
from ratesim.units import ONE, Table, Unit, as_numbers, magnitude_in, second, split_unit, with_unit

SPLITS = ("exc", "inh", "exc_sent", "inh_sent")
End = Literal["pre", "post"]
ENDS: tuple[End, End] = ("pre", "post")
DEGREES: dict[str, End] = {"N_incoming": "post", "N_outgoing": "pre"}


@dataclass(frozen=True)
class Transpose:
    """``synapses.T``: the same weights, used in the other direction."""

    owner: "Synapses"


class Synapses(Component):
    """A projection: equations that hold at each synapse from `pre` to `post`.

    The line ``x_post = ... : unit (summed)`` adds its value over each receiving unit's synapses
    into that unit's parameter ``x``. ``dw/dt = ...`` makes the weights plastic.

    Parameters
    ----------
    pre, post
        Populations or subgroups. Their variables are read as ``x_pre`` and ``x_post``.
    equations
        At most one summed line, and any state, definitions and parameters of a synapse.
    w
        An array indexed [post, pre], a SciPy sparse matrix, a rule from `ratesim.connect`, or
        ``other.T``, which shares another projection's weights.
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
    _order: Mapping[str, Any] = {}  # the labels that w came with, for ends that have none

    def __init__(
        self,
        pre: Population | Subgroup,
        post: Population | Subgroup,
        equations: str,
        *,
        w: Any = None,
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
        self._define(name=name, equations=equations, pre=pre, post=post, normalize=normalize)
        own = self._own_equations(parse_equations(equations, name), target.population)
        self._define(
            site=Site(name, source, target, own["w"].unit),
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
        self._take_order(w)
        self._declare(own.values(), params)
        self._declare_trainable(["w"] * trainable if isinstance(trainable, bool) else trainable)
        self._define(delay=self._check_delay(delay))
        if self.tied_to is None:
            self.set("w", w)
        else:
            self._check_tie(self.tied_to)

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
        effect = (network.signs() if network else self._lone_signs()).effect(self)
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
        return self._weights.connection(self.site, self._seed, self._admit)

    def split_name(self, name: str) -> tuple[End, str] | None:
        """('pre', 'r') for 'r_pre'. As in Brian, `i` and `j` number the units at the two ends."""
        if name in self.units:
            return None
        if name in DEGREES:
            return DEGREES[name], name
        stem, _, suffix = {"i": "i_pre", "j": "i_post"}.get(name, name).rpartition("_")
        for end in ENDS:
            if suffix == end and stem in (*getattr(self.site, end).population.units, "i", "N"):
                return end, stem
        return None

    def unit_of(self, name: str, time: Unit) -> Unit | None:
        if found := self.split_name(name):
            return getattr(self.site, found[0]).population.units.get(found[1], ONE)
        return super().unit_of(name, time)

    def sent_names(self) -> dict[str, str]:
        """The sender's variables that reach the summed line, other than by teaching the weights."""
        lines, seen = [self.summed] if self.summed else [], {"w": None}
        for line in lines:
            for name in names(line.expression) if line.expression else ():
                if name not in seen:
                    seen[name] = None
                    lines += [self.declared[name]] if name in self.declared else []
        ends = {name: self.split_name(name) for name in seen}
        return {name: end[1] for name, end in ends.items() if end and end[0] == "pre"}

    def reads(self, name: str) -> bool:
        lines = [*self.declared.values(), *filter(None, [self.summed])]
        return any(line.expression and name in names(line.expression) for line in lines)

    @cached_property
    def uses_weights(self) -> bool:
        return self.reads("w") or self.kind("w") is Kind.STATE

    @property
    def adds_weights(self) -> bool:
        """Whether two synapses of one pair act as one with the sum of their weights."""
        if not (self.summed and self.summed.expression) or self.kind("w") is Kind.STATE:
            return False
        parts = [f for f in factors(self.summed.expression) if "w" in names(f[0])]
        own = [line.expression for line in self.declared.values() if line.expression]
        is_plain = not own and not any(map(self.reads, ["N", *DEGREES]))
        return parts == [(Name("w"), False)] and is_plain and not self.normalize

    def is_per_synapse(self, name: str) -> bool:
        if name in self.declared:
            return name not in self.shared
        return bool(self.stored[name].ndim)

    def layout_of(self, name: str) -> Layout:
        if not self.is_per_synapse(name):
            return Layout()
        wiring = self.connection.wiring
        if isinstance(wiring, Convolution):
            return Layout(KERNEL_DIMS, wiring.shape)
        return self._matrix_layout()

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
        weights = connection.as_given()
        weights = weights.T if weights.ndim == 2 else weights
        weights = weights.copy() if isinstance(connection.wiring, Sparse) else weights
        return with_unit(weights, self.site.unit)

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
        return self._weights.replace(self._admit(connection))

    def correlate(self, pre: Any, post: Any) -> Any:
        """The Hebbian term ``post * pre`` at each synapse, averaged over the batch.

        `pre` and `post` are arrays or DataArrays of the two groups' shapes, after any batch
        dimensions. The result has the form of `w`. For a kernel, it is summed over positions.
        """
        wiring = self.connection.wiring
        flat = correlate(self.site, wiring, pre, post, transposed=self.tied_to is not None)
        result = Connection(wiring, flat).as_given()
        return result.T if self.tied_to is not None and result.ndim == 2 else result

    def weight_signs(self, wiring: Wiring, factor: int) -> np.ndarray:
        """What Dale's law asks of each weight or of all, if positive ones act with that sign."""
        signs = self.site.pre.population.unit_signs()
        assert signs is not None
        signs = signs[self.site.pre.span] * np.int8(factor)
        if np.ptp(signs) == 0:
            return signs[:1]
        if isinstance(wiring, Convolution):
            maps = wiring.source if self.tied_to is None else wiring.target
            if np.ptp(signs.reshape(maps[0], -1), axis=1).any():
                raise RatesimError(
                    f"'{self.name}' uses one kernel at all positions, so the sign of "
                    f"'{self.pre.name}' must be the same within each channel."
                )
        return wiring.at_columns(signs) if self.tied_to is None else wiring.at_rows(signs)

    def check_bounds(self, weights: np.ndarray) -> None:
        low, high = self.bounds
        if not weights.size:
            return
        smallest, largest = extremes(weights)
        if not np.isfinite([smallest, largest]).all():
            raise RatesimError(f"The weights of '{self.name}' hold NaN or infinity.")
        if smallest < low or largest > high:
            raise RatesimError(
                f"The weights of '{self.name}' run from {smallest:g} to {largest:g}, outside its "
                f"bounds ({low:g}, {high:g})."
            )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_network": None}

    def __repr__(self) -> str:
        return f"Synapses('{self.name}', from {self.site.pre!r} to {self.site.post!r})"

    def _read_cell(self, time: Unit) -> Cell:
        lines = [*self.declared.values(), *filter(None, [self.summed])]
        return Cell.read(lines, lambda name: self.unit_of(name, time), time, 1)

    def _lone_signs(self) -> Signs:
        """As far as they can be judged outside a network, whose step is not known yet."""
        objects = {
            item.name: item for item in (self.site.pre.population, self.site.post.population)
        }
        clock = Clock(1.0, second)
        try:
            self.site.post.population.cell(second), self.cell(second)
        except RatesimError:
            clock = Clock(1.0, ONE)
        return Signs(objects | {self.name: self}, clock)

    def _own_equations(self, parsed: Iterable[Equation], post: Population) -> dict[str, Equation]:
        """Set the summed line aside, and return the lines that declare this object's variables."""
        own = {"w": Equation(Kind.PARAMETER, "w", None, ONE, frozenset(), "w : 1")}
        self._define(summed=None)
        for equation in parsed:
            if problem := self._line_problem(equation, post):
                raise line_error(self.name, equation.line, problem)
            if "summed" in equation.flags:
                self._define(summed=equation)
            else:
                own[equation.name] = equation
        return own

    def _line_problem(self, equation: Equation, post: Population) -> str | None:
        name, target = equation.name, equation.name.removesuffix("_post")
        if "summed" not in equation.flags:
            if name.endswith(("_pre", "_post")):
                return "Only a line that ends in (summed) may set a variable of a population."
            if name == "w" and (equation.kind is Kind.DEFINITION or "shared" in equation.flags):
                return "'w' is given by w=, so it can only be declared or have a dw/dt."
            return f"'{name}' is recorded for all synapses. Rename it." if name in SPLITS else None
        if self.summed is not None:
            return "Synapses have one (summed) line. Put this one in a second Synapses."
        if name == target:
            return f"A (summed) line sets a variable of '{post.name}', written as 'x_post'."
        if target not in post.declared:
            hint = suggest(target, post.declared)
            return f"'{post.name}' has no line '{target} : unit' to sum into. Add one. {hint}"
        declaration = post.declared[target]
        if declaration.kind is not Kind.PARAMETER or declaration.flags:
            return (
                f"Only a plain parameter can be summed into, but '{post.name}' has: "
                f"{declaration.line}"
            )
        return None

    def _check_delay(self, delay: Any) -> Any:
        if delay is None:
            return None
        what = f"The delay of '{self.name}'"
        magnitude, unit = split_unit(self._ordered(delay, what))
        numbers = self._fit(as_numbers(magnitude, what), what).copy()
        stored = numbers.tocoo().data if scipy.sparse.issparse(numbers) else numbers
        if not np.all((stored >= 0) & (stored < np.inf)):
            raise RatesimError(f"{what} must be finite and not negative.")
        return with_unit(numbers if numbers.ndim else float(numbers), unit or ONE)

    def _check_tie(self, owner: "Synapses") -> None:
        site, other = self.site, owner.site
        if (site.pre.size, site.post.size) != (other.post.size, other.pre.size):
            raise RatesimError(
                f"'{self.name}' is the transpose of '{owner.name}', so it must join "
                f"{other.post.size} units to {other.pre.size}, not {site.pre.size} to "
                f"{site.post.size}."
            )
        if self.declared["w"].line != "w : 1" and site.unit != other.unit:
            raise RatesimError(f"'{self.name}' must declare w in the same unit as '{owner.name}'.")
        limited = self.bounds != UNBOUNDED or self.normalize
        if (
            self.kind("w") is Kind.STATE
            or limited
            or "w" in set(self.trainable) - set(owner.trainable)
        ):
            raise RatesimError(
                f"'{self.name}' shares the weights of '{owner.name}'. Put dw/dt, trainable=, "
                "bounds= and normalize= there."
            )
        self.units["w"] = other.unit
        self.trainable.pop("w", None)
        self._define(site=Site(self.name, site.pre, site.post, other.unit))

    def _connect(self, value: Any) -> Connection:
        """New weights from numbers. They keep the present wiring if they fit it."""
        what = f"'{self.name}.w'"
        wiring = self.connection.wiring if self._weights.is_wired(self._seed) else None
        if isinstance(wiring, Convolution):
            value = kernel_in_order(value)
        else:
            value = self._ordered(without_masked(value), what, self.adds_weights)
        numbers = magnitude_in(value, self.site.unit, what)
        if wiring is None or scipy.sparse.issparse(numbers):
            return from_matrix(numbers, self.site)
        if numbers.ndim == 0:
            return Connection(wiring, np.full(wiring.size, numbers, np.float64))
        if isinstance(wiring, Convolution):
            if (1, 1, *numbers.shape)[-4:] != wiring.shape:
                raise RatesimError(f"{what} is a kernel of {wiring.shape}, not {numbers.shape}.")
            return Connection(wiring, np.array(numbers, np.float64).ravel())
        if isinstance(wiring, Sparse) and numbers.shape == wiring.shape:
            kept = wiring.flatten(numbers).astype(np.float64)
            if np.count_nonzero(kept) == np.count_nonzero(numbers):
                return Connection(wiring, kept)
        return from_matrix(numbers, self.site)

    def _admit(self, connection: Connection) -> Connection:
        self.check_bounds(connection.weights)
        if self.obeys_dale and not self.saved_polarity:  # the network checks what is open here
            signs = self._lone_signs()
            positive, negative = (signs.polarity(self, w, connected=False) or 0 for w in (1, -1))
            is_plain = positive == -negative
            if factor := is_plain and positive * (signs.certain_effect(self) or 0):
                check_signs(connection.weights, self.weight_signs(connection.wiring, factor), self)
        if self.normalize is None:
            return connection
        order = NORM_ORDERS[self.normalize]
        return Connection(
            connection.wiring, normalised(connection.weights, connection.wiring, order)
        )

    def _matrix_layout(self) -> Layout:
        labels, aliases = {}, dict(self._order)
        for dim, group in (("post", self.site.post), ("pre", self.site.pre)):
            layout = group.population.layout
            if len(layout.dims) == 1 and (layout.labels or not group.is_whole):
                coordinate = layout.coords[layout.dims[0]][group.span]
                labels[dim] = xr.Variable(dim, coordinate.values, coordinate.attrs)
                if layout.labels and layout.dims[0] not in layout.labels:
                    aliases[dim] = next(iter(layout.labels.values())).values[group.span]
        return Layout(("post", "pre"), (self.site.post.size, self.site.pre.size), labels, aliases)

    def _take_order(self, w: Any) -> None:
        """Between units without labels, those of the weights order the other matrices."""
        if not isinstance(w, xr.DataArray | Table) or w.ndim != 2:
            return
        given, layout = self._labelled(w, f"'{self.name}.w'").indexes, self._matrix_layout()
        order = {
            end: given[end]
            for end in ENDS
            if end in given
            and end not in layout.labels
            and {*given[end]} != {*layout.coords[end].values}
        }
        if self.site.pre == self.site.post and len(order) == 2:
            order["pre"] = order["post"] if {*order["pre"]} == {*order["post"]} else order["pre"]
        self._define(_order=order)

    def _labelled(self, value: Any, what: str) -> Any:
        if isinstance(value, xr.DataArray) and not {"post", "pre"} & set(value.dims):
            axes = [value.get_index(dim).rename(dim) for dim in value.dims]
            return self._matrix_layout().oriented(value, axes, what) if value.ndim == 2 else value
        return self._matrix_layout().labelled(value, what) if isinstance(value, Table) else value

    def _ordered(self, value: Any, what: str, may_repeat: bool = False) -> Any:
        if is_labelled_sparse(value):
            return self._matrix_layout().labelled(value, what)
        if not may_repeat:
            refuse_repeats(value, what)
        value = self._labelled(value, what)
        if isinstance(value, xr.DataArray) and {"post", "pre"} & set(value.dims):
            return self._matrix_layout().fixed_value(value, what)
        return value

    def _fit(self, numbers: Any, what: str) -> Any:
        if numbers.ndim:
            self.site.check_shape(numbers.shape, what)
        return numbers

    def _copy_onto(self, twins: Mapping[str, Any]) -> Self:
        """A copy with its own weights, between the copies of its populations."""
        twin = self._copy()
        pre, post = (
            Subgroup(twins[group.name], group.first, group.last)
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


def check_weights_are_read(projections: Collection[Synapses], given: Collection[str] = ()) -> None:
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
