"""What a population receives, by source and by sign."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr

from ratesim import RatesimError, RecordedCell
from ratesim.analyses.labelled import (
    as_names,
    common_unit,
    in_pieces,
    projection_attrs,
    projections,
    split_of,
    stack,
    unit_dims,
    with_units,
)
from ratesim.errors import suggest

External = str | Sequence[str] | Mapping[str, xr.DataArray | float] | None


def drive(
    rec: xr.DataTree, population: str, *, target: str | None = None, external: External = None
) -> xr.Dataset:
    """A population's input, by source and by sign. The sources add up to what the cell receives.

    Parameters
    ----------
    rec
        A recording, or a part of one such as ``rec.sel(time=slice(100, None))``. From a large
        file the result is lazy, and is computed piece by piece.
    target
        Count only what is summed into this variable, such as one gate of an LSTM.
    external
        The external inputs. By default, the terms that the equations add to the synaptic input
        and that no synapse acts on. Otherwise names of recorded variables, or a mapping from
        labels to values, positive where they excite.

    Returns
    -------
    xarray.Dataset
        `exc` (>= 0), `inh` (<= 0) and `net` over `source` and the recording's dimensions.
        Sources are the projections, then the external inputs; the coordinate `external` tells
        which is which. `is_stimulus` marks those that the run's inputs or time drive.
    """
    dims, rec = unit_dims(rec, population), in_pieces(rec)
    cell = RecordedCell(rec, population)
    into = {n: projection_attrs(rec, n)["target"] for n in projections(rec, "post", population)}
    if target is not None and target not in into.values():
        raise RatesimError(
            f"No synapses sum into '{population}.{target}'. {suggest(target, into.values())}"
        )
    targets = cell.targets() if target is None else [target]
    parts = {name: split_of(rec, name, ("exc", "inh")) for name in into if into[name] in targets}
    inputs = cell.inputs(targets, external is None) if targets else None
    if external is None and inputs is None:
        raise RatesimError(
            f"The inputs {targets} of '{population}' are not added up by its equations. Choose "
            "one with target=, or list them side by side with external=[]."
            if targets
            else f"No synapses sum into '{population}', so its inputs cannot be told from its "
            "other parameters. Name them with external=."
        )
    if inputs is not None:
        parts = {n: _scaled(part, inputs.gains[into[n]], inputs.units) for n, part in parts.items()}
    if inputs is not None and external is None:
        outside = {n: v.assign_attrs(units=inputs.units) for n, v in inputs.external.items()}
        stimuli = inputs.stimuli
    else:
        outside, stimuli = _chosen(cell, [] if external is None else external)

    synaptic = len(parts)
    for name, values in outside.items():
        signs = xr.Dataset({"exc": values.clip(min=0), "inh": values.clip(max=0)})
        parts[f"{population}.{name}" if name in parts else name] = with_units(signs, values)
    if not parts:
        raise RatesimError(f"'{population}' has no synaptic or external input.")
    like = common_unit(
        {name: part.exc for name, part in parts.items()},
        f"The inputs of '{population}'",
        "Choose among them with target= and external=.",
    )
    result = stack(_broadcast(parts), "source")
    result["net"] = result.exc + result.inh
    result = result.assign_coords(
        external=("source", np.arange(len(parts)) >= synaptic),
        is_stimulus=("source", [False] * synaptic + [name in stimuli for name in outside]),
    )
    result = result.transpose("source", ..., "time", *dims, missing_dims="ignore")
    result.attrs = {"population": population, "dims": " ".join(dims)}
    return with_units(result, like)


def _scaled(split: xr.Dataset, gain: xr.DataArray | None, units: str) -> xr.Dataset:
    """Where a gain is negative, as a driving force may be, the two parts change places."""
    if gain is not None:
        up, down = gain.clip(min=0), gain.clip(max=0)
        exc, inh = split.exc * up + split.inh * down, split.inh * up + split.exc * down
        split = xr.Dataset({"exc": exc, "inh": inh})
    return with_units(split, xr.DataArray(attrs={"units": units}))


def _chosen(
    cell: RecordedCell, external: str | Sequence[str] | Mapping[str, xr.DataArray | float]
) -> tuple[dict[str, xr.DataArray], list[str]]:
    """The inputs that the user named, positive where they excite, and which are stimuli."""
    if isinstance(external, Mapping):
        return {n: xr.DataArray(v).astype(float) for n, v in external.items()}, list(external)
    found = {}
    for name in as_names(external):
        values, effect = cell.value(name), cell.effect(name)
        if effect is None:
            raise RatesimError(
                f"'{cell.name}.{name}' has no one effect on the cell. Give its signed values, as "
                f"external={{'{name}': values}}."
            )
        found[name] = (effect * values).assign_attrs(values.attrs)
    return found, list(filter(cell.is_stimulus, found))


def _broadcast(parts: dict[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """A constant is cut into the same pieces as the rest, or Dask would fill it in whole."""
    chunks = {dim: sizes for part in parts.values() for dim, sizes in part.chunksizes.items()}
    if not chunks:
        return dict(zip(parts, xr.broadcast(*parts.values()), strict=True))
    zeros = xr.zeros_like(next(part.exc for part in parts.values() if part.chunksizes))
    return {name: part + zeros for name, part in parts.items()}
