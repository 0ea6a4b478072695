"""What the questions share: their trainings, their measures, and how a claim is judged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim.analyses import cancellation, mean_interval
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.devices import running_on
from ratesim.analyses.studies.emergent_pc.jobs import LENGTH, Lessons, mean_activity
from ratesim.analyses.studies.emergent_pc.questions.stimuli import LATE, Digits, Movies
from ratesim.analyses.studies.emergent_pc.trials import Trials, gap_closed
from ratesim.storage import fingerprint

FREE_UNITS = 64
CLIP = 1.0
Stimuli = TypeVar("Stimuli", Digits, Movies)


@dataclass(frozen=True, eq=False)
class Condition(Generic[Stimuli]):
    """A way of training. `build(seed=)` gives a network whose first population gets the input."""

    name: str
    stimuli: Stimuli
    build: Callable[..., rs.Network]
    epochs: int
    lr: float = 0.01

    @property
    def schedule(self) -> str:
        """The training, in words."""
        return (
            f"Training is {self.epochs} epochs of Adam at a learning rate of {self.lr:g} with "
            f"cosine decay, and the gradient's norm is clipped at {CLIP:g}."
        )


@dataclass(frozen=True)
class Experiment(Generic[Stimuli]):
    """One seed of a condition."""

    question: str
    condition: Condition[Stimuli]
    seed: int

    @property
    def name(self) -> str:
        """A file name."""
        return f"{self.condition.name.replace(',', '').replace(' ', '-')}-seed{self.seed}"

    @property
    def folders(self) -> tuple[str, ...]:
        """A name that changes with the data, the schedule and the first weights."""
        weights: list[Any] = [
            np.asarray(one.w) for one in self.condition.build(seed=0).synapses.values()
        ]
        settings: list[Any] = [self.epochs, self.condition.lr, CLIP]
        key = fingerprint([*self.condition.stimuli.identity, *weights, *settings])
        return (f"{self.question}-{key[:10]}",)

    @property
    def epochs(self) -> int:
        """How long it trains."""
        return self.condition.epochs

    def untrained(self) -> rs.Network:
        """The network that it starts from."""
        return self.condition.build(seed=self.seed)

    def lessons(self, device: str | None) -> Lessons:
        """The thesis's loss, over the units of all populations."""
        populations = self.untrained().populations
        first, stimuli = next(iter(populations.values())), self.condition.stimuli
        return Lessons(
            lambda epoch: (
                {f"{first.name}.x": x} for x in stimuli.batches(first.shape, self.seed, epoch)
            ),
            lambda outputs: mean_activity([outputs[f"{name}.a"] for name in populations]),
            {"lr": self.condition.lr, "schedule": "cosine", "clip": CLIP, "seed": self.seed},
        )


@dataclass(frozen=True)
class Hypothesis:
    """A claim that holds if the 95% interval of `statistic` over seeds lies beyond `threshold`."""

    id: str
    statement: str
    statistic: Callable[[xr.Dataset], xr.DataArray]
    side: Literal["above", "below"]
    threshold: float

    def judge(self, question: str, results: xr.Dataset) -> Claim:
        """The verdict on measures over (condition, seed)."""
        values = self.statistic(results)
        summary = mean_interval(values, "seed")
        mean, low, high = (float(summary[part]) for part in ("mean", "low", "high"))
        above, below = low > self.threshold, high < self.threshold
        note = "Seeds: " + ", ".join(f"{value:.3g}" for value in values.values) + "."
        if low <= self.threshold <= high:
            note += " The interval includes the threshold, so the opposite is not shown either."
        return Claim(
            f"beyond-{question}-{self.id}",
            f"{self.statement} ({self.side} {self.threshold:g})",
            None,
            {"mean": mean, "low": low, "high": high},
            above if self.side == "above" else below,
            note,
        )


def value(measure: str, condition: str) -> Callable[[xr.Dataset], xr.DataArray]:
    """The statistic that is one measure in one condition."""
    return lambda results: results[measure].sel(condition=condition, drop=True)


def excess(measure: str, condition: str, control: str) -> Callable[[xr.Dataset], xr.DataArray]:
    """The statistic that is a measure less that of the control with the same seed."""
    return lambda results: value(measure, condition)(results) - value(measure, control)(results)


def show(net: rs.Network, images: xr.DataArray, device: str | None, **options: Any) -> xr.DataTree:
    """Give the first population the images. Nine steps of so few units are not worth compiling."""
    inputs = {f"{next(iter(net.populations))}.x": images}
    where = running_on(device) or {"backend": "numpy"}
    return net.run(LENGTH, inputs=inputs, dtype="float32", progress=False, **where, **options)


def late_size(values: xr.DataArray) -> float:
    """The mean absolute value over the late steps."""
    return float(abs(values.isel(time=LATE).values).mean(dtype=float))


@lru_cache(maxsize=16)  # each seed of a condition asks again
def late_baselines(trials: Trials) -> dict[str, float]:
    """The late activity per pixel under the three fixed predictions."""
    curves = trials.baselines(trials.sequences.sizes["unit"])
    return {str(curve.model.values): late_size(curve) for curve in curves}


def late_activity(rec: xr.DataTree, net: rs.Network, pixels: int) -> float:
    """The late activity of all units together, per pixel."""
    return sum(late_size(rec[name].a) * one.size for name, one in net.populations.items()) / pixels


def late_gap(net: rs.Network, trials: Trials, device: str | None) -> float:
    """The share of the gap between the two medians that a network closes."""
    images = trials.images(next(iter(net.populations.values())).size)
    rec = show(net, images, device, record=[f"{name}.a" for name in net.populations])
    activity = late_activity(rec, net, trials.sequences.sizes["unit"])
    return gap_closed(activity, late_baselines(trials))


def cancelled(signal: xr.DataArray, target: xr.DataArray) -> xr.Dataset:
    """The `cancellation` over the late steps, pooled over the units."""
    return cancellation(signal.isel(time=LATE), target.isel(time=LATE), pool="unit")


def surprise(deviant: xr.DataArray, standard: xr.DataArray, time: int) -> float:
    """From -1 to 1: how much larger a signal is after a deviant. No signal is no surprise."""
    after, usual = (float(abs(x.values[:, time]).sum(dtype=float)) for x in (deviant, standard))
    return (after - usual) / (after + usual) if after + usual else 0.0
