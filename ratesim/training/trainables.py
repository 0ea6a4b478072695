"""The values that training may change, and the limits that it must keep."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends.torch.arrays import is_transformed
from ratesim.description.connection import Connection, per_synapse
from ratesim.description.constraints import Constraint
from ratesim.description.judge import value_range
from ratesim.description.model import Model
from ratesim.description.synapses import Synapses
from ratesim.description.variables import Variable, find_variable
from ratesim.description.wiring import Sparse
from ratesim.errors import RatesimError
from ratesim.units import with_unit

_TINY = 1e-12


@dataclass
class Trainable:
    variable: Variable
    initial: np.ndarray  # a number, the variable's shape, or flat for sparse weights
    limits: Constraint

    def __post_init__(self) -> None:
        self._bounds: dict[tuple, list[Any]] = {}
        self._is_bounded = self.limits.is_bounded
        self.is_limited = self._is_bounded or bool(self.limits.order)

    def project(self, parameter: Tensor) -> None:
        """Move a parameter to the nearest value within its limits, unseen by autograd."""
        if not self.is_limited or is_transformed(parameter.detach()):
            return
        flat = parameter.data.view(-1)
        if self._is_bounded:
            flat.clamp_(*self._bounds_like(flat))
        if self.limits.order:
            flat /= self._norms(flat)

    def projected(self, parameter: Tensor) -> Tensor:
        """What `project` leaves, also for a tensor of `torch.func`, which it cannot change."""
        if not (self.is_limited and is_transformed(parameter.detach())):
            return parameter
        plain = parameter.detach()
        return self.within_limits(plain) + (parameter - plain)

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

    def _bounds_like(self, flat: Tensor) -> list[Any]:
        if (key := (flat.dtype, flat.device)) not in self._bounds:
            bounds = self.limits.low, self.limits.high
            tensors = [torch.tensor(b, dtype=key[0], device=key[1]) for b in bounds]
            is_uniform = all(b.size and b.min() == b.max() for b in bounds)  # which is faster
            self._bounds[key] = [t.view(-1)[0].item() for t in tensors] if is_uniform else tensors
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
    """A value stops where it would turn excitation into inhibition, as a weight stops at zero."""
    present, factors = value_range(value), model.signs().dale_factors()

    def is_lawful(other: float) -> bool:
        with suppress(RatesimError):
            return model.signs({key: np.array([[*present, other]]).T}).dale_factors() == factors
        return False

    def limit(inside: float, way: int) -> float:
        outside = inside + way * 1e6 * (1 + abs(inside))
        if not factors or is_lawful(outside):
            return way * np.inf
        if way * inside <= 0 and is_lawful(0) and not is_lawful(way * _TINY):
            return min(0, -way * _TINY)  # a gain of 0 counts as positive
        for _ in range(60):
            middle = (inside + outside) / 2
            inside, outside = (middle, outside) if is_lawful(middle) else (inside, middle)
        return inside - way * 1e-6 * abs(inside)  # so that float32 does not round it past

    low, high = min(limit(present.low, -1), present.low), max(limit(present.high, 1), present.high)
    return Constraint(np.maximum(limits.low, low), np.minimum(limits.high, high))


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
