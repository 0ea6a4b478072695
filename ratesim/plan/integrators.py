"""The integration methods, as data."""

from dataclasses import dataclass

from ratesim.errors import RatesimError, suggest


@dataclass(frozen=True)
class Method:
    """An explicit Runge-Kutta tableau.

    Noise is held over a step, which makes one Euler stage Ito, and Heun's two Stratonovich.
    """

    order: int
    weights: tuple[float, ...]
    stages: tuple[tuple[float, ...], ...] = ()  # those after the first
    takes_noise: bool = False
    exponential: bool = False  # integrate each state's own linear term exactly


METHODS = {
    "euler": Method(1, (1,), takes_noise=True),
    "heun": Method(2, (1 / 2, 1 / 2), stages=((1,),), takes_noise=True),
    "rk4": Method(4, (1 / 6, 1 / 3, 1 / 3, 1 / 6), stages=((1 / 2,), (0, 1 / 2), (0, 0, 1))),
    "exponential_euler": Method(1, (1,), exponential=True),
}
_NEAREST_TO_BRIANS = {
    "exact": "exponential_euler", "linear": "exponential_euler", "rk2": "heun", "milstein": "heun",
}  # fmt: skip


def find_method(name: str) -> Method:
    if not isinstance(name, str) or name not in METHODS:
        known = _NEAREST_TO_BRIANS.get(str(name))
        nearest = f"The nearest is '{known}'." if known else suggest(str(name), METHODS)
        choices = "" if nearest.startswith("Known") else f" The methods: {', '.join(METHODS)}."
        raise RatesimError(f"Unknown method {name!r}. {nearest}{choices}")
    return METHODS[name]
