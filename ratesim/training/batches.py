"""A user's batch as tensors, and a checksum by which it is known again."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.errors import RatesimError
from ratesim.training.module import NetworkModule
from ratesim.training.tensors import FlatInputs


@dataclass(frozen=True)
class TrainingBatch:
    inputs: FlatInputs
    targets: list[Any]  # empty, or what the loss takes after the outputs
    steps: int
    dtype: torch.dtype

    @property
    def is_encoded(self) -> bool:
        """Whether a module that may be in training has computed an input."""
        return any(tensor.grad_fn is not None for tensor in self.inputs.values())

    def checksum(self, running: int = 0) -> int:
        inputs = {key: tensor.to(self.dtype) for key, tensor in self.inputs.items()}
        return _checksum([self.steps, inputs, self.targets], running)


class BatchReader:
    """`like` has the training's dtype and device."""

    def __init__(self, module: NetworkModule, like: Tensor, steps: int | None) -> None:
        self._module, self._like, self._steps = module, like, steps
        self._plain: set[tuple] = set()  # forms of inputs that need no more than a cast

    def __call__(self, batch: Any) -> TrainingBatch:
        is_pair = isinstance(batch, tuple | list) and len(batch) == 2
        inputs, *targets = batch if is_pair else [batch]
        if not isinstance(inputs, Mapping):
            raise RatesimError(
                "A batch must be a dict of inputs, as in {'E.drive': array}, or a pair "
                "(inputs, targets)."
            )
        flat, like = self._flatten(inputs), self._like
        steps = flat.steps() if self._steps is None else self._steps
        if steps is None:
            raise RatesimError("No input has a time dimension, so train needs steps=.")
        return TrainingBatch(flat, [_as_tensors(t, like) for t in targets], steps, like.dtype)

    def _flatten(self, inputs: Mapping[str, Any]) -> FlatInputs:
        """Checking the same shapes again would take a tenth of a small update."""
        if not all(map(_is_bare, inputs.values())):
            return self._module.flatten(inputs, self._steps)
        form, like = tuple((k, type(v), v.shape, v.dtype) for k, v in inputs.items()), self._like
        if form in self._plain:
            return FlatInputs(
                {
                    k: torch.as_tensor(v, dtype=like.dtype, device=like.device)
                    for k, v in inputs.items()
                }
            )
        flat = self._module.flatten(inputs, self._steps)
        # Zeros say nothing, since they pass without the unit that other numbers need.
        if all(k in flat and flat[k].shape == v.shape and v.any() for k, v in inputs.items()):
            self._plain.add(form)
        return flat


def _is_bare(value: Any) -> bool:
    """Whether it is an array of three dimensions that torch takes as it is."""
    if type(value) is np.ndarray:
        return value.ndim == 3 and value.flags.writeable and min(value.strides) >= 0
    return type(value) is Tensor and value.ndim == 3


def _as_tensors(target: Any, like: Tensor) -> Any:
    if isinstance(target, Mapping):
        return {key: _as_tensors(value, like) for key, value in target.items()}
    if type(target) in (tuple, list):
        return type(target)(_as_tensors(value, like) for value in target)
    if isinstance(target, tuple) and hasattr(target, "_make"):
        return target._make(_as_tensors(value, like) for value in target)
    if not isinstance(target, Tensor):
        if not hasattr(target, "ndim") or np.asarray(target).dtype.kind not in "fiubc":
            return target
        target = torch.from_numpy(np.array(target, order="C"))
    return target.to(like.device, like.dtype if target.is_floating_point() else target.dtype)


def _checksum(value: Any, running: int) -> int:
    if isinstance(value, Tensor):
        running = zlib.crc32("".join(map(str, value.shape)).encode(), running)
        if value.grad_fn is not None:  # an encoder's output changes as it learns
            return running
        return zlib.crc32(value.contiguous().numpy(force=True).reshape(-1).data, running)
    if isinstance(value, Mapping):
        value = [[key, value[key]] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list):
        for member in value:
            running = _checksum(member, running)
        return running
    text = str(value) if isinstance(value, str | Number | np.ndarray) else type(value).__name__
    return zlib.crc32(text.encode(), running)
