"""From the authors' protocol to ours, one change at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from ratesim import analyses, data
from ratesim.analyses.labelled import stack
from ratesim.analyses.studies.claims import Claim
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import authors, blocks, measuring
from ratesim.analyses.studies.sdpc.findings import PUBLISHED, SIGNIFICANT
from ratesim.analyses.studies.sdpc.jackknife import bounds, interval
from ratesim.analyses.studies.sdpc.resuming import accumulate, checkpoint_path, parameters
from ratesim.models import sdpc

# Each rung keeps the changes of those above it.
RUNGS = {
    "authors": "the authors' protocol",
    "rectified": "g in place of z",
    "atoms": "our choice of atoms",
    "chance": "our chance level",
    "images": "fewer images",
    "sparseness": "sparseness 0.4, as in training",
    "settled-1": "converged at k = 1",
    "settled-0": "converged at k = 0 too",
    "preprocessing": "our preprocessing",
    "dictionaries": "our dictionaries",
}
SIDE = "side-zone activity"
CIRCULAR = ["end-zone co-circularity", "side-zone co-circularity"]


def climb(
    report: Report,
    theirs: Sequence[sdpc.Layer],
    ours: Sequence[sdpc.Layer],
    raw: np.ndarray,
    fewer: int,
    tol: float,
    **on: Any,
) -> dict[str, xr.Dataset]:
    """Each rung's field vectors at k = 0 and 1, for each batch of the authors' size.

    The first rungs take all of `raw`, and the others its first `fewer` images.
    """
    few, size = raw[:fewer], authors.BATCH_SIZE

    def settled(layers: Sequence[sdpc.Layer], preprocess: Any) -> xr.Dataset:
        parts = {
            k: blocks.settled_vectors(report, layers, few, preprocess, k, tol, size, **on)
            for k in "01"
        }
        return stack(parts, "condition")

    def read(stopped: xr.Dataset, reading: str) -> xr.Dataset:
        return stopped.sel(reading=reading, drop=True).dropna(
            "centre", how="all", subset=["single"]
        )

    as_tested = [replace(theirs[0], sparseness=authors.TEST_SPARSENESS), theirs[1]]
    stopped = _stopped(report, as_tested, raw, **on)
    rungs = {name: read(stopped, name) for name in ("authors", "rectified", "atoms")}
    rungs["chance"] = rungs["atoms"]
    rungs["images"] = rungs["atoms"].isel(block=slice(fewer // size))
    rungs["sparseness"] = read(_stopped(report, theirs, few, **on), "atoms")
    both = settled(theirs, authors.preprocess).drop_vars("active")
    rungs["settled-1"] = both.where(both.condition == "1", rungs["sparseness"])
    rungs["settled-0"] = both
    rungs["preprocessing"] = settled(theirs, data.preprocess)
    rungs["dictionaries"] = settled(ours, data.preprocess)
    return rungs


def _stopped(
    report: Report, layers: Sequence[sdpc.Layer], raw: np.ndarray, **on: Any
) -> xr.Dataset:
    """Field vectors under their stopping rule, for each ``reading`` of the activity."""
    gabors = measuring.gabors(layers[0])
    by_eye = np.setdiff1d(gabors.channel, authors.LEFT_OUT)
    by_fit = gabors.channel.values[gabors.oriented.values]
    shape, size = raw.shape[1:], authors.BATCH_SIZE
    model = parameters(layers)

    # At k = 0 layer 1 ignores layer 2, which only tells it when to stop, at four times the cost.
    # So the first batch sets the number of iterations for all.
    def count(which: slice) -> xr.Dataset:
        net = authors.network(layers, shape, 0)
        return xr.Dataset({"steps": authors.infer(net, authors.preprocess(raw[which]), **on)[2]})

    path = checkpoint_path(report, "iterations-{}.nc", *model, raw[:size])
    without_feedback = int(accumulate(path, size, size, count, blocks.join_blocks).steps)
    runs = {
        "0": (authors.network(layers[:1], shape, 0), without_feedback),
        "1": (authors.network(layers, shape, 1), None),
    }

    def measure(which: slice) -> xr.Dataset:
        images, conditions = authors.preprocess(raw[which]), {}
        for k, (net, fixed) in runs.items():
            z, g, steps = authors.infer(net, images, fixed, **on)
            of_z, of_g = (
                analyses.interaction_maps(a, gabors.orientation, seed=which.start, signed=a is z)
                for a in (z, g)
            )
            chosen = {
                "authors": (of_z, by_eye),
                "rectified": (of_g, by_eye),
                "atoms": (of_g, by_fit),
            }
            readings = {
                name: analyses.field_vectors(maps.sel(channel=kept)).where(maps.centre.isin(kept))
                for name, (maps, kept) in chosen.items()
            }
            conditions[k] = stack(readings, "reading").assign(steps=steps)
        return blocks.as_block(stack(conditions, "condition"))

    path = checkpoint_path(report, "stopped-{}.nc", *model, raw)
    return accumulate(path, len(raw), size, measure, blocks.join_blocks)


def _their_chance(vectors: xr.Dataset) -> xr.Dataset:
    """They shuffle the positions of each finished map, and average these over the centres."""
    maps = vectors.doubled.transpose(..., "centre", "dy", "dx")
    flat = maps.values.reshape(*maps.shape[:-2], -1)
    places = np.broadcast_to(np.arange(flat.shape[-1]), flat.shape[-2:])
    order = np.random.default_rng(0).permuted(places, axis=1)
    shuffled = maps.copy(data=flat[..., np.arange(len(order))[:, None], order].reshape(maps.shape))
    return vectors.assign(shuffled=shuffled.mean("centre").broadcast_like(maps))


def summarize(rungs: dict[str, xr.Dataset]) -> xr.Dataset:
    """Over ``rung`` and ``measure``: the ratio of k = 1 to k = 0, and what the rung changed.

    Along ``part``, ``"level"`` is the ratio and ``"change"`` its difference from the rung before.
    ``stopping`` is the change of both convergence rungs together, and ``p`` the test over atoms.
    """
    names, ratios, rows = list(RUNGS), {}, {}
    for number, name in enumerate(names):
        vectors = rungs[name]
        chance = [_their_chance] if number < names.index("chance") else []
        ratios[name] = blocks.resampled_ratios(vectors, *chance).sel(condition="1", drop=True)
        change = _change(ratios[names[max(number - 1, 0)]], ratios[name])
        rows[name] = stack({"level": interval(ratios[name]), "change": change}, "part").assign(
            p=ratios[name].p,
            images=vectors.sizes["block"] * authors.BATCH_SIZE,
            atoms=vectors.sizes["centre"],
            steps=vectors.steps.median("block"),
        )
    stopping = _change(ratios["sparseness"], ratios["settled-0"])
    return stack(rows, "rung").assign(stopping=stopping.to_dataarray("bound"))


def _change(before: xr.Dataset, after: xr.Dataset) -> xr.Dataset:
    # Leaving out a block that a rung has not used does not change that rung.
    without = after.without.reindex(block=before.block).fillna(after.estimate)
    return interval(xr.Dataset({"estimate": after.estimate, "without": without}) - before)


def claims(ladder: xr.Dataset) -> list[Claim]:
    """Whether their protocol gives their figures, and which change takes them away."""
    level, change = (ladder.sel(part=part) for part in ("level", "change"))
    theirs = level.sel(rung="authors")
    side, converged = theirs.sel(measure=SIDE), level.sel(rung="settled-0", measure=SIDE)
    checked = ["end-zone activity", "centre activity"]
    published = [PUBLISHED[measure][0] for measure in checked]
    replica = theirs.estimate.sel(measure=checked)
    stopping = ladder.stopping.sel(measure=SIDE).to_dataset("bound")
    circular = theirs.sel(measure=CIRCULAR)
    by_dictionaries = change.sel(rung="dictionaries", measure=CIRCULAR[0])
    protocol = "Under the authors' protocol"
    return [
        Claim(
            "ladder-replica",
            f"{protocol}, the end-zone and the centre come within 0.05 of their published ratios.",
            published,
            replica,
            (abs(replica - published) <= 0.05).all(),
        ),
        Claim(
            "ladder-side-zone",
            f"{protocol}, feedback lowers side-zone activity, with p < {SIGNIFICANT} over atoms "
            "and an interval over images below 1.",
            PUBLISHED[SIDE][0],
            bounds(side),
            side.p < SIGNIFICANT and side.high < 1,
            f"p = {float(side.p):.2g}.",
        ),
        Claim(
            "ladder-side-zone-size",
            f"{protocol}, the side-zone's interval comes within 0.01 of the published ratio.",
            PUBLISHED[SIDE][0],
            bounds(side),
            side.low - 0.01 <= PUBLISHED[SIDE][0] <= side.high + 0.01,
        ),
        Claim(
            "ladder-side-zone-converged",
            "With the authors' dictionaries and preprocessing, and inference run to convergence, "
            "the side-zone's interval is below 1.",
            None,
            bounds(converged),
            converged.high < 1,
        ),
        Claim(
            "ladder-side-zone-stopping",
            "Running to convergence, in place of the authors' stopping rule, raises the "
            "side-zone's ratio: the interval of the change is above 0.01.",
            None,
            bounds(stopping),
            stopping.low > 0.01,
        ),
        Claim(
            "ladder-cocircularity",
            f"{protocol}, feedback changes co-circularity in neither zone (p >= {SIGNIFICANT}).",
            "about 1, not significant",
            dict(zip(("end", "side"), circular.estimate.values, strict=True)),
            (circular.p >= SIGNIFICANT).all(),
            "p = {:.2g} in the end-zone, and {:.2g} in the side-zone.".format(*circular.p.values),
        ),
        Claim(
            "ladder-cocircularity-dictionaries",
            "Our dictionaries, in place of theirs, raise the ratio of end-zone co-circularity: "
            "the interval of the change is above 0.",
            None,
            bounds(by_dictionaries),
            by_dictionaries.low > 0,
        ),
    ]
