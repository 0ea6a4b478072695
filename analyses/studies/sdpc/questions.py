"""The report's sections on what the paper leaves open. Each measures, draws, and returns claims."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ratesim import analyses
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import contours, jackknife, ladder, question_figures, upper_layer
from ratesim.analyses.studies.sdpc.blocks import MEAN
from ratesim.models import sdpc

_NETWORKS = ("intact", "lesioned")


def contour_integration(
    report: Report, layers: Sequence[sdpc.Layer], trials: int, tol: float, **on: Any
) -> list[Claim]:
    """Facilitation by flankers, and the detectability of a path."""
    responses = contours.measure(report, layers, trials, tol, **on)
    effects = contours.effects(responses)
    levels, added = jackknife.interval(effects), jackknife.interval(contours.added(effects))
    report.recording("contours", responses.assign(levels))
    responding = (responses.tuned.sel(shown="target", case="reference") > 0).all("network")
    report.section(
        "Contour integration",
        f"From {trials} trials, of which {int(responding.sum())} have a response to the target. "
        f"Patches have a wavelength of {contours.WAVELENGTH:g} px, an envelope of deviation "
        f"{contours.SIGMA:g} px and an amplitude of {contours.AMPLITUDE:g}; the reference "
        "is a straight line with a spacing of 8 px and a target of amplitude 0.75, at k = 1. "
        "Facilitation is what the flankers add to the response of the units tuned to the target, "
        "beyond the sum of the parts. For d', an observer picks the image with more activity in "
        "layer 1, of two that hold the same positions and the same orientations. Each lesion is at "
        "the k of its intact network. Intervals are 95%, by jackknife over trials.",
    )
    caption = "One stimulus of each kind, and the effects as one setting leaves the reference."
    report.figure("contours", question_figures.contour_effects(levels), caption)
    pair = (responses.summed.sel(path=p, layer=1, network="intact") for p in ("present", "absent"))
    correct = analyses.detectability(*pair).correct
    for experiment, title in (("flankers", "facilitation"), ("path", "d'")):
        rows = [
            [
                label,
                *(_cell(levels, experiment=experiment, case=label, network=n) for n in _NETWORKS),
                _cell(added, experiment=experiment, case=label),
                *([float(correct.sel(case=label))] if experiment == "path" else []),
            ]
            for label in contours.cases(experiment)
        ]
        header = [title, *_NETWORKS, "difference", "share correct, intact"]
        report.table(header[: len(rows[0])], rows)
    return contours.claims(effects)


def protocols(
    report: Report,
    theirs: Sequence[sdpc.Layer],
    ours: Sequence[sdpc.Layer],
    raw: np.ndarray,
    fewer: int,
    tol: float,
    **on: Any,
) -> list[Claim]:
    """The side-zone and co-circularity, from the authors' protocol to ours."""
    rungs = ladder.summarize(ladder.climb(report, theirs, ours, raw, fewer, tol, **on))
    report.recording("ladder", rungs)
    report.section(
        "From the authors' protocol to ours",
        "Each rung makes one change, and keeps those above it. Values are medians over atoms of "
        "k = 1 relative to k = 0, with 95% intervals by jackknife over batches of images. The "
        "first rung still differs from the authors' notebook: orientations come from Gabor fits, "
        "not log-Gabor fits, and at k = 0 every batch takes the iterations that their rule gives "
        "the first. What a change accounts for may depend on its place in the order. The "
        "claims are on medians, as in the paper, whose error the jackknife overstates. Means have "
        "narrower intervals. They were added after the medians were measured, and decide no claim.",
    )
    caption = "The dashed line is the published value. A filled mark has p < 0.01 over atoms."
    report.figure("ladder", question_figures.rungs(rungs), caption)
    report.table(
        ["rung", "images", "atoms", "iterations at k = 0", "at k = 1"],
        (
            [title, int(one.images), int(one.atoms), *one.steps.values]
            for title, one in ((title, rungs.sel(rung=n)) for n, title in ladder.RUNGS.items())
        ),
    )
    asked = (m + suffix for m in (ladder.SIDE, *ladder.CIRCULAR) for suffix in ("", MEAN))
    for measure in (*asked, "end-zone activity", "centre activity"):
        one = rungs.sel(measure=measure)
        report.table(
            [measure, "ratio", "change", "p over atoms"],
            (
                [
                    title,
                    *(_cell(one, rung=name, part=part) for part in ("level", "change")),
                    float(one.p.sel(rung=name)),
                ]
                for name, title in ladder.RUNGS.items()
            ),
        )
    return ladder.claims(rungs)


def second_layer(
    report: Report,
    layers: Sequence[sdpc.Layer],
    raw: np.ndarray,
    trials: int,
    tol: float,
    **on: Any,
) -> list[Claim]:
    """What layer 2's prediction adds, as its sparseness varies."""
    measured = upper_layer.measure(report, layers, raw, trials, tol, **on)
    report.recording("layer2", measured)
    report.section(
        "Does layer 2 matter?",
        f"From {len(raw)} images and {trials} trials with patches, at k = 1. Only layer 2's "
        "sparseness varies: the dictionaries are not trained again. Intervals are 95%, by "
        "jackknife over blocks of images or over trials.",
    )
    caption = "The zones are relative to k = 0. The lesioned network does not depend on layer 2."
    report.figure("layer2", question_figures.sparseness(measured), caption)
    report.table(
        ["intact less lesioned", *(f"sparseness {s:g}" for s in measured.sparseness.values)],
        (
            [
                name,
                *(
                    _cell(measured, measure=name, part="added", sparseness=s)
                    for s in measured.sparseness
                ),
            ]
            for name in measured.measure.values
            if name != "layer 2"
        ),
    )
    return upper_layer.claims(measured)


def _cell(intervals: xr.Dataset, **labels: Any) -> str:
    one = jackknife.bounds(intervals.sel(labels))
    return "{estimate:.3f} ({low:.3f} to {high:.3f})".format(**one)
