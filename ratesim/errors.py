"""The exception for every fault in a model or its input, and helpers to word it."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class RatesimError(Exception):
    """A model or its input is wrong. The message names the cause and what to change."""


class DivergenceError(RatesimError):
    """The state reached NaN or infinity. `recording` holds what was recorded until then."""

    recording: Any = None


def line_error(owner: str, line: str, problem: str) -> RatesimError:
    """An error about one equation, which it quotes."""
    quoted = line if len(line) <= 300 else line[:300] + " ..."
    return RatesimError(f"In '{owner}', line\n    {quoted}\n{problem}")


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the nearest known name, or else listing them all."""
    names = sorted(known)
    nearest = [other for other in names if sorted(other.lower()) == sorted(name.lower())]
    nearest = nearest or get_close_matches(name, names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Known names: {', '.join(names)}." if names else ""
