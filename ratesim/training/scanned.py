"""The same function as `Compiled`, on an accelerator or in fused kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.gradients import Scans
from ratesim.backends.triton import (
    DoesNotFit,
    eager_loop,
    fused_loop,
    tries_fusing,
    unfused,
    with_plain_delays,
)
from ratesim.plan.program import Plan, Slot
from ratesim.training.compiled import Compiled
from ratesim.training.stretch import Interpreted, Stretch


class Scanned(Compiled):
    """`kernels` says which ones run, if fused ones were tried."""

    to_array = to_tensor = staticmethod(Tensor.detach)

    def __init__(
        self, plan: Plan, fixed: Mapping[Slot, Any], arrays: TorchArrays, compile: bool | None
    ) -> None:
        super().__init__(with_plain_delays(plan), fixed, (), arrays)
        self._compile, self._otherwise = compile, Interpreted(plan, arrays, compile=True)
        self._is_fused = tries_fusing(arrays, compile)
        self.kernels = "triton" if self._is_fused else None

    def __call__(self, values: Mapping[Slot, Tensor], stretch: Stretch) -> Sequence[Tensor]:
        if self._is_fused:
            try:
                return super().__call__(values, stretch)
            except DoesNotFit as refusal:
                self._give_up_fusing(refusal)
        if self._compile:
            return self._otherwise(values, stretch)
        return super().__call__(values, stretch)

    def backward(self, function: Any, *arguments: Any) -> Any:
        try:
            return function.backward(*arguments)
        except DoesNotFit as refusal:
            return self._give_up_fusing(refusal)

    def _give_up_fusing(self, refusal: DoesNotFit) -> None:
        self._is_fused, self.kernels = False, unfused(refusal, self._compile)
        self._differentiated.cache_clear()

    def _function(self, wanted: frozenset[Slot], per_trial: frozenset[Slot]) -> Any:
        loop = fused_loop(self.arrays) if self._is_fused else eager_loop(self.arrays, self._compile)
        return Scans(self.plan, wanted, per_trial, self.arrays, loop)
