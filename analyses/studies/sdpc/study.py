"""The study from end to end: its options, what it trains, and the order of its report."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np

from ratesim import RatesimError
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.devices import running_on
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import authors as their_protocol
from ratesim.analyses.studies.sdpc import dictionaries, sources, upper_layer
from ratesim.data import download_stl10

TOLERANCE = 0.02
# Images for the maps, for the checks of the tolerance and of layer 2, and for denoising; and trials
# with patches. On few images, rounding would decide the checks.
_SHORT_SIZES = (30, 0, 2, 16)
_FULL_SIZES = (400, 96, 52, 96)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this study's own options."""
    parser.epilog = (
        "By default the shipped dictionaries are analysed, offline, on scikit-image's photographs. "
        "--data names a folder with STL-10's binary files, or with any pictures. --full trains, "
        "and measures on more images; without --data it downloads STL-10 (2.6 GB). "
        "Run the same command again to resume."
    )
    add = parser.add_argument
    add("--train", action="store_true", help="learn new dictionaries from --data and --faces")
    add("--pretrained", action="store_true", help="with --full: skip training")
    add("--faces", type=Path, metavar="DIR", help="pictures of faces (default: DATA/faces)")
    for option, index, purpose in (
        ("--images", 0, "interaction maps"),
        ("--noisy", 2, "denoising"),
    ):
        sizes = f"{_SHORT_SIZES[index]}, or {_FULL_SIZES[index]} with --full; the paper: 1200"
        add(option, type=int, metavar="N", help=f"most images for {purpose} (default: {sizes})")
    sizes = f"{_SHORT_SIZES[3]}, or {_FULL_SIZES[3]} with --full"
    add("--trials", type=int, metavar="N", help=f"of each stimulus of patches (default: {sizes})")
    about_authors = "the authors' dictionaries (.npz of D1, D2, v): go from their protocol to ours"
    add("--authors", type=Path, metavar="FILE", help=about_authors)
    default = " (default: %(default)s)"
    add("--tol", type=float, default=TOLERANCE, help="of the optimality residual" + default)
    about_steps = "batches in each of training's two phases" + default
    add("--steps", type=int, default=dictionaries.STEPS, metavar="N", help=about_steps)
    add("--seed", type=int, default=0, metavar="N", help="of training" + default)
    add("--device", help="where the networks run, such as cuda (default: the CPU)")


