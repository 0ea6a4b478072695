"""Read a connectome's weights and tract lengths, and turn lengths into delays."""

import bz2
import zipfile
import zlib
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pint
import xarray as xr

from ratesim.data.arithmetic import outranks_quantities, plain
from ratesim.data.matrices import ARRAY_FILES, decoded, oriented, read_arrays, read_matrix
from ratesim.data.text_tables import parse_table
from ratesim.errors import RatesimError

LENGTH_NAMES = ("lengths", "tract_lengths")
TVB_PARTS = {"weights": "weights", "tract_lengths": "lengths", "centres": "centres"}


def read_connectome(
    path: str | PathLike[str],
    lengths_path: str | PathLike[str] | None = None,
    *,
    weights: str | None = None,
    lengths: str | None = None,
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
        Variables of a .npz or .mat file. The defaults are "weights", and "lengths" or
        "tract_lengths", where they exist.
    **options
        Those of `read_matrix`, such as `rows` and `layer`.

    Returns
    -------
    xarray.Dataset
        `weights`, and `lengths` if there are any, over (`post`, `pre`) with the regions' names.
        The Virtual Brain's files also give `centres`. Nothing is normalised or removed.
    """
    file = Path(path).expanduser()
    if file.is_dir() or file.suffix.lower() == ".zip":
        if lengths_path or weights or lengths:
            raise RatesimError(
                f"{file.name} names its own weights and lengths: give only its path."
            )
        found = _read_tvb(file, **options)
    else:
        if file.suffix.lower() in ARRAY_FILES:
            names = read_arrays(file)
            weights = weights or ("weights" if "weights" in names else None)
            if lengths_path is None and lengths is None:
                lengths = next((name for name in LENGTH_NAMES if name in names), None)
        found = {"weights": read_matrix(file, variable=weights, **options)}
        if lengths_path or lengths:
            found["lengths"] = read_matrix(lengths_path or file, variable=lengths, **options)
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
    data = quantity(times.values, unit.units).to("ms")
    return Delays(data, times.coords, times.dims).assign_coords(coords)


def _read_tvb(
    file: Path,
    rows: str = "post",
    missing: float | None = None,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    **others: Any,
) -> dict[str, xr.DataArray]:
    if others:
        raise RatesimError(f"{', '.join(others)} does not apply to The Virtual Brain's files.")
    texts = {
        part: (name, decoded(content, name, encoding))
        for part, (name, content) in _tvb_members(file).items()
    }
    if "weights" not in texts:
        raise RatesimError(f"{file.name} has no weights.txt, which The Virtual Brain's format has.")
    found = {}
    for part, (name, text) in texts.items():
        is_centres = part == "centres"
        table = parse_table(text, name, header=False, row_labels=is_centres, decimal=decimal)
        if not is_centres:
            found[part] = oriented(table, name, rows, missing)
        elif table.values.shape[1] < 3:
            raise RatesimError(f"{name} needs a name and three coordinates on each line.")
        else:
            coords = {"post": table.row_labels, "axis": ["x", "y", "z"]}
            found[part] = xr.DataArray(table.values[:, :3], coords=coords)
    return found


def _tvb_members(file: Path) -> dict[str, tuple[str, bytes]]:
    """The name and content of each known part, in whatever folder it lies."""
    found: dict[str, tuple[str, bytes]] = {}

    def take(member: str, read: Any) -> None:
        name = PurePosixPath(member.replace("\\", "/")).name
        stem, *suffixes = name.lower().replace("centers", "centres").split(".")
        if stem not in TVB_PARTS or suffixes not in (["txt"], ["txt", "bz2"], ["csv"]):
            return
        if TVB_PARTS[stem] in found:
            raise RatesimError(f"{file.name} holds more than one {stem} file: keep one connectome.")
        content = read(member)
        found[TVB_PARTS[stem]] = name, bz2.decompress(content) if "bz2" in suffixes else content

    try:
        if file.is_dir():
            for member in sorted(file.iterdir()):
                take(member.name, lambda name: (file / name).read_bytes())
        else:
            with zipfile.ZipFile(file) as archive:
                for name in archive.namelist():
                    take(name, archive.read)
    except (OSError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise RatesimError(f"Cannot read {file}: {error}.") from None
    return found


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
                found[part] = found[part].isel(dict.fromkeys(both, order))
    if "lengths" in found:
        if (found["lengths"] < 0).any():
            raise RatesimError(f"The tract lengths of {name} hold a negative value.")
        found["lengths"].attrs["units"] = length_unit
    return xr.Dataset(found).assign_coords(post=regions, pre=regions)
