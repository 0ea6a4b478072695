"""One variable of a running network, as its user reads and writes it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pint
import xarray as xr

from ratesim.backends import start_engine
from ratesim.backends.protocol import Chunk, Engine, Feed, Mode
from ratesim.description.variables import Variable
from ratesim.errors import RatesimError
from ratesim.plan.ordering import needed
from ratesim.plan.program import Assign, Load, Slot
from ratesim.running.bind import Binding
from ratesim.units import as_numbers, magnitude_in, split_unit, unit_label

PLAIN = (float, int, np.float64, np.float32)


@dataclass
class Port:
    variable: Variable
    slot: Slot
    shape: tuple[int, ...]  # the batch's dimensions, and then its own
    view: np.ndarray | None = None  # the engine's own memory in that shape, where there is such
    compute: Callable[[], None] | None = None  # what brings it up to date with the state
    is_free: bool = False  # to be written straight into `view`: no sign or limit depends on it
    written_at: float = -np.inf

    def compute_apart(self, binding: Binding, engine: Engine) -> None:
        """Give a plain function of the state, such as a rate, a kernel of its own.

        Reading it then costs no synaptic sum.
        """
        plan, size = binding.plan, binding.batch.size
        rules = needed((*plan.evaluate, *plan.observe, *plan.close), [self.slot])
        read = {leaf for rule in rules for leaf in rule.leaves} - {rule.target for rule in rules}
        is_plain = all(type(r) is Assign for r in rules) and all(type(x) is Slot for x in read)
        if not (is_plain and engine.works_in_place and binding.dtype == np.float64):
            return
        states, no_steps = [slot for slot in plan.carried if slot in read], range(1)
        parts: dict[str, Any] = dict.fromkeys(
            ("prime", "observe", "close", "derive", "advance"), ()
        )
        lone = replace(
            plan, evaluate=(*map(Load, states), *rules), results=(self.slot,), rates={},
            memories={}, histories=(), recorded=(), **parts,
        )  # fmt: skip
        lone = plan.compiled.setdefault(self.slot, lone)
        own = start_engine("numba", lone, binding.values, size, binding.dtype, None)
        rows, first = np.arange(size), np.zeros(1, int)
        feeds = {slot: Feed(engine.read(slot)[:, None], rows, first) for slot in states}
        self.compute = partial(own.prepare(Chunk(no_steps, feeds, 1, {})), 0, 1, Mode.LAST)
        self.view = own.read(self.slot).reshape(self.shape)

    def shaped(self, flat: np.ndarray, batch: int) -> np.ndarray:
        whole = np.broadcast_to(flat, (batch, flat.shape[1]))
        return np.array(self.variable.shaped(whole)).reshape(self.shape)

    def flat(self, value: Any, binding: Binding) -> np.ndarray:
        """A value as (batch or 1, size or 1). Plain numbers are in the variable's own unit."""
        variable, what = self.variable, f"The value for '{self.variable.key}'"
        is_bare = type(value) in (*PLAIN, np.ndarray, list, tuple) or hasattr(value, "detach")
        if not (is_bare or np.isscalar(value) or isinstance(value, pint.Quantity)):
            return self._labelled(value, binding, what)
        has_unit = split_unit(value)[1] is not None
        numbers = magnitude_in(value, variable.unit, what) if has_unit else as_numbers(value, what)
        if not isinstance(numbers, np.ndarray | np.generic):
            return self._labelled(value, binding, what)
        own, sizes = variable.stored_shape, zip(numbers.shape, self.shape, strict=False)
        if numbers.shape in ((), own):
            numbers = np.broadcast_to(numbers, (1, *own))
        elif numbers.ndim == len(self.shape) and all(n in (1, m) for n, m in sizes):
            numbers = np.broadcast_to(numbers, self.shape).reshape(binding.batch.size, *own)
        else:
            shapes = " or ".join(map(str, dict.fromkeys([own, self.shape])))
            raise RatesimError(
                f"{what} must be a number or of shape {shapes}, not {numbers.shape}."
            )
        flat = numbers if variable.is_listed else variable.flat(numbers)
        if np.ndim(value) and np.count_nonzero(flat) < np.count_nonzero(numbers):
            raise RatesimError(f"{what} has values at synapses that do not exist.")
        return np.array(flat[:1] if (flat == flat[0]).all() else flat, np.float64)

    def _labelled(self, value: Any, binding: Binding, what: str) -> np.ndarray:
        value = self.variable.layout.labelled(value, what)
        if isinstance(value, xr.DataArray) and split_unit(value)[1] is None:
            value = value.assign_attrs(units=unit_label(self.variable.unit))
        batch = copy.deepcopy(binding.batch)
        signal = binding.read(self.variable.key, value, batch)[1]
        if signal.starts is not None or batch.dims != binding.batch.dims:
            raise RatesimError(
                f"{what} can only have the dimensions of the batch, {binding.batch.dims}, and its "
                "own. Give any other to simulator(inputs=)."
            )
        return np.array(signal.fixed(batch), np.float64)
