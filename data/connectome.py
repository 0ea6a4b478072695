"""Read a connectome's weights and tract lengths, and turn lengths into delays."""

import re
import warnings
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import numpy as np
import pandas as pd
import pint
import xarray as xr

from ratesim.data.arithmetic import outranks_quantities, plain
from ratesim.data.cells import from_text
from ratesim.data.formats import Source, choose, reading, variables
from ratesim.data.matrices import matrix_in, stored, table_in, triangle_size
from ratesim.data.tables import find_table
from ratesim.errors import RatesimError, suggest

LENGTH_NAMES = ("lengths", "tract_lengths")
TVB_PARTS = {"weights": ("weights",), "lengths": LENGTH_NAMES, "centres": ("centres", "centers")}
_TVB_OTHERS = ("areas", "average_orientations", "cortical", "hemispheres", "info")
_TABLES = (".txt", ".csv", ".tsv", ".dat", ".npy", ".npz", ".mat", ".mtx", ".xlsx", "")


def read_connectome(
    path: str | PathLike[str],
    lengths_path: str | PathLike[str] | None = None,
    *,
    weights: str | None = None,
    lengths: str | Literal[False] | None = None,
    length_unit: str = "mm",
    **options: Any,
) -> xr.Dataset:
    """Read a connectome from The Virtual Brain's zip or folder, or from matrix files.

    Parameters
    ----------
    path
        A zip or folder with `weights.txt`, whose rows are targets, as The Virtual Brain simulates
        them; or any file that `read_matrix` takes.
    lengths_path
        A separate file of tract lengths, laid out like the weights.
    weights, lengths
        Their names within `path`: of variables, sheets, edge attributes, or files in a zip or
        folder. The defaults are "weights", and "lengths" or "tract_lengths", where they exist.
        ``lengths=False`` reads none.
    **options
        Those of `read_matrix`, such as `rows` and `layer`. A triangular matrix needs `symmetric`.

    Returns
    -------
    xarray.Dataset
        `weights`, and `lengths` if there are any, over (`post`, `pre`) with the regions' names.
        The Virtual Brain's files also give `centres`. Nothing is normalised or removed.
    """
    file = Path(path).expanduser()
    if file.is_dir() or file.suffix.lower() == ".zip":
        if lengths_path:
            raise RatesimError(f"{file.name} holds its own lengths. Name that file with lengths=.")
        with ExitStack() as stack:
            found = _read_tvb(file, _members(file, stack), weights, lengths, options)
        return _joined(found, file.name, length_unit)
    source = Source.open(file)
    held = variables(source) or {}
    weights = weights or ("weights" if "weights" in held else None)
    chosen: Any = choose(held, weights, file.name, "weights") if held else None
    found = {"weights": matrix_in(source, variable=weights, **options)}
    if lengths_path is None and lengths is None and held:
        lengths = next((name for name in held if name.lower() in LENGTH_NAMES), None)
        others = [
            k
            for k, item in held.items()
            if item is not chosen and np.shape(item) == np.shape(chosen)
        ]
        if others and not lengths:
            warnings.warn(
                f"No tract lengths were read from {file.name}, which also holds "
                f"{', '.join(others)}. Name them with lengths=, or give lengths=False.",
                stacklevel=2,
            )
    if lengths is not False and (lengths_path or lengths):
        source = Source.open(lengths_path) if lengths_path else source
        found["lengths"] = matrix_in(source, variable=lengths, **options)
    for part, matrix in found.items() if options.get("symmetric") is None else ():
        if triangle_size(_entries(matrix)) >= len(matrix) == matrix.shape[1]:
            raise RatesimError(
                f"The {part} of {file.name} fill only one triangle, as MRtrix writes tracts that "
                "run both ways. Give symmetric=True for those, or else symmetric=False."
            )
    return _joined(found, file.name, length_unit)


