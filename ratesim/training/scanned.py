"""The same function as `Compiled`, on an accelerator or in fused kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ratesim.backends.torch.arrays import TorchArrays
from ratesim.backends.torch.gradients import Scans, has_eager_adjoint
from ratesim.backends.torch.scan import EagerLoop
from ratesim.backends.triton import DoesNotFit, fused_loop, in_graphs, with_plain_delays
from ratesim.plan.program import Plan, Slot
from ratesim.training.compiled import Compiled
from ratesim.training.stretch import Interpreted, Stretch


class Scanned(Compiled):
    """`kernels` says what `compile` has led to."""

    to_array = to_tensor = staticmethod(Tensor.detach)

    def __init__(
        self, plan: Plan, fixed: Mapping[Slot, Any], arrays: TorchArrays, compile: bool
    ) -> None:
        super().__init__(with_plain_delays(plan), fixed, (), arrays)
        self._compiles, self._otherwise = compile, Interpreted(plan, arrays, compile)
        self._is_scanned = compile or has_eager_adjoint(plan)
        self.kernels = "triton" if compile else None

    def __call__(self, values: Mapping[Slot, Tensor], stretch: Stretch) -> Sequence[Tensor]:
        try:
            if self._is_scanned:
                return super().__call__(values, stretch)
        except DoesNotFit as refusal:
            self._is_scanned, self.kernels = False, in_graphs(self.arrays, refusal)
        return self._otherwise(values, stretch)

    def _function(self, wanted: frozenset[Slot], per_trial: frozenset[Slot]) -> Any:
        loop = fused_loop(self.arrays) if self._compiles else EagerLoop
        return Scans(self.plan, wanted, per_trial, self.arrays, loop)
