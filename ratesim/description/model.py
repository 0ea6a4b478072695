"""A whole network as data: its objects, step size, method, seed, lesions and clamps."""

import copy
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, Self, TypeVar

import xarray as xr

from ratesim.description.actions import action
from ratesim.description.clamps import Clamp, make_clamp
from ratesim.description.clock import Clock
from ratesim.description.component import Component
from ratesim.description.judge import Answers, value_range
from ratesim.description.lesions import add_mask, lesion_layout, lesion_mask
from ratesim.description.methods import choose_method
from ratesim.description.population import Population
from ratesim.description.signs import Signs
from ratesim.description.synapses import Synapses
from ratesim.equations.parser import Kind
from ratesim.equations.signs.intervals import hull
from ratesim.errors import RatesimError, suggest
from ratesim.units import with_unit

AnyModel = TypeVar("AnyModel", bound="Model")


def check_seed(seed: Any) -> int:
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise RatesimError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}.")
    return int(seed)


def derived_seed(*sources: int) -> int:
    """A seed whose noise has nothing in common with that of any other."""
    return int.from_bytes(hashlib.sha256(repr(sources).encode()).digest()[:8]) >> 1


class Model:
    """The part of a `Network` that describes it, and that a plan is made from."""

    def __init__(self, objects: Iterable[Any], dt: Any, method: str | None, seed: int) -> None:
        self.clock = Clock.from_dt(dt)
        self._seed = self.noise_seed = check_seed(seed)
        self.programs: dict[tuple, Any] = {}  # shared with copies, and kept by `running.programs`
        self.follows_format1 = False  # in going on with a file that the first release began
        self.lesions: dict[str, tuple[xr.DataArray, ...]] = {}
        self.clamps: dict[str, tuple[Clamp, ...]] = {}  # by variable; the last one wins
        self._objects: dict[str, Population | Synapses] = {}
        self._answers: Answers = {}
        # Those of a larger piece of work, such as a sweep, of which this network runs a part.
        self.fixed_effects: Mapping[str, int | None] = {}
        for item in objects:
            for member in item if isinstance(item, list | tuple) else [item]:
                self._add(member)
        if not self.populations:
            raise RatesimError("A Network needs at least one Population.")
        for synapses in self._objects.values():
            self._check_links(synapses)
            if isinstance(synapses, Synapses):
                self._check_members(synapses)
                synapses._define(_seed=self.seed)
                synapses.within(self)
        self.summed = {f"{s.post.name}.{s.target}" for s in self.synapses.values() if s.target}
        self.unit_dims = {name for item in self.populations.values() for name in item.coords}
        self.method = method

    @property
    def method(self) -> str:
        """The integration method: the one that was named, or else the one chosen."""
        return self._method

    @method.setter
    def method(self, name: str | None) -> None:
        self._method, self.method_is_named = "euler" if name is None else name, name is not None
        with suppress(RatesimError, RecursionError):  # the plan explains what is wrong
            if name is None:
                self._method = choose_method(self._objects.values(), self.clock.unit, self.summed)

    @property
    def dt(self) -> Any:
        return with_unit(self.clock.dt, self.clock.unit)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def populations(self) -> dict[str, Population]:
        return {name: item for name, item in self._objects.items() if isinstance(item, Population)}

    @property
    def synapses(self) -> dict[str, Synapses]:
        items = self._objects.items()
        return {name: item.seeded(self.seed) for name, item in items if isinstance(item, Synapses)}

    @property
    def objects(self) -> dict[str, Population | Synapses]:
        return {**self.populations, **self.synapses}

    def __getitem__(self, name: str) -> Any:
        """The population or synapses of that name."""
        if not isinstance(name, str) or name not in self._objects:
            hint = suggest(str(name), self._objects)
            raise RatesimError(f"The network has no object {name!r}. {hint}")
        item = self._objects[name]
        return item.within(self) if isinstance(item, Synapses) else item

    def __contains__(self, name: str) -> bool:
        return name in self._objects

    def find(self, key: str) -> tuple[Population | Synapses, str]:
        """The object and variable that "object.variable" names."""
        if not isinstance(key, str) or "." not in key:
            keys = [f"{name}.{v}" for name, item in self._objects.items() for v in item.units]
            nearest = [other for other in keys if other.endswith(f".{key}")]
            hint = f"Did you mean '{nearest[0]}'?" if nearest else suggest(str(key), keys)
            raise RatesimError(f"{key!r} must have the form 'object.variable'. {hint}")
        name, _, variable = key.partition(".")
        return self[name], self[name].known(variable)

    def action(self, name: str) -> str:
        """What more activity in a projection's source does to its target, as the summary says."""
        if not isinstance(self[name], Synapses):
            raise RatesimError(f"'{name}' is a population, and only a projection has an action.")
        return str(action(self.signs(), self[name]))

    def signs(self, given: Mapping[str, Any] | None = None, late: Collection[str] = ()) -> Signs:
        return Signs(self.objects, self.clock, given, late, self._answers, self.fixed_effects)

    def copy(self) -> Self:
        """A network whose objects can be changed without changing these."""
        twins: dict[str, Any] = {name: item._copy() for name, item in self.populations.items()}
        for synapses in sorted(self.synapses.values(), key=lambda s: s.tied_to is not None):
            twins[synapses.name] = synapses._copy_onto(twins)
        for item in twins.values():
            links = item._links.items()
            item._define(_links={name: link.onto(twins[link.source.name]) for name, link in links})
        twin = copy.copy(self)
        twin._objects = {name: twins[name] for name in self._objects}
        twin.lesions, twin._answers = dict(self.lesions), dict(self._answers)
        return twin

    def lesion(self, name: str, units: Any = None) -> Self:
        """A new network in which some units send nothing, or a projection delivers nothing.

        Parameters
        ----------
        name
            A population or synapses. Lesioned units still compute their own input, and the
            transpose of a lesioned projection is left intact.
        units
            Flat indices or a boolean mask; by default all. A boolean DataArray may also have
            `time` and batch dimensions: a lesion that starts mid-run, or many lesions at once.
        """
        target = self[name.name if isinstance(name, Component) else name]
        mask, twin = lesion_mask(target, units), self.copy()
        earlier = self.lesions.get(target.name, ())
        twin.lesions[target.name] = add_mask(earlier, mask, lesion_layout(target))
        return twin

    def clamp(self, variable: str, value: Any, units: Any = None) -> Self:
        """A new network in which some units are held at a value, whatever their equation says.

        Parameters
        ----------
        variable
            A state, definition or summed variable of a population, as in "I.r".
        value
            A number, one for each unit of the population, or a DataArray, which may have `time`
            and batch dimensions.
        units
            As for `lesion`. Where a mask over `time` ends, a state goes on from its held value.
        """
        owner, name = self.find(variable)
        key = f"{owner.name}.{name}"
        if not isinstance(owner, Population):
            raise RatesimError(
                f"Only a population can be clamped, and '{key}' belongs to synapses."
            )
        if owner.kind(name) is Kind.PARAMETER and key not in self.summed:
            raise RatesimError(f"'{key}' is a parameter. Set it, or give it in inputs=.")
        clamp, twin = make_clamp(owner, name, value, units), self.copy()
        twin.clamps, twin._answers = self.clamps | {key: (*self.clamps.get(key, ()), clamp)}, {}
        held = hull([*value_range(clamp.value.values), *owner._imposed.get(name, ())])
        twin[owner.name]._define(_imposed={**owner._imposed, name: held}, _cells={})
        return twin

    def _interventions(self) -> list[xr.DataArray]:
        """The arrays of all lesions and clamps."""
        clamps = (array for own in self.clamps.values() for clamp in own for array in clamp)
        return [*(mask for masks in self.lesions.values() for mask in masks), *clamps]

    def _map_interventions(self, change: Callable[[xr.DataArray], xr.DataArray]) -> None:
        self.lesions = {name: tuple(map(change, masks)) for name, masks in self.lesions.items()}
        self.clamps = {
            key: tuple(Clamp(*map(change, clamp)) for clamp in own)
            for key, own in self.clamps.items()
        }

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"programs": {}}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _add(self, item: Any) -> None:
        if not isinstance(item, Population | Synapses):
            raise RatesimError(f"A Network holds Populations and Synapses, not {item!r}.")
        if item.name in self._objects:
            raise RatesimError(f"Two objects are named '{item.name}'. Give one another name=.")
        self._objects[item.name] = item

    def _check_links(self, item: Component) -> None:
        for name, link in item._links.items():
            if self._objects.get(link.source.name) is not link.source.population:
                raise RatesimError(
                    f"'{item.name}.{name}' is linked to a population '{link.source.name}' that is "
                    "not in the network. Pass that same object to Network too."
                )

    def _check_members(self, synapses: Synapses) -> None:
        owner = synapses.tied_to
        for population in (synapses.site.pre.population, synapses.site.post.population):
            if self._objects.get(population.name) is not population:
                raise RatesimError(
                    f"'{synapses.name}' joins a population '{population.name}' that is not in the "
                    "network. Pass that same object to Network too."
                )
        member = self._objects.get(owner.name) if owner else None
        if owner and not (isinstance(member, Synapses) and member._weights is owner._weights):
            raise RatesimError(
                f"'{synapses.name}' shares the weights of '{owner.name}', which is not in the "
                "network. Pass it to Network too."
            )
