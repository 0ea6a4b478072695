"""How a Triton kernel's arrays lie in memory and over its threads."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ratesim.description.wiring import Dense, Sparse
from ratesim.plan.program import Space


class DoesNotFit(Exception):
    """The plan has no fused kernel, for the reason given."""


class Argument(NamedTuple):
    """A (batch, time, size) tensor, which the kernel takes as its address and three strides."""

    role: Literal[
        "board", "arrived",  # where programs meet
        "value", "series", "sample", "final", "total", "past", "lags", "places", "matrix",
    ]  # fmt: skip
    of: Any  # a slot, or for the last three a history, a wiring, and (weights, side summed into)
    by_column: bool = False  # a matrix's order, so that neighbouring threads read neighbours


def padded(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()


def extent(space: Space) -> tuple[int, ...]:
    if (wiring := space.wiring) is None:
        return (space.size,)
    if type(wiring) not in (Dense, Sparse):
        raise DoesNotFit(f"'{space.name}' is no dense or sparse matrix")
    return wiring.shape


def pointer(name: str, offset: str, shape: tuple[int, ...]) -> str:
    """A kernel is several times faster if each unit has a thread that sums its synapses alone.

    Triton spreads its threads along the axes that it takes to be contiguous. The hint changes only
    that: it would join loads only if it knew their alignment, and the strides are hidden from it.
    """
    if len(shape) == 2:
        return f"{name} + ({offset})"
    hint = min(2, shape[0]), min(2, shape[1]), 1
    return f"{name} + tl.max_contiguous({offset}, {hint})"


@dataclass
class Frame:
    """The entries of a space that are worked on at once: all of them, or a strip."""

    space: Space
    shape: tuple[int, ...]
    lines: list[str]  # where what is fixed within the frame is computed
    element: str  # the batch element, broadcast like the frame's values
    units: list[str] = field(default_factory=list)  # along each axis
    place: str = ""  # in the space's flat order
    exists: str = ""
    strip: int | None = None  # the axis that is cut
    known: dict[Any, str] = field(default_factory=dict)