def reproduce(
    out: str | os.PathLike[str],
    *,
    full: bool = False,
    data: str | os.PathLike[str] | None = None,
    faces: str | os.PathLike[str] | None = None,
    train: bool = False,
    pretrained: bool = False,
    images: int | None = None,
    noisy: int | None = None,
    tol: float = TOLERANCE,
    steps: int = dictionaries.STEPS,
    seed: int = 0,
    device: str | None = None,
    trials: int | None = None,
    authors: str | os.PathLike[str] | None = None,
) -> list[Claim]:
    """Train if asked to, measure, and write the report.

    Parameters
    ----------
    out
        The output folder. Work that it holds from an earlier run is resumed.
    full
        Train, measure on more images, check the tolerance, and vary layer 2's sparseness.
        Without `data`, STL-10 is downloaded.
    data, faces
        Folders with STL-10 or any pictures, and with pictures of faces. A folder ``faces`` inside
        an STL-10 folder is found by itself. Without faces, the face panels use the shipped
        dictionaries and a bundled portrait.
    train, pretrained
        Train although `full` is not set, or do not although it is.
    images, noisy
        The most images for the interaction maps, and of each data set for denoising.
    tol
        Of the optimality residual.
    steps, seed
        Of training.
    device
        Where the networks run, such as "cuda".
    trials
        Of each stimulus of oriented patches.
    authors
        A ``.npz`` file with the authors' ``D1``, ``D2`` and ``v``. The study then also goes from
        their protocol, on up to 1,200 images, to its own, one change at a time.

    Returns
    -------
    The claims, as in ``claims.json``.
    """
    usual_images, rechecked, usual_noisy, usual_trials = _FULL_SIZES if full else _SHORT_SIZES
    images = usual_images if images is None else images
    noisy = usual_noisy if noisy is None else noisy
    for name, value in (("images", images), ("noisy", noisy), ("tol", tol), ("steps", steps)):
        if not value > 0:
            raise RatesimError(f"--{name} must be positive, not {value}.")
    trials = usual_trials if trials is None else trials
    if trials < 3:
        raise RatesimError(f"--trials must be 3 or more, to give an interval, not {trials}.")
    if seed < 0:
        raise RatesimError(f"--seed must be 0 or more, not {seed}.")
    if train and pretrained:
        raise RatesimError("--train and --pretrained contradict each other. Choose one.")
    if train and not full and data is None and faces is None:
        raise RatesimError("--train needs images to learn from. Name their folder with --data.")
    train = train or (full and not pretrained)
    if not train and (steps, seed) != (dictionaries.STEPS, 0):
        raise RatesimError("--steps and --seed apply to training only. Add --train, or omit them.")

    theirs = None if authors is None else their_protocol.load(authors)

    on = running_on(device)
    report = Report(out, "sdpc", "Sparse Deep Predictive Coding and association fields")
    most = max(images, noisy, their_protocol.IMAGES if theirs else 3)
    sets = _image_sets(data, faces, full, train, most)
    mapped, batch = sets["natural"].test[:images], their_protocol.BATCH_SIZE
    if theirs and len(mapped) < 2 * batch:
        raise RatesimError(
            f"--authors needs at least {2 * batch} images, two of their batches, but there are "
            f"{len(mapped)}. Give --data, and --full or --images."
        )
    layers, histories = {}, {}
    for name, source in sets.items():
        if source.train is None:
            layers[name] = dictionaries.pretrained(name)
        else:
            _say(f"Training on {source.title}")
            layers[name], histories[name] = dictionaries.train(
                report, name, source.train, steps, seed, **on
            )

    # Imported late, so that `pretrained` and --help do without matplotlib.
    from ratesim.analyses.studies.sdpc import chapters, questions

    report.summary = _summary(sets, tol)
    chapters.model(report)
    for name, source in sets.items():
        chapters.dictionaries(
            report, name, layers[name], source.test, histories.get(name), tol, **on
        )
    _say(f"Interaction maps of {len(mapped):,} images")
    rechecked = min(rechecked, len(mapped))
    claims = chapters.association_fields(report, layers["natural"], mapped, tol, rechecked, **on)
    _say(f"Flankers and paths, in {trials:,} trials")
    claims += questions.contour_integration(report, layers["natural"], trials, tol, **on)
    if theirs:
        many = _whole_blocks(sets["natural"].test[: their_protocol.IMAGES], batch)
        fewer = len(_whole_blocks(many[:images], batch))
        _say(f"From the authors' protocol, on {len(many):,} images, to ours")
        claims += questions.protocols(report, theirs, layers["natural"], many, fewer, tol, **on)
    varied = _whole_blocks(mapped[:rechecked], upper_layer.BLOCK_SIZE)
    if len(varied) > upper_layer.BLOCK_SIZE:
        _say(f"Layer 2's sparseness, on {len(varied):,} images")
        few = min(trials, upper_layer.MOST_TRIALS)
        claims += questions.second_layer(report, layers["natural"], varied, few, tol, **on)
    for name, source in sets.items():
        _say(f"Denoising {len(source.test[:noisy]):,} of the {chapters.TITLES[name]}")
        claims += chapters.denoising(report, name, layers[name], source.test[:noisy], tol, **on)
    report.finish(claims)
    return claims


def _whole_blocks(images: np.ndarray, size: int) -> np.ndarray:
    return images[: len(images) // size * size]


def _image_sets(
    data: str | os.PathLike[str] | None,
    faces: str | os.PathLike[str] | None,
    full: bool,
    train: bool,
    most: int,
) -> dict[str, sources.Source]:
    folder, portraits = (None if f is None else Path(f).expanduser() for f in (data, faces))
    if not portraits and folder and (folder / "faces").is_dir() and sources.holds_stl10(folder):
        portraits = folder / "faces"
    # Faces first: a fault in their folder should not wait for a download.
    face_set = sources.face_images(portraits, train)
    if full and portraits is None:
        _say("No --faces: the face panels use the shipped dictionaries and a bundled portrait.")
    if full and folder is None:
        folder = download_stl10()
    return {"natural": sources.natural_images(folder, train, most), "faces": face_set}


def _summary(sets: dict[str, sources.Source], tol: float) -> str:
    natural, faces = (
        f"{source.title}, with dictionaries "
        + (
            f"that were trained beforehand on {shipped}"
            if source.train is None
            else f"learnt from {len(source.train):,} others of them"
        )
        for source, shipped in zip(sets.values(), ("STL-10", "the ORL faces"), strict=True)
    )
    return (
        "After Boutin, Franciosini, Chavane, Ruffier and Perrinet (arXiv:1902.07651). "
        f"Natural images are from {natural}. Faces are from {faces}. Every image is inferred "
        f"until its optimality residual is at most {tol:g}. STL-10 is by Coates, Lee and Ng "
        "(2011), and the ORL faces are from AT&T Laboratories Cambridge."
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr)
