"""Whether layer 2 matters: what its prediction adds to the lesioned network, by its sparseness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import stack
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import blocks
from ratesim.analyses.studies.sdpc.findings import bounds
from ratesim.data import preprocess
from ratesim.models import sdpc

# Multiples of the sparseness that layer 2 was trained at.
FACTORS = (4, 1, 1 / 4, 1 / 16)
IMAGES = 96
BLOCK_SIZE = 8


def variants(layers: Sequence[sdpc.Layer]) -> dict[float, list[sdpc.Layer]]:
    """The same dictionaries at each sparseness of layer 2, from the sparsest."""
    lower, upper = layers
    values = (factor * upper.sparseness for factor in FACTORS)
    return {value: [lower, replace(upper, sparseness=value)] for value in values}


def measure(
    report: Report, layers: Sequence[sdpc.Layer], raw: np.ndarray, tol: float, **on: Any
) -> xr.Dataset:
    """Over ``sparseness`` and ``measure``: the ratios of k = 1 to k = 0, with intervals.

    Along ``part`` lie the ``"intact"`` and the ``"lesioned"`` network's ratio, the difference
    ``"added"``, and ``"gained"``, which is the difference from the sparseness of training.
    """

    def vectors(some: Sequence[sdpc.Layer], condition: str) -> xr.Dataset:
        return blocks.settled_vectors(
            report, some, raw, preprocess, condition, tol, BLOCK_SIZE, **on
        )

    varied = variants(layers)
    conditions = {name: vectors(layers, name) for name in ("0", "lesion")}
    conditions |= {f"at {value:g}": vectors(some, "1") for value, some in varied.items()}
    ratios = blocks.resampled_ratios(stack(conditions, "condition"))
    lesioned, trained = (
        ratios.sel(condition=name, drop=True) for name in ("lesion", f"at {layers[1].sparseness:g}")
    )
    rows = {}
    for name in (f"at {value:g}" for value in varied):
        intact = ratios.sel(condition=name, drop=True)
        parts = {
            "intact": blocks.interval(intact),
            "lesioned": blocks.interval(lesioned),
            "added": blocks.interval(intact, lesioned),
            "gained": blocks.interval(intact, trained),
        }
        rows[name] = stack(parts, "part").assign(active=conditions[name].active.mean())
    return stack(rows, "sparseness").assign_coords(sparseness=list(varied))


def claims(measured: xr.Dataset) -> list[Claim]:
    """That the prediction matters, that it does so more when less sparse, and that it dominates."""
    end = measured.sel(measure="end-zone activity")
    added = end.sel(part="added").isel(sparseness=FACTORS.index(1))
    gained = end.sel(part="gained").isel(sparseness=-1)
    share = end.estimate.sel(part="added") / (end.estimate.sel(part="intact") - 1)
    side = measured.sel(measure="side-zone activity", part="intact").isel(sparseness=-1)
    densest = f"With layer 2's sparseness at {float(gained.sparseness):g}"
    values = ", ".join(f"{value:g}" for value in measured.sparseness.values)
    return [
        Claim(
            "layer2-adds",
            "At the sparseness of training, layer 2's prediction adds to the end-zone's ratio: "
            "the interval of intact less lesioned is above 0.",
            None,
            bounds(added),
            added.low > 0,
        ),
        Claim(
            "layer2-denser",
            f"{densest}, the end-zone's ratio is higher than at that of training: the interval "
            "of the change is above 0.",
            None,
            bounds(gained),
            gained.low > 0,
        ),
        Claim(
            "layer2-most",
            "At some sparseness, layer 2's prediction gives over half of the end-zone's rise.",
            None,
            share,
            (share > 0.5).any(),
            f"Shares of the rise, at a sparseness of {values}.",
        ),
        Claim(
            "layer2-side-zone",
            f"{densest}, feedback lowers side-zone activity: its interval is below 1.",
            None,
            bounds(side),
            side.high < 1,
        ),
    ]
