"""The values that training may change, and the limits that it must keep."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.description.connection import Connection, per_synapse
from ratesim.description.constraints import Constraint
from ratesim.description.model import Model
from ratesim.description.signs import value_range
from ratesim.description.synapses import Synapses
from ratesim.equations.signs.intervals import half_line
from ratesim.errors import RatesimError
from ratesim.running.variables import Variable, find_variable
from ratesim.units import with_unit
from ratesim.wiring import Sparse

_JUST_PAST_ZERO = 1e-12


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
            flat.clamp_(*self._bounds_like(flat))
        if self.limits.order:
            flat /= self._norms(flat)

    def within_limits(self, value: Tensor) -> Tensor:
        """The same projection for a computed value, as a step that the gradient passes through."""
        flat = value.reshape(-1)
        flat = flat.clamp(*self._bounds_like(flat)) if self._is_bounded else flat
        return (flat / self._norms(flat) if self.limits.order else flat).reshape(value.shape)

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

    def _bounds_like(self, flat: Tensor) -> list[Tensor]:
        if (key := (flat.dtype, flat.device)) not in self._bounds:
            bounds = self.limits.low, self.limits.high
            self._bounds[key] = [torch.tensor(b, dtype=key[0], device=key[1]) for b in bounds]
        return self._bounds[key]

    def _norms(self, flat: Tensor) -> Tensor:
        """For each weight, the norm of its row, or 1 if that is all zeros."""
        assert self.variable.wiring is not None
        order = self.limits.order or 1
        counts = torch.tensor(np.diff(self.variable.wiring.row_starts), device=flat.device)
        sums = torch.segment_reduce(flat.abs() ** order, "sum", lengths=counts)
        norms = torch.where(sums > 0, sums, 1) ** (1 / order)
        return norms.repeat_interleave(counts, output_size=len(flat))


def _keeping_dales_law(model: Model, key: str, value: np.ndarray, limits: Constraint) -> Constraint:
    """A gain that would turn excitation into inhibition stops at zero, as a weight does."""
    side, factors = half_line(value_range(value)).sign, model.signs().dale_factors()
    if side is None or not factors:
        return limits
    with suppress(RatesimError):
        past_zero = np.append(value, -side * _JUST_PAST_ZERO)[:, None]
        if model.signs({key: past_zero}).dale_factors() == factors:
            return limits
    if side > 0:
        return Constraint(np.maximum(limits.low, 0), limits.high)
    return Constraint(limits.low, np.minimum(limits.high, -_JUST_PAST_ZERO))  # 0 counts as positive


def find_trainables(model: Model) -> list[Trainable]:
    found = []
    for name, owner in model.objects.items():
        for key, (low, high) in owner.trainable.items():
            variable = find_variable(model, f"{name}.{key}")
            limits, wiring = Constraint(np.array([low]), np.array([high])), variable.wiring
            if isinstance(owner, Synapses) and key == "w":
                own = model.signs().constraint(owner)
                limits = Constraint(np.maximum(own.low, low), np.minimum(own.high, high), own.order)
                value = owner.connection.weights
            else:
                value = owner.stored.get(key, np.zeros(()))
                value = value if wiring is None else per_synapse(value, wiring)
                limits = _keeping_dales_law(model, variable.key, value, limits)
            # A declared line has a value for each unit. An entry of params keeps its own shape.
            if wiring is not None:
                value = np.broadcast_to(value, wiring.size)
                value = value if isinstance(wiring, Sparse) else wiring.expand(value)
            elif key in owner.declared:
                value = np.broadcast_to(value, variable.layout.shape)
            found.append(Trainable(variable, np.array(value), limits))
    return found
