"""Delays in an adjoint whose loop has only rings, and no row for every step of the past.

The forward pass notes what each step overwrites, and the backward pass puts that back.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ratesim.plan.program import History, Load, Operation, Plan, Push, Recall, Slot


def lost(history: History) -> Slot:
    """The row of a ring that this step overwrites."""
    return history.ring.derived("lost", history.source.space)


def nothing(history: History) -> Slot:
    """A row of zeros, which the caller gives as a constant."""
    return history.ring.derived("nothing", history.source.space)


def noting_losses(plan: Plan, histories: Collection[History]) -> Plan:
    oldest = (Recall(lost(h), h.ring, replace(h, lag=np.array([h.depth]))) for h in histories)
    return replace(plan, observe=(*plan.observe, *oldest))


def rewinding(adjoint: Plan, forward: Collection[History]) -> Plan:
    """It starts from the forward pass's last rings."""
    read = [history for history in adjoint.histories if history in forward]
    gradients = {history.ring for history in adjoint.histories if history not in forward}
    rules: list[Operation] = [op for h in read for op in (Load(lost(h)), Push(h.ring, lost(h), h))]
    for operation in adjoint.evaluate:
        rules.append(operation)
        # Once a step has taken its gradient, the row serves the step a ring's depth earlier.
        if isinstance(operation, Recall) and operation.operand in gradients:
            rules.append(Push(operation.operand, nothing(operation.history), operation.history))
    return replace(adjoint, evaluate=tuple(rules))
