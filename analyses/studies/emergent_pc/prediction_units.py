"""Section 4.3 of the thesis: find the Bathtub's prediction units, and lesion them."""

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim.analyses import drive, lesion_study, median_roles, sent_map
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.emergent_pc import curves, pictures
from ratesim.analyses.studies.emergent_pc.jobs import LENGTH
from ratesim.analyses.studies.emergent_pc.trials import (
    DOES_NOT_PREDICT,
    PREDICTS,
    T2,
    T9,
    TOLERANCE,
    Trials,
    activity,
    as_models,
    at_step,
    gap_closed,
    inhibitory_share,
    roles_of,
)
from ratesim.analyses.studies.report import Report

CONTROLS = 20
SAVED_TRIALS = 64

THESIS_TEST = "net feedback above input (thesis)"
PUBLISHED_T9 = {
    "Bathtub": 0.1076,
    "lesioned": 0.124,
    "input only": 0.133,
    "global median": 0.126,
    "category median": 0.102,
}


def lesion_effects(
    net: rs.Network, trials: Trials, masks: dict[str, xr.DataArray], controls: int
) -> xr.Dataset:
    """How much each lesion, and random ones of its size, raise the activity at t = 9."""
    return lesion_study(
        net,
        {name: ("tub", mask) for name, mask in masks.items()},
        lambda rec: abs(rec["tub"].a.isel(time=T9, drop=True)).mean("unit"),
        LENGTH,
        controls=controls,
        inputs={"tub.x": trials.images()},
        record=["tub.a"],
        dtype="float32",
    )


def examine(report: Report, net: rs.Network, trials: Trials, full: bool) -> list[Claim]:
    """Figures 7 to 11, and with `full` also 12 to 16."""
    units = PredictionUnits(net, trials)
    units.write(report, full)
    return units.claims(full)


