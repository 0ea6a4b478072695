"""Rules that slide a window over maps: convolutions and pooling, with torch's meaning."""

from dataclasses import KW_ONLY, dataclass, replace
from math import prod
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from ratesim.description.connection import Connection, Rule, Site, kernel_in_order
from ratesim.description.sliding import PADDING_MODES, Axis, Maps, Pooling, Sliding
from ratesim.description.subgroup import Subgroup
from ratesim.description.wiring import Convolution
from ratesim.errors import RatesimError
from ratesim.units import magnitude_in

Sizes = int | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class _Convolve(Rule):
    kernel: Any
    stride: Sizes = 1
    padding: Sizes | str = 0
    dilation: Sizes = 1
    groups: int = 1
    padding_mode: str = "zeros"
    is_random = False
    _extents: ClassVar[tuple[str, ...]]

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        count = len(self._extents)
        source, target = _as_maps(site.pre, site, count), _as_maps(site.post, site, count)
        kernel = self._checked_kernel(site, source[0], target[0])
        axes = self._axes(source[-count:], kernel.shape[2:])
        wiring = Sliding(kernel.shape, (Axis(1), *axes)[-2:], int(self.groups))  # type: ignore[arg-type]
        if wiring.target != target:
            options, shape = wiring.recipe()[1], (target[0], *wiring.target[-count:])
            dilated = f", dilation {options['dilation']}" * any(a.dilation > 1 for a in axes)
            fix = f"Give it the shape {shape}." if min(shape) > 0 else "Pad more."
            raise RatesimError(
                f"In '{site.name}', a kernel of {kernel.shape[2:]} with stride {options['stride']}"
                f"{dilated} and padding {options['padding']} over maps of "
                f"{(source[0], *source[-count:])} does not give the shape {site.post.shape} of "
                f"'{site.post.name}'. {fix}"
            )
        weights = np.array(kernel, np.float64).ravel()
        if count == 2 and self.groups == 1 and all(axis.is_plain for axis in axes):
            y, x = axes
            options = {"stride": (y.stride, x.stride), "padding": (y.padding[0], x.padding[0])}
            return Connection(Convolution(kernel.shape, source, **options), weights)
        return Connection(wiring, weights)

    def _checked_kernel(self, site: Site, read: int, made: int) -> np.ndarray:
        what, groups = f"The kernel of '{site.name}'", self.groups
        if not isinstance(groups, Integral) or groups < 1 or read % groups or made % groups:
            raise RatesimError(
                f"groups of '{site.name}' must be an integer that divides both its {read} in "
                f"channels and its {made} out channels, not {groups!r}."
            )
        kernel = magnitude_in(kernel_in_order(self.kernel), site.unit, what)
        kernel = kernel[None, None] if kernel.ndim == len(self._extents) else kernel
        is_fit = kernel.ndim == 2 + len(self._extents) and kernel.shape[:2] == (
            made,
            read // groups,
        )
        if not (is_fit and kernel.size):
            extents, each = ", ".join(self._extents), " / groups" * (groups > 1)
            raise RatesimError(
                f"{what} must have shape (out channels, in channels{each}, {extents}) = "
                f"({made}, {read // groups}, {extents}), not {kernel.shape}."
            )
        return kernel

    def _axes(self, lengths: tuple[int, ...], windows: tuple[int, ...]) -> list[Axis]:
        count, mode = len(lengths), self.padding_mode
        strides, dilations = (_each(getattr(self, n), count, 1, n) for n in ("stride", "dilation"))
        if mode not in PADDING_MODES:
            raise RatesimError(f"padding_mode must be one of {list(PADDING_MODES)}, not {mode!r}.")
        if not isinstance(self.padding, str):
            totals = [2 * n for n in _each(self.padding, count, 0, "padding")]
        elif self.padding not in ("same", "valid"):
            raise RatesimError(
                f"padding must be 'same', 'valid' or integers, not {self.padding!r}."
            )
        elif self.padding == "same" and max(strides) > 1:
            raise RatesimError("padding='same' needs a stride of 1. Give the padding as integers.")
        else:
            reaches = (d * (k - 1) for d, k in zip(dilations, windows, strict=True))
            totals = [reach * (self.padding == "same") for reach in reaches]
        parts = zip(lengths, windows, strides, dilations, totals, strict=True)
        return [Axis(*sizes, (pad // 2, pad - pad // 2), mode) for *sizes, pad in parts]  # type: ignore[call-arg, arg-type]


class conv1d(_Convolve):
    """Apply one kernel along a line or a ring, as `torch.nn.Conv1d` does.

    The populations have the shape (x,) or (channel, x). The kernel has the shape (out channels,
    in channels / groups, width), or (width,) between single lines. The options are `conv2d`'s.
    """

    _extents = ("width",)


class conv2d(_Convolve):
    """Apply one kernel at every position, as `torch.nn.Conv2d` does.

    Parameters
    ----------
    kernel
        Of shape (out channels, in channels / groups, height, width), or (height, width) between
        sheets.
    stride, padding, dilation
        An integer, or a (y, x) pair. `padding` may also be "same" or "valid".
    groups
        The number of blocks of channels that are convolved apart.
    padding_mode
        "zeros", "circular", "reflect" or "replicate".
    """

    _extents = ("height", "width")


@dataclass(frozen=True, eq=False)
class _Pool(Rule):
    size: Sizes
    stride: Sizes | None = None
    _: KW_ONLY
    weight: Any = None
    is_random = False

    def _pooled(self, site: Site, takes_largest: bool, unpools: bool) -> Connection:
        fine, coarse = (site.post, site.pre) if unpools else (site.pre, site.post)
        (channels, *lengths), given = _as_maps(fine, site, 2), _as_maps(coarse, site, 2)
        size = _each(self.size, 2, 1, "size")
        stride = size if self.stride is None else _each(self.stride, 2, 1, "stride")
        y, x = (Axis(*sizes) for sizes in zip(lengths, size, stride, strict=True))
        if (shape := (channels, y.outputs, x.outputs)) != given:
            fix = f"Give it the shape {shape}." if min(shape) > 0 else "The window is too large."
            raise RatesimError(
                f"In '{site.name}', windows of {size} with stride {stride} over maps of "
                f"{fine.shape} do not give the shape {coarse.shape} of '{coarse.name}'. {fix}"
            )
        what, weight = (
            f"The weight of '{site.name}'",
            np.array(1 if takes_largest else 1 / prod(size)),
        )
        weight = weight if self.weight is None else magnitude_in(self.weight, site.unit, what)
        if weight.ndim:
            raise RatesimError(
                f"{what} is one number for all windows, not of shape {weight.shape}."
            )
        return Connection(
            Pooling(channels, (y, x), takes_largest, unpools), np.full(1, weight, float)
        )


class max_pool2d(_Pool):
    """Pass on the largest value in each window, as `torch.nn.functional.max_pool2d` does.

    `w` is 1, or `weight`, at the synapse from each window's first largest sender, and 0 at the
    others. The projection's ``.T`` delivers to those same senders.
    """

    @property
    def T(self) -> Rule:
        raise RatesimError(
            "Max unpooling needs the winners of a pooling projection, so take .T of those "
            "Synapses. To copy each value over its window, use avg_pool2d(size, weight=1).T."
        )

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        return self._pooled(site, takes_largest=True, unpools=False)


@dataclass(frozen=True, eq=False, kw_only=True)
class avg_pool2d(_Pool):
    """Pass on the mean of each window, as `torch.nn.functional.avg_pool2d` does.

    `w` is 1 over the window's area, or `weight`. ``.T`` of the projection, or of this rule, spreads
    each value over its window with that weight, so ``avg_pool2d(2, weight=1).T`` upsamples.
    """

    unpools: bool = False

    @property
    def T(self) -> "avg_pool2d":
        return replace(self, unpools=not self.unpools)

    def wire(self, site: Site, rng: np.random.Generator) -> Connection:
        return self._pooled(site, takes_largest=False, unpools=self.unpools)


def _as_maps(group: Subgroup, site: Site, count: int) -> Maps:
    """With `count` spatial dimensions. A line is a map of one row."""
    if len(group.shape) - count not in (0, 1):
        shapes = "(y, x) or (channel, y, x)" if count == 2 else "(x,) or (channel, x)"
        raise RatesimError(
            f"'{site.name}' slides a window, so '{group.name}' needs the shape {shapes}, not "
            f"{group.shape}."
        )
    height, width = (1, *group.shape[-count:])[-2:]
    return prod(group.shape[:-count]), height, width


def _each(value: Any, count: int, least: int, what: str) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    if len(sizes) != count or not all(isinstance(n, Integral) and int(n) >= least for n in sizes):
        allowed = "one or two integers" if count == 2 else "an integer"
        raise RatesimError(f"{what} must be {allowed} of {least} or more, not {value!r}.")
    return tuple(map(int, sizes))
