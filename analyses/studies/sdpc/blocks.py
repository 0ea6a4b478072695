"""Association fields block by block of images, so that a ratio has an interval over images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from ratesim import analyses
from ratesim.analyses.statistics import t_margin
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import findings, measuring
from ratesim.analyses.studies.sdpc.resuming import accumulate, checkpoint_path
from ratesim.models import sdpc

VECTORS = ["single", "doubled", "shuffled"]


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
    orientations = measuring.orientations(layers[0])
    net, tol = measuring.network_for(layers, raw.shape[1:], condition, tol)

    def measure(which: slice) -> xr.Dataset:
        result = measuring.settle(net, preprocess(raw[which]), tol, **on)
        maps = analyses.interaction_maps(result["layer1"].g.values, orientations, seed=which.start)
        active = (result["layer2"].g > 0).mean().item() if "layer2" in result.children else 0.0
        steps = result["steps"].mean().item()
        return as_block(analyses.field_vectors(maps).assign(active=active, steps=steps))

    model = [value for layer in layers for value in vars(layer).values()]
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
    vectors: xr.Dataset, prepare: Callable[[xr.Dataset], xr.Dataset] | None = None
) -> xr.Dataset:
    """The ratios to k = 0 from all blocks, and their medians with each block left out in turn.

    Returns ``per_centre``, its ``median`` and ``p`` over atoms, and ``without`` over ``block``.
    """
    prepare = prepare or (lambda pooled: pooled)
    vectors = vectors[VECTORS].astype(float)
    known = vectors.notnull()
    total, count = vectors.sum("block"), known.sum("block")
    per_centre = findings.ratios(prepare(total / count))
    others = (total - vectors.fillna(0)) / (count - known)
    without = findings.ratios(prepare(others)).median("centre")
    without = without.assign_coords(block=np.arange(without.sizes["block"]))
    summary = analyses.summarize_ratios(per_centre)
    return summary.assign(per_centre=per_centre, without=without)


def interval(ratios: xr.Dataset, minus: xr.Dataset | None = None) -> xr.Dataset:
    """The median, or its difference from another on the same images, with a jackknife interval.

    Returns ``estimate``, and ``low`` and ``high`` at 95%.
    """
    estimate, without = ratios["median"], ratios.without
    if minus is not None:
        # Leaving out a block that only one of the two has used does not change the other.
        ours, theirs = xr.align(without, minus.without, join="outer")
        without = ours.fillna(estimate) - theirs.fillna(minus["median"])
        estimate = estimate - minus["median"]
    count = without.sizes["block"]
    margin = t_margin(np.sqrt((count - 1) * without.var("block", skipna=False)), count - 1, 0.95)
    return xr.Dataset({"estimate": estimate, "low": estimate - margin, "high": estimate + margin})
