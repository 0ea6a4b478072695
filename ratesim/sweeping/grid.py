"""A sweep's points, numbered in order, and the parts that they are cut into."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

import xarray as xr

from ratesim.running.batch import Batch


class Grid(Batch):
    """A batch over the dimensions that may be cut, with the labels of the others too."""

    def __init__(self, sizes: dict[str, int], labels: dict[str, xr.Variable]) -> None:
        super().__init__()
        self.sizes, self._labels = sizes, labels

    @cached_property
    def point_labels(self) -> list[str]:
        """The coordinates that differ from point to point."""
        return [name for name, c in self.coords.items() if set(c.dims) & set(self.dims)]

    def blocks(self, points: range, largest: int) -> Iterator[tuple[range, dict[str, slice]]]:
        """Cut a stretch of points into the fewest rectangles, each of which is one run's batch."""
        strides = [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        start = points.start
        while start < points.stop:
            room, count, box = min(largest, points.stop - start), 1, {}
            for (dim, size), stride in zip(self.sizes.items(), strides, strict=True):
                first = start // stride % size
                length = 1 if start % stride else max(1, min(size - first, room // stride))
                box[dim], count = slice(first, first + length), count * length
            yield range(start, start + count), box
            start += count

    def describe(self, element: int) -> str:
        return super().describe(element) or "the only point"


def parts_left(total: int, done: Sequence[range], size: int) -> list[range]:
    """Parts of at most `size` points that fill the gaps between those that are done."""
    parts, reached = [], 0
    for part in [*sorted(done, key=lambda part: part.start), range(total, total)]:
        parts += [range(n, min(n + size, part.start)) for n in range(reached, part.start, size)]
        reached = max(reached, part.stop)
    return parts
