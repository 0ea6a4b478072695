"""The report's sections. Each takes its measurements, adds its figures, and returns its claims."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ratesim import RatesimError, analyses
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import figures, findings, measuring
from ratesim.data import preprocess
from ratesim.models import sdpc

TITLES = {"natural": "natural images", "faces": "faces"}
_BARS = (
    "Bars are medians over centre atoms, with the median absolute deviation. A star marks "
    "p < 0.01 in a Wilcoxon test. The lesion is at k = 1."
)


def model(report: Report) -> None:
    """The circuit."""
    report.section(
        "The model",
        "Each layer explains the one below with few active units. Error units carry what is left "
        "unexplained upwards, and feedback pulls layer 1 towards layer 2's prediction of it.",
    )
    caption = "D is a layer's convolutional dictionary, and k the feedback strength."
    report.figure("architecture", figures.architecture(), caption)


def dictionaries(
    report: Report,
    name: str,
    layers: Sequence[sdpc.Layer],
    raw: np.ndarray,
    history: xr.Dataset | None,
    tol: float,
    **on: Any,
) -> None:
    """What the layers have learnt."""
    report.section(f"Dictionaries for {TITLES[name]}")
    images = preprocess(raw[:3])
    result = sdpc.infer(
        sdpc.network(layers, images.shape[1:]), images, tol=tol, progress=False, **on
    )
    restored = measuring.layer_images(layers, result, images.shape[1:], **on)
    caption = "Preprocessed test images, receptive fields, and each layer's image at k = 1."
    report.figure(f"dictionaries-{name}", figures.dictionaries(layers, images, restored), caption)
    if history is not None:
        report.recording(f"learning-{name}", history)
        caption = "Layer 1 learns alone at first, and then together with layer 2."
        report.figure(f"learning-{name}", figures.learning(history), caption)


def association_fields(
    report: Report,
    layers: Sequence[sdpc.Layer],
    raw: np.ndarray,
    tol: float,
    rechecked: int,
    **on: Any,
) -> list[Claim]:
    """Interaction maps at each feedback strength, their inputs, and the lesion."""
    gabors = measuring.gabors(layers[0])
    if not gabors.oriented.any():
        raise RatesimError(
            "No atom of layer 1 is oriented, so there are no interaction maps. "
            "Train for more steps, or on other images."
        )
    orientations = gabors.orientation.where(gabors.oriented)
    measured = measuring.measure_maps(report, layers, raw, orientations, tol, rechecked, **on)
    maps = findings.pooled(measured, "clear", "barred")
    ratios = findings.ratios(maps)
    summary = analyses.summarize_ratios(ratios)
    report.recording("gabors", gabors)
    report.recording("interaction-maps", maps)
    report.recording("ratios", summary.assign(per_centre=ratios))
    report.recording("per-image", measured.drop_dims(["subset", "channel", "dy", "dx"]))

    report.section(
        "Association fields",
        f"From {len(raw):,} images and {int(gabors.oriented.sum())} oriented atoms. At k = 1, "
        f"{float(measured.use1.mean()):.1%} of layer 1 and {float(measured.use2.mean()):.2%} of "
        "layer 2 are active. Activity is the magnitude of the field on single angles, as in the "
        "paper, except where it says doubled angles.",
    )
    report.figure(
        "interaction-maps",
        figures.example_fields(analyses.association_field(maps, angles="single")),
        "Each bar is the mean orientation at one position. The dotted line is the centre's axis.",
    )
    geometries = [
        [f"{z}-zone co-{g}" for z in ("end", "side")] for g in ("linearity", "circularity")
    ]
    caption = f"Alignment, against that of position-shuffled activity. {_BARS}"
    report.figure("alignment", figures.ratio_bars(summary, geometries), caption)
    activities = [f"{zone} activity" for zone in ("end-zone", "side-zone", "centre")]
    rows = [activities, [f"{measure}, doubled angles" for measure in activities]]
    report.figure("zones", figures.ratio_bars(summary, rows), f"Activity by zone. {_BARS}")
    caption = "Activity along the centre's axis: medians and median absolute deviations."
    report.figure("axis-profile", figures.axis_profiles(maps), caption)
    report.table(
        ["relative to k = 0", *(f"k = {k}" for k in findings.WITH_FEEDBACK), "lesion"],
        ([row.measure.item(), *row.values] for row in summary["median"]),
    )
    _zone_inputs(report, measured)
    return [
        *findings.dictionary_claims(gabors, measured),
        *findings.field_claims(ratios),
        *findings.control_claims(measured, tol, rechecked),
    ]


def _zone_inputs(report: Report, measured: xr.Dataset) -> None:
    report.section(
        "Beyond the poster: excitation, inhibition and a lesion",
        "The lesion, in the figures above, cuts the synapses from layer 2 onto layer 1 and leaves "
        "layer 2's own error loop whole. It is not k = 0: layer 1 keeps the cost k/2 |g|², which "
        "spreads activity over more units. What survives it is no effect of layer 2's prediction.",
    )
    inputs = measured[["exc", "inh"]].mean("image").median("centre")
    caption = "Synaptic input at k = 1 to the centre atom's own channel, around its peaks."
    report.figure("zone-inputs", figures.zone_inputs(inputs), caption)
    table = inputs.assign(net=inputs.exc + inputs.inh).to_dataframe(["pathway", "zone"])
    report.table(
        ["pathway", "zone", "excitation", "inhibition", "net"],
        table[["exc", "inh", "net"]].reset_index().values.tolist(),
    )


def denoising(
    report: Report, name: str, layers: Sequence[sdpc.Layer], raw: np.ndarray, tol: float, **on: Any
) -> list[Claim]:
    """Each layer's image of noisy input."""
    scores = measuring.measure_denoising(report, name, layers, raw, tol, **on)
    report.recording(f"denoising-{name}", scores)
    report.section(f"Denoising {TITLES[name]}")
    caption = f"A: one image. B, C: similarity to the clean image, over a sample of {len(raw):,}."
    report.figure(f"denoising-{name}", figures.denoising(scores), caption)
    return findings.denoising_claims(name, TITLES[name], scores)
