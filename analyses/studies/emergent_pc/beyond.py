"""Beyond the thesis: other losses, digits in random order, and random lesions, over seeds."""

from collections.abc import Mapping

import xarray as xr

import ratesim as rs
from ratesim.analyses import energy
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.emergent_pc import curves
from ratesim.analyses.studies.emergent_pc.jobs import Job
from ratesim.analyses.studies.emergent_pc.prediction_units import CONTROLS, lesion_effects
from ratesim.analyses.studies.emergent_pc.trials import (
    DOES_NOT_PREDICT,
    PREDICTS,
    T9,
    Trials,
    activity,
    at_step,
    gap_closed,
    roles_of,
)
from ratesim.analyses.studies.emergent_pc.weights import Trained
from ratesim.analyses.studies.report import Report

CONDITIONS = {
    "presynaptic": "minimising presynaptic activity",
    "rates": "minimising rates",
    "transmission": "minimising transmission",
    "shuffled": "digits in shuffled order",
}
COLUMNS = {
    "gap": "Share of the gap closed",
    "decoded": "Next digit read from the feedback",
    "rate": "Mean rate",
    "transmission": "Transmission per unit",
}


def _measure(net: rs.Network, trials: Trials, expected: int) -> tuple[xr.Dataset, xr.DataArray]:
    """A network's measures, and its prediction units."""
    rec = trials.run(net)
    curve = activity(rec).mean("trial")
    cost = energy(rec.isel(time=T9, drop=True), "tub.h").mean("trial")
    baselines = at_step(trials.baselines(net["tub"].size), T9)
    measures = {
        "activity": curve,
        "gap": gap_closed(float(curve[T9]), baselines),
        "decoded": trials.decoded(rec["tub"].p),
        "rate": float(cost.mean_activity),
        "transmission": float(cost.mean_transmission),
        "feedback": trials.by_label(rec["tub"].p, T9).mean().sel(label=expected, drop=True),
    }
    return xr.Dataset(measures), roles_of(rec).feedback_driven


def go_beyond(report: Report, networks: Mapping[Job, Trained], trials: Trials) -> list[Claim]:
    """Measure each condition's networks on the same ordered test sequences."""
    expected = int(trials.labels[0, T9])
    found: dict[str, list[xr.Dataset]] = {condition: [] for condition in CONDITIONS}
    lesions = []
    for job, trained in networks.items():
        condition = "shuffled" if job.shuffled else job.objective
        measures, predicting = _measure(trained.net, trials, expected)
        found[condition].append(measures.expand_dims(seed=[job.seed]))
        if condition == "presynaptic":
            masks = {f"seed {job.seed}": predicting}
            lesions.append(lesion_effects(trained.net, trials, masks, CONTROLS))
    results = xr.concat([xr.concat(seeds, "seed") for seeds in found.values()], "condition")
    results = results.assign_coords(condition=list(found)).assign_attrs(expected=expected)
    study = xr.concat(lesions, "lesion", data_vars="all")

    report.section(
        "Beyond the thesis",
        "Bathtubs trained with the short recipe, under three losses, and under the thesis's loss "
        "on digits in shuffled order. All are tested on the same ordered sequences. The table "
        "has one value for each seed, at t = 9. A digit is read from the feedback by matching it "
        "with the category medians, whatever its strength; chance is "
        f"{1 / trials.category_medians.sizes['label']:.2g}.",
    )
    report.table(
        ["Training", *COLUMNS.values()],
        (
            [title, *(results[column].sel(condition=name) for column in COLUMNS)]
            for name, title in CONDITIONS.items()
        ),
    )
    report.figure(
        "beyond-losses",
        curves.conditions(results.assign_coords(condition=list(CONDITIONS.values())), trials),
        "Top: each seed's activity; mind the scales. Bottom: the first seed's mean feedback at "
        "t = 9.",
    )
    report.figure(
        "beyond-random-lesions",
        curves.lesions_and_controls(study),
        f"Each seed's lesion of prediction units, beside {CONTROLS} random ones of the same size.",
    )
    report.recording("beyond", results)
    report.recording("beyond-random-lesions", study)

    claims = []
    for name, title in CONDITIONS.items():
        gaps = results.gap.sel(condition=name)
        if name == "presynaptic":
            bound, holds = f"at least {PREDICTS:.0%}", gaps >= PREDICTS
        else:
            bound, holds = f"at most {DOES_NOT_PREDICT:.0%}", gaps <= DOES_NOT_PREDICT
        statement = f"{title.capitalize()}: every seed closes {bound} of the gap"
        claims.append(Claim(f"beyond-{name}", statement, None, gaps, bool(holds.all())))
    largest = study.control_effect.max("control")
    statement = "For every seed, lesioning prediction units does more than any random lesion"
    measured = {"lesion": study.effect, "largest random": largest}
    smaller = study.control_effect < study.effect
    note = f"{int(smaller.sum())} of {smaller.size} random lesions do less."
    random = Claim("beyond-random-lesions", statement, None, measured, bool(smaller.all()), note)
    return [*claims, random]