class PredictionUnits:
    """A trained Bathtub on the test sequences, intact and without its prediction units."""

    def __init__(self, net: rs.Network, trials: Trials) -> None:
        self.net, self.trials = net, trials
        self.intact = trials.run(net)
        self.roles = roles_of(self.intact)
        self.predicting = self.roles.feedback_driven
        self.lesioned = trials.run(net.lesion("tub", self.predicting))
        measured = as_models(
            {"Bathtub": activity(self.intact), "lesioned": activity(self.lesioned)}
        )
        self.curves = xr.concat([measured, trials.baselines(net["tub"].size)], "model")
        self.means = at_step(self.curves, T9)
        medians = median_roles(self.intact["tub"].a.isel(time=T9), trials.labels.isel(time=T9))
        others = {
            "gross excitation above input": roles_of(self.intact, "exc").feedback_driven,
            "median far from zero (Ali et al.)": medians.predictive,
        }
        self.masks = {THESIS_TEST: self.predicting, **others}
        self.study = lesion_effects(net, trials, {THESIS_TEST: self.predicting}, CONTROLS)
        self.other_lesions = lesion_effects(net, trials, others, controls=0)

    def claims(self, full: bool) -> list[Claim]:
        """The claims. Published activities apply only to the thesis's own data and schedule."""
        intact, lesioned = (
            gap_closed(self.means[name], self.means) for name in ("Bathtub", "lesioned")
        )
        gap = "of the gap between the global and the category median"
        claims = [
            Claim(
                "gap-intact",
                f"At t = 9 the intact Bathtub closes at least {PREDICTS:.0%} {gap}",
                0.77,
                intact,
                intact >= PREDICTS,
            ),
            Claim(
                "gap-lesioned",
                f"Without its prediction units it closes at most {DOES_NOT_PREDICT:.0%}",
                0.1,
                lesioned,
                lesioned <= DOES_NOT_PREDICT,
            ),
        ]
        if full:
            claims += [
                Claim.within(
                    f"t9-784-{name.lower().replace(' ', '-')}",
                    f"Activity at t = 9, 784 units: {name}",
                    published,
                    self.means[name],
                    TOLERANCE,
                )
                for name, published in PUBLISHED_T9.items()
            ]
        return claims + self._claims_about_roles()

    def _claims_about_roles(self) -> list[Claim]:
        tub, predicting = self.intact["tub"], self.predicting
        # MNIST fits each digit into a box of 20 pixels, which leaves 4 of 28 on each side.
        margins = [round(side / 7) for side in self.trials.shape]
        rim = np.ones(self.trials.shape, bool)
        rim[margins[0] : -margins[0], margins[1] : -margins[1]] = False
        in_rim = float(xr.DataArray(rim.ravel(), dims="unit").where(predicting).mean())
        rates = tub.h.mean("trial")
        up, down = (rates.where(mask).mean("unit") for mask in (predicting, ~predicting))
        inhibitory = inhibitory_share(tub.p.isel(unit=~predicting.values))
        study = self.study.isel(lesion=0)
        return [
            Claim(
                "bathtub-feedback-inhibits",
                "At least 90% of the feedback to the Bathtub's error units is inhibitory",
                "predominantly",
                inhibitory,
                inhibitory >= 0.9,
            ),
            Claim(
                "prediction-units-in-rim",
                "At least 90% of the prediction units lie in the rim, outside the digits' box",
                "mostly near the edges",
                in_rim,
                in_rim >= 0.9,
                f"{int(predicting.sum())} units. The rim is {rim.mean():.0%} of the image.",
            ),
            Claim(
                "prediction-units-rise",
                "The mean rate of prediction units rises from t = 2 to t = 9",
                "rises",
                {"from": up[T2], "to": up[T9]},
                bool(up[T9] > up[T2]),
            ),
            Claim(
                "error-units-fall",
                "The mean rate of error units falls from t = 2 to t = 9",
                "falls",
                {"from": down[T2], "to": down[T9]},
                bool(down[T9] < down[T2]),
            ),
            Claim(
                "lesion-beats-random",
                f"Their lesion raises activity more than each of {CONTROLS} random ones as large",
                None,
                {
                    "lesion": study.effect,
                    "mean random": study.control_mean,
                    "largest random": study.control_effect.max(),
                },
                bool(study.effect > study.control_effect.max()),
                f"A random lesion takes about {float(predicting.mean()):.0%} of the prediction "
                "units too, and of the error units that drive them.",
            ),
        ]

    def write(self, report: Report, full: bool) -> None:
        """Add the figures and recordings. The appendix's figures come only with `full`."""
        trials, shape = self.trials, self.trials.shape
        report.section("Prediction units and their lesion")
        report.figure(
            "overview",
            curves.overview(self.intact, self.curves, self.predicting, trials),
            "The result at a glance. Red excites and blue inhibits.",
        )
        report.figure(
            "fig07-example-sequence",
            pictures.tiles(pictures.example_rows(self.intact), pictures.STEPS, shape),
            "Figure 7. The first test sequence: input, feedback and the resulting rates.",
        )
        report.figure(
            "fig08-median-activity",
            pictures.median_activity(self.intact, trials),
            "Figure 8. Median rates for each digit, early and late in a sequence.",
        )
        report.figure(
            "fig09-prediction-units",
            pictures.role_maps(self.masks, shape),
            "Figure 9. Prediction units at t = 9, by three tests. The other figures use the first. "
            "The second adds up excitatory synapses before inhibition cancels them.",
        )
        effects = [*self.study.effect.values, *self.other_lesions.effect.values]
        report.table(
            ["Test for a prediction unit", "Units", "Share of the gap closed without them"],
            (
                [name, mask.sum(), gap_closed(self.means["Bathtub"] + effect, self.means)]
                for (name, mask), effect in zip(self.masks.items(), effects, strict=True)
            ),
        )
        report.figure(
            "fig10-input-and-feedback",
            pictures.drive_maps(self.roles, shape),
            "Figure 10. The mean positive part of each unit's net feedback and input at t = 9.",
        )
        tested = [("Bathtub", "lesioned"), ("lesioned", "global median")]
        report.figure(
            "fig11-activity-lesioned",
            curves.activity(self.curves, tested if trials.passes == 1 else ()),
            f"Figure 11. The Bathtub, intact and lesioned. {trials.caption}",
        )
        report.figure(
            "random-lesions",
            curves.lesions_and_controls(self.study.assign_coords(lesion=["prediction units"])),
            f"The lesion beside {CONTROLS} random ones of the same size, on the same sequences.",
        )
        drives = xr.concat(
            [drive(self.intact.isel(time=[step]), "tub").mean("trial") for step in range(LENGTH)],
            "time",
        ).assign_attrs(dims="unit")
        report.figure(
            "excitation-inhibition",
            curves.excitation_and_inhibition(drives, self.predicting),
            "Excitation against inhibition, from the image (x) and from the recurrent synapses. "
            "Each synapse counts with its own sign, before any cancel. The diagonal is balance.",
        )
        if full:
            self._write_appendix(report)
        for name, rec in (("intact", self.intact), ("lesioned", self.lesioned)):
            report.recording(name, rec.isel(trial=slice(SAVED_TRIALS)))
        report.recording("activity", xr.Dataset({"activity": self.curves, "label": trials.labels}))
        report.recording("roles", self.roles)
        report.recording("random-lesions", self.study)

    def _write_appendix(self, report: Report) -> None:
        for number, time in ((12, T2), (13, T9)):
            sent = sent_map(self.net, self.intact.isel(time=time), "tub_to_tub")
            report.figure(
                f"fig{number}-sent-t{time + 1}",
                pictures.feedback_per_unit(sent, self.trials.shape),
                f"Figure {number}. Each tile is one unit, at its place in the image. It shows the "
                f"mean feedback that the unit's rate at t = {time + 1} sends to every other unit.",
            )
        for number, name, rec in ((14, "intact", self.intact), (15, "lesioned", self.lesioned)):
            report.figure(
                f"fig{number}-feedback-{name}",
                pictures.feedback_by_category(rec, self.trials),
                f"Figure {number}. Mean feedback in the {name} Bathtub, by the digit that is due.",
            )
        report.figure(
            "fig16-median-activity-lesioned",
            pictures.median_activity(self.lesioned, self.trials),
            "Figure 16. As figure 8, after the lesion. Lesioned units send nothing, but their own "
            "input, and the rate it would give, are still shown.",
        )
