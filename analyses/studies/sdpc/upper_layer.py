"""Whether layer 2 matters: what its prediction adds to the lesioned network, by its sparseness."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ratesim.analyses.labelled import stack
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import blocks, contours
from ratesim.analyses.studies.sdpc.jackknife import bounds, interval
from ratesim.data import preprocess
from ratesim.models import sdpc

# Multiples of the sparseness that layer 2 was trained at.
FACTORS = (4, 1, 1 / 4, 1 / 16)
TRAINED = FACTORS.index(1)
BLOCK_SIZE = 8
MOST_TRIALS = 32


def variants(layers: Sequence[sdpc.Layer]) -> dict[float, list[sdpc.Layer]]:
    """The same dictionaries at each sparseness of layer 2, from the sparsest."""
    lower, upper = layers
    values = (factor * upper.sparseness for factor in FACTORS)
    return {value: [lower, replace(upper, sparseness=value)] for value in values}


def measure(
    report: Report,
    layers: Sequence[sdpc.Layer],
    raw: np.ndarray,
    trials: int,
    tol: float,
    **on: Any,
) -> xr.Dataset:
    """Over ``sparseness`` and ``measure``: the zones' ratios to k = 0 and the contour effects.

    Along ``part`` lie the ``"intact"`` and the ``"lesioned"`` network at k = 1, their difference
    ``"added"``, and ``"gained"``, which is the difference from the sparseness of training.
    """

    def vectors(some: Sequence[sdpc.Layer], condition: str) -> xr.Dataset:
        return blocks.settled_vectors(
            report, some, raw, preprocess, condition, tol, BLOCK_SIZE, **on
        )

    varied = {f"at {value:g}": some for value, some in variants(layers).items()}
    conditions = {name: vectors(layers, name) for name in ("0", "lesion")}
    conditions |= {name: vectors(some, "1") for name, some in varied.items()}
    ratios = blocks.resampled_ratios(stack(conditions, "condition")).drop_vars("p")
    zones, patches = {}, {}
    for name, some in varied.items():
        pair = ratios.sel(condition=[name, "lesion"]).rename(condition="network")
        zones[name] = pair.assign_coords(network=["intact", "lesioned"])
        responses = contours.measure(report, some, trials, tol, only_reference=True, **on)
        effects = contours.effects(responses).sel(case="reference", drop=True)
        patches[name] = effects.rename(experiment="measure")

    def intervals(resampled: xr.Dataset) -> xr.Dataset:
        parts = {name: resampled.sel(network=name, drop=True) for name in ("intact", "lesioned")}
        parts["added"] = contours.added(resampled)
        parts["gained"] = parts["intact"] - parts["intact"].isel(sparseness=TRAINED, drop=True)
        return stack({name: interval(part) for name, part in parts.items()}, "part")

    measured = xr.concat([intervals(stack(x, "sparseness")) for x in (zones, patches)], "measure")
    active = [float(conditions[name].active.mean()) for name in varied]
    return measured.assign(active=("sparseness", active)).assign_coords(
        sparseness=list(variants(layers))
    )


def claims(measured: xr.Dataset) -> list[Claim]:
    """That the prediction matters, that it does so more when less sparse, and that it dominates."""
    end = measured.sel(measure="end-zone activity")
    added = end.sel(part="added").isel(sparseness=TRAINED)
    gained = end.sel(part="gained").isel(sparseness=-1)
    share = end.estimate.sel(part="added") / (end.estimate.sel(part="intact") - 1)
    side = measured.sel(measure="side-zone activity", part="intact").isel(sparseness=-1)
    patches = measured.sel(part="gained").isel(sparseness=-1)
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
        *(
            Claim(
                f"layer2-{name}",
                f"{densest}, {what} is higher than at that of training: the interval of the "
                f"change is above {contours.SMALLEST[name]}.",
                None,
                bounds(patches.sel(measure=name)),
                patches.low.sel(measure=name) > contours.SMALLEST[name],
            )
            for name, what in (("flankers", "facilitation"), ("path", "a straight path's d'"))
        ),
    ]
