"""The size of a trainable value, so that a learning rate means the same in any unit."""

from collections.abc import Iterator

import numpy as np

from ratesim.description.model import Model
from ratesim.description.variables import Variable, find_variable
from ratesim.units import ONE, Unit, conversion, registry, second

# Small units of neuroscience. Together they make 1 Hz, 1 mV, 1 pA, 1 nS and 1 µM.
_SMALL = {
    "[time]": "second",
    "[current]": "picoampere",
    "[length]": "micrometer",
    "[mass]": "gram",
    "[substance]": "zeptomole",
}


def learning_scale(model: Model, variable: Variable) -> float:
    """What a step of 1 in the optimiser's terms is, in the variable's declared unit."""
    unit = variable.unit
    if unit.dimensionless:
        return conversion(ONE, unit) or 1.0
    size = _size(variable.stored(model)) or min(_sizes_like(model, unit), default=0.0)
    size = max(size, _least(model, unit))
    if unit.dimensionality == second.dimensionality:
        # Learning rates suit numbers of about 0.1, such as weights, and 100 ms in seconds.
        size = max(size, min(10 * size, _in(second, unit)))
    # Rounded, so that the conversion of a value leaves no trace in its scale.
    return float(f"{size:.12g}") or 1.0


def _size(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(np.square(finite, dtype=np.float64)))) if finite.size else 0.0


def _sizes_like(model: Model, unit: Unit) -> Iterator[float]:
    """The sizes of the model's values that have this dimension and are not zero."""
    for name, owner in model.objects.items():
        for key, own in owner.units.items():
            is_tied = key == "w" and getattr(owner, "tied_to", None) is not None
            if own.dimensionality == unit.dimensionality and not is_tied:
                size = _size(find_variable(model, f"{name}.{key}").stored(model))
                yield from [size * (conversion(own, unit) or 1.0)] if size else []


def _least(model: Model, unit: Unit) -> float:
    """A value that starts near zero must still be able to leave it."""
    if unit.dimensionality == second.dimensionality:
        return model.clock.dt * (conversion(model.clock.unit, unit) or 0.0) or _in(second, unit)
    small = ONE
    for dimension, power in unit.dimensionality.items():
        if dimension not in _SMALL:
            return _in(registry.Quantity(1.0, unit).to_base_units().units, unit)
        small = small * registry.Unit(_SMALL[dimension]) ** power
    return _in(small, unit)


def _in(source: Unit, target: Unit) -> float:
    return float(registry.Quantity(1.0, source).to(target).magnitude)
