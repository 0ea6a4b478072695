"""The state of a training in one netCDF4 file: parameters, optimiser and history."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
import xarray as xr

from ratesim.description.model import Model
from ratesim.errors import RatesimError
from ratesim.files import PathLike, as_path, check_writable, format_attrs, reading, write_tree
from ratesim.storage import fingerprint
from ratesim.training.history import History
from ratesim.training.stepper import Stepper


class Checkpoint:
    def __init__(
        self, path: PathLike, network: Model, stepper: Stepper, settings: Mapping[str, Any]
    ) -> None:
        self._path, self._stepper = as_path(path), stepper
        self._parameters = dict(stepper.module.named_parameters())
        check_writable(self._path, overwrite=True)
        self._settings = {
            **settings,
            "network": fingerprint(network, hashlib.sha256()).hexdigest(),
            "optimizer": type(stepper.optimizer).__name__,
            "dtype": str(next(iter(self._parameters.values())).dtype),
        }

    def save(self, history: History) -> None:
        if not self._stepper.is_leader:
            return
        attrs = format_attrs("checkpoint") | {"settings": json.dumps(self._settings)}
        nodes = {"/": xr.Dataset(attrs=attrs), "history": history.to_dataset()}
        for name, parameter in self._parameters.items():
            state = {"parameter": parameter, **self._stepper.optimizer.state.get(parameter, {})}
            tensors = {key: v for key, v in state.items() if isinstance(v, torch.Tensor)}
            plain = {key: v for key, v in state.items() if key not in tensors}
            variables = {
                key: (
                    [f"{key} axis {n}" for n in range(tensor.ndim)],
                    tensor.detach().cpu().numpy(),
                )
                for key, tensor in tensors.items()
            }
            nodes[name] = xr.Dataset(variables, attrs={"plain": json.dumps(plain)})
        write_tree(xr.DataTree.from_dict(nodes), self._path, overwrite=True)

    def restore(self) -> History:
        """Load the file if there is one. A file of another training is left alone."""
        if not self._path.exists():
            return History()
        with reading(self._path, "checkpoint") as tree:
            found = json.loads(tree.attrs["settings"])
            changed = [
                key for key in found | self._settings if found.get(key) != self._settings.get(key)
            ]
            if changed:
                raise RatesimError(
                    f"'{self._path}' belongs to a training with another {' and '.join(changed)}. "
                    "Repeat that call to resume it, or give another checkpoint path."
                )
            optimizer, states = self._stepper.optimizer, {}
            for position, (name, parameter) in enumerate(self._parameters.items()):
                node = tree.children[name]
                state = {key: torch.tensor(array.values) for key, array in node.data_vars.items()}
                parameter.data.copy_(state.pop("parameter"))
                states[position] = state | json.loads(node.attrs["plain"])
            states = {position: state for position, state in states.items() if state}
            optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
            return History.from_dataset(tree.children["history"].to_dataset())
