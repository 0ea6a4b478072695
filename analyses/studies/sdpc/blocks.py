"""Association fields block by block of images, so that a ratio has an interval over images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ratesim import analyses
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import findings, jackknife, measuring
from ratesim.analyses.studies.sdpc.resuming import accumulate, checkpoint_path, parameters
from ratesim.models import sdpc

VECTORS = ["single", "doubled", "shuffled"]
MEAN = ", mean over atoms"


def settled_vectors(
    report: Report,
    layers: Sequence[sdpc.Layer],
    raw: np.ndarray,
    preprocess: Callable[[np.ndarray], np.ndarray],
    condition: str,
    tol: float,
    block_size: int,
    **on: Any,
) -> xr.Dataset:
    """Each ``block``'s field vectors at the optimum, and the share of layer 2 that is active."""
    gabors = measuring.gabors(layers[0])
    orientations = gabors.orientation.where(gabors.oriented)
    net, tol = measuring.network_for(layers, raw.shape[1:], condition, tol)

    def measure(which: slice) -> xr.Dataset:
        result = measuring.settle(net, preprocess(raw[which]), tol, **on)
        maps = analyses.interaction_maps(result["layer1"].g.values, orientations, seed=which.start)
        active = (result["layer2"].g > 0).mean().item() if "layer2" in result.children else 0.0
        steps = result["steps"].mean().item()
        return as_block(analyses.field_vectors(maps).assign(active=active, steps=steps))

    model = parameters(layers)
    key = *model, preprocess.__module__, raw, condition, tol, block_size
    path = checkpoint_path(report, f"settled-{condition}-{{}}.nc", *key)
    return accumulate(path, len(raw), block_size, measure, join_blocks)


def as_block(vectors: xr.Dataset) -> xr.Dataset:
    """One block's results, ready for `join_blocks`."""
    return vectors.astype(np.float32).expand_dims("block")


def join_blocks(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """Along ``block``."""
    return measuring.join(first, second, "block")


def resampled_ratios(
    vectors: xr.Dataset, prepare: Callable[[xr.Dataset], xr.Dataset] = lambda pooled: pooled
) -> xr.Dataset:
    """The median over atoms of each ratio to k = 0, resampled over blocks, and ``p`` over atoms.

    The jackknife overstates the error of a median, so each measure is also given as a `MEAN`.
    """
    means = {name: jackknife.mean(vectors[name].astype(float)) for name in VECTORS}
    # The estimate goes in front of the others, so that one pass serves all.
    samples = {name: xr.concat(list(mean.values()), "block") for name, mean in means.items()}
    ratios = findings.ratios(prepare(xr.Dataset(samples)))
    p = analyses.summarize_ratios(ratios.isel(block=0)).p
    both = xr.concat([ratios.median("centre"), ratios.mean("centre")], "measure")
    names = [f"{name}{suffix}" for suffix in ("", MEAN) for name in ratios.measure.values]
    resampled = {"estimate": both.isel(block=0), "without": both.isel(block=slice(1, None))}
    return xr.Dataset(resampled | {"p": xr.concat([p, p], "measure")}).assign_coords(
        measure=names, block=np.arange(vectors.sizes["block"])
    )
