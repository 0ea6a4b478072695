"""Jacobians of a plan's operations, for a batch of states.

Autograd needs a backward pass for each row. But most operations act unit by unit, so one pass gives
their whole diagonal, and a product's Jacobian is its weights.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ratesim.backends.interpreter import Interpreter
from ratesim.plan import program as ops
from ratesim.plan.program import Operation, Slot

# A slot's derivative by each source: (batch, size) if it is diagonal, else (batch, size, source).
Slopes = dict[Slot, Tensor]


def by_rows(function: Callable[[Tensor], Tensor], states: Tensor, at_once: int) -> Tensor:
    """For any function. Each row gets its own copy of the state, so one pass gives many rows."""
    size = states.shape[1]
    rows = states.new_zeros(states.numel(), size)
    for part in torch.arange(len(rows)).split(at_once):
        with torch.enable_grad():
            copies = states[part // size].requires_grad_()
            picked = function(copies)[torch.arange(len(part)), part % size]
            if picked.requires_grad:
                (rows[part],) = torch.autograd.grad(picked.sum(), copies, materialize_grads=True)
    return rows.reshape(-1, size, size)


def can_chain(operations: Sequence[Operation]) -> bool:
    """Whether `Chain` takes them all: it takes no array with a value for each synapse."""
    return all(
        op.target.space.wiring is None
        and (
            isinstance(op, ops.Assign | ops.Reduce | ops.Window | ops.Load)
            or (isinstance(op, ops.Picking) and op.by is None)
            or (type(op) is ops.Product and op.part == "all")
        )
        for op in operations
    )


class Chain:
    """Runs operations on an interpreter, and carries their derivatives forwards."""

    def __init__(self, machine: Interpreter) -> None:
        self._machine = machine
        self._matrices: dict[Slot, Tensor] = {}

    def jacobian(
        self,
        operations: Sequence[Operation],
        places: Mapping[Slot, slice],
        results: Sequence[Slot],
        rows: Tensor,
    ) -> Tensor:
        """Of `results` by the state, whose slots lie at `places` in `rows`."""
        self._machine.values |= {slot: rows[:, place] for slot, place in places.items()}
        slopes = {slot: {slot: rows.new_ones(1, slot.space.size)} for slot in places}
        for operation in operations:
            moving = {slot: slopes[slot] for slot in operation.reads() if slopes.get(slot)}
            if isinstance(operation, ops.Assign) and _is_copy(operation):
                self._machine.run([operation])
                slopes[operation.target] = next(iter(moving.values()), {})
                continue
            if moving and isinstance(operation, ops.Assign):
                slopes[operation.target] = self._unit_by_unit(operation, moving, len(rows))
                continue
            self._machine.run([operation])
            slopes[operation.target] = {
                source: self._mixed(operation, block)
                for blocks in moving.values()
                for source, block in blocks.items()
            }
        shape, blocks = (*rows.shape, rows.shape[1]), [*slopes[results[0]].values()]
        if blocks and blocks[0].shape == shape:
            return blocks[0]
        matrix = rows.new_zeros(shape)
        for result, place in zip(results, places.values(), strict=True):
            for source, block in slopes[result].items():
                part = matrix[:, place, places[source]]
                (part.diagonal(0, 1, 2) if block.ndim == 2 else part).copy_(block)
        return matrix

    def _unit_by_unit(
        self, assign: ops.Assign, moving: Mapping[Slot, Slopes], batch: int
    ) -> Slopes:
        values, size = self._machine.values, assign.target.space.size
        before = {slot: values[slot] for slot in moving}
        # Each unit gets its own copy of what it reads, so the gradient of a sum is the diagonal.
        own = {
            s: value.expand(batch, size).detach().requires_grad_() for s, value in before.items()
        }
        values |= own
        with torch.enable_grad():
            self._machine.run([assign])
            result = values[assign.target]
            partials: Sequence[Tensor | None] = [None] * len(own)
            if result.requires_grad:
                partials = torch.autograd.grad(result.sum(), [*own.values()], allow_unused=True)
        values |= before | {assign.target: result.detach()}
        total: Slopes = {}
        for blocks, partial in zip(moving.values(), partials, strict=True):
            if partial is None:
                continue
            for source, block in blocks.items():
                if block.ndim == 2 and source.space.size == size:
                    term = torch.where(partial == 0, 0, partial * block)
                else:
                    term = partial[:, :, None] * _dense(block)
                total[source] = _added(total[source], term) if source in total else term
        return total

    def _mixed(self, operation: Operation, block: Tensor) -> Tensor:
        operand = operation.operand
        assert isinstance(operand, Slot)
        if isinstance(operation, ops.Reduce) and operation.function == "max":
            values = self._machine.whole(operand)
            largest = (values == self._machine.values[operation.target]).to(values.dtype)
            matrix = (largest / largest.sum(1, keepdim=True))[:, None]
        else:
            matrix = self._matrix(operation, operand)
        return matrix * block[:, None] if block.ndim == 2 else matrix @ block

    def _matrix(self, linear: Operation, operand: Slot) -> Tensor:
        """What the operation makes of each unit vector."""
        key = linear.target
        if key not in self._matrices:
            values = self._machine.values
            kept = {slot: values[slot] for slot in (operand, linear.target)}
            values[operand] = torch.eye(operand.space.size, dtype=kept[operand].dtype)
            self._machine.run([linear])
            self._matrices[key] = values[linear.target].T.contiguous()
            values |= kept
        return self._matrices[key]


def _is_copy(assign: ops.Assign) -> bool:
    return isinstance(assign.operand, Slot) and assign.operand.space is assign.target.space


def _dense(block: Tensor) -> Tensor:
    return block if block.ndim == 3 else block.diag_embed()


def _added(first: Tensor, second: Tensor) -> Tensor:
    """Both are new arrays, so a diagonal is added in place."""
    if first.ndim == second.ndim:
        return first + second
    diagonal, dense = (first, second) if first.ndim == 2 else (second, first)
    dense.diagonal(0, 1, 2).add_(diagonal)
    return dense
