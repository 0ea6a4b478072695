"""A hash of what a value is, or of what a function computes, that every process agrees on.

A function's file and line numbers are left out, so editing a script elsewhere or restarting a
notebook does not make it another function.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pint
import xarray as xr

from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.synapses import Synapses
from ratesim.description.wiring import Implicit
from ratesim.storage.closures import captured, global_names, is_installed, methods
from ratesim.storage.networks import to_tree


def fingerprint(value: Any) -> str:
    """A hash of a value, network or function that covers its units, dimensions and labels."""
    return digest_of(value, members)


def digest_of(
    value: Any, split: Callable[[Any], list[Any] | str], enclosing: tuple[int, ...] = ()
) -> str:
    """`split` gives what a compound value consists of, or else its finished hash."""
    digest = hashlib.sha256(type(value).__name__.encode())
    if value is None or isinstance(value, str | bytes | int | float | complex | PurePath):
        digest.update(repr(value).encode())
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype} {value.shape}".encode())
        for piece in value if value.ndim > 1 and not value.flags.c_contiguous else [value]:
            digest.update(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        if np.ma.is_masked(value) and split is members:  # format 1 overlooked masks
            digest.update(np.ma.getmaskarray(value).tobytes())
    elif id(value) not in enclosing:
        if isinstance(parts := split(value), str):
            return parts
        hashes = [digest_of(part, split, (*enclosing, id(value))) for part in parts]
        digest.update("".join(sorted(hashes) if isinstance(value, Set) else hashes).encode())
    return digest.hexdigest()


def _described(node: xr.DataTree) -> list[Any]:
    attrs = {k: v for k, v in node.attrs.items() if not str(k).endswith(("_version", "_chosen"))}
    # Reading an unset variable stores its zeros.
    kept = {
        str(name): variable
        for name, variable in node.variables.items()
        if not str(name).startswith("value(") or variable.values.any()
    }
    return [node.path, json.dumps(attrs, sort_keys=True), sorted(kept.items())]


def members(value: Any) -> list[Any]:
    if isinstance(value, Model):
        units = [sorted(item.units.items()) for item in value.objects.values()]
        return [units, *map(_described, to_tree(value).subtree)]
    if isinstance(value, xr.Variable):  # text comes back from a file with another dtype
        numbers = value.values if value.dtype.kind in "fiub" else repr(value.values.tolist())
        return [value.dims, value.attrs.get("units"), numbers]
    if isinstance(value, list | tuple | Set):
        return list(value)
    if isinstance(value, xr.DataTree):
        return list(value.to_dict().items())
    if isinstance(value, xr.DataArray | xr.Dataset):
        return [value.to_dict(data="array")]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Population | Synapses):
        stored = {name: array for name, array in value.stored.items() if abs(array).sum()}
        own = value.coords if isinstance(value, Population) else value.connection.as_given()
        parts = [value.name, value.equations, sorted(stored.items()), own, value.units]
        wiring = value.connection.wiring if isinstance(value, Synapses) else None
        return [*parts, wiring.recipe()] if isinstance(wiring, Implicit) else parts
    if isinstance(value, pint.Unit):
        return [str(value)]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
    if isinstance(value, FunctionType):
        if not is_installed(value.__globals__.get("__name__")):
            return [value.__code__, captured(value, global_names)]
        is_made = "<locals>" in value.__qualname__ or hasattr(value, "__wrapped__")
        # Our own functions may move between modules from one version to the next.
        home = "ratesim" if str(value.__module__).startswith("ratesim.") else value.__module__
        return [home, value.__qualname__, captured(value) if is_made else None]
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
