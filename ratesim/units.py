"""Units at the border: users give pint quantities, and the engine holds plain numbers."""

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pint
import scipy.sparse

from ratesim.errors import RatesimError

# pint builds its Unit class per registry, so there is no static type to name.
Unit: TypeAlias = Any
Table: TypeAlias = pd.Series | pd.DataFrame

registry = pint.get_application_registry()

ONE = registry.Unit("")
ms = registry.Unit("ms")
second = registry.Unit("second")
Hz = registry.Unit("Hz")
mV = registry.Unit("mV")

# pint alone would read `a`, `g` and `sigma` as units, so expressions know only these.
_LONG_NAMES = "second hertz volt amp ampere siemens ohm farad meter metre molar mole coulomb litre"
_SHORT_NAMES = "ms us Hz kHz mV uV mA uA nA pA mS uS nS pS uF nF pF cm mm um mM uM nM"
UNIT_NAMES = frozenset(
    [
        *(prefix + name for name in _LONG_NAMES.split() for prefix in ("", *"pnumckMG")),
        *_SHORT_NAMES.split(),
        *("kelvin", "liter", "radian", "degree"),
    ]
)


def parse_unit(text: str) -> Unit:
    """The unit that a name or a `units` attribute stands for."""
    try:
        return ONE if text.strip() in ("", "1") else registry.Unit(text)
    except Exception as error:  # pint's parser raises many kinds
        raise RatesimError(f"'{text}' is not a unit that pint knows.") from error


@lru_cache(maxsize=1024)
def unit_label(unit: Unit) -> str:
    """The short form for messages and `units` attributes."""
    return f"{unit:~C}" or "1"


@lru_cache(maxsize=1024)
def conversion(source: Unit, target: Unit) -> float | None:
    """The factor from one unit to another, or None if their dimensions differ."""
    if source == target:
        return 1.0
    if source.dimensionality != target.dimensionality:
        return None
    try:
        with np.errstate(all="ignore"):
            is_proportional = registry.Quantity(0.0, source).to(target).magnitude == 0
    except pint.DimensionalityError:
        is_proportional = False
    if not is_proportional:
        raise RatesimError(
            f"{unit_label(source)} is no multiple of {unit_label(target)}: one has an offset or is "
            "logarithmic. Use a plain unit, such as kelvin for degC."
        )
    # Rounded, so that ms -> second is 0.001 to the last bit.
    return float(f"{registry.Quantity(1.0, source).to(target).magnitude:.15g}")


def exact_divisor(factor: float) -> float | None:
    """1000 for 0.001: dividing by it rounds correctly, where multiplying may not."""
    inverse = float(f"{1 / factor:.15g}")
    return inverse if factor < 1 and inverse.is_integer() else None


def split_unit(value: Any) -> tuple[Any, Unit | None]:
    """The magnitude of a quantity or labelled array, and its unit if it states one."""
    is_table = isinstance(value, Table)
    if is_table or (hasattr(value, "dims") and hasattr(value, "attrs")):
        magnitude, unit = split_unit(_entries(value) if is_table else value.data)
        if unit is None and "units" in value.attrs:
            unit = parse_unit(str(value.attrs["units"]))
        return magnitude, unit
    first = value[0] if isinstance(value, list | tuple) and value else value
    if type(first).__module__.startswith("brian2"):  # NumPy would take it for its bare SI number
        raise RatesimError(f"{first!r} is a Brian quantity. Use ratesim's units, such as rs.ms.")
    if isinstance(value, pint.Unit):
        value = 1.0 * value
    if isinstance(value, list | tuple) and any(isinstance(v, pint.Quantity) for v in value):
        if not all(isinstance(v, pint.Quantity) and v.check(value[0].units) for v in value):
            raise RatesimError("The entries of a list must all have the same dimension.")
        value = registry.Quantity.from_sequence(value)
    if isinstance(value, pint.Quantity):
        return value.magnitude, registry.Unit(str(value.units))
    return value, None


def _entries(table: Table) -> Any:
    """pandas holds quantities, and columns of mixed or nullable types, as objects."""
    values = table.to_numpy()
    if values.dtype != object:
        return values
    magnitude, unit = split_unit(values.ravel().tolist())
    return with_unit(np.reshape(magnitude, values.shape), unit or ONE)


def unmasked(value: Any, what: str) -> Any:
    """NumPy would read the numbers under a mask."""
    if any(map(np.ma.is_masked, value if isinstance(value, list | tuple) else [value])):
        raise RatesimError(f"{what} has masked entries. Say what they stand for, as in .filled(0).")
    return value


def as_numbers(value: Any, what: str) -> Any:
    """A real NumPy array, or the SciPy sparse matrix as it is. Float arrays are not copied."""
    if scipy.sparse.issparse(value):
        numbers = value
    else:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
        try:
            numbers = np.asarray(unmasked(value, what))
        except (ValueError, TypeError) as error:
            raise RatesimError(f"{what} must be a number or an array of numbers.") from error
    if numbers.dtype.kind not in "fiub":
        raise RatesimError(f"{what} must be real numbers, not {repr(value)[:80]}.")
    return numbers if numbers.dtype.kind == "f" else numbers.astype(np.float64)


def magnitude_in(value: Any, unit: Unit, what: str) -> Any:
    """`value` as plain numbers in `unit`. Only zero may leave out a needed unit."""
    magnitude, given = split_unit(value)
    numbers = as_numbers(magnitude, what)
    label = unit_label(unit)
    if given is None:
        stored = numbers.tocoo().data if scipy.sparse.issparse(numbers) else numbers
        if not unit.dimensionless and np.any(stored != 0):
            raise RatesimError(
                f"{what} is in {label}, but was given plain numbers. Multiply them by a unit, "
                f'or give a DataArray, Series or DataFrame attrs={{"units": "{label}"}}.'
            )
        return numbers
    factor = conversion(given, unit)
    if factor is None:
        needed = "has no unit" if unit == ONE else f"is in {label}"
        raise RatesimError(f"{what} {needed}, but was given in {unit_label(given)}.")
    if factor == 1:
        return numbers
    divisor = exact_divisor(factor)
    return numbers / divisor if divisor else numbers * factor


def with_unit(magnitude: Any, unit: Unit) -> Any:
    """A quantity, or the bare magnitude if there is no unit."""
    return magnitude if unit == ONE else registry.Quantity(magnitude, unit)
