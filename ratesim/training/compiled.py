"""The same function as `Interpreted`, compiled forwards and backwards, as one node of autograd."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ratesim.backends.cpu.runtime.gradients import Differentiated, Forward
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.plan.program import Plan, Slot
from ratesim.training.stretch import Interpreted, Stretch


class Compiled:
    """`plan` is straightened, and the `fixed` constants are the same in every call.

    The `shaped` ones come in their own shape, which spares autograd a node for each.
    """

    # Between autograd's tensors and the arrays that `_function` works on.
    to_array: Any = staticmethod(partial(Tensor.numpy, force=True))
    to_tensor: Any = staticmethod(torch.from_numpy)

    def __init__(
        self,
        plan: Plan,
        fixed: Mapping[Slot, np.ndarray],
        shaped: Collection[Slot],
        arrays: TorchArrays,
    ) -> None:
        self.plan, self.arrays, self._interpreted = plan, arrays, Interpreted(plan, arrays)
        read = dict.fromkeys(slot for operation in plan.step for slot in operation.reads())
        constants = [slot for slot in read if slot not in plan.varying]
        self.fixed = {slot: fixed[slot] for slot in constants if slot in fixed}
        inputs = set(plan.loaded).difference(noise.slot for noise in plan.noises)
        self._constants = [slot for slot in constants if slot not in fixed]
        self.slots = [*self._constants, *plan.carried, *(s for s in plan.loaded if s in inputs)]
        self.are_shaped = [slot in shaped for slot in self.slots]
        self._differentiated = cache(self._differentiate)

    def __call__(self, values: Mapping[Slot, Tensor], stretch: Stretch) -> Sequence[Tensor]:
        tensors = [values[slot] for slot in self.slots]
        has_gradients = torch.is_grad_enabled()
        wanted = tuple([has_gradients and tensor.requires_grad for tensor in tensors])
        pairs = zip(tensors[: len(self._constants)], self.are_shaped, strict=False)
        per_trial = tuple([not is_shaped and x.shape[0] > 1 for x, is_shaped in pairs])
        call = _Call(self, self._differentiated(wanted, per_trial), stretch)
        if any(wanted):
            try:  # asking first would cost every call
                return _Node.apply(call, *tensors)
            except RuntimeError:
                if not _is_transformed(tensors):
                    raise
        elif not _is_transformed(tensors):
            return call.outputs(call.forward(tensors))
        return self.interpret(tensors, stretch)

    def backward(self, function: Differentiated, *arguments: Any) -> dict[Slot, Any] | None:
        """None leaves it to autograd."""
        return function.backward(*arguments)

    def interpret(self, tensors: Sequence[Tensor], stretch: Stretch) -> list[Tensor]:
        values = {slot: self.arrays.convert(x, slot.wide) for slot, x in self.fixed.items()}
        for slot, tensor, is_shaped in zip(self.slots, tensors, self.are_shaped, strict=True):
            values[slot] = tensor.reshape(1, -1) if is_shaped else tensor
        return self._interpreted(values, stretch)

    def _differentiate(self, wanted: Sequence[bool], per_trial: Sequence[bool]) -> Differentiated:
        moving, own = (frozenset(compress(self.slots, flags)) for flags in (wanted, per_trial))
        return self._function(moving, own)

    def _function(self, wanted: frozenset[Slot], per_trial: frozenset[Slot]) -> Differentiated:
        return Differentiated(self.plan, wanted, per_trial, self.arrays.numpy_dtype)


@dataclass
class _Call:
    owner: Compiled
    function: Differentiated
    stretch: Stretch

    def forward(self, tensors: Sequence[Tensor]) -> Forward:
        owner, stretch = self.owner, self.stretch
        keys = {noise.slot: stretch.noise.keys(noise) for noise in owner.plan.noises}
        values = self.values(tensors) | keys
        sizes = stretch.span, stretch.trials, torch.get_num_threads()
        return self.function.forward(values, *sizes, stretch.with_final)

    def outputs(self, made: Forward) -> tuple[Tensor, ...]:
        return tuple(map(self.owner.to_tensor, (*made.samples, *made.final)))

    def values(self, tensors: Sequence[Tensor]) -> dict[Slot, np.ndarray]:
        owner, values = self.owner, dict(self.owner.fixed)
        for slot, tensor, is_shaped in zip(owner.slots, tensors, owner.are_shaped, strict=True):
            array = owner.to_array(tensor)
            values[slot] = array.reshape(1, -1) if is_shaped else array
        return values

    def by_autograd(self, tensors: Sequence[Tensor], gradients: Sequence[Any]) -> list[Any]:
        """The interpreter's gradients, which can be differentiated again, or taken in a batch."""
        owner, keeps_graph = self.owner, torch.is_grad_enabled()
        with torch.enable_grad():
            # With a node each, one that another was made from is not counted twice.
            own = [tensor.view_as(tensor) for tensor in tensors]
            outputs = owner.interpret(own, self.stretch)
            pairs = zip(outputs, gradients, strict=True)
            used = [(y.expand(g.shape), g) for y, g in pairs if g is not None and y.requires_grad]
        if not used:
            return [None] * len(own)
        ends, seeds = zip(*used, strict=True)
        wanted = [tensor for tensor in own if tensor.requires_grad]
        found = iter(
            torch.autograd.grad(ends, wanted, seeds, create_graph=keeps_graph, allow_unused=True)
        )
        return [next(found) if tensor.requires_grad else None for tensor in own]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        made, plan = call.forward(tensors), call.owner.plan
        outputs = call.outputs(made)
        context.call, context.extent = call, made.extent
        context.save_for_backward(*map(_kept, tensors), *map(call.owner.to_tensor, made.tape))
        context.set_materialize_grads(False)
        pairs = zip((*plan.sampled, *plan.carried), outputs, strict=False)
        context.mark_non_differentiable(
            *(y for slot, y in pairs if slot not in call.function.moving)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        with context.call.owner.arrays.without_autocast():
            return _Node._backward(context, gradients)

    @staticmethod
    def _backward(context: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        call, saved = context.call, context.saved_tensors
        slots, plan = call.owner.slots, call.owner.plan
        to_array, to_tensor = call.owner.to_array, call.owner.to_tensor
        tensors, tape = saved[: len(slots)], [to_array(tensor) for tensor in saved[len(slots) :]]
        if torch.is_grad_enabled() or not all(g is None or _has_memory(g) for g in gradients):
            return None, *call.by_autograd(tensors, gradients)
        by_samples, by_final = (
            {slot: to_array(g) for slot, g in zip(own, given, strict=False) if g is not None}
            for own, given in (
                (plan.sampled, gradients),
                (plan.carried, gradients[len(plan.sampled) :]),
            )
        )
        given = call.values(tensors), call.stretch.span, context.extent, tape, by_samples, by_final
        if (found := call.owner.backward(call.function, *given)) is None:
            return None, *call.by_autograd(tensors, gradients)
        for slot, tensor, is_shaped in zip(slots, tensors, call.owner.are_shaped, strict=True):
            if is_shaped and slot in found:
                fits = found[slot].size == tensor.numel()
                found[slot] = (found[slot] if fits else found[slot].sum(1)).reshape(tensor.shape)
        return None, *[to_tensor(found[slot]) if slot in found else None for slot in slots]


def _kept(tensor: Tensor) -> Tensor:
    """A closed loop may fill the same small input again, before the backward pass."""
    is_plain = not tensor.requires_grad and tensor.numel() <= 4096
    return tensor.clone() if is_plain or tensor.is_inference() else tensor


def _has_memory(tensor: Tensor) -> bool:
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


class _Probe(torch.autograd.Function):
    """Having no `setup_context`, it is refused within any transform of `torch.func`."""

    @staticmethod
    def forward(context: Any) -> None:
        pass


def _is_transformed(tensors: Sequence[Tensor]) -> bool:
    """`torch.func` and forward derivatives must see each operation, so they get the interpreter."""
    try:
        _Probe.apply()
    except RuntimeError:
        return True
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
