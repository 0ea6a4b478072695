"""The study from end to end: its options, what it trains, and the order of its report."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from ratesim import RatesimError
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.emergent_pc.jobs import MODELS, SHORT, THESIS, Job, Recipe
from ratesim.analyses.studies.emergent_pc.questions import answer, experiments
from ratesim.analyses.studies.emergent_pc.training import train_all
from ratesim.analyses.studies.emergent_pc.trials import Trials
from ratesim.analyses.studies.emergent_pc.weights import shipped
from ratesim.analyses.studies.report import Report

SEEDS, QUESTION_SEEDS = 3, 5
# Each worker holds torch and a copy of the training set.
MOST_WORKERS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this study's own options."""
    parser.epilog = (
        "By default one network is trained, offline, on a bundled sample of MNIST. --full trains "
        "four on all of MNIST, which is downloaded unless --data names its folder. "
        "Run the same command again to resume."
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    add = parser.add_argument
    add("--pretrained", action="store_true", help="analyse the shipped networks; skip training")
    add("--beyond", action="store_true", help="add other losses, and four open questions")
    add("--epochs", type=int, default=THESIS.epochs, metavar="N", help="default: %(default)s")
    add("--seed", type=int, default=0, metavar="N", help="of weights and training order")
    add(
        "--workers",
        type=int,
        default=min(cores or 1, MOST_WORKERS),
        metavar="N",
        help="networks to train at once (default: %(default)s)",
    )
    add("--device", help="where the networks train and run, such as cuda (default: the CPU)")


def reproduce(
    out: str | os.PathLike[str],
    *,
    full: bool = False,
    data: str | os.PathLike[str] | None = None,
    pretrained: bool = False,
    beyond: bool = False,
    epochs: int = THESIS.epochs,
    seed: int = 0,
    workers: int = 1,
    device: str | None = None,
) -> list[Claim]:
    """Train, analyse and write the report.

    Parameters
    ----------
    out
        The output folder. Training that it holds from an earlier run is resumed.
    full
        Four networks on all of MNIST and the thesis's schedule, instead of one on a sample.
    data
        A folder with MNIST's four files. The short recipe draws its sample from them.
    pretrained
        Use the shipped networks. Those of `beyond` are still trained.
    beyond
        Add other losses and the controls, on the short recipe, and four questions that the thesis
        leaves open, on small networks.
    epochs, seed, device
        Of every training. The four questions train in proportion to `epochs`.
    workers
        Networks to train at once. Above 1 they train in new processes, so a script that calls
        this needs an ``if __name__ == "__main__":`` guard.

    Returns
    -------
    The claims, as in ``claims.json``.
    """
    for name, value, least in (("epochs", epochs, 1), ("workers", workers, 1), ("seed", seed, 0)):
        if value < least:
            raise RatesimError(f"{name} must be at least {least}, not {value}.")
    if pretrained and not beyond and (epochs, seed) != (THESIS.epochs, 0):
        raise RatesimError("The pretrained networks are not trained again: omit epochs and seed.")
    folder = None if data is None else Path(data)
    short, thesis = (replace(recipe, epochs=epochs, folder=folder) for recipe in (SHORT, THESIS))
    recipe = thesis if full else short
    report = Report(out, "emergent-pc", "Predictive coding emerges from minimising activity")
    trials = Trials(*recipe.load(), device)
    if pretrained and trials.shape != (28, 28):
        raise RatesimError(f"The pretrained networks take 28 x 28 images, not {trials.shape}.")

    jobs = {model: Job(model, recipe, seed) for model in (MODELS if full else ["bathtub"])}
    further = _jobs_beyond(short, seed) if beyond else []
    asked = experiments(*short.load(), epochs, range(seed, seed + QUESTION_SEEDS)) if beyond else []
    main = [] if pretrained else list(jobs.values())
    trained = train_all([*main, *further, *asked], report, workers, device)
    networks = {
        model: shipped(model) if pretrained else trained[job] for model, job in jobs.items()
    }

    # Imported late: the workers import this package too, and have no use for matplotlib.
    from ratesim.analyses.studies.emergent_pc.beyond import go_beyond
    from ratesim.analyses.studies.emergent_pc.comparison import compare, describe_data
    from ratesim.analyses.studies.emergent_pc.prediction_units import examine

    print("Simulating, lesioning and drawing", file=sys.stderr)
    report.summary = _summary(trials, None if pretrained else recipe, seed)
    claims = []
    if full:
        claims += describe_data(report, trials)
        claims += compare(report, networks, trials, 0 if pretrained else seed)
    claims += examine(report, networks["bathtub"].net, trials, full)
    if beyond:
        sample = Trials(*short.load(), device) if full else trials
        claims += go_beyond(report, {job: trained[job] for job in further}, sample)
        claims += answer(report, {one: trained[one] for one in asked}, device)
    report.finish(claims)
    return claims


def _jobs_beyond(recipe: Recipe, first_seed: int) -> list[Job]:
    variants = [Job("bathtub", recipe, objective=name) for name in ("transmission", "presynaptic")]
    variants += [Job("bathtub", recipe, objective="rates"), Job("bathtub", recipe, shuffled=True)]
    return [replace(job, seed=first_seed + k) for job in variants for k in range(SEEDS)]


def _summary(trials: Trials, recipe: Recipe | None, seed: int) -> str:
    training = f"on {trials.train_size:,} images for {recipe}, from seed {seed}"
    if recipe is None:
        training = f"beforehand on all of MNIST for {THESIS}"
    return (
        'After E. de Groot, "Predictive Coding as an Emergent Phenomenon" (MSc thesis, Utrecht '
        "University, 2020), whose figure numbers these are. Recurrent networks watch handwritten "
        "digits that count upwards, and learn only to keep their own activity low. Training ran "
        f"{training}. Results are from {trials.sequences.sizes['trial']:,} sequences of "
        f"{trials.test_size:,} held-out images. Steps count from 1 here, and from 0 in the "
        "recordings. MNIST is by LeCun, Cortes and Burges (CC BY-SA 3.0)."
    )
