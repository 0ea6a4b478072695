"""A network's dynamics as one differentiable function of its state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch_arrays import TorchArrays
from ratesim.description.model import Model
from ratesim.description.variables import check_can_be_given, find_variable
from ratesim.errors import RatesimError, line_error
from ratesim.plan.build import build_plan
from ratesim.plan.program import Slot, Time
from ratesim.running.bind import Binding
from ratesim.running.options import Options
from ratesim.training.tensors import AsNumpy


class VectorField:
    """``field(state)`` is d(state)/dt, or for a model with `prev` the next state.

    Time is in the unit of dt, and each state in its declared unit.

    Attributes
    ----------
    variables
        Maps "object.variable" to its slice of the flat state. Where `prev(x)` is read, the entry is
        `x`, unless `x` is a state too: then it is "object.prev(x)".
    initial
        The network's initial state.
    discrete
        Whether a call gives the state after one step.
    """

    def __init__(
        self,
        model: Model,
        inputs: Mapping[str, Any],
        parameters: Sequence[str],
        ignore_delays: bool,
    ) -> None:
        self._arrays = TorchArrays(np.dtype(np.float64), "cpu")
        self._parameters = {key: find_variable(model, key) for key in parameters}
        for key, value in inputs.items():
            if "time" in getattr(value, "dims", ()):
                raise RatesimError(f"A vector field needs constant inputs, but '{key}' has time.")
        for variable in self._parameters.values():
            check_can_be_given(model, variable, is_timed=False)
        model, changing = model.copy(), [variable.key for variable in self._parameters.values()]
        options = Options(inputs, plastic=False)
        binding = Binding(model, None, options, changing=changing, delays=not ignore_delays)
        system, self._signs = binding.program.system, binding.signs
        if binding.batch.size > 1 or any(s.starts is not None for s in binding.signals.values()):
            raise RatesimError("A vector field needs inputs and lesions with no time or batch.")
        if system.histories:
            raise RatesimError(
                f"'{system.histories[0].ring.name.partition('.')[0]}' has a delay, so the present "
                "state does not determine the dynamics. Fixed points do not depend on delays, but "
                "their stability does: pass ignore_delays=True to go on without them."
            )
        self.discrete = bool(system.memories)
        self._slots = system.slots
        self._plan = plan = build_plan(system, model.method if self.discrete else "euler")
        if not plan.carried:
            raise RatesimError("The network has no state: no dx/dt and no prev().")
        for rule in plan.step:
            if any(isinstance(leaf, Time) for leaf in rule.leaves):
                owner = rule.target.name.partition(".")[0]
                problem = "A vector field cannot depend on t. Make that term a parameter."
                raise line_error(owner, rule.line, problem)
        values = binding.values
        self._values = {
            slot: self._arrays.convert(np.array(value)) for slot, value in values.items()
        }

        self.variables: dict[str, slice] = {}
        self._places: dict[Slot, slice] = {}
        initial, end = [], 0
        for slot in plan.carried:
            source = plan.memories.get(slot, slot)
            end += slot.space.size
            self._places[slot] = slice(end - slot.space.size, end)
            self.variables[slot.name if source in plan.rates else source.name] = self._places[slot]
            initial.append(np.broadcast_to(values[source][0], slot.space.size))
        self.initial = np.concatenate(initial).astype(np.float64)
        self._fixed = self._prepared({})

    def __call__(self, state: Any, values: Mapping[str, Any] | None = None) -> Tensor:
        """`state` is (..., n). Each of `values` is a number, per unit, or one for each state."""
        state, plan = self._arrays.convert(state), self._plan
        if state.shape[-1:] != self.initial.shape:
            raise RatesimError(
                f"The state must end in {self.initial.shape}, not {tuple(state.shape)}."
            )
        changed = {self._slots[key]: self._flat(key, v, state) for key, v in (values or {}).items()}
        if changed:
            self._check_limits({slot.name: value for slot, value in changed.items()})
        machine = self._prepared(changed) if changed else self._fixed
        rows = state.reshape(-1, len(self.initial))
        machine.values |= {slot: rows[:, place] for slot, place in self._places.items()}
        machine.run(plan.evaluate + plan.derive + (plan.advance if self.discrete else ()))
        results = [
            machine.whole(slot if self.discrete else plan.rates[slot]) for slot in self._places
        ]
        return torch.cat([part.expand(len(rows), -1) for part in results], 1).reshape(state.shape)

    def _check_limits(self, changed: Mapping[str, Tensor]) -> None:
        signs = self._signs.but(AsNumpy(changed))
        signs.check_weights(changed if signs.dale_factors() == self._signs.dale_factors() else None)

    def _prepared(self, changed: Mapping[Slot, Tensor]) -> Interpreter:
        machine = Interpreter(self._plan, {**self._values, **changed}, self._arrays)
        machine.load = lambda slot: self._arrays.full((1, 1), 0.5 * any(
            noise.uniform for noise in self._plan.noises if noise.slot == slot
        ))  # fmt: skip
        machine.run(self._plan.setup)
        return machine

    def _flat(self, key: str, value: Any, state: Tensor) -> Tensor:
        if key not in self._parameters:
            raise RatesimError(f"'{key}' can only be changed if it is listed in parameters=.")
        tensor, variable = self._arrays.convert(value), self._parameters[key]
        size = self._slots[key].space.size
        if tensor.shape in (variable.layout.shape, (size,)) and tensor.numel() == size:
            return tensor.reshape(1, -1)
        if tensor.shape in (
            (),
            state.shape[:-1],
            (*state.shape[:-1], 1),
            (*state.shape[:-1], size),
        ):
            return tensor.reshape(state[..., 0].numel() if tensor.ndim else 1, -1)
        raise RatesimError(f"'{key}' takes a number or {size} values, not {tuple(tensor.shape)}.")
