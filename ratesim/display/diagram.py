"""A wiring diagram: populations on a circle, and a curve for each projection and link."""

from collections import Counter
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Polygon

from ratesim.description.actions import Action, action
from ratesim.description.model import Model
from ratesim.description.synapses import Synapses

# Places in the plane are complex numbers, in radii of a population's circle.
SPACING = 4.4

# The colour and the ending of each kind of curve. The ending alone tells them apart.
STYLES = {
    Action.EXCITATORY: ("#b2182b", ">"),
    Action.INHIBITORY: ("#2166ac", "o"),
    Action.MIXED: ("#762a83", "D"),
    Action.VARYING: ("#1b7837", "s"),
    Action.NONE: ("0.55", "x"),
}
_OUTLINES = {
    ">": np.array([0, -0.42 + 0.18j, -0.42 - 0.18j]),
    "o": 0.16 * (np.exp(2j * np.pi * np.arange(24) / 24) - 1),
    "D": np.array([0, -0.21 + 0.18j, -0.42, -0.21 - 0.18j]),
    "s": np.array([0.14j, -0.28 + 0.14j, -0.28 - 0.14j, -0.14j]),
    "x": np.outer(1j ** np.arange(4), [0.16 + 0.12j, 0.12 + 0.16j, 0.04j]).ravel() - 0.16,
}
_LINES: dict[str, Any] = {"plastic": "--", "lesioned": ":", "": "-"}
_LINK: dict[str, Any] = {"color": "0.25", "linestyle": "-.", "linewidth": 1}


