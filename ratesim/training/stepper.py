"""One step of gradient descent, in one process or several."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from ratesim.errors import DivergenceError, RatesimError
from ratesim.training.module import NetworkModule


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


class _Objective(torch.nn.Module):
    """From a batch to its loss, as one module for DistributedDataParallel to wrap."""

    def __init__(
        self, module: NetworkModule, loss: Callable[..., Any], recompute: int | None
    ) -> None:
        super().__init__()
        self.module, self._recompute = module, recompute
        self._loss = [loss]  # in a list, so that a loss that is a module adds no parameters
        self._wanted: list[str] = []

    def forward(
        self, steps: int, inputs: Any, targets: list[Any], seed: int, trials: range
    ) -> Tensor:
        def run(record: list[str] | None) -> dict[str, Tensor]:
            options = {
                "trials": len(trials),
                "first_trial": trials.start,
                "recompute": self._recompute,
            }
            return self.module(steps, inputs, record, seed, **options)

        value = self._loss[0](_Outputs(run, self._wanted), *targets)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RatesimError("The loss must return a tensor of one number, such as x.mean().")
        if not value.requires_grad:
            raise RatesimError(
                "The loss does not depend on anything trainable. Compute it from outputs[...] with "
                "torch's operations."
            )
        return value


class Stepper:
    def __init__(
        self,
        module: NetworkModule,
        loss: Callable[..., Any],
        optimizer: Callable[..., Any] | None,
        lr: float,
        steps: int | None,
        clip: float | None,
        recompute: int | None,
    ) -> None:
        self.module, self._steps, self._clip = module, steps, clip
        self._parameters = list(module.parameters())
        if not self._parameters:
            raise RatesimError(
                "Nothing in the network is trainable. Give Synapses trainable=True, or a Population "
                "trainable=['tau']."
            )
        fused = self._parameters[0].device.type in ("cpu", "cuda")
        self.optimizer = (
            optimizer(self._parameters, lr=lr)
            if optimizer
            else torch.optim.Adam(self._parameters, lr, fused=fused)
        )
        self._objective: torch.nn.Module = _Objective(module, loss, recompute)
        self._rank, self._processes = 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank, self._processes = (
                torch.distributed.get_rank(),
                torch.distributed.get_world_size(),
            )
            self._objective = torch.nn.parallel.DistributedDataParallel(
                self._objective, find_unused_parameters=True
            )

    @property
    def is_leader(self) -> bool:
        return self._rank == 0

    def set_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def evaluate(self, validate: Callable[[NetworkModule], Any]) -> float:
        with torch.no_grad():
            return float(validate(self.module))

    def step(self, batch: Any, seed: int, number: int) -> float:
        inputs, *targets = (batch,) if isinstance(batch, Mapping) else _as_pair(batch)
        inputs = self.module.flatten(inputs)
        trials, steps = inputs.trials(), self._steps or inputs.steps()
        if steps is None:
            raise RatesimError("No input has a time dimension, so train needs steps=.")
        share = range(
            trials * self._rank // self._processes, trials * (self._rank + 1) // self._processes
        )
        if trials < self._processes:
            raise RatesimError(
                f"A batch of {trials} trials cannot feed {self._processes} processes."
            )
        targets = [self._as_tensors(target, trials, share) for target in targets]
        if self._processes > 1:
            inputs = inputs.share(share)
        noise_seed = int(
            np.random.SeedSequence([seed, number]).generate_state(1, np.uint64)[0] >> 1
        )

        self.optimizer.zero_grad()
        loss = self._objective(steps, inputs, targets, noise_seed, share)
        if self._processes > 1:  # weighted, so that the mean over processes is that over trials
            loss = loss * (len(share) * self._processes / trials)
        loss.backward()
        value = loss.detach().clone()
        if self._processes > 1:
            torch.distributed.all_reduce(value)
        self._check_finite(value.item(), number)
        if self._clip is not None:
            torch.nn.utils.clip_grad_norm_(self._parameters, self._clip)
        self.optimizer.step()
        self.module.project()
        return value.item() / self._processes

    def _check_finite(self, loss: float, number: int) -> None:
        gradients = [p.grad.sum() for p in self._parameters if p.grad is not None]
        if not math.isfinite(loss) or not all(math.isfinite(total) for total in gradients):
            what = "The gradient" if math.isfinite(loss) else "The loss"
            raise DivergenceError(
                f"{what} is not finite at training step {number}. Lower lr, pass clip=, or bound "
                "the trainable parameters."
            )

    def _as_tensors(self, target: Any, trials: int, share: range) -> Any:
        """Targets as tensors beside the outputs, cut to this process's trials."""
        if isinstance(target, Mapping):
            return {key: self._as_tensors(value, trials, share) for key, value in target.items()}
        if isinstance(target, tuple):
            return tuple(self._as_tensors(value, trials, share) for value in target)
        if not hasattr(target, "ndim"):
            return target
        like = self._parameters[0]
        tensor = (
            target if isinstance(target, Tensor) else torch.tensor(np.ascontiguousarray(target))
        )
        tensor = tensor.to(like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)
        return tensor[share.start : share.stop] if tensor.ndim and len(tensor) == trials else tensor


def _as_pair(batch: Any) -> tuple[Any, ...]:
    if not (isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping)):
        raise RatesimError(
            "A batch must be a dict of inputs, as in {'E.drive': array}, or a pair (inputs, targets)."
        )
    return tuple(batch)
