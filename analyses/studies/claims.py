"""A paper's claims, each with the published value beside the measured one."""

import json
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Claim:
    """One statement, and whether a measurement bears it out.

    Attributes
    ----------
    id
        A short, stable name such as ``"lesioned-t9"``.
    claim
        The statement, including the criterion that decides it.
    published, measured
        A number, a text, or a list or dict of them. NumPy and xarray values become plain ones.
        ``published`` is None where the paper gives no value.
    holds
        The outcome of the criterion.
    note
        An explanation, shown in the terminal and the report.
    """

    id: str
    claim: str
    published: Any
    measured: Any
    holds: bool
    note: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "published", _plain(self.published))
        object.__setattr__(self, "measured", _plain(self.measured))
        object.__setattr__(self, "holds", bool(self.holds))

    @classmethod
    def within(
        cls, id: str, claim: str, published: float, measured: Any, tolerance: float, note: str = ""
    ) -> "Claim":
        """A claim that holds if `measured` is at most `tolerance` from `published`."""
        holds = abs(float(measured) - published) <= tolerance
        return cls(id, f"{claim} (within {tolerance:g})", published, measured, holds, note)


def _plain(value: Any) -> Any:
    """`value` in types that strict JSON has: a number that is not finite becomes None."""
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def format_value(value: Any) -> str:
    """A published or measured value as short text, with four significant digits."""
    value = _plain(value)
    if isinstance(value, dict):
        return ", ".join(f"{key} {format_value(item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    if isinstance(value, float):
        return f"{value:.4g}"
    return "n/a" if value is None else str(value)


def tally(claims: Sequence[Claim]) -> str:
    """A sentence that counts the claims that hold."""
    return f"{sum(claim.holds for claim in claims)} of {len(claims)} claims hold."


def claims_as_json(claims: Iterable[Claim]) -> str:
    """The text of ``claims.json``."""
    keys = ("id", "claim", "published", "measured", "holds")
    rows = [{key: getattr(claim, key) for key in keys} for claim in claims]
    return json.dumps(rows, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def claims_as_text(claims: Sequence[Claim]) -> str:
    """The claims as a terminal shows them."""
    lines = []
    indent = " " * 7
    for claim in claims:
        values = f"measured: {format_value(claim.measured)}"
        if claim.published is not None:
            values += f"   published: {format_value(claim.published)}"
        verdict = "holds  " if claim.holds else "FAILS  "
        for lead, text in ((verdict, claim.claim), (indent, values), (indent, claim.note)):
            lines += textwrap.wrap(text, 100, initial_indent=lead, subsequent_indent=indent)
    return "\n".join([*lines, "", tally(claims)])