@outranks_quantities
class Delays(xr.DataArray):
    """A quantity with labels."""

    __slots__ = ()

    @property
    def magnitude(self) -> np.ndarray:
        return self.data.magnitude

    m = magnitude

    @property
    def units(self) -> Any:
        return self.data.units

    def to(self, unit: Any) -> "Delays":
        return self.copy(data=self.data.to(unit))

    def m_as(self, unit: Any) -> np.ndarray:
        return self.data.m_as(unit)


def conduction_delays(lengths: Any, speed: Any) -> Any:
    """Tract lengths over a conduction speed, as the [post, pre] quantity that `delay=` takes.

    Labelled lengths give a DataArray of that quantity, with the same labels.

    Parameters
    ----------
    lengths
        A quantity, or in their `units` attribute, or else in mm.
    speed
        A quantity, or a number in m/s, which is the same as mm/ms.
    """
    quantity = pint.get_application_registry().Quantity
    if isinstance(lengths, pd.DataFrame):
        names = [lengths.index.name, lengths.columns.name]
        dims = ["row", "column"] if names[0] == names[1] else [str(name) for name in names]
        axes = [axis.to_numpy() for axis in lengths.axes]
        lengths = xr.DataArray(lengths.to_numpy(float), axes, dims, attrs=lengths.attrs)
    (distance, length_unit), (velocity, speed_unit) = plain(lengths), plain(speed)
    unit = quantity(1.0, length_unit or "mm") / quantity(1.0, speed_unit or "m/s")
    if not np.all(np.asarray(velocity) > 0) or not unit.check("[time]"):
        raise RatesimError(f"speed must be a positive speed, such as 3 (m/s); got {speed}.")
    times = (np.array(distance) if isinstance(distance, list) else distance) / velocity
    if not isinstance(times, xr.DataArray):
        return quantity(times, unit.units).to("ms")
    if {"post", "pre"} <= set(times.dims):
        times = times.transpose(..., "post", "pre")
    # Regions without names are numbered, and those numbers also fit units that have names.
    coords = {
        dim: (dim, labels.values, {"numbered": 1})
        for dim, labels in times.indexes.items()
        if np.array_equal(labels, np.arange(len(labels)))
    }
    data = quantity(times.data, unit.units).to("ms")
    return Delays(data, times.coords, times.dims).assign_coords(coords)


def _members(file: Path, stack: ExitStack) -> dict[str, Callable[[], bytes]]:
    """A reader for each file of a folder, or of a zip in whatever folder it lies."""
    with reading(file):
        if file.is_dir():
            return {p.name: p.read_bytes for p in sorted(file.iterdir()) if p.is_file()}
        archive = stack.enter_context(zipfile.ZipFile(file))
    return {
        n.replace("\\", "/"): partial(archive.read, n) for n in archive.namelist() if n[-1] != "/"
    }


def _read_tvb(
    file: Path, members: dict[str, Any], weights: Any, lengths: Any, options: dict[str, Any]
) -> dict[str, xr.DataArray]:
    def opened(member: str) -> Source:
        with reading(file):
            return Source.unpack(PurePosixPath(member).name, members[member]())

    stems = {}
    for member in members:
        name = PurePosixPath(re.sub(r"\.(gz|bz2|xz)$", "", member.lower()))
        if name.suffix in _TABLES and not name.name.startswith("."):
            stems[member] = name.stem
    found = {}
    for part, given in {"weights": weights, "lengths": lengths, "centres": None}.items():
        if given is None:
            matches = [member for member, stem in stems.items() if stem in TVB_PARTS[part]]
            matches = [m for m in matches if re.search(r"\.(txt|csv)", m.lower())] or matches
            matches = [m for m in matches if stems[m] == "tract_lengths"] or matches
        else:
            matches = [
                m for m in members if given in (m, PurePosixPath(m).name, PurePosixPath(m).stem)
            ]
        if given and not matches:
            raise RatesimError(f"{file.name} has no file '{given}'. {suggest(given, stems)}")
        if len(matches) > 1:
            raise RatesimError(f"{file.name} holds more than one {part} file: keep one connectome.")
        for member in matches:
            stems.pop(member, None)
            if part == "centres":
                found[part] = _centres(opened(member), **options)
            else:
                layout: dict[str, Any] = {"rows": "post", "header": False, "row_labels": False}
                found[part] = matrix_in(opened(member), **layout | options)
    if "weights" not in found:
        raise RatesimError(f"{file.name} has no weights.txt. Name its weights' file with weights=.")
    for member, stem in stems.items() if lengths is None and "lengths" not in found else ():
        shape = None
        with suppress(RatesimError):  # then it is no matrix
            shape = table_in(opened(member), header=False, row_labels=False).values.shape
        if stem not in _TVB_OTHERS and (shape == found["weights"].shape or "length" in stem):
            raise RatesimError(
                f"{file.name} has no tract_lengths.txt, but it has '{member}'. Give "
                f"lengths='{member}' if those are the lengths, or else lengths=False."
            )
    return found


