"""Four questions that the thesis leaves open, each on small networks and over several seeds.

A question is a module with a `TITLE`, its `METHOD` and `MEASURES` in words, the `conditions` that
it trains, a function to `measure` one network, and its `HYPOTHESES`.
"""

from collections.abc import Iterable, Mapping
from types import ModuleType

import xarray as xr

from ratesim.analyses import mean_interval
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.emergent_pc.questions import dale, hierarchy, movies, predictability
from ratesim.analyses.studies.emergent_pc.questions.method import Experiment
from ratesim.analyses.studies.emergent_pc.questions.stimuli import small_digits
from ratesim.analyses.studies.emergent_pc.weights import Trained
from ratesim.analyses.studies.report import Report
from ratesim.data import LabelledImages

QUESTIONS = {
    "predictability": predictability,
    "hierarchy": hierarchy,
    "dale": dale,
    "movies": movies,
}


def experiments(
    train: LabelledImages, test: LabelledImages, epochs: int, seeds: Iterable[int]
) -> list[Experiment]:
    """Every training that the questions need."""
    digits = small_digits(train, test)
    conditions = {name: question.conditions(digits, epochs) for name, question in QUESTIONS.items()}
    return [
        Experiment(name, condition, seed)
        for seed in seeds
        for name in QUESTIONS
        for condition in conditions[name]
    ]


def answer(
    report: Report, networks: Mapping[Experiment, Trained], device: str | None
) -> list[Claim]:
    """Measure the networks, and give each question a section of the report and its verdicts."""
    # Imported late: the workers import this package too, and have no use for matplotlib.
    from ratesim.analyses.studies.emergent_pc.questions.figures import FIGURES

    report.section(
        "Four open questions",
        "These networks are small, and learn by the thesis's loss. Digits are cut to their central "
        "box and halved in size. Measures are means over t = 6 to 9 on held-out images, and "
        "prediction units are chosen by the thesis's test. Brackets and error bars are 95% t "
        "intervals over the seeds, with no correction for the number of claims. A claim holds if "
        "its whole interval meets the threshold. Surprise compares a signal after a deviant, which "
        "is an image from another sequence at t = 6, with that after the image that was due: it is "
        "their difference in size over their sum. A signal cancels a share of an input: minus "
        "their covariance, over the input's variance. All seeds are tested on the same digits, so "
        "their intervals leave out the choice of test images.",
    )
    claims = []
    for name, question in QUESTIONS.items():
        own = {one: trained for one, trained in networks.items() if one.question == name}
        results = _measure(question, own, device)
        report.section(question.TITLE, f"{question.METHOD} {next(iter(own)).condition.schedule}")
        _tabulate(report, results, question.MEASURES)
        draw, caption = FIGURES[name]
        report.figure(f"beyond-{name}", draw(results), caption)
        report.recording(f"beyond-{name}", results)
        claims += [hypothesis.judge(name, results) for hypothesis in question.HYPOTHESES]
    return claims


def _measure(
    question: ModuleType, networks: Mapping[Experiment, Trained], device: str | None
) -> xr.Dataset:
    """The measures over (condition, seed), with the training loss of each epoch."""
    found: dict[str, list[xr.Dataset]] = {}
    for experiment, trained in networks.items():
        measures = xr.Dataset(question.measure(experiment, trained.net, device))
        measures["training_loss"] = "epoch", trained.train_loss
        seeds = found.setdefault(experiment.condition.name, [])
        seeds.append(measures.expand_dims(seed=[experiment.seed]))
    conditions = [xr.concat(seeds, "seed") for seeds in found.values()]
    return xr.concat(conditions, "condition", data_vars="all").assign_coords(condition=list(found))


def _tabulate(report: Report, results: xr.Dataset, measures: Mapping[str, str]) -> None:
    def cells(values: xr.DataArray) -> list[str]:
        summary = mean_interval(values, "seed")
        return [
            f"{mean:.3g} [{low:.3g}, {high:.3g}]" if mean == mean else "n/a"
            for mean, low, high in zip(
                *(summary[k].values for k in ("mean", "low", "high")), strict=True
            )
        ]

    rows = ([title, *cells(results[name])] for name, title in measures.items())
    report.table(["", *results.condition.values.tolist()], rows)
