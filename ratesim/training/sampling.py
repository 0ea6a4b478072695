"""Which steps of a call come back: one in so many, or the mean of each window."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ratesim.backends.torch.scan import joined
from ratesim.errors import RatesimError


@dataclass(frozen=True)
class Sampling:
    """As in a run, the windows lie on a grid that starts at step 0."""

    every: int = 1
    average: bool = False

    def check(self, span: range) -> None:
        if self.average and (span.start % self.every or span.stop % self.every):
            raise RatesimError(
                f"The steps from {span.start} to {span.stop} are not whole windows of "
                f"every={self.every}, which average=True needs."
            )

    def count(self, span: range) -> int:
        return len(span[-span.start % self.every :: self.every])

    def pieces(self, span: range, longest: int) -> list[range]:
        """Where means are taken, each piece holds whole windows or lies within one."""
        whole = max(1, longest // self.every) * self.every if self.average else longest
        groups = (span[first : first + whole] for first in range(0, len(span), whole))
        return [group[k : k + longest] for group in groups for k in range(0, len(group), longest)]

    def kept(self, series: Tensor, piece: range) -> Tensor:
        """What to keep of a piece's (trial, time, unit) values, so that the rest can be freed."""
        if self.every == 1:
            return series
        if self.average:
            return series.unflatten(1, (-1, min(self.every, len(piece)))).sum(2)
        return series[:, -piece.start % self.every :: self.every].clone()

    def joined(self, parts: Sequence[Tensor], span: range) -> Tensor:
        if self.every == 1 or not self.average:
            return joined(parts)
        return joined(parts).unflatten(1, (self.count(span), -1)).sum(2) / self.every
