"""Under Dale's law, does prediction emerge, which kind carries it, and is the balance tight?"""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

import numpy as np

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
    value,
)
from ratesim.analyses.studies.emergent_pc.questions.stimuli import Digits
from ratesim.analyses.studies.emergent_pc.trials import DOES_NOT_PREDICT, PREDICTS
from ratesim.models import bathtub

INHIBITORY = FREE_UNITS // 2
TIGHT = 0.9
# Signed weights learn slowly. Of 0.003 to 0.04, this gave the lowest training loss.
LEARNING_RATE = 0.04

TITLE = "Dale's law"
METHOD = (
    f"A Bathtub has a unit for each pixel, and {FREE_UNITS} free ones. {INHIBITORY} of the free "
    "units only inhibit, and all other units only excite. The control learns from shuffled digits. "
    'With "fixed images" each digit is always its median, and with "mixed" the inhibitory units '
    "are drawn from all units, so that some get a pixel. All are tested on ordered digits. Balance "
    "is measured in the pixels' units, and their excitation includes the image."
)
MEASURES = {
    "gap": "Share of the gap closed",
    "cancelled_by_inhibition": "Share of the image that the inhibitory units cancel",
    "cancelled_by_excitation": "Share of the image that the excitatory units cancel",
    "excitatory_lesion_cost": "Share of the gap lost without the free excitatory units",
    "inhibitory_lesion_cost": "Share of the gap lost without the free inhibitory units",
    "correlation": "Correlation of inhibition with excitation",
    "imbalance": "Absolute net input, over excitation plus inhibition",
}


def conditions(digits: Digits, epochs: int) -> list[Condition[Digits]]:
    """Dale's law with its control, on fixed images, and with the kinds mixed."""
    stimuli = {
        "digits": digits,
        "shuffled": replace(digits, reliability=0),
        "fixed images": digits.varying(0),
        "mixed": digits,
    }
    build = partial(_network, digits.pixels + FREE_UNITS)
    return [
        Condition(name, one, partial(build, name == "mixed"), ceil(1.5 * epochs), LEARNING_RATE)
        for name, one in stimuli.items()
    ]


def _network(units: int, mixed: bool, seed: int) -> rs.Network:
    sign = np.where(np.arange(units) < units - INHIBITORY, 1, -1)
    # A stream of its own, since `seed` alone draws the weights.
    sign = np.random.default_rng((seed, 1)).permutation(sign) if mixed else sign
    return bathtub(units, sign=sign, seed=seed)


def measure(experiment: Experiment[Digits], net: rs.Network, device: str | None) -> dict[str, Any]:
    """The `MEASURES` of one network."""
    digits, tub = experiment.condition.stimuli, net["tub"]
    trials = digits.ordered
    rec = show(net, trials.images(tub.size), device).isel(unit=slice(digits.pixels))
    # Rates are never negative, so each sign of the feedback comes from one kind of unit.
    image, exc, inh = rec["tub"].x, rec["tub_to_tub"].exc, rec["tub_to_tub"].inh
    gap, free = late_gap(net, trials, device), np.arange(tub.size) >= digits.pixels
    lesions = {
        f"{kind}_lesion_cost": net.lesion("tub", free & (tub.sign == sign))
        for kind, sign in (("excitatory", 1), ("inhibitory", -1))
    }
    return {
        "gap": gap,
        "cancelled_by_inhibition": cancelled(inh, image).share,
        "cancelled_by_excitation": cancelled(exc, image).share,
        **{name: gap - late_gap(lesioned, trials, device) for name, lesioned in lesions.items()},
        "correlation": cancelled(inh, image + exc).correlation,
        "imbalance": late_size(image + exc + inh) / late_size(image + exc - inh),
    }


def _inhibition_carries(name: str) -> Hypothesis:
    inhibition, excitation = (
        value(f"cancelled_by_{k}", name) for k in ("inhibition", "excitation")
    )
    return Hypothesis(
        f"{name}-inhibition",
        f"Dale's law, {name}: inhibitory units carry the prediction. Their part of the cancelling",
        lambda found: inhibition(found) / (inhibition(found) + excitation(found)),
        "above",
        0.75,
    )


HYPOTHESES = [
    Hypothesis(
        "emerges",
        "Prediction emerges under Dale's law. The share of the gap closed, less the control's",
        excess("gap", "digits", "shuffled"),
        "above",
        0.1,
    ),
    Hypothesis(
        "control",
        "Dale's law, shuffled: nothing is predicted. The share of the gap closed",
        value("gap", "shuffled"),
        "below",
        DOES_NOT_PREDICT,
    ),
    *(
        Hypothesis(
            f"{name}-gap",
            f"Dale's law, {name}: the main study's criterion is met. The share of the gap closed",
            value("gap", name),
            "above",
            PREDICTS,
        )
        for name in ("digits", "mixed")
    ),
    *map(_inhibition_carries, ("digits", "mixed")),
    Hypothesis(
        "excitation-spared",
        "The free excitatory units are not needed. The share of the gap lost without them",
        value("excitatory_lesion_cost", "digits"),
        "below",
        0.1,
    ),
    Hypothesis(
        "tighter",
        "Prediction tightens the balance. The correlation of inhibition with excitation, less the "
        "control's",
        excess("correlation", "digits", "shuffled"),
        "above",
        0.1,
    ),
    *(
        Hypothesis(
            f"{name.replace(' ', '-')}-tight",
            f"Dale's law, {name}: the balance is tight. The correlation",
            value("correlation", name),
            "above",
            TIGHT,
        )
        for name in ("digits", "fixed images")
    ),
]
