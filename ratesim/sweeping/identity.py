"""A hash of what a value is, or of what a function computes, that every process agrees on.

A function's file and line numbers are left out, so editing a script elsewhere or restarting a
notebook does not make it another function.
"""

import hashlib
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pint
import xarray as xr

from ratesim.closures import captured, is_installed, methods
from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.synapses import Synapses
from ratesim.storage import fingerprint


def identify(value: Any, enclosing: tuple[int, ...] = ()) -> str:
    if isinstance(value, Model):
        return fingerprint(value, hashlib.sha256()).hexdigest()
    digest = hashlib.sha256(type(value).__name__.encode())
    if value is None or isinstance(value, str | bytes | int | float | complex | PurePath):
        digest.update(repr(value).encode())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype} {value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif id(value) not in enclosing:
        members = [identify(member, (*enclosing, id(value))) for member in _members(value)]
        digest.update("".join(sorted(members) if isinstance(value, Set) else members).encode())
    return digest.hexdigest()


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | Set):
        return list(value)
    if isinstance(value, xr.DataTree):
        return list(value.to_dict().items())
    if isinstance(value, xr.DataArray | xr.Dataset | xr.Variable):
        return [value.to_dict(data="array")]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Population | Synapses):  # reading an unset variable stores its zeros
        stored = {name: array for name, array in value.stored.items() if abs(array).sum()}
        own = value.coords if isinstance(value, Population) else value.connection.as_given()
        return [value.name, value.equations, sorted(stored.items()), own]
    if isinstance(value, pint.Unit):
        return [str(value)]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
    if isinstance(value, FunctionType):
        if not is_installed(value.__globals__.get("__name__")):
            return [value.__code__, captured(value)]
        is_made = "<locals>" in value.__qualname__ or hasattr(value, "__wrapped__")
        return [value.__module__, value.__qualname__, captured(value) if is_made else None]
    if isinstance(value, type):
        own = {} if is_installed(value.__module__) else vars(value)
        public = {k: v for k, v in own.items() if not (k.startswith("_") or hasattr(v, "__get__"))}
        return [value.__qualname__, methods(value), public]
    if hasattr(value, "__wrapped__"):  # cached or compiled, with state that does not matter
        return [value.__wrapped__]
    if hasattr(value, "detach"):  # a tensor's own state holds its address
        return [value.detach().cpu().numpy()]
    try:
        state = value.__reduce_ex__(4)
    except TypeError:
        return []
    if isinstance(state, str):
        return [state]
    return [list(item) if isinstance(item, Iterator) else item for item in state]
