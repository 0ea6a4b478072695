"""How do prediction and error units change with the order's reliability and the images' variety?"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim.analyses.studies.emergent_pc.questions.method import (
    FREE_UNITS,
    Condition,
    Experiment,
    Hypothesis,
    cancelled,
    late_activity,
    late_baselines,
    late_size,
    show,
    surprise,
    value,
)
from ratesim.analyses.studies.emergent_pc.questions.stimuli import DEVIANT, Digits, with_deviant
from ratesim.analyses.studies.emergent_pc.trials import roles_of
from ratesim.models import bathtub

TITLE = "Predictability"
METHOD = (
    f"A Bathtub has a unit for each pixel, and {FREE_UNITS} free ones. Reliability is the "
    "probability that a digit follows the order, and is not drawn at random. Variation scales each "
    "image's difference from its digit's median. Networks are tested on sequences like their own, "
    "and for surprise on ordered ones. The saving is the share of the global median's activity "
    "that is avoided. The ideal observer is told the last digit, and pays nothing for memory."
)
MEASURES = {
    "saving": "Saving",
    "ideal_saving": "Saving of the ideal observer",
    "lesion_cost": "Saving lost without the prediction units",
    "prediction_units": "Prediction units",
    "prediction_rate": "Their summed rate",
    "error_rate": "Summed rate of the error units",
    "surprise": "Surprise of the error units",
    "cancelled": "Share of the image that the feedback cancels",
    "cancelled_by_errors": "Share that the error units' feedback cancels",
}
# The conditions along each of the two series, by level. They meet in the thesis's own.
SERIES = {
    "reliability": {level: f"reliability {level:g}" for level in (0, 0.5, 0.75)} | {1: "thesis"},
    "variation": {level: f"variation {level:g}" for level in (0, 0.25, 0.5)} | {1: "thesis"},
}


def conditions(digits: Digits, epochs: int) -> list[Condition[Digits]]:
    """Both series."""
    stimuli = {name: replace(digits, reliability=r) for r, name in SERIES["reliability"].items()}
    stimuli |= {name: digits.varying(v) for v, name in SERIES["variation"].items() if v != 1}
    build = partial(bathtub, digits.pixels + FREE_UNITS)
    return [Condition(name, one, build, ceil(epochs / 2)) for name, one in stimuli.items()]


def measure(experiment: Experiment[Digits], net: rs.Network, device: str | None) -> dict[str, Any]:
    """The `MEASURES` of one network."""
    digits = experiment.condition.stimuli
    images, ordered = (t.images(net["tub"].size) for t in (digits.like_training, digits.ordered))
    rec = show(net, images, device)
    tub, roles = rec["tub"], roles_of(rec)
    predicting, erring = roles.feedback_driven.values, roles.input_driven.values
    lesioned = show(net.lesion("tub", predicting), images, device, record=["tub.a"])
    intact, without = (late_activity(run, net, digits.pixels) for run in (rec, lesioned))
    constant = late_baselines(digits.like_training)["global median"]
    sent = (tub.h.shift(time=1, fill_value=0) * erring).values @ net["tub_to_tub"].w.T
    deviant, standard = (
        show(net, x, device, record=["tub.h"])["tub"].h * erring
        for x in (with_deviant(ordered), ordered)
    )
    return {
        "saving": 1 - intact / constant,
        "ideal_saving": 1 - digits.ideal_activity / constant,
        "lesion_cost": (without - intact) / constant,
        "prediction_units": predicting.sum(),
        "prediction_rate": late_size(tub.h * predicting) * len(predicting),
        "error_rate": late_size(tub.h * erring) * len(erring),
        "surprise": surprise(deviant, standard, DEVIANT),
        "cancelled": cancelled(tub.p, tub.x).share,
        "cancelled_by_errors": cancelled(tub.p.copy(data=sent), tub.x).share,
    }


def along(values: xr.DataArray, series: str) -> xr.DataArray:
    """A measure over the `level` of one series."""
    chosen = values.sel(condition=list(SERIES[series].values())).rename(condition="level")
    return chosen.assign_coords(level=np.array(list(SERIES[series]), float))


def _slope(values: xr.DataArray, series: str) -> xr.DataArray:
    """Each seed's least-squares slope."""
    curve = along(values, series)
    level = curve.level - curve.level.mean()
    return (curve * level).sum("level", skipna=False) / (level**2).sum()


def _rises(id: str, subject: str, measure: Callable[[xr.Dataset], Any], series: str) -> Hypothesis:
    statement = f"{subject} rises with {series}: the slope"
    return Hypothesis(id, statement, lambda found: _slope(measure(found), series), "above", 0)


HYPOTHESES = [
    _rises("saving", "The saving", lambda found: found.saving, "reliability"),
    Hypothesis(
        "control",
        "At a reliability of 0 nothing is predicted: the saving",
        value("saving", "reliability 0"),
        "below",
        0.02,
    ),
    _rises("count", "The number of prediction units", lambda f: f.prediction_units, "reliability"),
    _rises("rate", "The prediction units' rate", lambda f: f.prediction_rate, "reliability"),
    _rises("lesion", "The cost of their lesion", lambda found: found.lesion_cost, "reliability"),
    _rises("surprise", "The error units' surprise", lambda found: found.surprise, "reliability"),
    _rises("errors", "The error units' rate", lambda found: found.error_rate, "variation"),
    _rises(
        "errors-predict",
        "As the thesis expects, the error units' part in what is cancelled",
        lambda found: found.cancelled_by_errors / found.cancelled,
        "variation",
    ),
]
