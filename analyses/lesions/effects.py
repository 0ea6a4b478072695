"""Lesion studies: paired effects beside random controls, dose-response curves and maps."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import stats

from ratesim.analyses.labelled import stack, with_units
from ratesim.analyses.lesions.runner import (
    Cut,
    LesionRunner,
    Measure,
    as_cut,
    per_unit,
    population_of,
)
from ratesim.analyses.statistics import paired_test, require_confidence, satterthwaite, t_margin
from ratesim.errors import RatesimError

if TYPE_CHECKING:
    from ratesim import Network

MEMORY = 500e6


def lesion_study(
    net: Network,
    lesions: Mapping[str, Any],
    measure: Measure,
    duration: Any,
    *,
    controls: int = 20,
    pool: str = "population",
    onset: Any = None,
    confidence: float = 0.95,
    memory: float = MEMORY,
    **run: Any,
) -> xr.Dataset:
    """The effect of each lesion on a measure, beside random lesions of the same size.

    Parameters
    ----------
    lesions
        Maps a label to a lesion: the name of a population or projection, a pair
        ``(population, units)``, or a mapping from several names to their units.
    measure
        Takes the recording of one network and returns a DataArray or a number. Keep `trial` to
        get intervals; other dimensions that it keeps appear in the result.
    controls
        The number of random lesions for each lesion. Each takes as many units from the same
        populations. A lesion of whole populations or projections has none: they are NaN.
    pool
        Draw controls from the whole "population", or only from the units the lesion "spared".
    onset
        The time at which lesions start. By default they hold throughout.
    memory
        Roughly the bytes that one batch of lesions may take.
    **run
        Passed to `Network.run`: `inputs`, `trials`, `record`, `backend`, `start`, ...
        `seed` also fixes the controls.

    Returns
    -------
    xarray.Dataset
        Over `lesion`: the measure, `intact` and `lesioned`; their mean paired difference `effect`,
        with `effect_low`, `effect_high` and `p`; each `control_effect`, and `control_mean` with
        its interval; `excess`, the effect beyond the controls, with its interval; and `p_control`,
        the chance that a random lesion lies as far from the others.
    """
    _check(controls, confidence)
    if pool not in ("population", "spared"):
        raise RatesimError(f"pool must be 'population' or 'spared'; got {pool!r}.")
    if not isinstance(lesions, Mapping) or not lesions:
        raise RatesimError("Give lesions with labels, such as {'first ten': ('E', range(10))}.")
    cuts = {label: as_cut(net, lesion) for label, lesion in lesions.items()}
    pools = {label: _pools(net, label, cut, pool) for label, cut in cuts.items() if controls}

    def with_controls() -> Iterator[Cut]:
        for label, cut in cuts.items():
            yield cut
            rng = _rng(net, run, label)
            for _ in range(controls if pools.get(label) else 0):
                yield cut | {
                    name: rng.choice(units, size, replace=False)
                    for name, (units, size) in pools[label].items()
                }

    runner = LesionRunner(net, measure, duration, onset, memory, run)
    measured = runner.measure_each(with_controls())
    rows = {}
    for label in cuts:
        lesioned = next(measured)
        rows[label] = _effect(lesioned, runner.intact, confidence).assign(lesioned=lesioned)
        if controls:
            random = list(islice(measured, controls)) if pools[label] else []
            random = random or [lesioned * np.nan] * controls
            rows[label].update(_controls(random, lesioned, runner.intact, confidence))
    sizes = [sum(len(u) for u in cut.values() if u is not None) for cut in cuts.values()]
    result = stack(rows, "lesion").assign_coords(count=("lesion", sizes))
    return _finished(result, runner, confidence)


def dose_response(
    net: Network,
    population: str,
    measure: Measure,
    duration: Any,
    *,
    fractions: Sequence[float] = (0.0, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0),
    rank_by: Any = None,
    controls: int = 10,
    onset: Any = None,
    confidence: float = 0.95,
    memory: float = MEMORY,
    **run: Any,
) -> xr.Dataset:
    """The effect of lesioning more and more of a population.

    Each control is one random order of the units, so that a larger dose contains the smaller.
    Other parameters are those of `lesion_study`.

    Parameters
    ----------
    fractions
        The doses, each rounded to a whole number of units.
    rank_by
        A score for each unit; the highest are lesioned first. Without it, only random lesions run.

    Returns
    -------
    xarray.Dataset
        The variables of `lesion_study` over `fraction`, with the number of units as `count`.
        Without `rank_by`, only `intact` and those that begin with `control_`.
    """
    _check(controls, confidence)
    target = population_of(net, population)
    doses = np.asarray(fractions, float)
    if doses.ndim != 1 or not doses.size or not ((doses >= 0) & (doses <= 1)).all():
        raise RatesimError(f"fractions must be a list of numbers from 0 to 1; got {fractions}.")
    rng = _rng(net, run, population)
    orders = [rng.permutation(target.size) for _ in range(controls)]
    if rank_by is not None:
        scores = per_unit(target, rank_by, "rank_by").astype(float)
        if np.isnan(scores).any():
            raise RatesimError("rank_by holds NaN, which has no rank.")
        # Ties are broken at random, since neighbouring units are often alike.
        orders.insert(0, np.lexsort((rng.random(target.size), -scores)))
    if not orders:
        raise RatesimError("There is nothing to lesion: give rank_by, or some controls.")
    counts = np.rint(doses * target.size).astype(int)
    runner = LesionRunner(net, measure, duration, onset, memory, run)
    measured = runner.measure_each({population: order[:n]} for n in counts for order in orders)
    rows = {}
    for index in range(len(counts)):
        row, lesioned = xr.Dataset(), None
        if rank_by is not None:
            lesioned = next(measured)
            row = _effect(lesioned, runner.intact, confidence).assign(lesioned=lesioned)
        if controls:
            row.update(
                _controls(list(islice(measured, controls)), lesioned, runner.intact, confidence)
            )
        rows[str(index)] = row
    result = stack(rows, "fraction").assign_coords(fraction=doses, count=("fraction", counts))
    return _finished(result, runner, confidence).assign_attrs(population=population)


def lesion_map(
    net: Network,
    population: str | None,
    measure: Measure,
    duration: Any,
    *,
    onset: Any = None,
    confidence: float = 0.95,
    memory: float = MEMORY,
    **run: Any,
) -> xr.Dataset:
    """The effect of lesioning each unit of a population alone, or with None, each projection.

    Other parameters are those of `lesion_study`.

    Returns
    -------
    xarray.Dataset
        `intact`, and `effect`, `effect_low`, `effect_high`, `p` and `q` over `projection` or over
        the unit dimensions. `q` is `p` adjusted for the false discovery rate over the map
        (Benjamini and Hochberg). A unit dimension that the measure keeps as well, such as `unit`,
        is called `lesioned_unit` for the lesions.
    """
    require_confidence(confidence)
    cuts: list[Cut]
    if population is None:
        coords: dict[str, Any] = {"projection": list(net.synapses)}
        cuts = [{name: None} for name in net.synapses]
        if not cuts:
            raise RatesimError("The network has no projection to lesion.")
    else:
        target = population_of(net, population)
        coords = {dim: target.coords[dim].values for dim in target.dims}
        cuts = [{population: np.array([unit])} for unit in range(target.size)]
    runner = LesionRunner(net, measure, duration, onset, memory, run)
    if set(coords) & {*runner.intact.dims, *runner.intact.coords}:
        coords = {f"lesioned_{dim}": values for dim, values in coords.items()}
    shape = [len(values) for values in coords.values()]
    measured = runner.measure_each(cuts)
    parts = []
    while batch := list(islice(measured, runner.batch_size)):
        parts.append(_effect(_joined(batch, "cut"), runner.intact, confidence))
    flat = xr.concat(parts, "cut", data_vars="all", coords="minimal", compat="override")
    flat = flat.transpose("cut", ...)
    adjusted = stats.false_discovery_control(flat.p.fillna(1).values, axis=0)
    flat["q"] = flat.p.copy(data=np.reshape(adjusted, flat.p.shape)).where(flat.p.notnull())
    result = xr.Dataset(
        {
            name: ((*coords, *values.dims[1:]), values.data.reshape(*shape, *values.shape[1:]))
            for name, values in flat.data_vars.items()
        },
        coords={**flat.coords, **coords},
    )
    return _finished(result, runner, confidence).assign_attrs(dims=" ".join(coords))


def _check(controls: int, confidence: float) -> None:
    require_confidence(confidence)
    if not isinstance(controls, int | np.integer) or controls < 0 or controls == 1:
        raise RatesimError(f"controls must be 0, or a whole number from 2 up; got {controls!r}.")


def _rng(net: Network, run: dict[str, Any], label: str) -> np.random.Generator:
    """Seeded by the label, so that adding a lesion leaves the others' controls as they were."""
    seed = net.seed if run.get("seed") is None else run["seed"]
    return np.random.default_rng([seed, zlib.crc32(str(label).encode())])


