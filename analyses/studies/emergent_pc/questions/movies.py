"""Does a convolutional Bathtub learn to predict moving natural images?"""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim.analyses.studies.emergent_pc.questions.method import (
    Condition,
    Experiment,
    Hypothesis,
    excess,
    late_size,
    show,
    value,
)
from ratesim.analyses.studies.emergent_pc.questions.stimuli import (
    DEVIANT,
    LATE,
    WINDOW,
    Digits,
    Movies,
)
from ratesim.data import sample_photographs
from ratesim.data.movies import DIRECTIONS
from ratesim.models import convolutional_bathtub

CHANNELS, KERNEL = 8, 3

TITLE = "Moving natural images"
METHOD = (
    f"A window of {WINDOW[0]} x {WINDOW[1]} pixels pans over the bundled photographs, in grey, by "
    f"a pixel a step in one of eight directions. A Bathtub has {CHANNELS} channels, of which the "
    f"first gets the movie, and {KERNEL} x {KERNEL} kernels. The control learns from movies that "
    "take a random direction at every step. Each seed is tested on steady pans over another "
    "photograph, which it has not seen, so the intervals cover the photographs too. The error is "
    "the first channel's activity. The direction is read by matching the inhibition with the eight "
    "shifts of the last frame, and chance is 0.125."
)
MEASURES = {
    "error": "Error",
    "activity": "Activity of all channels, per pixel",
    "untrained_error": "Error before training",
    "lesioned_error": "Error without the free channels",
    "median_error": "Error of the median grey",
    "copy_error": "Error of the last frame",
    "direction": "Direction read from the feedback",
}


def conditions(digits: Digits, epochs: int) -> list[Condition[Movies]]:
    """Steady pans, and their control."""
    images = sample_photographs().mean(axis=1, keepdims=True)
    build = partial(convolutional_bathtub, (CHANNELS, *WINDOW), KERNEL)
    return [
        Condition(name, Movies(images, reliability), build, epochs)
        for name, reliability in (("steady", 1), ("wandering", 0))
    ]


def measure(experiment: Experiment[Movies], net: rs.Network, device: str | None) -> dict[str, Any]:
    """The `MEASURES` of one network, and its feedback in the movie that changes the most."""
    stimuli, shape = experiment.condition.stimuli, net["tub"].shape
    movies = stimuli.steady(shape[0], experiment.seed)
    inputs, frames = movies.reset_coords(drop=True), movies.isel(channel=0)
    free = np.ones(shape, bool)
    free[0] = False
    intact, untrained, lesioned = (
        show(one, inputs, device, record=["tub.a"])["tub"].a
        for one in (net, experiment.untrained(), net.lesion("tub", free))
    )
    predicted = frames.values - intact.values[:, :, 0]
    change = frames - frames.shift(time=1)
    example = int(abs(change).mean(["time", "y", "x"]).values.argmax())
    return {
        "error": late_size(intact.isel(channel=0)),
        "activity": late_size(intact) * shape[0],
        "untrained_error": late_size(untrained.isel(channel=0)),
        "lesioned_error": late_size(lesioned.isel(channel=0)),
        "median_error": late_size(frames - np.median(stimuli.split(experiment.seed)[0])),
        "copy_error": late_size(change),
        "direction": direction_read(predicted, frames),
        "example_frames": (("time", "y", "x"), frames.values[example]),
        "example_prediction": (("time", "y", "x"), predicted[example]),
    }


def direction_read(predicted: np.ndarray, frames: xr.DataArray) -> float:
    """The share of late steps whose prediction best matches the true shift of the last frame."""
    height, width = frames.shape[-2:]

    def inner(images: np.ndarray, dy: int = 0, dx: int = 0) -> np.ndarray:
        part = images[..., 1 + dy : height - 1 + dy, 1 + dx : width - 1 + dx]
        return part - part.mean(axis=(-2, -1), keepdims=True)

    guess, last = inner(predicted[:, LATE]), frames.values[:, DEVIANT - 1 : -1]
    shifted = np.array([inner(last, dy, dx) for dy, dx in DIRECTIONS])
    norms = np.linalg.norm(shifted, axis=(-2, -1))
    match = (shifted * guess).sum(axis=(-2, -1)) / np.where(norms > 0, norms, 1)
    moves = np.diff(np.stack([frames.top, frames.left], axis=-1), axis=1)[:, DEVIANT - 1 :]
    return float((DIRECTIONS[match.argmax(axis=0)] == moves).all(axis=-1).mean())


def _error_over(id: str, statement: str, measure: str, condition: str, most: float) -> Hypothesis:
    error, other = value("error", "steady"), value(measure, condition)
    statement = f"Movies: {statement}. The ratio of the errors"
    return Hypothesis(id, statement, lambda found: error(found) / other(found), "below", most)


HYPOTHESES = [
    _error_over("untrained", "training halves the error", "untrained_error", "steady", 0.5),
    _error_over(
        "median", "the error is under half the median grey's", "median_error", "steady", 0.5
    ),
    _error_over(
        "copy", "the feedback predicts better than the last frame", "copy_error", "steady", 1
    ),
    _error_over("control", "steady pans teach more than wandering ones", "error", "wandering", 1),
    _error_over(
        "lesion", "the free channels remove a third of the error", "lesioned_error", "steady", 0.67
    ),
    Hypothesis(
        "direction",
        "Movies: the feedback runs ahead of the last frame. The share of directions read",
        value("direction", "steady"),
        "above",
        2 / len(DIRECTIONS),
    ),
    Hypothesis(
        "direction-learned",
        "Movies: steady pans teach the direction. The share read, less the control's",
        excess("direction", "steady", "wandering"),
        "above",
        0.1,
    ),
]
