"""Wirings that slide a window over maps, beyond the plain convolution that backends know."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ratesim.description.wiring import Implicit, Kernel, Sparse

PADDING_MODES = {"zeros": "constant", "circular": "wrap", "reflect": "reflect", "replicate": "edge"}

Maps = tuple[int, int, int]  # (channel, y, x)


@dataclass(frozen=True)
class Axis:
    """How a window moves along one dimension."""

    length: int
    window: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] = (0, 0)  # before and after
    mode: str = "zeros"

    @property
    def outputs(self) -> int:
        reach = self.dilation * (self.window - 1) + 1
        return (self.length + sum(self.padding) - reach) // self.stride + 1

    @property
    def is_plain(self) -> bool:
        before, after = self.padding
        return self.dilation == 1 and before == after and (self.mode == "zeros" or not before)

    def padded(self) -> np.ndarray:
        """The source position at each place of the padded axis, or -1 for a zero."""
        mode: Any = PADDING_MODES[self.mode]
        return np.pad(np.arange(1, self.length + 1), self.padding, mode) - 1

    def reads(self) -> np.ndarray:
        """The same for each output and each position in its window."""
        starts = np.arange(self.outputs)[:, None] * self.stride
        return self.padded()[starts + np.arange(self.window) * self.dilation]


def flat_places(maps: Maps, channel: Any, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The flat numbers of some units, or -1 where `y` or `x` is."""
    return np.where((y < 0) | (x < 0), -1, (channel * maps[1] + y) * maps[2] + x)


@dataclass(frozen=True, eq=False)
class Sliding(Kernel, Implicit):
    """A convolution with any of torch's options. One along a line has a single row."""

    shape: tuple[int, ...]  # (out channels, in channels of a group, [height,] width)
    axes: tuple[Axis, Axis]
    groups: int

    kind = "convolutional"

    @property
    def source(self) -> Maps:
        return self.shape[1] * self.groups, self.axes[0].length, self.axes[1].length

    @property
    def target(self) -> Maps:
        return self.shape[0], self.axes[0].outputs, self.axes[1].outputs

    @property
    def synapse_count(self) -> int:
        reached = (np.count_nonzero(axis.reads() >= 0) for axis in self.axes)
        return int(prod(reached)) * self.shape[0] * self.shape[1]

    @property
    def source_channels(self) -> np.ndarray:
        """For each out channel, those that it reads."""
        made, read = self.shape[:2]
        return np.arange(made)[:, None] // (made // self.groups) * read + np.arange(read)

    @cached_property
    def unrolled(self) -> tuple[Sparse, np.ndarray]:
        y, x = (axis.reads() for axis in self.axes)
        channels = self.source_channels[:, None, None, :, None, None]
        places = flat_places(self.source, channels, y[:, None, None, :, None], x[:, None, None, :])
        entries = np.arange(self.size, dtype=np.int32).reshape(len(places), 1, 1, *places.shape[3:])
        kept = places >= 0
        starts = np.cumsum(np.append(0, kept.reshape(self.rows, -1).sum(1)))
        wiring = Sparse(self.rows, self.columns, starts, places[kept].astype(np.int32))
        return wiring, np.broadcast_to(entries, places.shape)[kept]

    def at_columns(self, values: np.ndarray) -> np.ndarray:
        """For values that are uniform within each channel."""
        channels = values.reshape(self.source)[self.source_channels, 0, 0]
        return np.repeat(channels, prod(self.shape[2:]))

    def recipe(self) -> tuple[str, dict[str, Any]]:
        axes = self.axes[2 - len(self.shape) :]
        is_even = all(axis.padding[0] == axis.padding[1] for axis in axes)
        return f"conv{len(axes)}d", {
            "stride": tuple(axis.stride for axis in axes),
            "padding": tuple(axis.padding[0] for axis in axes) if is_even else "same",
            "padding_mode": axes[0].mode,
            "dilation": tuple(axis.dilation for axis in axes),
            "groups": self.groups,
        }

    def __str__(self) -> str:
        options = self.recipe()[1]
        mode = options.pop("padding_mode")
        stated = [
            f"{name} {value}".replace(",)", ")")
            for name, value in options.items()
            if name in ("stride", "padding") or np.max(value) > 1
        ]
        stated[1] += "" if mode == "zeros" else f" {mode}"
        return f"convolution by a {' x '.join(map(str, self.shape))} kernel, {', '.join(stated)}"


@dataclass(frozen=True, eq=False)
class Pooling(Implicit):
    """One weight for all of each window, or with `takes_largest` for its largest value only."""

    channels: int
    axes: tuple[Axis, Axis]
    takes_largest: bool
    unpools: bool = False  # then the windows lie among the rows

    kind = "a pooling"
    shape = ()
    dims = ()

    @cached_property
    def windows(self) -> np.ndarray:
        """For each pooled unit, the units of its window, in row-major order."""
        y, x = (axis.reads() for axis in self.axes)
        maps = self.channels, self.axes[0].length, self.axes[1].length
        channels = np.arange(self.channels)[:, None, None, None, None]
        places = flat_places(maps, channels, y[:, None, :, None], x[:, None, :])
        return places.reshape(-1, y.shape[1] * x.shape[1]).astype(np.int32)

    @property
    def rows(self) -> int:
        return self._size(pooled=not self.unpools)

    @property
    def columns(self) -> int:
        return self._size(pooled=self.unpools)

    @property
    def synapse_count(self) -> int:
        return self.windows.size

    @cached_property
    def unrolled(self) -> tuple[Sparse, np.ndarray]:
        pooled, places = np.indices(self.windows.shape)[0].ravel(), self.windows.ravel()
        rows, columns = (places, pooled) if self.unpools else (pooled, places)
        order = np.argsort(rows, kind="stable")
        starts = np.searchsorted(rows[order], np.arange(self.rows + 1))
        wiring = Sparse(self.rows, self.columns, starts, columns[order].astype(np.int32))
        return wiring, np.zeros(wiring.size, np.int32)

    def recipe(self) -> tuple[str, dict[str, Any]]:
        options: dict[str, Any] = {
            "size": tuple(axis.window for axis in self.axes),
            "stride": tuple(axis.stride for axis in self.axes),
        }
        if self.takes_largest:
            return "max_pool2d", options
        return "avg_pool2d", options | {"unpools": self.unpools}

    def __str__(self) -> str:
        options = self.recipe()[1]
        action = "max pooling" if self.takes_largest else "average pooling"
        size = " x ".join(map(str, options["size"]))
        return f"{'unpooling' if self.unpools else action} over {size}, stride {options['stride']}"

    def _size(self, pooled: bool) -> int:
        return self.channels * prod(axis.outputs if pooled else axis.length for axis in self.axes)
