"""Flat states from what users have: recordings and their parts, mappings, arrays and tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ratesim.analyses.dynamics.system import Dynamics, as_array
from ratesim.errors import RatesimError


def one_state(system: Dynamics, given: Any, otherwise: np.ndarray | None = None) -> np.ndarray:
    """From a fixed point, a recording's end, a mapping by name, or an array.

    What is not given comes from `otherwise`, by default the initial state.
    """
    if isinstance(given, xr.DataTree):
        end = given.children.get("final", given)
        given = _by_name(system, end)
        for key in system.variables.keys() - given.keys():
            raise RatesimError(f"The recording holds no final value of '{key}'.")
    elif isinstance(given, xr.Dataset) and "state" in given:
        given = given["state"]
    flat = (system.initial if otherwise is None else otherwise).copy()
    if isinstance(given, Mapping):
        for key, value in given.items():
            part, numbers = flat[system.place(key)], system.number(key, value).ravel()
            if numbers.size not in (1, part.size):
                raise RatesimError(
                    f"'{key}' has {part.size} values, not {numbers.size}. From a batch, "
                    "select one element."
                )
            part[:] = _finite(numbers)
    elif given is not None:
        flat = _finite(as_array(given, "A state")).ravel()
        if flat.size != system.size:
            raise RatesimError(
                f"A state has {system.size} values, not {flat.size}. From several fixed points, "
                "select one, as in points.isel(point=0)."
            )
    return flat


def many_states(system: Dynamics, given: Any) -> np.ndarray:
    """(count, size), from every time and batch element. Each variable must be there."""
    if given is None:
        raise RatesimError("Give the states to start from, such as a recording of the network.")
    if isinstance(given, list | tuple) and given and not np.isscalar(given[0]):
        return np.vstack([many_states(system, item) for item in given])
    if isinstance(given, xr.Dataset) and "component" in given.coords:
        given = given["state"]
    if isinstance(given, xr.DataArray) and "component" in given.dims:
        given = given.transpose(..., "component").values
    if isinstance(given, xr.DataArray):
        names = {name for owner in system.net.objects.values() for name in owner.units}
        if str(given.name).removesuffix("_") in names or len(system.variables) == 1:
            only = next(iter(system.variables))
            name = given.name if str(given.name).removesuffix("_") in names else only
            given = given.to_dataset(name=name)
    if isinstance(given, xr.DataTree | xr.Dataset):
        found = _by_name(system, given)
        if not found and isinstance(given, xr.DataTree) and set(given.children) == {"final"}:
            found = _by_name(system, given.children["final"])
        given = found
    if isinstance(given, Mapping):
        parts = _joined(system, given)
    else:
        values = as_array(given, "states")
        only = next(iter(system.variables)) if len(system.variables) == 1 else "a state"
        parts = [_rows(values, system.size, only)]
    if len({len(part) for part in parts}) > 1 or not len(parts[0]):
        raise RatesimError(
            "Give at least one state, and as many of each variable; got "
            f"{[len(part) for part in parts]}."
        )
    return _finite(np.hstack(parts))


def _by_name(system: Dynamics, held: xr.DataTree | xr.Dataset) -> dict[str, xr.DataArray]:
    """The state variables in a recording, or in one object's part of it."""
    found = {}
    bare = [key.partition(".")[2] for key in system.variables]
    for key, name in zip(system.variables, bare, strict=True):
        owner, dataset = key.partition(".")[0], held
        if isinstance(held, xr.DataTree):
            if owner not in held.children and held.name != owner:
                continue
            dataset = held.children.get(owner, held).to_dataset()
        elif key not in held and bare.count(name) > 1:  # it may be either object's
            continue
        present = name.removeprefix("prev(").removesuffix(")")
        for stored in (present, f"{present}_", name, key):  # the last one that is there counts
            if stored in dataset.data_vars:
                found[key] = dataset[stored]
    return found  # type: ignore[return-value]


def _joined(system: Dynamics, given: Mapping[str, Any]) -> list[np.ndarray]:
    if missing := [key for key in system.variables if key not in given]:
        raise RatesimError(
            f"The states lack {', '.join(map(repr, missing))}. They need every state variable of "
            "the network: add it to record=, and pass the whole recording."
        )
    values = {key: given[key] for key in system.variables}
    if all(isinstance(value, xr.DataArray) for value in values.values()):
        own = {key: _own_dims(system, key, value) for key, value in values.items()}
        batch = {d: n for key, v in values.items() for d, n in v.sizes.items() if d not in own[key]}
        for key, value in values.items():
            absent = {dim: size for dim, size in batch.items() if dim not in value.dims}
            values[key] = value.expand_dims(absent).transpose(*batch, *own[key])
    return [
        _rows(system.number(key, values[key]), place.stop - place.start, key)
        for key, place in system.variables.items()
    ]


def _own_dims(system: Dynamics, key: str, array: xr.DataArray) -> tuple:
    """Those that number its units. If they are not the population's, they are the last."""
    dims = getattr(system.net[key.partition(".")[0]], "dims", ())
    if dims and set(dims) <= set(array.dims):
        return tuple(dims)
    place = system.variables[key]
    return array.dims[array.ndim - _trailing(array.shape, place.stop - place.start, key) :]


def _trailing(shape: tuple[int, ...], size: int, what: str) -> int:
    for count in range(len(shape) + 1):
        if np.prod(shape[len(shape) - count :]) == size:
            return count
    raise RatesimError(
        f"The states' shape must end in the {size} values of {what}, not be {shape}."
    )


def _rows(values: np.ndarray, size: int, what: str) -> np.ndarray:
    _trailing(values.shape, size, what)
    return values.reshape(-1, size)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise RatesimError("The state holds NaN or infinite values.")
    return values
