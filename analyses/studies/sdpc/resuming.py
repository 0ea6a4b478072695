"""Measurements that go batch by batch, and survive an interruption."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xarray as xr
from tqdm.auto import tqdm

from ratesim import RatesimError
from ratesim.analyses.studies.report import Report
from ratesim.models import sdpc
from ratesim.storage import atomic, fingerprint, format1


def checkpoint_path(report: Report, name: str, *values: Any, formerly: Sequence[Any] = ()) -> Path:
    """`name`'s ``{}`` gets a key that changes with any of the values, so no run resumes another.

    `formerly` gives the values that the first release used, if they were others.
    """
    keys = fingerprint(values), format1.digest("0.1.0", *(formerly or values))
    return report.path(*(f"checkpoints/{name.format(key[:10])}" for key in keys))


def parameters(layers: Sequence[sdpc.Layer]) -> list[Any]:
    """All that defines the layers, as values for `checkpoint_path`."""
    return [value for layer in layers for value in vars(layer).values()]


def accumulate(
    checkpoint: Path,
    count: int,
    batch_size: int,
    measure: Callable[[slice], xr.Dataset],
    merge: Callable[[xr.Dataset, xr.Dataset], xr.Dataset],
    unit: str = "image",
) -> xr.Dataset:
    """Measure `count` images in batches, and keep the merged result so far in `checkpoint`."""
    total, done = xr.Dataset(), 0
    if checkpoint.exists():
        try:
            total = xr.load_dataset(checkpoint, engine="netcdf4")
            done = int(total.attrs["done"])
        except (OSError, KeyError) as error:
            raise RatesimError(f"'{checkpoint}' is damaged. Delete it to measure again.") from error
    label = checkpoint.stem.rpartition("-")[0]
    with tqdm(desc=label, total=count, initial=done, unit=unit, disable=None) as bar:
        for first in range(done, count, batch_size):
            last = min(first + batch_size, count)
            part = measure(slice(first, last))
            total = (merge(total, part) if first else part).assign_attrs(done=last)
            with atomic(checkpoint) as draft:
                total.to_netcdf(draft)
            bar.update(last - first)
    return total
