"""With several areas, and input to the first alone, do errors go up and predictions down?"""

from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr

import ratesim as rs
from ratesim.analyses.studies.emergent_pc.questions.method import (
    FREE_UNITS,
    Condition,
    Experiment,
    Hypothesis,
    cancelled,
    excess,
    late_gap,
    late_size,
    show,
    surprise,
    value,
)
from ratesim.analyses.studies.emergent_pc.questions.stimuli import DEVIANT, Digits, with_deviant
from ratesim.models import hierarchical_bathtub

TITLE = "Hierarchy"
METHOD = (
    f"Area 1 has a unit for each pixel. {FREE_UNITS} more units form one higher area or two. Each "
    "area is connected to itself and both ways to its neighbours, and the loss counts all alike. "
    "The controls learn from shuffled digits, and all are tested on ordered ones. An area's input "
    "is the image, or what comes from the area below. Each projection's surprise is taken at the "
    "first step at which the deviant can reach it."
)
MEASURES = {"gap": "Share of the gap closed"} | {
    f"{name}_{low}": title.format(low=low, high=low + 1)
    for low in (1, 2)
    for name, title in {
        "from_above": "Share of area {low}'s input that area {high} cancels",
        "from_within": "Share of area {low}'s input that it cancels itself",
        "surprise_up": "Surprise from area {low} up to {high}",
        "surprise_down": "Surprise from area {high} down to {low}",
        "size_up": "Mean absolute drive from area {low} up to {high}",
        "size_down": "Mean absolute drive from area {high} down to {low}",
        "lesion_cost": "Share of the gap lost without the projection from {high} down to {low}",
    }.items()
}
# Each pair of neighbours: the number of areas, and the lower one.
LINKS = ((2, 1), (3, 1), (3, 2))


def conditions(digits: Digits, epochs: int) -> list[Condition[Digits]]:
    """Two and three areas with the same number of units, and their controls."""
    orders = {"": digits, ", shuffled": replace(digits, reliability=0)}
    return [
        Condition(
            f"{higher + 1} areas{order}",
            stimuli,
            partial(hierarchical_bathtub, [digits.pixels, *[FREE_UNITS // higher] * higher]),
            epochs,
        )
        for higher in (1, 2)
        for order, stimuli in orders.items()
    ]


def measure(experiment: Experiment[Digits], net: rs.Network, device: str | None) -> dict[str, Any]:
    """The `MEASURES` of one network, as far as it has the areas."""
    trials = experiment.condition.stimuli.ordered
    images = trials.images()
    standard, deviant = (show(net, x, device) for x in (images, with_deviant(images)))
    found: dict[str, Any] = {"gap": late_gap(net, trials, device)}
    for low in range(1, len(net.populations)):
        high = low + 1
        given = standard["area1"].x if low == 1 else _drive(standard, low - 1, low)
        lesioned = net.lesion(f"area{high}_to_area{low}")
        found[f"lesion_cost_{low}"] = found["gap"] - late_gap(lesioned, trials, device)
        for name, pre in (("from_above", high), ("from_within", low)):
            found[f"{name}_{low}"] = cancelled(_drive(standard, pre, low), given).share
        for way, pre, post in (("up", low, high), ("down", high, low)):
            after, usual = (_drive(rec, pre, post) for rec in (deviant, standard))
            # A deviant climbs one area a step, and what an area sends arrives a step later.
            found[f"surprise_{way}_{low}"] = surprise(after, usual, DEVIANT + pre)
            found[f"size_{way}_{low}"] = late_size(usual)
    return found


def _drive(rec: xr.DataTree, pre: int, post: int) -> xr.DataArray:
    projection = rec[f"area{pre}_to_area{post}"]
    return projection.exc + projection.inh


def _hypotheses(areas: int, low: int) -> list[Hypothesis]:
    name, control, high = f"{areas} areas", f"{areas} areas, shuffled", low + 1
    id, up, down = f"{high}-of-{areas}", f"surprise_up_{low}", f"surprise_down_{low}"
    return [
        Hypothesis(
            f"{id}-predicts",
            f"{name}: area {high} predicts area {low}'s input. The share that it cancels, less the "
            "control's",
            excess(f"from_above_{low}", name, control),
            "above",
            0.05,
        ),
        Hypothesis(
            f"{id}-gets-errors",
            f"{name}: errors go up to area {high}. Their surprise, less the control's",
            excess(up, name, control),
            "above",
            0.05,
        ),
        Hypothesis(
            f"{id}-asymmetry",
            f"{name}: more surprise goes up to area {high} than comes down from it. The difference",
            lambda found: value(up, name)(found) - value(down, name)(found),
            "above",
            0,
        ),
        Hypothesis(
            f"{id}-needed",
            f"{name}: what area {high} sends down is needed. The share of the gap lost without it",
            value(f"lesion_cost_{low}", name),
            "above",
            0.1,
        ),
    ]


HYPOTHESES = [hypothesis for link in LINKS for hypothesis in _hypotheses(*link)]
