"""From a batch to its loss, in one process or several."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ratesim.errors import RatesimError
from ratesim.training.batches import TrainingBatch
from ratesim.training.module import NetworkModule
from ratesim.training.processes import Processes
from ratesim.training.state import State


class _Outputs(Mapping[str, Tensor]):
    """A run's outputs, which learn what the loss reads: a new name has the run made again."""

    def __init__(
        self, run: Callable[[list[str] | None], dict[str, Tensor]], wanted: list[str]
    ) -> None:
        self._run, self._wanted = run, wanted
        self._tensors = run(wanted) if wanted else {}

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._tensors:
            self._tensors = self._run([*self._wanted, key])
            if key not in self._tensors:
                raise RatesimError(f"outputs[{key!r}] must name one variable, as in 'E.r'.")
            self._wanted.append(key)
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._everything())

    def __len__(self) -> int:
        return len(self._everything())

    def _everything(self) -> dict[str, Tensor]:
        self._tensors |= self._run(None)
        return self._tensors


class Objective(torch.nn.Module):
    """From a batch to its loss, as one module for DistributedDataParallel to wrap.

    Each process simulates its share of the trials, and the loss sees all of them. So it may be a
    sum, or compare trials, and still be that of one process. `options` go to the module.
    """

    def __init__(
        self,
        module: NetworkModule,
        others: torch.nn.Module,
        loss: Callable[..., Any],
        options: Mapping[str, Any],
        processes: Processes,
    ) -> None:
        super().__init__()
        self.module, self._options, self._processes = module, options, processes
        self.others = others  # so that their gradients are joined too
        self._loss = [loss]  # in a list, so that a loss that is a module adds no parameters

    def forward(self, job: Callable[[], tuple[TrainingBatch, int, list[str]]]) -> Tensor:
        batch, seed, wanted = job()  # a function, since the wrapper would copy containers
        trials, is_shared = batch.inputs.trials(), self._processes.count > 1
        share = self._processes.share(trials)
        simulated = share or range(1)  # with no trial of its own, a process still takes part
        inputs = batch.inputs.share(simulated) if is_shared else batch.inputs

        def whole(own: Tensor) -> Tensor:
            return self._processes.whole(own[: len(share)], share, trials)

        def run(record: list[str] | None) -> dict[str, Any]:
            outputs = self.module(
                batch.steps, inputs, record, seed, trials=len(simulated),
                first_trial=simulated.start, **self._options,
            )  # fmt: skip
            if not is_shared:
                return outputs
            return {
                k: x.map(whole) if isinstance(x, State) else whole(x) for k, x in outputs.items()
            }

        value = self._loss[0](_Outputs(run, wanted), *batch.targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RatesimError("The loss must return a tensor of one number, such as x.mean().")
        if not value.requires_grad:
            raise RatesimError(
                "The loss does not depend on anything trainable. Compute it from outputs[...] with "
                "torch's operations."
            )
        return value
