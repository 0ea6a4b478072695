"""From images to activity, and from activity back to images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

import ratesim as rs
from ratesim.models.sdpc.circuit import gain_map
from ratesim.models.sdpc.layers import Layer, map_shapes

MAP_DIMS = ("channel", "y", "x")


def infer(
    net: rs.Network,
    images: ArrayLike,
    *,
    tol: float = 0.01,
    max_steps: int | None = None,
    start: xr.DataTree | None = None,
    inputs: Mapping[str, Any] | None = None,
    dtype: str = "float32",
    **options: Any,
) -> xr.DataTree:
    """Settle an SDPC network on each image, until no unit is further than `tol` from optimal.

    Parameters
    ----------
    net
        From `network`, possibly lesioned.
    images
        Preprocessed, as (trial, channel, y, x). A DataArray may have other batch dimensions.
    tol
        The largest gradient that may remain on any unit, in the units of `sparseness`.
    max_steps
        By default 5,000 iterations of FISTA, or 500,000 steps of the rate network.
    start
        An earlier result with the same dynamics, whose activity is the starting point. It may
        come from other parameter values, or from fewer layers.
    inputs
        Further inputs, such as a sweep of ``"layer1.k"``.
    dtype, **options
        Passed to `Network.settle`.

    Returns
    -------
    What `Network.settle` returns: ``result["layer1"].g`` is the first layer's activity.
    """
    names = [name for name in net.populations if name.startswith("layer")]
    given = {"error1.target": _labelled(images), **(inputs or {})}
    fista = "g_next" in net[names[0]].equations
    state = "g_next" if fista else "u"
    for name in names:
        if start is not None and name in start.children:
            if state not in start[name]:
                raise rs.RatesimError("`start` must come from a network with the same dynamics.")
            given[f"{name}.{state}"] = start[name][state]
    return net.settle(
        inputs=given,
        tol=tol,
        max_steps=(5_000 if fista else 500_000) if max_steps is None else max_steps,
        residual=[f"{name}.residual" for name in names],
        dtype=dtype,
        **options,
    )


def reconstruct(
    layers: Sequence[Layer],
    activity: ArrayLike,
    image_shape: Sequence[int],
    *,
    backend: str = "numba",
    device: Any = None,
) -> xr.DataArray:
    """The image that a layer's activity stands for: its synthesis through the dictionaries below.

    Parameters
    ----------
    layers
        From the bottom up to the layer in question: ``layers[:1]`` for layer 1.
    activity
        That layer's ``g``, with any batch dimensions.
    image_shape
        (channel, y, x).
    """
    shapes = map_shapes(layers, image_shape)
    maps = _labelled(activity)
    if tuple(maps.sizes[dim] for dim in MAP_DIMS) != shapes[-1]:
        raise rs.RatesimError(
            f"Layer {len(layers)} has the shape {shapes[-1]}, but the activity has "
            f"{dict(maps.sizes)}. Pass the layers up to the one that it comes from."
        )
    gains = [1.0, *map(gain_map, layers[:-1], shapes[1:]), 1.0]
    equations = "g = drive / gain \n drive : 1 \n unused : 1"
    levels = [
        rs.Population(shape, equations, name=f"level{n}", params={"gain": gain})
        for n, (shape, gain) in enumerate(zip(shapes, gains, strict=True))
    ]
    synapses = []
    for layer, lower, upper in zip(layers, levels, levels[1:], strict=False):
        dictionary = rs.connect.conv2d(layer.atoms, stride=layer.stride)
        up = rs.Synapses(lower, upper, "unused_post = w * g_pre : 1 (summed)", w=dictionary)
        synapses += [up, rs.Synapses(upper, lower, "drive_post = w * g_pre : 1 (summed)", w=up.T)]
    rec = rs.Network(*levels, *synapses, dt=1).run(
        1,
        inputs={f"level{len(layers)}.drive": maps},
        record=[],
        backend=backend,
        device=device,
        dtype="float32" if maps.dtype == np.float32 else "float64",
        progress=False,
    )
    return rec["final/level0"].g.rename("image")


def receptive_fields(
    layers: Sequence[Layer], *, backend: str = "numba", device: Any = None
) -> xr.DataArray:
    """The image of each single unit of the last of `layers`, as (atom, channel, y, x)."""
    size = np.ones(2, dtype=int)
    for layer in reversed(layers):
        size = (size - 1) * layer.stride + layer.atoms.shape[2:]
    count = len(layers[-1].atoms)
    single_units = xr.DataArray(
        np.eye(count)[:, :, None, None], dims=("atom", *MAP_DIMS), coords={"atom": range(count)}
    )
    image_shape = (layers[0].atoms.shape[1], *size.tolist())
    return reconstruct(layers, single_units, image_shape, backend=backend, device=device)


def _labelled(maps: ArrayLike) -> xr.DataArray:
    if isinstance(maps, xr.DataArray) and set(MAP_DIMS) <= set(maps.dims):
        return maps
    array = np.asarray(maps)
    if array.ndim not in (3, 4):
        raise rs.RatesimError(
            f"Expected the axes (trial, channel, y, x), but the shape is {array.shape}."
        )
    return xr.DataArray(array, dims=("trial", *MAP_DIMS)[-array.ndim :])
