"""The functions of the equation language in torch, with no NaN in a finite value's gradient."""

import math
import operator
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_SAME_NAME = """abs log log10 log1p sin cos tan tanh arcsin arccos arctan arctan2 floor ceil
    minimum maximum add sub mul div neg reciprocal erf sigmoid relu where"""


def _as_float(test: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda left, right: test(left, right).to(left.dtype)


_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    **{name: _as_float(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    "mod": torch.remainder,
    "int": torch.trunc,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "softplus": lambda x: torch.nn.functional.softplus(x, threshold=40),
    "clip": torch.clamp,
}


class Functions:
    """A guard costs more than its function. With `may_look`, it runs only if a value needs it."""

    def __init__(self, may_look: bool) -> None:
        self._may_look = may_look
        self.by_name: dict[str, Callable[..., Tensor]] = {
            **_PLAIN,
            **{name: partial(self._growing, name) for name in ("exp", "expm1", "sinh", "cosh")},
            "exprel": self._exprel,
            "pow": self._power,
            "sqrt": lambda x: self._power(x, 0.5) if x.requires_grad else x.sqrt(),
        }

    def all_within(self, values: Tensor, low: float, high: float) -> bool:
        """May say False where it cannot look."""
        if not self._may_look:
            return False
        try:
            least, most = values.detach().aminmax()
            return low <= least.item() and most.item() <= high
        except RuntimeError:  # as within torch.func.vmap
            return False

    def _growing(self, name: str, x: Tensor) -> Tensor:
        """An infinite result passes no gradient back: what is finite after it has gone flat."""
        high = math.log(torch.finfo(x.dtype).max)
        low = -math.inf if name.startswith("exp") else -high
        if x.requires_grad and not self.all_within(x, low, high):
            x = torch.where((x < low) | (x > high), x.detach(), x)
        return getattr(torch, name)(x)

    def _exprel(self, x: Tensor) -> Tensor:
        """Near zero the quotient's gradient cancels, unless it is taken with more digits."""
        is_double, high = x.dtype == torch.float64, math.log(torch.finfo(x.dtype).max)
        if self.all_within(x.detach().abs(), 1e-5 if is_double else 1e-8, high):
            wide = x.double()
            return (wide.expm1() / wide).to(x.dtype)
        small = x.abs() < (1e-3 if is_double else 0.05)
        near, far = torch.where(small, x, 0), torch.where(small, 1, x.clamp(max=1e4))
        far = torch.where(far > high, far.detach(), far)
        series = 1 + near / 2 * (1 + near / 3 * (1 + near / 4 * (1 + near / 5)))
        return torch.where(small, series, far.expm1() / far)

    def _power(self, base: Tensor, exponent: Tensor | float) -> Tensor:
        """A root's slope at 0 is steep but finite, so that a factor of 0 before it gives 0."""
        if isinstance(exponent, Tensor):
            is_smooth = not base.requires_grad or self.all_within(exponent, 1, math.inf)
        else:
            is_smooth = not base.requires_grad or not 0 < exponent < 1
        if is_smooth or self.all_within(base, math.ulp(0), math.inf):
            return torch.pow(base, exponent)
        cusp = (base == 0) & ((exponent > 0) & (exponent < 1))
        steep = base / torch.finfo(base.dtype).eps
        return torch.where(cusp, steep, torch.pow(torch.where(cusp, 1, base), exponent))
