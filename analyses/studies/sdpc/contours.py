"""Contour integration itself: a target with flankers, and a path among distractors.

Each case changes one thing from the reference, and all cases share their trials. The patches have
the scale of layer 1's atoms, and the amplitude of a strong contour in a preprocessed photograph.
They are not preprocessed, since normalising the contrast would be an effect of context itself.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from ratesim import analyses, data
from ratesim.analyses.labelled import stack
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import jackknife, measuring
from ratesim.analyses.studies.sdpc.resuming import accumulate, checkpoint_path, parameters
from ratesim.models import sdpc
from ratesim.models.sdpc.inference import MAP_DIMS

WAVELENGTH, SIGMA, AMPLITUDE = 4.0, 1.5, 3.0
FLANKER_SHAPE, PATH_SHAPE = (36, 36), (56, 56)
REFERENCE = {"k": 1, "spacing": 8, "bend": 0, "jitter": 0, "turn": 0, "bearing": 0, "target": 0.75}
_Series = dict[str, tuple[float, ...]]
_BOTH: _Series = {"k": (0, 1, 2, 4), "bend": (0, 15, 30, 60), "spacing": (6, 8, 12)}
SERIES: dict[str, _Series] = {
    "flankers": _BOTH | {"turn": (0, 90), "bearing": (0, 90), "target": (0.3, 0.75, 3)},
    "path": _BOTH | {"jitter": (0, 15, 30)},
}
# A claim needs an interval beyond this, so that rounding cannot decide on an effect of nothing.
SMALLEST = {"flankers": 0.02, "path": 0.05}
BLOCK_SIZE = 16
_SHOWN = ["together", "target", "flankers"]


def case(name: str, value: float) -> str:
    """The label of the case in which one setting has this value."""
    return "reference" if value == REFERENCE[name] else f"{name} {value:g}"


def cases(experiment: str) -> dict[str, dict[str, Any]]:
    """The settings of each case, by its label."""
    series = SERIES[experiment]
    return {case(name, v): REFERENCE | {name: v} for name in series for v in series[name]}


def flanker_layout(trials: slice, setting: dict[str, Any]) -> xr.Dataset:
    """A faint target at any orientation and near the middle, with and without each part."""
    draws = np.random.default_rng([0, trials.start]).random((trials.stop - trials.start, 3))
    dx, dy, angle = (xr.DataArray(2 * column - 1, dims="trial") for column in draws.T)
    shown = {"shown": _SHOWN}
    y, x = (np.array(FLANKER_SHAPE) - 1) / 2
    return data.flanked_target(
        x + dx,
        y + dy,
        180 * angle,
        **{name: setting[name] for name in ("spacing", "bend", "turn", "bearing")},
        target=xr.DataArray([setting["target"], setting["target"], 0], shown),
        flankers=xr.DataArray([AMPLITUDE, 0, AMPLITUDE], shown),
    )


def path_layout(trials: slice, setting: dict[str, Any]) -> xr.Dataset:
    """Five patches among distractors, and the same patches with the path broken up."""
    return data.contour_path(
        PATH_SHAPE,
        **{name: setting[name] for name in ("spacing", "bend", "jitter")},
        amplitude=AMPLITUDE,
        trials=trials.stop - trials.start,
        seed=trials.start,
    )


def measure(
    report: Report,
    layers: Sequence[sdpc.Layer],
    trials: int,
    tol: float,
    only_reference: bool = False,
    **on: Any,
) -> xr.Dataset:
    """Responses over ``trial``, ``case`` and ``network``, which is intact or lesioned.

    ``tuned`` is the activity of the units that are tuned to the target, for what is ``shown``.
    ``summed`` is a whole ``layer``'s activity, with the ``path`` present and absent.
    """
    colours, fits = layers[0].atoms.shape[1], measuring.gabors(layers[0])

    @cache
    def network(shape: tuple[int, int], k: int, lesioned: bool) -> Any:
        condition = "lesion" if lesioned else str(k)
        return measuring.network_for(layers, (colours, *shape), condition, tol, lesion_at=k)

    def settle(layout: xr.Dataset, shape: tuple[int, int], k: int, lesioned: bool) -> xr.DataTree:
        net, _ = network(shape, k, lesioned)
        grey = data.draw_patches(layout, shape, WAVELENGTH, SIGMA)
        # Both effects are small differences, and need the accuracy of k = 0 at every k.
        return measuring.settle(net, grey.expand_dims(channel=colours), tol / 10, **on)

    def block(which: slice) -> xr.Dataset:
        def tuned(layout: xr.Dataset, k: int, lesioned: bool) -> xr.DataArray:
            activity = settle(layout, FLANKER_SHAPE, k, lesioned)["layer1"].g
            target = layout.isel(patch=0, shown=0, drop=True)
            return analyses.patch_response(activity, fits, target, stride=layers[0].stride)

        @cache
        def alone(target: float, k: int, lesioned: bool) -> xr.DataArray:
            layout = flanker_layout(which, REFERENCE | {"target": target})
            return tuned(layout.sel(shown=["target"]), k, lesioned)

        def flankers(setting: dict[str, Any], lesioned: bool) -> xr.Dataset:
            layout = flanker_layout(which, setting).drop_sel(shown="target")
            k = setting["k"]
            parts = tuned(layout, k, lesioned), alone(setting["target"], k, lesioned)
            return xr.Dataset({"tuned": xr.concat(parts, "shown")})

        def path(setting: dict[str, Any], lesioned: bool) -> xr.Dataset:
            result = settle(path_layout(which, setting), PATH_SHAPE, setting["k"], lesioned)
            numbers = [1, 2] if setting["k"] and not lesioned else [1]
            sums = [result[f"layer{n}"].g.astype(float).sum(MAP_DIMS) for n in numbers]
            summed = xr.concat(sums, "layer").assign_coords(layer=numbers)
            return xr.Dataset({"summed": summed.reindex(layer=[1, 2])})

        experiments = []
        for respond in (flankers, path):
            settings = {"reference": REFERENCE} if only_reference else cases(respond.__name__)
            found = {}
            for label, setting in settings.items():
                intact = respond(setting, False)
                lesioned = respond(setting, True) if setting["k"] else intact
                found[label] = stack({"intact": intact, "lesioned": lesioned}, "network")
            experiments.append(stack(found, "case").reset_coords(drop=True))
        return xr.merge(experiments, join="outer").drop_vars("trial", errors="ignore")

    path = checkpoint_path(
        report, "contours-{}.nc", *parameters(layers), trials, tol, only_reference
    )
    return accumulate(
        path, trials, BLOCK_SIZE, block, partial(measuring.join, dim="trial"), "trial"
    )


def effects(responses: xr.Dataset) -> xr.Dataset:
    """The resampled facilitation and d', along ``experiment``. Each trial is a block.

    The observer of a path picks the image with more activity in layer 1, and knows no more. In the
    experiment ``"layer 2"`` it reads that layer instead.
    """
    responses = responses.rename(trial="block")
    together, target, flankers = (responses.tuned.sel(shown=s, drop=True) for s in _SHOWN)
    present, absent = (responses.summed.sel(path=p, drop=True) for p in ("present", "absent"))
    d_prime = jackknife.d_prime(present - absent)
    experiments = {
        "flankers": jackknife.mean(
            analyses.facilitation(together, target.where(target > 0), flankers)
        ),
        "path": d_prime.sel(layer=1, drop=True),
        "layer 2": d_prime.sel(layer=2, drop=True),
    }
    return stack(experiments, "experiment")


def added(resampled: xr.Dataset) -> xr.Dataset:
    """What layer 2's prediction adds: the intact network less the lesioned one."""
    return resampled.sel(network="intact", drop=True) - resampled.sel(network="lesioned", drop=True)