def _centres(
    source: Source, encoding: str = "utf-8-sig", decimal: str | None = None, **_: Any
) -> xr.DataArray:
    cells = from_text(source.text(encoding), source.name)
    table = find_table(cells, header=False, row_labels=True, skip_empty=None, decimal=decimal)
    if table.values.shape[1] < 3:
        raise RatesimError(f"{source.name} needs a name and three coordinates on each line.")
    return xr.DataArray(table.values[:, :3], {"post": table.row_labels, "axis": ["x", "y", "z"]})


def _entries(matrix: xr.DataArray) -> Any:
    """SciPy's form of a sparse matrix, since the library `sparse` compiles for seconds."""
    return (
        matrix.data
        if isinstance(matrix.data, np.ndarray)
        else matrix.data.to_scipy_sparse().tocsr()
    )


def _reordered(array: xr.DataArray, orders: dict[str, list[int]]) -> xr.DataArray:
    rows, columns = (orders.get(str(dim), slice(None)) for dim in array.dims)
    coords = {
        d: labels.values[orders.get(str(d), slice(None))] for d, labels in array.coords.items()
    }
    values = _entries(array)[rows][:, columns]
    return xr.DataArray(stored(values, not isinstance(values, np.ndarray)), coords, array.dims)


def _joined(found: dict[str, xr.DataArray], name: str, length_unit: str) -> xr.Dataset:
    """Put all parts in one order of regions, the same along `post` and `pre`."""
    count = found["weights"].sizes["post"]
    for part, array in found.items():
        if any(array.sizes.get(dim, count) != count for dim in ("post", "pre")):
            raise RatesimError(
                f"A connectome's matrices are square and of one size, but in {name} the weights "
                f"have {count} targets and the {part} have shape {array.shape}."
            )
    labelled = [
        (part, dim, list(found[part][dim].values))
        for part in ("weights", "lengths", "centres")
        for dim in ("post", "pre")
        if part in found and dim in found[part].coords
    ]
    regions = labelled[0][2] if labelled else list(range(count))
    for part, dim, labels in labelled:
        if sorted(labels) != sorted(regions):
            odd = min(set(labels) ^ set(regions), default=labels[0])
            raise RatesimError(f"Region '{odd}' is not in every row and column of {name}'s parts.")
        if labels != regions:
            both = [d for d in ("post", "pre") if d == dim or d not in found[part].coords]
            if list(found[part][dim].values) != regions:
                order = [labels.index(region) for region in regions]
                found[part] = _reordered(found[part], dict.fromkeys(both, order))
    if "lengths" in found:
        if _entries(found["lengths"]).min() < 0:
            raise RatesimError(f"The tract lengths of {name} hold a negative value.")
        found["lengths"].attrs["units"] = length_unit
    return xr.Dataset(found).assign_coords(post=regions, pre=regions)
