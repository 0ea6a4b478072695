"""The study's simulations: interaction maps and denoising, at each feedback strength.

`on` holds the backend and the device.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import xarray as xr

import ratesim as rs
from ratesim import analyses
from ratesim.analyses.labelled import stack
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc.resuming import accumulate, checkpoint_path
from ratesim.data import has_black_bars, preprocess
from ratesim.models import sdpc

STRENGTHS = (0, 1, 2, 3, 4)
DEVIATIONS = (0, 1, 2, 3, 4, 5)
PATHWAYS = {"feedforward": "error1_to_layer1", "feedback": "layer2_to_layer1"}
MAP_VARIABLES = ["modulation", "shuffled", "images", "shuffled_images"]
_BATCH_SIZE = 16
_NOISY_BATCH_SIZE = 4  # each at every deviation
_FITS: WeakKeyDictionary[sdpc.Layer, xr.Dataset] = WeakKeyDictionary()


def measure_maps(
    report: Report,
    layers: Sequence[sdpc.Layer],
    raw: np.ndarray,
    orientations: xr.DataArray,
    tol: float,
    rechecked: int,
    **on: Any,
) -> xr.Dataset:
    """Interaction maps for each ``condition``: a feedback strength, or ``"lesion"``.

    The maps have a dimension ``subset``: ``"clear"`` and ``"barred"`` split the images by their
    black bars, and ``"loose"`` and ``"tight"`` are the first `rechecked` images at `tol` and at a
    tenth of it. Along ``image`` lie the iterations taken, and the use of each atom and the input
    to each zone at k = 1.
    """

    def measure(which: slice) -> xr.Dataset:
        images, barred = preprocess(raw[which]), has_black_bars(raw[which])
        again = np.arange(which.start, which.stop) < rechecked
        conditions, at_one = {}, xr.Dataset()
        for condition, net, reached, result in _conditions(layers, images, tol, **on):
            activity = result["layer1"].g.values
            subsets = {"clear": activity[~barred], "barred": activity[barred]}
            subsets["loose"] = subsets["tight"] = activity[again]
            if again.any():
                start = result.isel(trial=np.flatnonzero(again))
                subsets["tight"] = settle(net, images[again], reached / 10, start, **on)[
                    "layer1"
                ].g.values
            # A blank image adds nothing to a map, and stands in for an empty subset.
            maps = {
                name: analyses.interaction_maps(
                    some if len(some) else 0 * activity[:1], orientations, seed=which.start
                )
                for name, some in subsets.items()
            }
            conditions[condition] = stack(maps, "subset").astype(np.float32)
            conditions[condition]["steps"] = ("image", result["steps"].values)
            if condition == "1":
                at_one = _use_and_input(result, orientations)
        return stack(conditions, "condition").assign(at_one).assign(barred=("image", barred))

    def merge(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
        pair = first, second
        maps = analyses.merge_maps(part[MAP_VARIABLES] for part in pair)
        return maps.assign(join(first.drop_vars(MAP_VARIABLES), second.drop_vars(MAP_VARIABLES)))

    atoms = [layer.atoms for layer in layers]
    # The first release also rechecked 8 images by default. Its checkpoint holds all that is needed.
    formerly = (*atoms, raw, tol, rechecked or min(8, len(raw)))
    path = checkpoint_path(report, "maps-{}.nc", *atoms, raw, tol, rechecked, formerly=formerly)
    return accumulate(path, len(raw), _BATCH_SIZE, measure, merge)


def measure_denoising(
    report: Report, name: str, layers: Sequence[sdpc.Layer], raw: np.ndarray, tol: float, **on: Any
) -> xr.Dataset:
    """The SSIM of each noisy image and of each layer's image of it, and the first as an example."""

    def measure(which: slice) -> xr.Dataset:
        clean = preprocess(raw[which])
        noisy = analyses.add_noise(clean, DEVIATIONS, seed=which.start)
        shape = clean.shape[1:]
        result = settle(sdpc.network(layers[:1], shape), noisy, tol, **on)
        pictures, steps = [], []
        for k in STRENGTHS:
            net = sdpc.network(layers, shape, feedback=k)
            result = settle(net, noisy, tol, result, **on)
            if k == 1:
                lesioned, _ = network_for(layers, shape, "lesion", tol)
                alone = layer_images(layers[:1], settle(lesioned, noisy, tol, **on), shape, **on)
            pictures.append(layer_images(layers, result, shape, **on))
            steps.append(result.dataset["steps"])
        restored = xr.concat(pictures, "k").assign_coords(k=list(STRENGTHS))
        scores = {
            "ssim": analyses.ssim(clean, restored),
            "lesion_ssim": analyses.ssim(clean, alone.sel(layer=1, drop=True)),
            "noisy_ssim": analyses.ssim(clean, noisy),
            "steps": xr.concat(steps, "k"),
        }
        examples = {"restored": restored, "noisy": noisy}
        part = xr.Dataset(scores | {n: e.isel(trial=0, drop=True) for n, e in examples.items()})
        return part.drop_vars("trial", errors="ignore").rename(trial="image")

    atoms = [layer.atoms for layer in layers]
    path = checkpoint_path(report, f"denoising-{name}-{{}}.nc", *atoms, raw, tol)
    return accumulate(path, len(raw), _NOISY_BATCH_SIZE, measure, join)


