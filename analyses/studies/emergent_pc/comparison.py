"""Sections 3.4 to 4.2 of the thesis: the data, and three networks of the same size."""

from collections.abc import Mapping

import xarray as xr

from ratesim.analyses import welch_test
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.emergent_pc import curves, pictures
from ratesim.analyses.studies.emergent_pc.jobs import EXTRA_UNITS, MODELS, untrained
from ratesim.analyses.studies.emergent_pc.trials import (
    T2,
    T9,
    TOLERANCE,
    Trials,
    activity,
    as_models,
    at_step,
    inhibitory_share,
)
from ratesim.analyses.studies.emergent_pc.weights import Trained
from ratesim.analyses.studies.report import Report

# Read from the thesis's figure 5, so good to about 0.001. Its checkpoints gave the losses.
PUBLISHED = {
    "lstm": {"t2": 0.1025, "t9": 0.0972, "loss": 0.905},
    "srn": {"t2": 0.109, "t9": 0.0984, "loss": 0.924},
    "bathtub-extra": {"t2": 0.1125, "t9": 0.0996, "loss": 0.94},
}


def describe_data(report: Report, trials: Trials) -> list[Claim]:
    """Figures 1 to 3."""
    report.section("The data")
    report.figure(
        "fig01-sequences",
        pictures.example_sequences(trials),
        "Figure 1. The first steps of three sequences. Only the next digit is predictable, not "
        "its handwriting.",
    )
    report.figure(
        "fig02-category-medians",
        pictures.category_medians(trials),
        "Figure 2. Each digit's median image: the best possible prediction under an L1 loss.",
    )
    report.figure(
        "fig03-pixel-statistics",
        pictures.pixel_statistics(trials),
        "Figure 3. The training set's median, and its sum up to 1. The rim gets almost no input.",
    )
    unlit = int((trials.ink == 0).sum())
    return [Claim("unlit-pixels", "67 pixels are never lit in training", 67, unlit, unlit == 67)]


def compare(
    report: Report, networks: Mapping[str, Trained], trials: Trials, seed: int
) -> list[Claim]:
    """Figures 4 to 6. `networks` maps keys of `MODELS` to networks trained from `seed`."""
    pixels = trials.sequences.sizes["unit"]
    titles = {model: MODELS[model].title for model in PUBLISHED}
    measured, feedback = {}, {}
    for model, title in titles.items():
        rec = trials.run(networks[model].net, model)
        measured[title] = activity(rec, model)
        if model != "bathtub-extra":
            before = trials.run(untrained(model, pixels, seed), model)
            # The first step has no feedback, whatever the weights.
            feedback[title] = {
                stage: run["error"].p.isel(time=slice(1, None))
                for stage, run in (("untrained", before), ("trained", rec))
            }
    everything = xr.concat([as_models(measured), trials.baselines(pixels + EXTRA_UNITS)], "model")
    early, late = at_step(everything, T2), at_step(everything, T9)

    report.section("Three networks learn to predict")
    report.figure(
        "fig04-training",
        curves.training({title: networks[model] for model, title in titles.items()}),
        f"Figure 4. The loss of the three networks of {pixels + EXTRA_UNITS} units, by epoch.",
    )
    pairs = [("LSTM", "SRN"), ("SRN", "Bathtub"), ("Bathtub", "global median")]
    report.figure(
        "fig05-activity",
        curves.activity(everything, pairs if trials.passes == 1 else ()),
        f"Figure 5. The three networks against the baselines. {trials.caption}",
    )
    rows = []
    for model, title in titles.items():
        loss = everything.sel(model=title).mean("trial").sum()
        published = PUBLISHED[model]
        rows.append([title, early[title], published["t2"], late[title], published["t9"], loss])
        rows[-1].append(published["loss"])
    report.table(["", "t = 2", "published", "t = 9", "published", "Test loss", "published"], rows)
    report.figure(
        "fig06-feedback-histograms",
        curves.feedback_histograms(feedback),
        "Figure 6. Feedback to the error units from t = 2 on. The counts are on a log scale, and "
        "the outermost bins hold all that lies beyond them.",
    )
    report.recording("activity-three-networks", everything.rename("activity"))

    claims = [
        Claim.within(
            f"t9-848-{title.lower()}",
            f"Activity at t = 9, 848 units: {title}",
            PUBLISHED[model]["t9"],
            late[title],
            TOLERANCE,
        )
        for model, title in titles.items()
    ]
    from_t3 = everything.isel(time=slice(2, None))
    test = welch_test(
        from_t3.sel(model=list(measured)), from_t3.sel(model="global median", drop=True)
    )
    shares = {title: inhibitory_share(stages["trained"]) for title, stages in feedback.items()}
    at_first = [f"{inhibitory_share(stages['untrained']):.0%}" for stages in feedback.values()]
    return [
        *claims,
        Claim(
            "t2-order",
            "At t = 2 the order of activity is LSTM < SRN < Bathtub",
            {title: PUBLISHED[model]["t2"] for model, title in titles.items()},
            {title: early[title] for title in measured},
            early["LSTM"] < early["SRN"] < early["Bathtub"],
        ),
        Claim(
            "beat-global-median",
            "From t = 3 on, all three are below the global median (Welch's test, largest p)",
            "p < 0.001",
            test.p.max(skipna=False),
            bool(((test.p < 0.001) & (test.difference < 0)).all()),
        ),
        Claim(
            "prednet-feedback-inhibits",
            "At least 90% of the trained PredNets' feedback is inhibitory",
            "almost all",
            shares,
            all(share >= 0.9 for share in shares.values()),
            f"Before training: {' and '.join(at_first)}.",
        ),
    ]
