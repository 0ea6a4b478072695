"""Find out whether a measure only sums over stretches of time, so that a run can do the summing."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partialmethod
from math import gcd
from typing import Any

import numpy as np
import xarray as xr

from ratesim.running.at_once import NeedsValues


class Windows:
    """The longest windows of steps whose means give all that a measure has asked of `rec`.

    Once they are `fixed`, it may ask for nothing that they cannot give.
    """

    def __init__(self, rec: xr.DataTree) -> None:
        leaves = [node for node in rec.subtree if node.data_vars]
        self.keys = {
            f"{node.path}/{name}": f"{node.name}.{array.attrs['variable']}"
            for node in leaves
            for name, array in node.data_vars.items()
        }
        time = next(
            (node.dataset["time"] for node in leaves if "time" in node.dims), xr.DataArray([])
        )
        self._steps = time.copy(data=np.arange(len(time)))
        self.length, self.is_fixed = gcd(len(time), rec["final"].attrs["step"]), False
        self.read: set[str] = set()

    def shown(self, rec: Any) -> Any:
        """A stand-in for a recording of every step, or once they are fixed, of the windows."""
        return _Unsummed(self, rec, "", self._steps)

    def ask(self, path: str, first: int, stop: int) -> int:
        """Returns the steps in a sample."""
        length = gcd(self.length, first, stop)
        if self.is_fixed and length != self.length:
            raise NeedsValues
        self.length = length
        self.read.add(self.keys[path])
        return length if self.is_fixed else 1


@dataclass(frozen=True, eq=False)
class _Unsummed:
    """A tree, or samples that can only be selected and summed. A sum over time is the real one."""

    _windows: Windows
    _held: Any
    _path: str
    _steps: xr.DataArray

    def __getitem__(self, name: Any) -> Any:
        path, keys = f"{self._path}/{name}", self._windows.keys
        if path not in keys and not any(key.startswith(f"{path}/") for key in keys):
            raise NeedsValues
        if path in keys and path.startswith("/final/"):
            return self._held[name]
        return replace(self, _held=self._held[name], _path=path)

    def __getattr__(self, name: str) -> Any:
        if hasattr(xr.DataTree, name):
            raise NeedsValues
        return self[name]

    def _select(self, method: str, drop: bool = False, **places: Any) -> _Unsummed:
        if any(isinstance(place, xr.DataArray) for place in places.values()):  # it may vary in time
            raise NeedsValues
        steps = self._steps
        if "time" in places:
            steps = getattr(steps, method)(time=places.pop("time"))
            if not (steps.ndim and steps.size and (np.diff(steps.values) == 1).all()):
                raise NeedsValues
        return replace(self, _held=getattr(self._held, method)(drop=drop, **places), _steps=steps)

    def _reduce(self, method: str, dim: Any = None, *, skipna: bool | None = None) -> Any:
        options = {} if skipna is None else {"skipna": skipna}
        if dim not in (None, ...) and "time" not in ([dim] if isinstance(dim, str) else dim):
            return replace(self, _held=getattr(self._held, method)(dim, **options))
        first, stop = int(self._steps.values[0]), int(self._steps.values[-1]) + 1
        each = self._windows.ask(self._path, first, stop)
        stretch = self._held.isel(time=slice(first // each, stop // each))
        return getattr(stretch * each if method == "sum" else stretch, method)(dim, **options)

    def _refuse(self, *_: Any) -> Any:
        raise NeedsValues

    sel, isel = partialmethod(_select, "sel"), partialmethod(_select, "isel")
    mean, sum = partialmethod(_reduce, "mean"), partialmethod(_reduce, "sum")
    __bool__ = __eq__ = __ne__ = _refuse
