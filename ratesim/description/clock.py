"""Time as a whole number of steps."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from ratesim.errors import RatesimError
from ratesim.units import ONE, Unit, as_numbers, conversion, magnitude_in, second, split_unit
from ratesim.units import unit_label as label


@dataclass(frozen=True)
class Clock:
    """The step size, whose unit is the unit of all times in a run."""

    dt: float
    unit: Unit

    @classmethod
    def from_dt(cls, dt: Any) -> "Clock":
        magnitude, unit = split_unit(dt)
        unit = ONE if unit is None else unit
        size = as_numbers(magnitude, "dt")
        if unit != ONE and conversion(unit, second) is None:
            raise RatesimError(f"dt must be a time or a plain number, not in {label(unit)}.")
        if size.ndim or not 0 < size < np.inf:
            raise RatesimError(f"dt must be one positive number, not {dt}.")
        return cls(float(size), unit)

    @cached_property
    def ratio(self) -> tuple[float, float]:
        """dt as a fraction, so that step 3 of 0.1 is at 0.3 and not 0.30000000000000004."""
        fraction = Fraction(self.dt).limit_denominator(10**9)
        if abs(fraction - self.dt) > 1e-14 * self.dt:
            return self.dt, 1.0
        return float(fraction.numerator), float(fraction.denominator)

    def time(self, steps: Any) -> Any:
        numerator, denominator = self.ratio
        return steps * numerator / denominator

    def describe(self, time: float) -> str:
        return f"{time:.12g}" if self.unit == ONE else f"{time:.12g} {label(self.unit)}"

    def count(self, span: Any, what: str) -> int:
        """The number of steps in a span of time, which must lie on the step grid."""
        time = magnitude_in(span, self.unit, f"{what}, like dt,")
        if time.ndim or not 0 < time < np.inf:
            raise RatesimError(f"{what} must be one positive time, not {span}.")
        exact = float(time) / self.dt
        if abs(exact - round(exact)) > 1e-7 + 1e-13 * exact or round(exact) == 0:
            options = [self.time(n) for n in (int(exact), int(exact) + 1) if n]
            raise RatesimError(
                f"{what} {self.describe(float(time))} is not a whole number of steps of "
                f"dt = {self.describe(self.dt)}. Use {' or '.join(map(self.describe, options))}."
            )
        return round(exact)
