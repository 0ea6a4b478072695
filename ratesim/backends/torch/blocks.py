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
from ratesim.errors import RatesimError
from ratesim.plan.program import Plan, Slot

LONGEST_BLOCK = 16  # compiling takes time in proportion

_graphs: dict[Any, Callable[..., Any]] = {}


def compile_graph(graph: torch.fx.GraphModule, device: torch.device) -> Callable[..., Any]:
    return torch.compile(
        graph, dynamic=False, mode="reduce-overhead" if device.type == "cuda" else None
    )


class _Tracer(Interpreter):
    origin: Tensor  # the number of the block's first step

    def _time(self, steps: float, wide: bool) -> Tensor:
        return self.arrays.convert(self.plan.clock.time(self.origin + steps), wide)


class Blocks:
    """Advances interpreters of one plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        read = {slot for operation in plan.step for slot in operation.reads()}
        self._constants = sorted((read | set(plan.recorded)) - plan.varying, key=lambda s: s.name)
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def lengths(self, count: int) -> list[int]:
        return [min(LONGEST_BLOCK, count - done) for done in range(0, count, LONGEST_BLOCK)]

    def take(self, machine: Interpreter, count: int, recorded: Sequence[Slot]) -> list[Tensor]:
        """Take `count` steps, and return each recorded slot as (batch, count, size)."""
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
        self._turn_rings(machine, -first)
        state = [machine.whole(slot).expand(batch, -1).contiguous() for slot in plan.carried]
        arguments = [
            torch.full((1, 1), first, dtype=torch.float64, device=arrays.device),
            *state,
            *given,
        ]

        key = (
            count,
            tuple(recorded),
            torch.is_grad_enabled(),
            *((a.shape, a.requires_grad) for a in arguments),
        )
        if key not in self._compiled:
            self._compiled[key] = self._trace(arguments, count, recorded, batch, arrays)
        # A CUDA graph's outputs are overwritten by its next replay.
        results = [result.clone() for result in self._compiled[key](*arguments)]
        machine.values.update(zip(plan.carried, results, strict=False))
        self._turn_rings(machine, first)
        machine.step = first + count
        return results[len(state) :]

    def _turn_rings(self, machine: Interpreter, steps: int) -> None:
        for history in self._plan.histories:
            shift = steps % history.depth * history.source.space.size
            machine.values[history.ring] = machine.values[history.ring].roll(shift, 1)

    def _trace(
        self,
        arguments: list[Tensor],
        count: int,
        recorded: Sequence[Slot],
        batch: int,
        arrays: TorchArrays,
    ) -> Callable[..., Any]:
        plan = self._plan

        def block(origin: Tensor, *tensors: Tensor) -> list[Tensor]:
            named = dict(zip((*plan.carried, *plan.loaded, *self._constants), tensors, strict=True))
            machine = _Tracer(plan, named, arrays.for_tracing())
            machine.origin, machine.load = origin, lambda slot: named[slot][machine.step]
            machine.own_rings()
            samples: list[list[Tensor]] = [[] for _ in recorded]

            def record() -> None:
                for taken, slot in zip(samples, recorded, strict=True):
                    taken.append(machine.whole(slot).expand(batch, -1))

            for _ in range(count):
                machine.take_step(record if recorded else None, is_last=False)
            state = [machine.whole(slot).expand(batch, -1).contiguous() for slot in plan.carried]
            return state + [torch.stack(taken, 1) for taken in samples]

        # Distinct tensors, since a trace tells its arguments apart by identity.
        distinct = [a.detach().requires_grad_(a.requires_grad) for a in arguments]
        # recompute= must not count what the trace saves, as the second pass makes no trace.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            graph = make_fx(block)(*distinct)
        if any(name.startswith("_tensor_constant") for name in dir(graph)):
            return compile_graph(graph, arrays.device)  # it holds this network's wiring
        if graph.code not in _graphs:
            _graphs[graph.code] = compile_graph(graph, arrays.device)
        return _graphs[graph.code]


class BlockEngine(InterpretedEngine):
    """The torch backend with `compile=True`. Steps that fill no block are interpreted."""

    def __init__(self, plan: Plan, values: Values, arrays: TorchArrays) -> None:
        super().__init__(plan, values, arrays)
        self._blocks = Blocks(plan)

    def _take_steps(self, chunk: Chunk, buffers: dict[Slot, Tensor], closes: bool) -> None:
        machine, first_sample = self._machine, -(-chunk.steps.start // chunk.every)
        while machine.step + LONGEST_BLOCK <= chunk.steps.stop - closes:
            offset, start = (
                -machine.step % chunk.every,
                -(-machine.step // chunk.every) - first_sample,
            )
            recorded = list(buffers) if offset < LONGEST_BLOCK else []
            try:
                blocks = self._blocks.take(machine, LONGEST_BLOCK, recorded)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                raise RatesimError(
                    f"torch.compile failed, so run without compile=True: {error}"
                ) from error
            for slot, block in zip(recorded, blocks, strict=True):
                samples = block[:, offset :: chunk.every]
                buffers[slot][:, start : start + samples.shape[1]] = samples
        super()._take_steps(chunk, buffers, closes)
