"""The held-out sequences that every network is measured on, and what they are compared with."""

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim.analyses import drive, drive_roles
from ratesim.analyses.studies.devices import running_on
from ratesim.analyses.studies.emergent_pc.jobs import LENGTH, MODELS
from ratesim.data import LabelledImages, image_sequences

# The thesis counts steps from 1, and recordings from 0.
T2, T9 = 1, 8
# How far from a published activity a measured one may lie.
TOLERANCE = 0.003
# The share of the gap between the two medians that counts as predicting, and as not predicting.
PREDICTS, DOES_NOT_PREDICT = 0.55, 0.25
# MNIST's test set is this large. A smaller one is drawn from several times, in new orders.
TEST_IMAGES = 10_000
MOST_PASSES = 5


class Trials:
    """Test sequences, and the training set's statistics that make the baselines.

    Attributes
    ----------
    sequences
        (trial, time, unit), with the coordinate ``label``.
    passes
        How often the test set was drawn from. Beyond once, trials share images.
    median, category_medians, ink
        Per pixel, over the training set: the median, that of each ``label``, and the sum.
    """

    def __init__(
        self,
        train: LabelledImages,
        test: LabelledImages,
        device: str | None = None,
        reliability: float = 1,
    ) -> None:
        self._on = running_on(device)
        classes = np.unique(train.labels)
        self.shape = train.images.shape[1:]
        if test.images.shape[1:] != self.shape or set(test.labels) != set(classes):
            raise rs.RatesimError("The test set needs the training set's image size and classes.")
        self.train_size, self.test_size = len(train.labels), len(test.labels)
        self.passes = int(np.clip(TEST_IMAGES // self.test_size, 1, MOST_PASSES))
        passes = [
            image_sequences(*test, length=LENGTH, reliability=reliability, seed=seed)
            for seed in range(self.passes)
        ]
        self.sequences = xr.concat(passes, "trial")
        self.labels = self.sequences.label.reset_coords(drop=True)
        pixels = train.images.reshape(self.train_size, -1)
        self.median = xr.DataArray(np.median(pixels, axis=0), dims="unit")
        self.category_medians = xr.DataArray(
            [np.median(pixels[train.labels == label], axis=0) for label in classes],
            dims=("label", "unit"),
            coords={"label": classes},
        )
        self.ink = xr.DataArray(pixels.sum(axis=0, dtype=float), dims="unit")

    @property
    def caption(self) -> str:
        """What the error bars and asterisks of a figure of activity mean."""
        text = f"Means of {self.sequences.sizes['trial']:,} sequences, with standard errors."
        if self.passes > 1:
            return f"{text} They share images, so the true errors are somewhat larger."
        return f"{text} Welch's test: * p < 0.05, ** p < 0.01, *** p < 0.001."

    def images(self, units: int | None = None) -> xr.DataArray:
        """The sequences as an input, padded with zeros to `units`."""
        extra = 0 if units is None else units - self.sequences.sizes["unit"]
        return self.sequences.drop_vars("label").pad(unit=(0, extra), constant_values=0)

    def run(self, net: rs.Network, model: str = "bathtub") -> xr.DataTree:
        """Show every sequence to a network, and record everything."""
        population = MODELS[model].population
        inputs = {f"{population}.x": self.images(net[population].size)}
        return net.run(LENGTH, inputs=inputs, dtype="float32", progress=False, **self._on)

    def baselines(self, units: int) -> xr.DataArray:
        """The activity (model, trial, time) of `units` units under three fixed predictions."""
        predictions = {
            "input only": xr.zeros_like(self.median),
            "global median": self.median,
            "category median": self.category_medians.sel(label=self.labels).drop_vars("label"),
        }
        images = self.images()
        return as_models(
            {name: abs(images - guess).sum("unit") / units for name, guess in predictions.items()}
        )

    def by_label(self, values: xr.DataArray, time: int) -> "xr.core.groupby.DataArrayGroupBy":
        """One step of `values`, grouped by the class that is shown at that step."""
        labels = self.labels.isel(time=time).values
        return (
            values.isel(time=time, drop=True)
            .assign_coords(label=("trial", labels))
            .groupby("label")
        )

    def decoded(self, feedback: xr.DataArray) -> float:
        """The share of trials whose feedback at t = 9 best matches the class that then comes.

        Both are taken from their means and scaled, so this finds a prediction even where the
        inhibition is far too strong or too weak to cancel the image.
        """
        inhibition = -feedback.isel(time=T9).values
        templates = (self.category_medians - self.category_medians.mean("label")).values
        templates /= np.linalg.norm(templates, axis=1, keepdims=True)
        best = ((inhibition - inhibition.mean(axis=0)) @ templates.T).argmax(axis=1)
        return float(np.mean(self.category_medians.label.values[best] == self.labels.values[:, T9]))


def activity(rec: xr.DataTree, model: str = "bathtub") -> xr.DataArray:
    """What the thesis's loss counts, per (trial, time)."""
    counted = [rec[key.replace(".", "/")] for key in MODELS[model].counted]
    sums = xr.concat([abs(values).sum("unit", skipna=False) for values in counted], "part")
    return sums.astype(float).sum("part", skipna=False) / sum(v.sizes["unit"] for v in counted)


def roles_of(rec: xr.DataTree, measure: str = "net") -> xr.Dataset:
    """The thesis's Algorithm 1."""
    return drive_roles(drive(rec.isel(time=T9), "tub"), measure=measure)


def as_models(curves: dict[str, xr.DataArray]) -> xr.DataArray:
    """Join (trial, time) arrays along ``model``."""
    values = [curve.transpose("trial", "time").values for curve in curves.values()]
    coords = {"model": list(curves), "time": np.arange(LENGTH)}
    return xr.DataArray(np.array(values, float), dims=("model", "trial", "time"), coords=coords)


def at_step(curves: xr.DataArray, time: int) -> dict[str, float]:
    """Each model's mean activity at one step."""
    means = curves.isel(time=time).mean("trial", skipna=False)
    return dict(zip(means.model.values.tolist(), means.values.tolist(), strict=True))


def gap_closed(value: float, means: dict[str, float]) -> float:
    """Where an activity lies between the global median (0) and the category median (1)."""
    return (means["global median"] - value) / (means["global median"] - means["category median"])


def inhibitory_share(feedback: xr.DataArray) -> float:
    """The part of the summed absolute feedback that is negative."""
    return float(-feedback.clip(max=0).sum() / abs(feedback).sum())
