"""Compile generated source once, and keep it on disk.

numba caches only functions of real modules, and notices only changes to that one file. So each
source becomes a registered module, named by a hash that also covers the code that it calls.
"""

import ctypes
import hashlib
import importlib.util
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import platformdirs

from ratesim.backends.cpu.operators.vectors import PANEL
from ratesim.storage import atomic

_lock = threading.RLock()

# Makes a function of (table, run) from its address. A call releases the GIL.
callable_at = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)

_OPERATOR = """\
from numba import {dtype} as real

from ratesim.backends.cpu.runtime.primitives import entry
from {module} import {name}


@entry
def main(arguments, run):
    {name}(arguments, run, real(0))
"""


@cache
def _toolchain() -> bytes:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return hashlib.sha256(b"".join([*sources, f"{numba.__version__} {PANEL}".encode()])).digest()


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ratesim-")


def cache_folder() -> Path:
    folder = Path(os.environ.get("RATESIM_CACHE_DIR") or platformdirs.user_cache_dir("ratesim"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return Path(_temporary_folder().name)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_folder().name)


@cache
def compile_source(source: str) -> Any:
    """The compiled `main` of a module's source."""
    name = f"ratesim_{hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in sys.modules:
            path = cache_folder() / f"{name}.py"
            if not path.exists() or path.read_bytes() != source.encode():
                with atomic(path, durable=False) as scratch:  # other processes may want it too
                    scratch.write_bytes(source.encode())
                    os.utime(scratch, (1e9, 1e9))  # numba drops its cache when this time changes
            try:
                _import(name, path)
            except (pickle.UnpicklingError, EOFError):  # numba's own files, cut short by a crash
                for damaged in path.parent.glob(f"__pycache__/{name}.*"):
                    damaged.unlink(missing_ok=True)
                _import(name, path)
        return sys.modules[name].main


@cache
def operator_address(operator: Callable[..., None], dtype: np.dtype) -> int:
    source = _OPERATOR.format(dtype=dtype.name, module=operator.__module__, name=operator.__name__)
    return compile_source(source).address


def _import(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except BaseException:
        del sys.modules[name]
        raise
