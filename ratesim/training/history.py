"""What a training has done so far."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

import numpy as np
import xarray as xr


@dataclass
class LossHistory:
    losses: list[float] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)  # the epoch of each loss
    validations: dict[int, float] = field(default_factory=dict)  # by epoch
    epoch: int = 0  # the number finished

    def add(self, loss: float, epoch: int) -> None:
        self.losses.append(loss)
        self.epochs.append(epoch)

    def batches_in(self, epoch: int) -> int:
        return bisect_right(self.epochs, epoch) - bisect_left(self.epochs, epoch)

    def end_epoch(self, validation: float | None) -> None:
        if validation is not None:
            self.validations[self.epoch] = validation
        self.epoch += 1

    def to_dataset(self) -> xr.Dataset:
        coords = {
            "step": np.arange(len(self.losses)),
            "step_epoch": ("step", np.array(self.epochs, np.int64)),
        }
        dataset = xr.Dataset({"loss": ("step", self.losses)}, coords, {"epochs": self.epoch})
        if self.validations:
            epochs, values = list(self.validations), list(self.validations.values())
            dataset["validation"] = xr.DataArray(values, {"epoch": epochs})
        return dataset

    @classmethod
    def from_dataset(cls, dataset: xr.Dataset) -> "LossHistory":
        validations = dataset["validation"].to_series().to_dict() if "validation" in dataset else {}
        losses, epochs = dataset["loss"].values.tolist(), dataset["step_epoch"].values.tolist()
        return cls(losses, epochs, validations, int(dataset.attrs["epochs"]))