def claims(resampled: xr.Dataset) -> list[Claim]:
    """That feedback integrates contours as cortex and observers do, with the lesion as control."""
    found = []

    def claim(id: str, experiment: str, text: str, effect: xr.Dataset) -> None:
        least = SMALLEST.get(experiment, SMALLEST["path"])
        interval = jackknife.interval(effect.sel(experiment=experiment))
        text += f": the 95% interval lies above {least}."
        found.append(
            Claim(f"contour-{id}", text, None, jackknife.bounds(interval), interval.low > least)
        )

    def at(effect: xr.Dataset, label: str = "reference") -> xr.Dataset:
        return effect.sel(case=label, drop=True)

    intact, gain = resampled.sel(network="intact", drop=True), added(resampled)
    claim("flankers", "flankers", "Co-linear flankers facilitate a faint target", at(intact))
    claim("path", "path", "Layer 1's summed activity detects a straight path (d')", at(intact))
    claim("path-layer2", "layer 2", "Layer 2's summed activity detects it (d')", at(intact))
    for experiment, what, misaligned, how in (
        ("flankers", "facilitation", "turn 90", "orthogonal flankers"),
        ("path", "the path's d'", "jitter 30", "a jitter of 30°"),
    ):
        text = f"Feedback raises {what}, from k = 0 to k = 1"
        claim(f"{experiment}-feedback", experiment, text, at(intact) - at(intact, "k 0"))
        adds = f"Layer 2's prediction adds to {what}, beyond the lesioned network"
        claim(f"{experiment}-lesion", experiment, adds, at(gain))
        more = f"The prediction adds more to {what}"
        text = f"{more} at k = 4 than at k = 1"
        claim(f"{experiment}-k", experiment, text, at(gain, "k 4") - at(gain))
        for id, label, other in (
            ("bend", "bend 60", "a bend of 60°"),
            ("spacing", "spacing 12", "a spacing of 12 px"),
            ("aligned", misaligned, how),
        ):
            text = f"{more} for a straight line at 8 px than for {other}"
            claim(f"{experiment}-{id}", experiment, text, at(gain) - at(gain, label))
    text = "Parallel flankers beside the target suppress it (minus the facilitation)"
    claim("flankers-beside", "flankers", text, -at(intact, "bearing 90"))
    # Stated after the others were measured, in case their target was too far above threshold.
    text = "For a target of amplitude 0.3, near threshold, the prediction adds to facilitation"
    claim("flankers-threshold", "flankers", text, at(gain, "target 0.3"))
    return found
