"""One program as a differentiable function: its start, and then its steps, stretch by stretch."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.numpy_arrays import NumpyArrays
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.scan import Tensors
from ratesim.plan.passes.products import with_products
from ratesim.plan.passes.straighten import straightened
from ratesim.plan.program import Load, Plan, Slot
from ratesim.training.sampling import Sampling
from ratesim.training.stretch import Interpreted, Stretch, drawn

_MOST_LIFTED = 1 << 24  # values in an array over time, where no gradient needs them all


class Runner:
    """`fixed` holds the values that no call changes. `way` is "numba" for the CPU's compiled code,
    "torch" for the interpreter, or "scanned" for an accelerator and for `compile`.
    """

    def __init__(
        self,
        plan: Plan,
        fixed: Mapping[Slot, np.ndarray],
        learned: Collection[Slot],
        per_trial: Collection[Slot],
        arrays: TorchArrays,
        way: str,
        compile: bool | None,
    ) -> None:
        self._plan, self._arrays, self._is_compiled = plan, arrays, way == "numba"
        stepped = with_products(plan, per_trial) if self._is_compiled else plan
        stepped = stepped if way == "torch" else straightened(stepped)
        self._opening, self._carried = stepped.opening, stepped.carried
        plain = NumpyArrays(arrays.numpy_dtype)
        known, self._setup = Interpreter(plan, {}, plain), []
        known.bind(fixed)
        # A definition's stored value is only the first of its prev().
        defined = {operation.target for operation in stepped.setup}
        unset = known.values.keys() & defined
        self._first = {slot: arrays.convert(known.values.pop(slot), slot.wide) for slot in unset}
        with plain.simulating():
            for operation in stepped.setup:
                if all(slot in known.values for slot in operation.reads()):
                    known.run([operation])
                else:
                    self._setup.append(operation)
        self._fixed = {slot: arrays.convert(v, slot.wide) for slot, v in known.values.items()}
        self._fixed_definitions = {slot: self._fixed[slot] for slot in defined & self._fixed.keys()}
        self._shaped = set[Slot]()
        self._steps: Callable[[Tensors, Stretch], Sequence[Tensor]]
        if self._is_compiled:
            from ratesim.training.compiled import Compiled  # imports numba

            starting = (*plan.prime, *self._setup, *self._opening)
            read = (slot for operation in starting for slot in operation.reads())
            self._shaped = set(learned).difference(read, plan.varying, plan.twinned, plan.recorded)
            self._steps = Compiled(stepped, known.values, self._shaped, arrays)
        elif way == "torch":
            self._steps = Interpreted(plan, arrays)
        else:
            from ratesim.training.scanned import Scanned

            self._steps = Scanned(stepped, self._fixed, arrays, compile)

    @property
    def kernels(self) -> str | None:
        return getattr(self._steps, "kernels", None)

    def run(
        self,
        learned: Tensors,
        state: Tensors,
        given: Tensors,
        stretch: Stretch,
        recompute: int | None,
        sampling: Sampling,
    ) -> tuple[list[Tensor], Tensors]:
        """The recorded slots over time, and the last state if the stretch asks for it.

        What is given wins over the state, and that over what is learned.
        """
        plan, span, convert = self._plan, stretch.span, self._arrays.convert
        inputs = {slot: convert(tensor) for slot, tensor in given.items() if tensor.ndim == 3}
        given = {slot: tensor for slot, tensor in given.items() if slot not in inputs}
        flat = {s: x.reshape(1, -1) for s, x in learned.items() if s not in self._shaped}
        values = self._start(flat | given, inputs, stretch)
        values |= {slot: learned[slot] for slot in self._shaped}
        if state:
            renewed = {*given, *(memory for memory, x in plan.memories.items() if x in given)}
            kept = set(plan.carried) - renewed - {slot.twin for slot in renewed}
            values |= {
                s: convert(x, s.wide) for s, x in plan.with_twins(state).items() if s in kept
            }
        if self._opening:
            machine = Interpreter(plan, values, self._arrays)
            machine.run(self._opening)
            values = machine.values

        spans = sampling.pieces(span, recompute or self._longest(stretch))
        lengths, is_cut = [len(piece) for piece in spans], len(spans) > 1
        pieces = {s: x.split(lengths, 1) if is_cut else [x] for s, x in inputs.items()}
        samples = []
        for number, piece in enumerate(spans):
            own, part = values | {s: x[number] for s, x in pieces.items()}, stretch
            if is_cut:
                goes_on = stretch.with_final or piece.stop < span.stop
                part = replace(stretch, span=piece, with_final=goes_on)
            if recompute and torch.is_grad_enabled():
                made = torch.utils.checkpoint.checkpoint(
                    self._steps, own, part, use_reentrant=False
                )
            else:
                made = self._steps(own, part)
            samples.append([sampling.kept(x, piece) for x in made[: len(plan.sampled)]])
            final = dict(zip(self._carried, made[len(plan.sampled) :], strict=False))
            values |= final
        series = dict(zip(plan.sampled, zip(*samples, strict=True), strict=True))
        count = sampling.count(span)
        return [
            sampling.joined(series[slot], span) if slot in series
            else values[slot][:, None].clone().expand(-1, count, slot.space.size)
            for slot in plan.recorded
        ], {slot: final[slot] for slot in plan.carried if final}  # fmt: skip

    def _start(self, given: Tensors, inputs: Tensors, stretch: Stretch) -> Tensors:
        plan = self._plan
        if not (given or plan.prime or self._setup):
            return dict(self._fixed)
        arrays = self._arrays.following((*given.values(), *inputs.values()))
        machine = Interpreter(plan, self._fixed | self._first, arrays)
        machine.bind(given)
        machine.step = stretch.span.start
        if any(isinstance(operation, Load) for operation in plan.prime):
            inputs = inputs | drawn(plan, stretch.noise, stretch.span[:1], self._arrays)
        machine.load = lambda slot: inputs[slot][:, 0]
        machine.run(plan.prime)
        machine.values |= self._fixed_definitions
        machine.run(self._setup)
        return machine.values

    def _longest(self, stretch: Stretch) -> int:
        if self._is_compiled or torch.is_grad_enabled():
            return len(stretch.span)
        return max(1, _MOST_LIFTED // (stretch.trials * self._plan.work))
