"""Blocks of steps as one compiled torch graph, for when launching kernels is the main cost.

The interpreter is traced once into a plain graph. `torch.compile` fuses it, and on a GPU replays it
as a CUDA graph. A block counts its steps from 0, so that one graph serves at any time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from ratesim.backends.interpreter import InterpretedEngine, Interpreter
from ratesim.backends.protocol import Chunk, Values
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.precision import without_tf32
from ratesim.backends.torch.scan import turn_rings
from ratesim.errors import RatesimError
from ratesim.plan.program import Plan, Slot

LONGEST_BLOCK = 16  # compiling takes time in proportion

_graphs: dict[Any, Callable[..., Any]] = {}


def compile_graph(graph: torch.fx.GraphModule, device: torch.device) -> Callable[..., Any]:
    mode = "reduce-overhead" if device.type == "cuda" else None
    return torch.compile(graph, dynamic=False, mode=mode)


class Blocks:
    """Advances interpreters of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        read = {slot for operation in plan.step for slot in operation.reads()}
        self._constants = sorted((read | set(plan.recorded)) - plan.varying, key=lambda s: s.name)
        closing = [op.target for op in plan.evaluate + plan.observe + plan.close]
        self._closing = [slot for slot in closing if slot not in plan.carried]
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def lengths(self, count: int) -> list[int]:
        return [min(LONGEST_BLOCK, count - done) for done in range(0, count, LONGEST_BLOCK)]

    def take(
        self, machine: Interpreter, count: int, recorded: Sequence[Slot], closes: bool = False
    ) -> list[Tensor]:
        """Take `count` steps, and return each recorded slot as (batch, count, size).

        With `closes`, the last one leaves all that it computes in the machine.
        """
        plan, first, arrays = self._plan, machine.step, machine.arrays
        assert isinstance(arrays, TorchArrays)
        fed: list[list[Tensor]] = [[] for _ in plan.loaded]
        for machine.step in range(first, first + count):
            for samples, slot in zip(fed, plan.loaded, strict=True):
                samples.append(machine.load(slot))
        given = [
            *(torch.stack(samples) for samples in fed),
            *(machine.values[s] for s in self._constants),
        ]
        batch = max(
            [1, *(len(samples[0]) for samples in fed), *(len(v) for v in machine.values.values())]
        )
        turn_rings(machine, plan, -first)
        state = [machine.whole(slot).expand(batch, -1).contiguous() for slot in plan.carried]
        arguments = [
            torch.full((1, 1), first, dtype=torch.float64, device=arrays.device),
            *state,
            *given,
        ]

        key = (
            count,
            closes,
            tuple(recorded),
            torch.is_grad_enabled(),
            *map(_form, arguments),
        )
        if key not in self._compiled:
            self._compiled[key] = self._trace(arguments, count, recorded, closes, batch, arrays)
        try:
            # A CUDA graph's outputs are overwritten by its next replay.
            results = [result.clone() for result in without_tf32(self._compiled[key], *arguments)]
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise RatesimError(
                f"torch.compile failed, so run without compile=True: {error}"
            ) from error
        kept = [*plan.carried, *(self._closing if closes else ())]
        machine.values.update(zip(kept, results, strict=False))
        turn_rings(machine, plan, first)
        machine.step = first + count
        return results[len(kept) :]

    def _trace(
        self,
        arguments: list[Tensor],
        count: int,
        recorded: Sequence[Slot],
        closes: bool,
        batch: int,
        arrays: TorchArrays,
    ) -> Callable[..., Any]:
        plan = self._plan

        def block(origin: Tensor, *tensors: Tensor) -> list[Tensor]:
            named = dict(zip((*plan.carried, *plan.loaded, *self._constants), tensors, strict=True))
            machine = Interpreter(plan, named, arrays.for_tracing())
            machine.origin, machine.load = origin, lambda slot: named[slot][machine.step]
            machine.own_rings()
            samples: list[list[Tensor]] = [[] for _ in recorded]

            def record() -> None:
                for taken, slot in zip(samples, recorded, strict=True):
                    taken.append(machine.whole(slot).expand(batch, -1))

            for step in range(count):
                machine.take_step(record if recorded else None, closes and step == count - 1)
            state = [machine.whole(slot).expand(batch, -1).contiguous() for slot in plan.carried]
            state += [machine.values[slot] for slot in self._closing] if closes else []
            return state + [torch.stack(taken, 1) for taken in samples]

        # Distinct tensors, since a trace tells its arguments apart by identity.
        distinct = [a.detach().requires_grad_(a.requires_grad) for a in arguments]
        # recompute= must not count what the trace saves, as the second pass makes no trace.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            graph = make_fx(block)(*distinct)
        if any(name.startswith("_tensor_constant") for name in dir(graph)):
            return compile_graph(graph, arrays.device)  # it holds this network's wiring
        # One compiled function would give up after a few shapes.
        form = graph.code, torch.is_grad_enabled(), *map(_form, arguments)
        if form not in _graphs:
            _graphs[form] = compile_graph(graph, arrays.device)
        return _graphs[form]


def _form(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class BlockEngine(InterpretedEngine):
    """The torch backend with `compile=True`.

    The few steps after a chunk's last block are interpreted. A chunk that fills no block, as in a
    closed loop, goes through graphs of one step.
    """

    def __init__(self, plan: Plan, values: Values, arrays: TorchArrays) -> None:
        super().__init__(plan, values, arrays)
        self._blocks = Blocks(plan)

    def _take_steps(self, chunk: Chunk, buffers: dict[Slot, Tensor], closes: bool) -> None:
        machine, first_sample = self._machine, -(-chunk.steps.start // chunk.every)
        is_short = len(chunk.steps) - closes < LONGEST_BLOCK
        length, stop = (
            (1, chunk.steps.stop) if is_short else (LONGEST_BLOCK, chunk.steps.stop - closes)
        )
        while machine.step + length <= stop:
            offset = -machine.step % chunk.every
            start = -(-machine.step // chunk.every) - first_sample
            recorded = list(buffers) if offset < length else []
            is_last = closes and machine.step + length == chunk.steps.stop
            blocks = self._blocks.take(machine, length, recorded, is_last)
            for slot, block in zip(recorded, blocks, strict=True):
                samples = block[:, offset :: chunk.every]
                buffers[slot][:, start : start + samples.shape[1]] = samples
        super()._take_steps(chunk, buffers, closes)