def draw(model: Model, ax: Axes | None) -> Axes:
    count = len(model.populations)
    radius = SPACING / (2 * np.sin(np.pi / count)) if count > 1 else 0.0
    first = np.pi * (0.5 + 1 / count) if count > 1 else np.pi / 2
    outward = np.exp(1j * (first - 2 * np.pi * np.arange(count) / count))
    directions = dict(zip(model.populations, outward, strict=True))
    if ax is None:
        side = min(2.6 + 0.5 * radius, 12)
        ax = plt.subplots(figsize=(side, side), layout="constrained")[1]

    signs = model.signs()
    pairs = {s.name: (s.pre.name, s.post.name) for s in model.synapses.values()}
    links = {
        f"{link.source.name} to {item.name}": (link.source.name, item.name)
        for item in model.objects.values()
        for link in item._links.values()
    }
    pairs |= {name: pair for name, pair in links.items() if pair[1] in directions}
    curves = _curves(pairs, radius, directions)
    legend: dict[str, Line2D] = {}
    actions: dict[str, set[Action]] = {name: set() for name in directions}
    for name, synapses in model.synapses.items():
        actions[synapses.pre.name].add(acts := action(signs, synapses))
        legend |= _draw_projection(ax, curves[name], name, acts, _condition(model, synapses))
    for name, (source, reader) in links.items():
        if name not in curves:  # synapses read it, so it ends on their curve
            middle = curves[reader][len(curves[reader]) // 2]
            curve = _bent(radius * directions[source], middle, -0.8)
            curves[name] = curve[abs(curve - radius * directions[source]) > 1]
        _draw_link(ax, curves[name], name)
        legend["link"] = Line2D([], [], **_LINK)

    for name, direction in directions.items():
        kinds = actions[name] - {Action.NONE}
        colour = STYLES[kinds.pop() if len(kinds) == 1 else Action.NONE][0]
        centre = radius * direction
        style = {"facecolor": (colour, 0.12), "edgecolor": colour, "gid": name}
        ax.add_patch(Circle((centre.real, centre.imag), 1, **style))
    ax.update_datalim([(-2.5, 0), (2.5, 0)])  # so that a lone population does not fill the axes
    ax.set_aspect("equal")
    ax.margins(0.04)
    ax.autoscale_view()
    ax.set_axis_off()
    _label_populations(ax, model, {name: radius * way for name, way in directions.items()})
    if legend:
        ax.legend(
            legend.values(), legend, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2,
            frameon=False, fontsize="small",
        )  # fmt: skip
    return ax


def _curves(
    pairs: dict[str, tuple[str, str]], radius: float, directions: dict[str, complex]
) -> dict[str, np.ndarray]:
    """Each bends to its left, clear of the way back, and further than any earlier one."""
    totals, drawn, curves = Counter(pairs.values()), Counter[tuple[str, str]](), {}
    for name, pair in pairs.items():
        start, end = (radius * directions[population] for population in pair)
        if pair[0] == pair[1]:
            curves[name] = _loop(start, directions[pair[0]], drawn[pair], totals[pair])
        else:
            curve = _bent(start, end, 0.8 + 1.1 * drawn[pair])
            curves[name] = curve[(abs(curve - start) > 1) & (abs(curve - end) > 1.05)]
        drawn[pair] += 1
    return curves


def _bent(start: complex, end: complex, leftwards: float) -> np.ndarray:
    bend = (start + end) / 2 + 1j * leftwards * (end - start) / abs(end - start)
    t = np.linspace(0, 1, 400)
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end


def _loop(centre: complex, outward: complex, earlier: int, count: int) -> np.ndarray:
    """Several loops fan out around the side that faces away from the other populations."""
    apart = min(1.4, 4.6 / count)
    outward, size = outward * np.exp(1j * apart * (earlier - (count - 1) / 2)), 0.1 + 0.35 * apart
    turn = -np.exp(-2j * np.pi * np.linspace(0, 1, 400))
    curve = outward * (1 + size / 2 + size * turn)
    return centre + curve[abs(curve) > 1.02]


def _condition(model: Model, synapses: Synapses) -> str:
    """A projection counts as lesioned if it, or all of its source, is silent throughout."""
    names = synapses.name, synapses.pre.name
    if any(mask.all() for name in names for mask in model.lesions.get(name, ())):
        return "lesioned"
    return "plastic" if (synapses.tied_to or synapses).is_plastic else ""


def _draw_projection(
    ax: Axes, curve: np.ndarray, name: str, acts: Action, condition: str
) -> dict[str, Line2D]:
    """Returns the entries that the legend needs for it."""
    colour, ending = STYLES[acts]
    alpha, outline, tip = 0.35 if condition == "lesioned" else 1, _OUTLINES[ending], curve[-1]
    shaft = curve[: np.flatnonzero(abs(curve - tip) > -0.8 * outline.real.min())[-1] + 1]
    ax.plot(shaft.real, shaft.imag, _LINES[condition], color=colour, alpha=alpha, gid=name)
    head = tip + outline * (tip - shaft[-1]) / abs(tip - shaft[-1])
    ax.add_patch(Polygon(np.c_[head.real, head.imag], color=colour, alpha=alpha, linewidth=0))
    entries = {str(acts): Line2D([], [], color=colour, marker=ending)}
    if condition:
        entries[condition] = Line2D([], [], color="0.3", linestyle=_LINES[condition])
    return entries


def _draw_link(ax: Axes, curve: np.ndarray, name: str) -> None:
    ax.plot(curve.real, curve.imag, gid=name, **_LINK)
    heading = curve[-1] - curve[-20:][0]
    head = curve[-1] + 0.6 * _OUTLINES[">"][[1, 0, 2]] * heading / abs(heading)
    ax.add_patch(Polygon(np.c_[head.real, head.imag], closed=False, fill=False, color="0.25"))


def _label_populations(ax: Axes, model: Model, centres: dict[str, complex]) -> None:
    ax.apply_aspect()
    points = ax.bbox.width / np.ptp(ax.get_xlim()) * 72 / ax.figure.dpi  # in one radius
    for name, population in model.populations.items():
        lines = [name, " x ".join(f"{size:,}" for size in population.shape)]
        lines = lines[:1] if population.size == 1 else lines
        lines += ["clamped"] if any(key.startswith(f"{name}.") for key in model.clamps) else []
        lines += ["lesioned"] if any(m.any() for m in model.lesions.get(name, ())) else []
        size = min(11, 0.55 * points, 2.9 * points / max(map(len, lines)))
        place = centres[name].real, centres[name].imag
        ax.text(*place, "\n".join(lines), ha="center", va="center", fontsize=size)
