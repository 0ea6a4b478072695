"""Between users' tensors, which keep their unit dimensions, and the plan's flat arrays."""

from collections.abc import Container, Iterator, Mapping
from math import prod
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ratesim.backends.torch.arrays import TorchArrays
from ratesim.description.model import Model
from ratesim.description.variables import Variable
from ratesim.description.wiring import Sparse
from ratesim.errors import RatesimError
from ratesim.running.batch import Batch
from ratesim.running.bind import lesion_signals
from ratesim.running.inputs import ENDLESS, read_signal
from ratesim.units import magnitude_in


class FlatInputs(dict[str, Tensor]):
    """Inputs by name, each as `flat_input` gives it."""

    def trials(self, asked: int | None = None, of_state: int | None = None) -> int:
        sizes = {key: x.shape[0] for key, x in self.items() if x.shape[0] != 1}
        sizes |= {"trials=": asked} if asked else {}
        sizes |= {"state=": of_state} if of_state and of_state > 1 else {}
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise RatesimError(f"The inputs must agree on a number of trials, but have {sizes}.")
        return next(iter(sizes.values()), 1)

    def steps(self) -> int | None:
        return next((tensor.shape[1] for tensor in self.values() if tensor.ndim == 3), None)

    def share(self, trials: range) -> "FlatInputs":
        rows = slice(trials.start, trials.stop)
        return FlatInputs({key: t if len(t) == 1 else t[rows] for key, t in self.items()})


class AsNumpy(Mapping[str, np.ndarray]):
    """Tensors for the sign analysis, which reads few of them. Only those are fetched."""

    def __init__(self, tensors: Mapping[str, Tensor], flat: Container[str] | None = None) -> None:
        """Those that are not `flat` yet are one value for all trials."""
        self._tensors, self._flat, self.reads = tensors, tensors if flat is None else flat, 0

    def __getitem__(self, key: str) -> np.ndarray:
        self.reads += 1
        # Under torch.func, the plain tensor inside holds the values of the whole mapped batch.
        tensor = self._tensors[key] if key in self._flat else self._tensors[key].reshape(1, -1)
        plain = torch.func.debug_unwrap(tensor.detach().cpu())
        return np.atleast_1d(np.from_dlpack(plain))

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def flat_input(
    value: Any,
    variable: Variable,
    arrays: TorchArrays,
    model: Model,
    steps: int | None,
    first: int | None,
) -> Tensor:
    """(trial or 1, size or 1), or (trial or 1, time, size or 1) if it varies in time.

    A tensor is read in the variable's declared unit.
    """
    what, shape = f"The input '{variable.key}'", variable.layout.shape
    if isinstance(value, Tensor) and value.ndim == 3 and value.shape[2:] == shape:  # the usual case
        return arrays.convert(value)
    if isinstance(value := variable.layout.labelled(value, what), xr.DataArray):
        flat = _sampled(value, variable, model, steps, first, what)
        return arrays.convert(flat, wide=flat.itemsize == 8 and flat.ndim < 3)
    value = value if isinstance(value, Tensor) else magnitude_in(value, variable.unit, what)
    # A frequency or an onset may need all its digits.
    tensor = arrays.convert(value, wide=value.itemsize == 8 and value.ndim < len(shape) + 2)
    if not shape and tensor.ndim == 3 and tensor.shape[2] == 1:
        tensor = tensor[:, :, 0]
    if not tensor.ndim:
        return tensor.reshape(1, 1)
    split = tensor.ndim - len(shape)
    leading, units = tensor.shape[: max(split, 0)], tensor.shape[max(split, 0) :]
    if not (0 <= split <= 2 and all(n in (1, m) for n, m in zip(units, shape, strict=True))):
        if tensor.ndim == 3 and tensor.shape[2] == prod(shape) and variable.wiring is None:
            return tensor
        raise RatesimError(
            f"{what} has shape {tuple(tensor.shape)}. It must end in {shape}, after (trial, time), "
            "after (trial,) or alone."
        )
    leading = leading or torch.Size([1])
    if prod(units) == 1:
        return tensor.reshape(*leading, 1)
    tensor = tensor.expand(*leading, *shape)
    if isinstance(wiring := variable.wiring, Sparse):
        return tensor[..., arrays.indices(wiring.row_of), arrays.indices(wiring.column_of)]
    return tensor.reshape(*leading, -1)


