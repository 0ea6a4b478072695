"""A stretch of steps as a differentiable function of tensors, computed by the interpreter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.scan import Tensors, for_all_steps, joined
from ratesim.plan.passes.lift import Lifted, lifted
from ratesim.plan.program import Plan, Slot
from ratesim.running.noise import NoiseSource

if TYPE_CHECKING:
    from ratesim.backends.torch.blocks import Blocks


@dataclass(frozen=True)
class Stretch:
    span: range
    trials: int
    noise: NoiseSource
    with_final: bool


class Interpreted:
    """Maps constants and states, (trial, size), and inputs, (trial, time, size), to the plan's
    sampled slots over time, and then to its carried ones. Any length but time's may be 1.
    """

    def __init__(self, plan: Plan, arrays: TorchArrays, compile: bool = False) -> None:
        self._plan, self._arrays, self._compiles = plan, arrays, compile
        self._made: dict[frozenset[Slot], tuple[Lifted, Blocks | None]] = {}

    def __call__(self, values: Mapping[Slot, Tensor], stretch: Stretch) -> list[Tensor]:
        plan, span, arrays = self._plan, stretch.span, self._arrays.following(values.values())
        constants = {slot: v for slot, v in values.items() if slot not in plan.varying}
        parts, blocks = self._parts(frozenset(s for s, v in constants.items() if len(v) > 1))
        series = drawn(plan, stretch.noise, span, arrays)
        series |= {slot: values[slot] for slot in plan.loaded if slot not in series}
        for_all_steps(parts.before, Interpreter(plan, constants, arrays), series, len(span))

        state = {slot: values[slot] for slot in plan.carried}
        machine = Interpreter(parts.loop, constants | state, arrays)
        # Cut at once, since each slice would cost a full-sized gradient.
        steps = {slot: series[slot].unbind(1) for slot in parts.loop.loaded}
        machine.step, machine.load = span.start, lambda s: steps[s][machine.step - span.start]
        machine.own_rings()
        if parts.loop.step:
            series |= zip(parts.loop.recorded, _take_steps(machine, len(span), blocks), strict=True)

        for_all_steps(parts.after, Interpreter(plan, constants, arrays), series, len(span))
        final = [machine.whole(slot) for slot in plan.carried] if stretch.with_final else []
        return [series[slot].expand(-1, -1, slot.space.size) for slot in plan.sampled] + final

    def _parts(self, per_trial: frozenset[Slot]) -> tuple[Lifted, "Blocks | None"]:
        if per_trial not in self._made:
            parts, blocks = lifted(self._plan, per_trial, lambda operation: True), None
            if self._compiles:
                from ratesim.backends.torch.blocks import Blocks  # slow to import

                blocks = Blocks(parts.loop)
            self._made[per_trial] = parts, blocks
        return self._made[per_trial]


def drawn(plan: Plan, source: NoiseSource, span: range, arrays: TorchArrays) -> Tensors:
    if draw := arrays.draw:
        return {noise.slot: draw(noise, source.keys(noise), span) for noise in plan.noises}
    feeds = {noise.slot: source.feed(noise, span, arrays.numpy_dtype) for noise in plan.noises}
    return {slot: arrays.convert(feed.data) for slot, feed in feeds.items()}


def _take_steps(machine: Interpreter, count: int, blocks: "Blocks | None") -> list[Tensor]:
    if blocks:
        parts = [blocks.take(machine, n, machine.plan.recorded) for n in blocks.lengths(count)]
        return [joined(taken) for taken in zip(*parts, strict=True)]
    samples: dict[Slot, list[Tensor]] = {slot: [] for slot in machine.plan.recorded}

    def record() -> None:
        for slot, taken in samples.items():
            taken.append(machine.whole(slot))

    for _ in range(count):
        machine.take_step(record, is_last=False)
    return [joined(taken, stack=True) for taken in samples.values()]
