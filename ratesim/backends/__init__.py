"""Turn a plan into something that advances arrays. Knows no equation text, units or xarray."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import numpy as np

from ratesim.backends.protocol import Engine, Values
from ratesim.errors import RatesimError, suggest
from ratesim.plan.program import Plan
from ratesim.storage.collector import collector_paused

BACKENDS = ("numpy", "numba", "torch")
IMPORTED_BY = os.getpid()

# Caps a run's threads, for callers that run several at once. 0 leaves the choice open.
thread_limit: ContextVar[int] = ContextVar("thread_limit", default=0)


def available_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = [os.environ.get(name, "") for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS")]
    limits = [cores or 1, thread_limit.get(), *(int(text) for text in asked if text.isdigit())]
    return min(limit for limit in limits if limit)


def for_each(work: Callable[[Any], None], pieces: Sequence[Any]) -> None:
    """On all threads, if there are enough pieces. It is for NumPy, which lets them run at once."""
    threads = min(available_threads(), len(pieces) // 2)
    if threads < 2:
        for piece in pieces:
            work(piece)
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, pieces))


def check_dtype(dtype: Any) -> np.dtype:
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in ("float64", "float32", "float"):
        raise RatesimError(f"dtype must be 'float64' or 'float32', not {dtype!r}.")
    return np.dtype(name)


def check_backend(backend: str, device: Any, compile: bool | None = None) -> None:
    if backend not in BACKENDS:
        raise RatesimError(f"Unknown backend {backend!r}. {suggest(str(backend), BACKENDS)}")
    if compile and backend != "torch":
        raise RatesimError(
            "compile=True is for backend='torch'. The numba backend always compiles."
        )
    if backend != "torch" and device is not None and str(device) != "cpu":
        raise RatesimError(
            f"The {backend} backend runs on the CPU only. For device={device!r} (CUDA or another "
            "accelerator), use backend='torch'."
        )


def start_engine(
    backend: str,
    plan: Plan,
    values: Values,
    batch: int,
    dtype: np.dtype,
    device: Any,
    compile: bool | None = None,
) -> Engine:
    """An engine at the state in `values`. Each backend is imported only when it is used."""
    if backend == "numba":
        with collector_paused():  # compiling makes many objects, and searching them is slow
            from ratesim.backends.cpu.runtime.engine import CompiledEngine

            return CompiledEngine(plan, values, batch, dtype)
    if backend == "torch":
        from ratesim.backends.torch.arrays import TorchArrays
        from ratesim.backends.torch.engine import torch_engine

        return torch_engine(plan, values, TorchArrays(dtype, device), compile)
    from ratesim.backends.interpreter import InterpretedEngine
    from ratesim.backends.numpy_arrays import NumpyArrays

    return InterpretedEngine(plan, values, NumpyArrays(dtype))