def _pools(net: Network, label: str, cut: Cut, pool: str) -> dict[str, tuple[np.ndarray, int]]:
    """For each partly lesioned population, the units that controls draw from, and how many."""
    found = {}
    for name, units in cut.items():
        if units is None or len(units) == net.populations[name].size:
            continue
        candidates = np.arange(net.populations[name].size)
        if pool == "spared":
            candidates = np.setdiff1d(candidates, units)
        if len(candidates) < len(units):
            raise RatesimError(
                f"Lesion '{label}' takes {len(units)} units of '{name}' and spares only "
                f"{len(candidates)}, too few for a control. Use pool='population'."
            )
        found[name] = (candidates, len(units))
    return found


def _joined(measures: list[xr.DataArray], dim: str) -> xr.DataArray:
    first = measures[0]
    if not any(measure.coords for measure in measures):  # nothing to align, which is slow
        stacked = xr.Variable.concat([measure.variable for measure in measures], dim)
        return xr.DataArray(stacked, name=first.name)
    return xr.concat(measures, dim, coords="minimal", compat="override", join="exact")


def _trial_mean(values: xr.DataArray) -> xr.DataArray:
    return values.mean("trial", skipna=False) if "trial" in values.dims else values


def _effect(lesioned: xr.DataArray, intact: xr.DataArray, confidence: float) -> xr.Dataset:
    """The paired effect. One trial says nothing of the spread, so its interval is NaN."""
    if intact.sizes.get("trial", 1) > 1:
        test = paired_test(lesioned, intact, confidence=confidence)
        effect, low, high, p = test.difference, test.low, test.high, test.p
    else:
        effect = _trial_mean(lesioned - intact)
        low = high = p = effect * np.nan
    return xr.Dataset({"effect": effect, "effect_low": low, "effect_high": high, "p": p})


