"""The state of a training in one netCDF4 file: parameters, optimiser, history and position."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ratesim.description.model import Model
from ratesim.errors import RatesimError
from ratesim.storage.files import PathLike
from ratesim.storage.netcdf import reading, write_tree
from ratesim.storage.store import Store
from ratesim.training.history import LossHistory
from ratesim.training.position import EpochMark, NotRepeatable, Position
from ratesim.training.randomness import to_json
from ratesim.training.stepper import Stepper

_STRUCTURE = ("network", "optimizer", "dtype", "modules")  # these give the state its meaning
_IMPLEMENTATION = ("lr", "fused", "foreach", "capturable", "differentiable", "params")


def _variables(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {
        key: ([f"{key} axis {n}" for n in range(tensor.ndim)], tensor.detach().cpu().numpy())
        for key, tensor in tensors.items()
    }


def _tensors(node: xr.DataTree) -> dict[str, Tensor]:
    return {str(key): torch.tensor(array.values) for key, array in node.data_vars.items()}


class Checkpoint(Store):
    """`factors` are the schedule's, for each epoch."""

    def __init__(
        self,
        path: PathLike,
        network: Model,
        stepper: Stepper,
        settings: Mapping[str, Any],
        factors: list[float],
    ) -> None:
        self._stepper, self._factors = stepper, factors
        self._learner = learner = stepper.learner
        optimizer, dtype = type(learner.optimizer).__name__, str(stepper.like.dtype)
        structure: dict[str, Any] = {"network": network, "optimizer": optimizer, "dtype": dtype}
        if learner.others:
            tensors = [*learner.others.named_parameters(), *learner.others.named_buffers()]
            structure["modules"] = [(name, *t.shape, t.requires_grad) for name, t in tensors]
        super().__init__(path, "settings", {**settings, **structure})
        self._options = [
            {key: str(value) for key, value in group.items() if key not in _IMPLEMENTATION}
            for group in learner.optimizer.param_groups
        ]

    def save(self, history: LossHistory, position: Position) -> None:
        if self._stepper.processes.rank:
            return
        attrs = self.attrs("checkpoint") | {
            "optimizer_options": json.dumps(self._options),
            "complete": int(history.epoch == len(self._factors)),
        }
        place = {
            "marks": to_json([vars(mark) for mark in position.marks]),
            "now": to_json(position.now),
            "wanted": json.dumps(self._stepper.wanted),
        }
        begun = history.epoch + bool(history.batches_in(history.epoch))
        nodes = {
            "/": xr.Dataset(attrs=attrs),
            "history": history.to_dataset(),
            "schedule": xr.Dataset({"factor": ("epoch", self._factors[:begun])}),
            "position": xr.Dataset(_variables(position.earlier), attrs=place),
        }
        if self._learner.buffers:
            nodes["buffers"] = xr.Dataset(_variables(self._learner.buffers))
        for name, parameter in self._learner.parameters.items():
            state = {"parameter": parameter, **self._learner.optimizer.state.get(parameter, {})}
            tensors = {key: v for key, v in state.items() if isinstance(v, Tensor)}
            plain = {key: v for key, v in state.items() if key not in tensors}
            nodes[name] = xr.Dataset(_variables(tensors), attrs={"plain": json.dumps(plain)})
        write_tree(xr.DataTree.from_dict(nodes), self.path, overwrite=True)

    def restore(self, exact: bool) -> tuple[LossHistory, Position]:
        """Load the file if there is one. A file of another training is left alone."""
        if not self.path.exists():
            return LossHistory(), Position()
        with reading(self.path, "checkpoint") as tree:
            changed = self.changes(tree)
            if structural := [name for name in changed if name in _STRUCTURE]:
                raise RatesimError(
                    f"'{self.path}' belongs to a training with another {' and '.join(structural)}. "
                    "Repeat that call to resume it, or give another checkpoint path."
                )
            if changed and exact:
                raise NotRepeatable(
                    f"it belongs to a training with another {' and '.join(changed)}"
                )
            history = LossHistory.from_dataset(tree.children["history"].to_dataset())
            if history.epoch + bool(history.batches_in(history.epoch)) > len(self._factors):
                raise RatesimError(
                    f"'{self.path}' has already trained for longer than epochs="
                    f"{len(self._factors)}. Raise epochs, or give another checkpoint path."
                )
            self.take_up(tree)
            self._restore_parameters(tree)
            if (node := tree.children.get("position")) is None:
                return history, Position()
            self._stepper.wanted = json.loads(node.attrs["wanted"])
            marks = [EpochMark(**mark) for mark in json.loads(node.attrs["marks"])]
            return history, Position(marks, json.loads(node.attrs["now"]), _tensors(node))

    def changes(self, tree: xr.DataTree) -> list[str]:
        changed = super().changes(tree)
        groups = zip(
            json.loads(tree.attrs.get("optimizer_options", "[]")), self._options, strict=False
        )
        changed += [key for was, now in groups for key in was if was[key] != now.get(key, was[key])]
        if "schedule" in tree.children:
            factors = tree.children["schedule"].dataset["factor"].values[: len(self._factors)]
            if not np.allclose(factors, self._factors[: len(factors)], rtol=1e-12, atol=0):
                changed.append("schedule")
        return list(dict.fromkeys(changed))

    def _restore_parameters(self, tree: xr.DataTree) -> None:
        optimizer, states = self._learner.optimizer, {}
        values = _tensors(tree.children["buffers"]) if self._learner.buffers else {}
        for name, parameter in self._learner.parameters.items():
            node = tree.children[name]
            state = _tensors(node)
            values[name] = state.pop("parameter")
            states[parameter] = state | json.loads(node.attrs["plain"])
        self._learner.load(values)
        ordered = [p for group in optimizer.param_groups for p in group["params"]]
        numbered = {
            n: states[parameter] for n, parameter in enumerate(ordered) if states[parameter]
        }
        optimizer.load_state_dict({**optimizer.state_dict(), "state": numbered})
        for parameter, state in states.items():  # loading picks the device, but also casts
            for key, value in state.items():
                if isinstance(value, Tensor):
                    loaded = optimizer.state[parameter]
                    loaded[key] = value.to(loaded[key].device)