def layer_images(
    layers: Sequence[sdpc.Layer], result: xr.DataTree, shape: Sequence[int], **on: Any
) -> xr.DataArray:
    """The image of each layer's activity, along ``layer``."""
    numbers = list(range(1, len(layers) + 1))
    activities = (result[f"layer{n}"].g.reset_coords(drop=True) for n in numbers)
    images = [sdpc.reconstruct(layers[:n], g, shape, **on) for n, g in enumerate(activities, 1)]
    return xr.concat(images, "layer").assign_coords(layer=numbers)


def gabors(layer: sdpc.Layer) -> xr.Dataset:
    """The fits of a layer's atoms, which take a second, and which many sections need."""
    if layer not in _FITS:
        _FITS[layer] = analyses.fit_gabors(layer.atoms)
    return _FITS[layer]


def network_for(
    layers: Sequence[sdpc.Layer],
    shape: Sequence[int],
    condition: str,
    tol: float,
    lesion_at: float = 1,
) -> tuple[rs.Network, float]:
    """The cheapest network with layer 1's activity in a condition, and the tolerance for it.

    A condition is a feedback strength, or ``"lesion"``, which is at k = `lesion_at`.
    """
    if condition == "0":
        # Without feedback, layer 1 has no need of layer 2. It also lacks the cost k/2 |g|^2, so its
        # optimum is flat, and the same accuracy takes a smaller residual.
        return sdpc.network(layers[:1], shape), tol / 10
    if condition == "lesion":
        # Once it is cut off, any layer 2 does, so this one has a single atom, which stays silent.
        small = sdpc.Layer.random((1, len(layers[0].atoms), 1, 1), sparseness=1e6)
        net = sdpc.network([layers[0], small], shape, feedback=lesion_at)
        return net.lesion(PATHWAYS["feedback"]), tol
    return sdpc.network(layers, shape, feedback=float(condition)), tol


def _conditions(
    layers: Sequence[sdpc.Layer], images: np.ndarray, tol: float, **on: Any
) -> Iterator[tuple[str, rs.Network, float, xr.DataTree]]:
    net, smaller = network_for(layers, images.shape[1:], "0", tol)
    result = settle(net, images, smaller, **on)
    yield "0", net, smaller, result
    for k in STRENGTHS[1:]:
        net = sdpc.network(layers, images.shape[1:], feedback=k)
        result = settle(net, images, tol, result, record=PATHWAYS.values() if k == 1 else (), **on)
        yield str(k), net, tol, result
        if k == 1:
            lesioned, _ = network_for(layers, images.shape[1:], "lesion", tol)
            yield "lesion", lesioned, tol, settle(lesioned, images, tol, **on)


def settle(
    net: rs.Network,
    images: np.ndarray | xr.DataArray,
    tol: float,
    start: xr.DataTree | None = None,
    record: Iterable[str] = (),
    **on: Any,
) -> xr.DataTree:
    """`sdpc.infer`, without a progress bar."""
    return sdpc.infer(net, images, tol=tol, start=start, record=list(record), progress=False, **on)


def _use_and_input(result: xr.DataTree, orientations: xr.DataArray) -> xr.Dataset:
    activity = result["layer1"].g

    def by_zone(values: xr.DataArray) -> xr.DataArray:
        return analyses.zone_means(analyses.around_peaks(values, activity, orientations))

    split = {
        pathway: xr.Dataset(
            {sign: by_zone(result.children[name].dataset[sign]) for sign in ("exc", "inh")}
        )
        for pathway, name in PATHWAYS.items()
    }
    use = {
        f"use{n}": (("image", f"atom{n}"), (result[f"layer{n}"].g > 0).mean(("y", "x")).values)
        for n in (1, 2)
    }
    return stack(split, "pathway").assign(use)


def join(first: xr.Dataset, second: xr.Dataset, dim: str = "image") -> xr.Dataset:
    """Along `dim`. What has no such dimension is taken from the first."""
    return xr.concat([first, second], dim, data_vars="minimal", coords="minimal", compat="override")
