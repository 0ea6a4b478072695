"""A plan's whole time loop as one Triton kernel. Triton is imported only when one is launched."""

import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec

from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.graphs import GraphedLoop
from ratesim.backends.torch.scan import Loop
from ratesim.backends.triton.frames import DoesNotFit
from ratesim.backends.triton.loop import FusedLoop
from ratesim.backends.triton.stages import StagedLoop
from ratesim.plan.program import DelayedProduct, Operations, Plan


def tries_fusing(arrays: TorchArrays, compile: bool | None) -> bool:
    return arrays.fuses_by_default if compile is None else compile


def fused_loop(arrays: TorchArrays) -> type[Loop]:
    if arrays.device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise DoesNotFit(f"the device is {arrays.device.type}")
    if find_spec("triton") is None:
        raise DoesNotFit("Triton is not installed")
    return FusedLoop


def eager_loop(arrays: TorchArrays, compile: bool | None) -> type[Loop]:
    with suppress(DoesNotFit):
        if tries_fusing(arrays, compile) and fused_loop(arrays):
            return StagedLoop
    return GraphedLoop


def unfused(refusal: DoesNotFit, compile: bool | None) -> str:
    """What a result says of a model that got no fused kernel."""
    return f"{'torch.compile' if compile else 'torch'}, since {refusal}"


def with_plain_delays(plan: Plan) -> Plan:
    """A kernel gathers delayed values synapse by synapse anyway, so it needs no form of its own."""

    def plain(part: Operations) -> Operations:
        return tuple(op.as_loop() if isinstance(op, DelayedProduct) else op for op in part)

    return replace(plan, evaluate=plain(plan.evaluate), observe=plain(plan.observe))
