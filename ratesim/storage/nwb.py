"""Export a recording to Neurodata Without Borders."""

import json
import re
import uuid
import warnings
from collections.abc import Mapping
from datetime import datetime
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from hdmf.common import DynamicTable, VectorData
from pynwb import NWBHDF5IO, H5DataIO, NWBFile, TimeSeries

from ratesim.errors import RatesimError
from ratesim.storage.files import atomic, check_writable
from ratesim.units import conversion, parse_unit, second

_AT_ONCE = 32 << 20  # bytes
_MOST_DIMS = 4  # of a TimeSeries


def save(recording: xr.DataTree, path: Path, overwrite: bool) -> None:
    """Each variable becomes a TimeSeries "object.variable", and each dimension a table."""
    check_writable(path, overwrite)
    nwb = NWBFile(
        session_description="A simulation by ratesim",
        identifier=str(uuid.uuid4()),
        session_start_time=datetime.now().astimezone(),
        notes=_json(recording.attrs),
    )
    final = nwb.create_processing_module("final", "The state after the last step, and parameters")
    labels = nwb.create_processing_module("labels", "The labels along each object's dimensions")
    contents = []
    for node in recording.subtree:
        is_final = node.parent is not None and node.parent.name == "final"
        for name, array in node.data_vars.items():
            if is_final:
                clock = node.parent.attrs  # type: ignore[union-attr]
                times = _seconds([clock["step"] * clock["dt"]], clock["time_units"])
            elif "time" in array.coords:
                unit = array.time.attrs.get("units", recording.attrs["time_units"])
                times = _seconds(array.time.values, unit)
            else:
                raise RatesimError(f"'{node.name}.{name}' has no times, which NWB needs.")
            values = array.variable
            values = values if "time" in values.dims else values.set_dims(("time", *values.dims))
            values = values.transpose("time", ...)
            series = _series(f"{node.name}.{name}", values, times, node.attrs)
            (final.add if is_final else nwb.add_acquisition)(series)
            contents.append((series, values))
        for table in _labels(node, "final." * is_final + str(node.name)):
            labels.add(table)
    with atomic(path) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The file path provided")  # it is the scratch's
        with h5py.File(scratch, "w", locking=False) as file, NWBHDF5IO(file=file, mode="w") as io:
            io.write(nwb)
            for series, values in contents:
                _fill(series.data, values)
        check_writable(path, overwrite)


def _seconds(times: Any, unit: str) -> np.ndarray:
    if (factor := conversion(parse_unit(unit), second)) is None:
        raise RatesimError(
            "NWB needs times in seconds, and this recording's have no unit. Give dt one, or save "
            "the recording as .nc or .zarr."
        )
    return np.atleast_1d(times).astype(float) * factor


def _series(name: str, values: xr.Variable, times: np.ndarray, owner: Mapping[Any, Any]) -> Any:
    """Its data stay empty, so that a recording larger than memory can be filled in by parts."""
    merged = 1 + max(1, values.ndim - _MOST_DIMS + 1)
    shape = (
        values.shape
        if values.ndim <= _MOST_DIMS
        else (len(times), prod(values.shape[1:merged]), *values.shape[merged:])
    )
    timing: dict[str, Any] = {"timestamps": times}
    if (
        len(times) > 1
        and times[1] > times[0]
        and np.allclose(np.diff(times), times[1] - times[0], rtol=1e-6, atol=0)
    ):
        rate = (len(times) - 1) / (times[-1] - times[0])
        timing = {"starting_time": times[0], "rate": float(f"{rate:.13g}")}
    return TimeSeries(
        name=_name(name),
        data=H5DataIO(shape=shape, dtype=values.dtype) if values.size else np.empty(shape),
        unit=str(values.attrs.get("units", "1")),
        description=f"{name} over ({', '.join(map(str, values.dims))})",
        comments=_json(
            {"dims": values.dims, "shape": values.shape, **values.attrs, "object": owner}
        ),
        **timing,
    )


def _fill(data: Any, values: xr.Variable) -> None:
    stride = max(1, _AT_ONCE * len(values) // max(1, values.nbytes))
    for start in range(0, len(values) if values.size else 0, stride):
        part = values[start : start + stride].values
        data.dataset[start : start + stride] = part.reshape(len(part), *data.dataset.shape[1:])


def _labels(node: xr.DataTree, owner: str) -> list[DynamicTable]:
    """A table for each set of dimensions that has labels, with a column for each coordinate."""
    columns: dict[str, list[VectorData]] = {}
    for name, labels in node.coords.items():
        if name != "time" and labels.size:
            values = labels.values.ravel()
            data = values if values.dtype.kind in "biuf" else [str(value) for value in values]
            about = _json({"coordinate": name, **labels.attrs})
            # A table has attributes of its own, such as `name` and `id`.
            title = _name(f"{name}_" if hasattr(DynamicTable, str(name)) else str(name))
            over = ".".join(map(str, labels.dims)) or "selected"
            columns.setdefault(over, []).append(
                VectorData(name=title, description=about, data=data)
            )
    return [
        DynamicTable(name=_name(f"{owner}.{over}"), description=f"Labels of {owner}", columns=found)
        for over, found in columns.items()
    ]


def _name(name: str) -> str:
    return re.sub("[/:]", "_", name)


def _json(attrs: Mapping[Any, Any]) -> str:
    return json.dumps(dict(attrs), ensure_ascii=False, default=lambda value: value.tolist())