def _controls(
    measures: list[xr.DataArray],
    lesioned: xr.DataArray | None,
    intact: xr.DataArray,
    confidence: float,
) -> xr.Dataset:
    """The random lesions' effects, and how the chosen lesion differs from them."""
    random = _joined(measures, "control").assign_coords(control=np.arange(len(measures)))
    each = _trial_mean(random - intact)
    mean, margin = _crossed_mean(random - intact, confidence)
    result = xr.Dataset({"control_effect": each, "control_mean": mean})
    result = result.assign(control_low=mean - margin, control_high=mean + margin)
    if lesioned is None:
        return result
    excess, margin = _crossed_mean(lesioned - random, confidence)
    # A rank test: measured from the mean of all, a random lesion is exchangeable with its controls.
    effect = _trial_mean(lesioned - intact)
    centre = (effect + len(measures) * mean) / (len(measures) + 1)
    rounding = 1e-9 * (abs(effect) + abs(_trial_mean(intact)))
    as_far = (abs(each - centre) >= abs(effect - centre) - rounding).sum("control")
    return result.assign(
        excess=excess,
        excess_low=excess - margin,
        excess_high=excess + margin,
        p_control=((as_far + 1) / (len(measures) + 1)).where(excess.notnull()),
    )


def _crossed_mean(values: xr.DataArray, confidence: float) -> tuple[xr.DataArray, xr.DataArray]:
    """The mean over controls and trials, and its margin of error.

    Every control runs on the same trials, so their product is no count of independent samples.
    The variance of the mean is that between controls plus that between trials.
    """
    dims = [dim for dim in ("control", "trial") if dim in values.dims]
    sampled = [dim for dim in dims if values.sizes[dim] > 1]
    variances = [
        values.mean([other for other in dims if other != dim], skipna=False).var(
            dim, ddof=1, skipna=False
        )
        / values.sizes[dim]
        for dim in sampled
    ]
    df = satterthwaite(variances, [values.sizes[dim] - 1 for dim in sampled])
    sem = sum(variances[1:], variances[0]) ** 0.5
    return values.mean(dims, skipna=False), t_margin(sem, df, confidence)


def _finished(result: xr.Dataset, runner: LesionRunner, confidence: float) -> xr.Dataset:
    result = with_units(result.assign(intact=runner.intact), runner.intact)
    for name in {"p", "q", "p_control"} & set(result.data_vars):
        result[name].attrs = {}
    result.attrs = {"confidence": confidence}
    return result