def timed_last(inputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Stimuli take the number of steps from the other inputs, or else from the longest."""

    def rank(item: tuple[str, Any]) -> tuple[bool, int]:
        time = getattr(item[1], "indexes", {}).get("time", ())
        return len(time) > 0, -len(time)

    return sorted(inputs.items(), key=rank)


def _sampled(
    array: xr.DataArray,
    variable: Variable,
    model: Model,
    steps: int | None,
    first: int | None,
    what: str,
) -> np.ndarray:
    """The value at each step, as a run reads it."""
    if extra := set(array.dims) - {"trial", "time", *variable.layout.dims}:
        raise RatesimError(
            f"{what} has a dimension '{extra.pop()}', but only trial can be a batch."
        )
    count = steps or ENDLESS if "time" in array.indexes else array.sizes.get("time", 1)
    span = range(first or 0, (first or 0) + count)
    signal = read_signal(
        array, variable, Batch(), model.clock, _horizon([array], span, first), what
    )
    if (starts := signal.starts) is None:
        return signal.data[:, 0]
    if len(span) == ENDLESS:
        if array.time.attrs.get("duration") == array.time.values[-1]:
            span = range(starts[-1])  # its last sample is the return to its baseline
        elif np.array_equal(starts, np.arange(len(starts))):
            span = range(len(starts))
        else:
            raise RatesimError(f"{what} does not have one sample at each step, so give steps=.")
    if starts[0] > span.start:
        owner = model[variable.owner]
        if variable.wiring or variable.name in owner.trainable:
            raise RatesimError(f"{what} replaces trained values, so it must start at t = 0 here.")
        signal = signal.preceded_by(np.reshape(owner.stored.get(variable.name, 0), (1, -1)), 0)
    feed = signal.feed(span, None, signal.data.dtype)
    return feed.data[:, feed.samples]


def lesion_masks(
    model: Model, arrays: TorchArrays, span: range, first: int | None
) -> dict[str, Tensor]:
    batch, masks = Batch(), {}
    horizon = _horizon([mask for own in model.lesions.values() for mask in own], span, first)
    for name, signal in lesion_signals(model, batch, horizon).items():
        if set(batch.dims) - {"trial"}:
            raise RatesimError(f"A lesion varies along {batch.dims}, but here only trial can.")
        if signal.starts is None:
            masks[name] = arrays.convert(signal.data[:, 0])
        else:
            feed = signal.preceded_by(np.zeros((1, 1)), 0).feed(span, None, np.dtype("f4"))
            masks[name] = arrays.convert(feed.data[:, feed.samples])
    return masks


def _horizon(given: list[Any], span: range, first: int | None) -> range:
    """A part of a longer run cannot know what begins too late."""
    by_step = ("time" in getattr(x, "dims", ()) and "time" not in x.coords for x in given)
    return span if first is None or any(by_step) else range(first, ENDLESS)


def shaped_output(flat: Tensor, variable: Variable, trials: int) -> Tensor:
    """(trial or 1, time, size) as (trial, time, unit dims...)."""
    if isinstance(wiring := variable.wiring, Sparse) and not variable.is_listed:
        matrix = flat.new_zeros(*flat.shape[:2], *wiring.shape)
        matrix[..., torch.tensor(wiring.row_of), torch.tensor(wiring.column_of)] = flat
        flat = matrix
    shape = (*flat.shape[:2], *variable.stored_shape)
    shaped = flat if flat.shape == shape else flat.reshape(shape)
    return shaped if shape[0] == trials else shaped.expand(trials, *shape[1:])
