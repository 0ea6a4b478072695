"""The interpreter's operations in torch: differentiable, and on any device."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.arrays import Draw, Multiplier
from ratesim.backends.torch.draws import draw
from ratesim.backends.torch.functions import Functions
from ratesim.backends.torch.products import convolution, dense_product, sparse_product
from ratesim.description.wiring import Convolution, Sparse, Wiring
from ratesim.errors import RatesimError

_LARGE, _MOST_PINNED = 1 << 20, 32 << 20  # bytes


def find_device(device: Any) -> torch.device:
    try:
        found = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise RatesimError(f"Unknown device {device!r}. Use 'cpu', 'cuda' or 'cuda:1'.") from error
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        reason = (
            f"torch sees {torch.cuda.device_count()} CUDA devices"
            if torch.version.cuda
            else "this torch was built without CUDA"
        )
        raise RatesimError(
            f"device={device!r} was asked for, but {reason}. Use device='cpu', or a CUDA build of "
            "torch on a machine with a GPU."
        )
    if found.type == "cuda" and found.index is None:  # a worker may have been given its own
        return torch.device("cuda", torch.cuda.current_device())
    return found


_functions = cache(Functions)


@cache
def _check_usable(dtype: torch.dtype, device: torch.device) -> None:
    try:
        torch.full((1,), 0.0, dtype=dtype, device=device)
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        name, reason = str(dtype).removeprefix("torch."), str(error).partition("\n")[0][:200]
        raise RatesimError(f"torch cannot use {name} on '{device}': {reason}") from error


def is_transformed(tensor: Tensor) -> bool:
    """Whether it belongs to a transform of `torch.func`."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _wrapped(values: np.ndarray) -> Tensor:
    if values.flags.writeable:
        return torch.from_numpy(values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(values)


def _pinned(like: Tensor) -> Tensor:
    """It crosses to and from a GPU several times as fast, and all threads copy on the host."""
    return torch.empty(like.shape, dtype=like.dtype, pin_memory=True)


def _pieces(source: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Small ones, since torch never gives pinned memory back."""
    if (count := -(-source.nbytes // _MOST_PINNED)) == 1:
        yield source, target
    elif len(source) == 1:
        yield from _pieces(source[0], target[0])
    else:
        for pair in zip(source.chunk(count), target.chunk(count), strict=True):
            yield from _pieces(*pair)


class TorchArrays:
    def __init__(self, dtype: np.dtype, device: Any) -> None:
        self.dtype, self.numpy_dtype = getattr(torch, dtype.name), dtype
        self.device = find_device(device)
        self._is_traced = False
        self._autocasts = torch.amp.is_autocast_available(self.device.type) and self.device.type
        self._mapped_zero: Tensor | None = None
        self._maths = _functions(may_look=self.device.type == "cpu")
        _check_usable(self.dtype, self.device)

    @property
    def functions(self) -> Mapping[str, Callable[..., Tensor]]:
        return self._maths.by_name

    @property
    def is_accelerated(self) -> bool:
        """Whether launching an operation, or waiting for one, costs more than a small one does."""
        return self.device.type != "cpu"

    @property
    def fuses_by_default(self) -> bool:
        return self.device.type == "cuda"

    @property
    def multiprocessors(self) -> int:
        """As many programs of a kernel can be sure to run at the same time."""
        if self.device.type != "cuda":
            return 1
        return torch.cuda.get_device_properties(self.device).multi_processor_count

    @property
    def draw(self) -> Draw | None:
        if not self.is_accelerated or self.device.type == "mps":  # the quantile needs float64
            return None
        return partial(draw, dtype=self.dtype, device=self.device)

    def stream_for_graphs(self) -> Any:
        """None where there are no graphs, as within one that the caller is capturing."""
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self.device)

    def for_tracing(self) -> "TorchArrays":
        """A version whose choices depend on no tensor's values, and that uses plain operations."""
        traced = copy.copy(self)
        traced._is_traced = True
        traced._maths = _functions(may_look=False)
        return traced

    def following(self, tensors: Iterable[Tensor]) -> "TorchArrays":
        """A version for one call on these tensors, which `torch.func` may be mapping over."""
        arrays = self
        for tensor in filter(is_transformed, tensors):
            arrays, zero = copy.copy(arrays), tensor.new_zeros((), dtype=self.dtype)
            arrays._mapped_zero = arrays._writable(zero.to(self.device))
        return arrays

    def convert(self, values: Any, wide: bool = False) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self.device, self._dtype(wide))
        if isinstance(values, np.ndarray) and min(values.strides, default=0) < 0:
            values = values.copy()
        if isinstance(values, np.ndarray) and self.device.type == "cuda" and values.nbytes > _LARGE:
            made = self.empty(values.shape, wide)
            for part, place in _pieces(_wrapped(values), made):
                place.copy_(_pinned(place).copy_(part), non_blocking=True)
            return made
        values = _wrapped(values) if isinstance(values, np.ndarray) else values
        return torch.as_tensor(values, dtype=self._dtype(wide), device=self.device)

    def indices(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def to_numpy(self, values: Tensor) -> np.ndarray:
        return values.detach().cpu().numpy()

    def fetch(self, values: Tensor, into: np.ndarray) -> None:
        if not values.is_cuda or values.nbytes <= _LARGE:
            into[...] = self.to_numpy(values)
            return
        for part, place in _pieces(values, torch.from_numpy(into)):
            place.copy_(_pinned(part).copy_(part))

    def full(self, shape: tuple[int, ...], value: float, wide: bool = False) -> Tensor:
        limit = torch.finfo(self._dtype(wide)).max
        value = value if abs(value) <= limit else value * torch.inf
        filled = torch.full(shape, value, dtype=self._dtype(wide), device=self.device)
        return filled if shape == (1, 1) else self._writable(filled)

    def empty(self, shape: tuple[int, ...], wide: bool = False) -> Tensor:
        return torch.empty(shape, dtype=self._dtype(wide), device=self.device)

    def broadcast(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        return values.expand(shape)

    def copy(self, values: Tensor) -> Tensor:
        return self._writable(values.clone(memory_format=torch.contiguous_format))

    def reduce(self, function: str, values: Tensor) -> Tensor:
        return getattr(torch, "amax" if function == "max" else function)(values, -1, keepdim=True)

    def scatter_add(self, values: Tensor, indices: Tensor, size: int) -> Tensor:
        return values.new_zeros(len(values), size).index_add(1, indices, values)

    def multiplier(self, wiring: Wiring, weights: Tensor) -> Multiplier:
        if isinstance(wiring, Convolution):
            return convolution(wiring, weights)
        if isinstance(wiring, Sparse):
            return sparse_product(wiring, weights, compress=not self._is_traced)
        return dense_product(weights.reshape(wiring.shape))

    def has_no_negative(self, values: Tensor) -> bool:
        # On an accelerator, the host would have to wait for the answer.
        may_look = values.is_cpu and not self._is_traced and not is_transformed(values)
        return may_look and bool(values.detach().min() >= 0)

    def too_large(self, values: Tensor) -> Tensor | None:
        limit = torch.finfo(self.dtype).max ** 0.5
        if not values.requires_grad or self._maths.all_within(values, -limit, limit):
            return None
        return values.abs() > limit

    def guard(self, values: Tensor, used: Tensor) -> Tensor:
        return torch.where(used, values, values.detach()) if values.requires_grad else values

    @contextmanager
    def simulating(self) -> Iterator[None]:
        with torch.no_grad(), self.without_autocast():
            yield

    def without_autocast(self) -> AbstractContextManager[Any]:
        """A caller's autocast would round the products below this dtype."""
        if self._autocasts and torch.is_autocast_enabled(self._autocasts):
            return torch.autocast(self._autocasts, enabled=False)
        return nullcontext()

    def _writable(self, values: Tensor) -> Tensor:
        """Under `vmap`, an array must be mapped like all that may be written into it."""
        return values if self._mapped_zero is None else values + self._mapped_zero

    def _dtype(self, wide: bool) -> torch.dtype:
        return (
            torch.float64 if wide and self.device.type != "mps" else self.dtype
        )  # Apple's has none
