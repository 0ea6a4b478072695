"""Take a function that was written for one element's recording over a whole batch, in one call.

It gets stand-ins that hide the batch's dimensions, and that show no value. So it can only do the
same to every element, and to each on its own. Whatever else it tries ends the attempt.
"""

import dis
from collections.abc import Callable, Collection, Mapping
from functools import partial, partialmethod
from numbers import Number
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import xarray as xr

from ratesim.storage.closures import global_names

_REDUCTIONS = "all any count cumsum max mean median min prod std sum var"
_ALONG_ONE = "argmax argmin diff differentiate idxmax idxmin integrate"
_LOCAL = "astype clip fillna isel isnull notnull rename round sel shift where"
_OPERATORS = """abs add and eq floordiv ge gt invert le lt mod mul ne neg or pow radd rmul rpow rsub
    rtruediv sub truediv"""
_NAN_SPREADS_IN = "max", "mean", "min", "std", "sum", "var"
_PLAIN = Number, np.generic, str, slice, range, type(None), type(...), xr.DataArray
_HARMLESS = {"abs", "dict", "float", "range", "slice", "sum", "tuple"}
_WRITING = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR", "IMPORT_NAME"}


class NeedsValues(BaseException):
    """No `except Exception` in the function may take it for a fault of the data."""


def at_once(
    function: Callable[[Any], Any],
    tree: xr.DataTree,
    dims: Collection[str],
    shown: Callable[[Any], Any] = lambda stand_in: stand_in,
) -> Any:
    """A DataArray or a dict of them, with `dims` first. None if each element needs its own call."""
    if not is_pure(function):
        return None
    try:
        result = function(shown(_Each(tree, tuple(dims))))
        if isinstance(result, Mapping):
            return {name: _shown(entry) for name, entry in result.items()}
        return _shown(result)
    except (NeedsValues, Exception):  # a call for one element gives the better message
        return None


def is_pure(function: Any, seen: tuple[Any, ...] = ()) -> bool:
    """Whether it can reach nothing that would tell one call from many."""
    if not isinstance(function, FunctionType) or function in seen or _writes(function.__code__):
        return False
    names, scope = global_names(function.__code__), function.__globals__
    try:
        reached = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # one is not assigned yet
        return False
    reached += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    reached += [scope[name] for name in names if name in scope]

    def is_harmless(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_harmless, value))
        is_plain = value is np or isinstance(value, (*_PLAIN, np.ufunc))
        return is_plain or is_pure(value, (*seen, function))

    return _HARMLESS.issuperset(set(names) - set(scope)) and all(map(is_harmless, reached))


def _writes(code: CodeType) -> bool:
    return (
        "random" in code.co_names
        or any(step.opname in _WRITING for step in dis.get_instructions(code))
        or any(_writes(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


def _shown(result: Any) -> xr.DataArray:
    if not isinstance(result, _Each) or not isinstance(result._whole, xr.DataArray):
        raise NeedsValues
    return result._whole.transpose(*result._dims, ...)


class _Each:
    """A tree or an array, as each element of the batch would see it."""

    def __init__(self, whole: Any, dims: tuple[str, ...]) -> None:
        if not isinstance(whole, xr.DataTree | xr.DataArray):
            raise NeedsValues
        self._whole, self._dims = whole, dims

    def __getitem__(self, name: Any) -> "_Each":
        if not (isinstance(self._whole, xr.DataTree) and isinstance(name, str)):
            raise NeedsValues
        return _Each(self._whole[name], self._dims)

    def __getattr__(self, name: str) -> Any:
        if isinstance(self._whole, xr.DataTree) and not hasattr(xr.DataTree, name):
            return self[name]
        if name in _REDUCTIONS.split():
            return partial(self._reduced, name)
        if name in _ALONG_ONE.split():
            return lambda dim, *more, **options: self._call(name, dim + "", *more, **options)
        if name in _LOCAL.split():
            return partial(self._call, name)
        raise NeedsValues

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any) -> "_Each":
        if method != "__call__" or ufunc.signature:
            raise NeedsValues
        return _Each(ufunc(*map(self._opened, operands)), self._dims)

    def _reduced(self, name: str, dim: Any = None, **options: Any) -> "_Each":
        if dim is None or dim is ...:
            dim = [own for own in self._whole.dims if own not in self._dims]
        if name in _NAN_SPREADS_IN and "skipna" not in options and "min_count" not in options:
            quick = self._call(name, dim, skipna=False, **options)  # skipping copies everything
            if not quick._whole.isnull().any():
                return quick
        return self._call(name, dim, **options)

    def _call(self, name: str, *arguments: Any, **options: Any) -> "_Each":
        # Dropping where a condition fails would give each element its own shape.
        is_ragged = name == "where" and (len(arguments) > 2 or "drop" in options)
        if not isinstance(self._whole, xr.DataArray) or is_ragged or "axis" in options:
            raise NeedsValues
        opened = self._opened(list(arguments)), self._opened(options)
        return _Each(getattr(self._whole, name)(*opened[0], **opened[1]), self._dims)

    def _opened(self, value: Any) -> Any:
        """An argument, which may not name the batch."""
        if isinstance(value, _Each):
            return value._whole
        if isinstance(value, dict):
            return {self._opened(key): self._opened(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._opened, value))
        along = self._whole.coords.get(value) if isinstance(value, str) else value
        named = {value} if isinstance(value, str) else set()
        if not isinstance(value, _PLAIN) or {*named, *getattr(along, "dims", ())} & {*self._dims}:
            raise NeedsValues
        return value

    def _operator(self, name: str, *operands: Any) -> "_Each":
        if any(isinstance(operand, list | tuple) for operand in operands):  # it has no dimensions
            raise NeedsValues
        return self._call(name, *operands)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise NeedsValues

    __bool__ = __iter__ = __len__ = __repr__ = __array__ = __array_function__ = _refuse


for _name in _OPERATORS.split():
    setattr(_Each, f"__{_name}__", partialmethod(_Each._operator, f"__{_name}__"))
