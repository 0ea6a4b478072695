"""Measurements that go batch by batch, and survive an interruption."""

import hashlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from ratesim import RatesimError
from ratesim.analyses.studies.report import replacing


def key_of(*values: Any) -> str:
    """A short name that changes with any of the numbers, so that no run resumes another."""
    digest = hashlib.sha256(version("ratesim").encode())
    for value in values:
        digest.update(np.ascontiguousarray(value).data)
    return digest.hexdigest()[:10]


def accumulate(
    checkpoint: Path,
    count: int,
    batch_size: int,
    measure: Callable[[slice], xr.Dataset],
    merge: Callable[[xr.Dataset, xr.Dataset], xr.Dataset],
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
    with tqdm(desc=label, total=count, initial=done, unit="image", disable=None) as bar:
        for first in range(done, count, batch_size):
            last = min(first + batch_size, count)
            part = measure(slice(first, last))
            total = (merge(total, part) if first else part).assign_attrs(done=last)
            with replacing(checkpoint) as draft:
                total.to_netcdf(draft)
            bar.update(last - first)
    return total
