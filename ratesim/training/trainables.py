"""The values that training may change, and the limits that it must keep."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.description.connection import Connection, per_synapse
from ratesim.description.constraints import Constraint
from ratesim.description.model import Model
from ratesim.description.synapses import Synapses
from ratesim.running.variables import Variable, find_variable
from ratesim.units import with_unit
from ratesim.wiring import Sparse


@dataclass
class Trainable:
    variable: Variable
    initial: np.ndarray  # a number, the variable's shape, or flat for sparse weights
    limits: Constraint

    def __post_init__(self) -> None:
        self._bounds: dict[tuple, list[Tensor]] = {}
        self._is_bounded = self.limits.is_bounded

    def project(self, parameter: Tensor) -> None:
        """Move a parameter to the nearest value within its limits, unseen by autograd."""
        flat = parameter.data.view(-1)
        if self._is_bounded:
            key = flat.dtype, flat.device
            if key not in self._bounds:
                bounds = self.limits.low, self.limits.high
                self._bounds[key] = [flat.new_tensor(bound) for bound in bounds]
            flat.clamp_(*self._bounds[key])
        if self.limits.order and self.variable.wiring:
            counts = torch.tensor(np.diff(self.variable.wiring.row_starts), device=flat.device)
            sums = torch.segment_reduce(flat.abs() ** self.limits.order, "sum", lengths=counts)
            norms = sums ** (1 / self.limits.order)
            flat /= torch.where(norms > 0, norms, 1).repeat_interleave(
                counts, output_size=len(flat)
            )

    def write_back(self, model: Model, parameter: Tensor) -> None:
        variable, owner = self.variable, model[self.variable.owner]
        flat = parameter.detach().cpu().numpy().astype(np.float64).ravel()
        flat = np.clip(flat, self.limits.low, self.limits.high)  # float32 may round past a bound
        value: Any = flat.reshape(parameter.shape)
        if variable.wiring is not None and parameter.ndim:
            connection = Connection(variable.wiring, flat)
            if variable.name == "w":
                return owner.set("w", connection)
            value = connection.as_given()
        return owner.set(variable.name, with_unit(value, variable.unit))


def find_trainables(model: Model) -> list[Trainable]:
    found = []
    for name, owner in model.objects.items():
        for key, (low, high) in owner.trainable.items():
            variable = find_variable(model, f"{name}.{key}")
            limits, wiring = Constraint(np.array([low]), np.array([high])), variable.wiring
            if isinstance(owner, Synapses) and key == "w":
                own = model.constraint(owner)
                limits = Constraint(np.maximum(own.low, low), np.minimum(own.high, high), own.order)
                value = owner.connection.weights
            else:
                value = owner.stored.get(key, np.zeros(()))
                value = value if wiring is None else per_synapse(value, wiring)
            # A declared line has a value for each unit. An entry of params keeps its own shape.
            if wiring is not None:
                value = np.broadcast_to(value, wiring.size)
                value = value if isinstance(wiring, Sparse) else wiring.expand(value)
            elif key in owner.declared:
                value = np.broadcast_to(value, variable.layout.shape)
            found.append(Trainable(variable, np.array(value), limits))
    return found
