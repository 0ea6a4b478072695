"""How the first release knew a call again. Its files are compared in these terms, which are frozen.

Those hashes left out units and the names of dimensions. `contradictions` checks what a file shows.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain, combinations, islice
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import xarray as xr

from ratesim.description.component import Component
from ratesim.description.model import AnyModel, Model
from ratesim.equations.expression import names
from ratesim.errors import RatesimError
from ratesim.storage.closures import captured
from ratesim.storage.fingerprints import digest_of, members
from ratesim.storage.networks import to_tree
from ratesim.units import unit_label

SUCCESSOR = "fingerprint"  # a key that only later identities have
_LATER_ATTRS = "stimuli", "noise_dims", "shared_noise", "sends"

# A reduction's hash named the modules of our functions. These have moved since.
_MODULES = {
    "storage.recordings": "running.recording_file",
    "sweeping.compare": "compare",
    **{f"analyses.ei.{name}": f"analyses.{name}" for name in ("roles", "sending")},
    **{f"analyses.ei.{name}": "analyses.ei" for name in ("drives", "measures")},
    **{f"analyses.dynamics.{name}": "analyses.dynamics.flows" for name in ("lyapunov", "plane")},
    **{
        f"analyses.fields.{name}": f"analyses.{name}"
        for name in ("association", "gabor", "interaction", "similarity")
    },
    "analyses.lesions.effects": "analyses.lesions",
    "analyses.ei.plots": "analyses.ei_plots",
    "analyses.fields.plots": "analyses.association_plots",
    "analyses.lesions.plots": "analyses.lesion_plots",
}


def began(attrs: Mapping[Any, Any]) -> bool:
    """Whether the first release began the run, sweep or training that has these attributes."""
    identities = [attrs[label] for label in IDENTITIES if label in attrs]
    return bool(identities) and SUCCESSOR not in json.loads(identities[0])


def as_begun(model: AnyModel, *paths: Path) -> AnyModel:
    """The model, or if the first release began one of these files, the model as it ran then.

    That release had one default method, shared more noise, counted lesioned units in `mean`, and
    judged some effects otherwise.
    """
    attrs = _begun(paths)
    return model if attrs is None else as_released(model, attrs)


def _begun(paths: Iterable[Path]) -> dict[str, Any] | None:
    """The attributes of each object, and of "/", in a file that the first release began."""
    for path in filter(Path.is_file, paths):
        with suppress(RatesimError, OSError), xr.open_datatree(path, engine="netcdf4") as tree:
            if began(tree.attrs):
                parts = json.loads(tree.attrs.get("paths", "[]"))  # those of a sweep's part
                nodes = {n: tree[f"node {k}"] for k, n in enumerate(parts)} or tree.to_dict()
                return {n.split("/")[-1]: nodes[n].attrs for n in nodes} | {"/": tree.attrs}
    return None


def as_released(model: AnyModel, projections: Mapping[Any, Any]) -> AnyModel:
    """`projections` are the attributes that a file shows for each."""
    twin, effects = copy.copy(model), model.signs().effects()
    twin.follows_format1, twin.noise_seed = True, model.seed
    twin.method = model.method if model.method_is_named else "euler"
    twin.fixed_effects = {
        name: int(projections.get(name, {}).get("effect", effect or 1))
        for name, effect in effects.items()
    }
    return twin


def digest(*pieces: Any, dtype: Any = None) -> str:
    """A hash of bare text and numbers."""
    hashed = hashlib.sha256()
    for piece in pieces:
        is_text = isinstance(piece, str)
        hashed.update(piece.encode() if is_text else np.ascontiguousarray(piece, dtype).data)
    return hashed.hexdigest()


def _network(model: Model) -> str:
    pieces: list[Any] = []
    for path, node in to_tree(model).subtree_with_keys:
        attrs = {k: v for k, v in node.attrs.items() if not str(k).endswith("_version")}
        pieces.append(json.dumps([path, attrs], sort_keys=True))
        for name in sorted(node.variables, key=str):
            values = node.variables[name].values
            if values.dtype.kind not in "fiub":
                pieces.append(f"{name} {values.tolist()}")
            elif values.any():
                pieces += [f"{name} {values.shape}", values]
    return digest(*pieces)


def _members(value: Any) -> list[Any] | str:
    if isinstance(value, Model):
        return _network(value)
    if isinstance(value, xr.Variable):
        return [value.to_dict(data="array")]
    found = members(value)
    if isinstance(value, FunctionType) and found[0] is value.__code__:
        return [value.__code__, captured(value)]  # with globals that are named like attributes
    if isinstance(value, FunctionType) and found[0] == "ratesim":
        home = value.__module__.removeprefix("ratesim.")
        found[0] = f"ratesim.{_MODULES.get(home, home)}"
    return found[:4] if isinstance(value, Component) else found


def _training(aspects: Mapping[str, Any]) -> dict[str, Any]:
    return {**aspects, "network": _network(aspects["network"])}


def _run(aspects: Mapping[str, Any]) -> dict[str, Any]:
    signals, (sizes, labels, _) = aspects["inputs"], aspects["batch"]
    pieces = [repr(sizes)]
    for name, dims, data, starts in signals:
        pieces += [repr((name, dims, data.shape)), *data, "" if starts is None else starts]
    inputs = digest(*pieces, repr([label.values.tolist() for label in labels.values()]))
    return {k: v for k, v in _training(aspects).items() if k != "batch"} | {"inputs": inputs}


def _as_described(start: xr.DataTree | None, model: Model) -> xr.DataTree | None:
    """A final state of today with the attributes of then, which a sweep's hash took in."""
    if start is None or "noise_dims" not in start.attrs:
        return start
    start, signs = start.copy(), model.signs()
    for node in start.subtree:
        node.attrs = {k: v for k, v in node.attrs.items() if k not in _LATER_ATTRS}
    for owner, population in model.populations.items():
        lines = (line.expression for line in population.declared.values())
        read = {name for line in lines if line is not None for name in names(line)}
        for variable in start[owner].variables.values():
            if variable.attrs.get("kind") == "parameter":
                name = variable.attrs["variable"]
                effect = signs.effect_of(owner, name) if name in read else 1
                variable.attrs |= {"effect": effect} if effect else {}
    return start


def _sweep(aspects: Mapping[str, Any]) -> dict[str, Any]:
    sizes, labels, trial = aspects["points"]
    listed = [(name, label.dims, label.values.tolist()) for name, label in labels.items()]
    start = _as_described(aspects["start"], aspects["network"][0])
    aspects = {"format": 1, **aspects, "points": (sizes, listed, trial), "start": start}
    return {name: digest_of(value, _members)[:32] for name, value in aspects.items()}


IDENTITIES: dict[str, Callable[[Mapping[str, Any]], dict[str, Any]]] = {
    "sweep": _sweep,  # first, since a reduction may give attributes of any name
    "run": _run,
    "settings": _training,
}


def unended(label: str, aspects: Mapping[str, Any], *paths: Path) -> Collection[str]:
    """The inputs that had no last sample when a file was begun: a sinusoid's return to baseline.

    Arithmetic may have changed them since they were made, so only the file's hash can tell.
    """
    signals = aspects["inputs"]
    timed = [name for name, *_, starts in signals if starts is not None and len(starts) > 1]
    choices = (some for n in range(len(timed), 0, -1) for some in combinations(timed, n))
    if not timed or (attrs := _begun(paths)) is None:
        return ()
    for chosen in chain([()], islice(choices, 256)):
        inputs = [
            (n, dims, np.ascontiguousarray(data[:, :-1]), starts[:-1]) if n in chosen else signal
            for signal in signals
            for n, dims, data, starts in [signal]
        ]
        own = IDENTITIES[label]({**aspects, "inputs": inputs})
        if own["inputs"] == json.loads(attrs["/"].get(label, "{}")).get("inputs"):
            return chosen
    return ()


def advice(changed: Collection[str]) -> str:
    """For a call that seems not to be the one that began a file."""
    if {"network", "inputs", "start"}.isdisjoint(changed):
        return ""
    return (
        " It was begun by ratesim 0.1.0. If the call takes a state or an input from an earlier "
        "run, such as a warm-up, that run may give other numbers now. Give the Network "
        "method='euler', which was then the default, or else finish this file "
        "with 0.1.0. For a new call, choose another path."
    )


def contradictions(
    tree: xr.DataTree, aspects: Mapping[str, Any], lags: Collection[int]
) -> list[str]:
    """Where the units and delays that a file shows are not those of the call."""
    model = aspects["network"][0] if "points" in aspects else aspects["network"]
    labels = [*aspects.get("batch", aspects.get("points", ((), {})))[1].items()]
    labels += [label for item in model.populations.values() for label in item.coords.items()]
    own: set[tuple[str, Any]] = {("delay", lag) for lag in lags}
    own |= {(f"unit of '{name}'", label.attrs.get("units")) for name, label in labels}
    for owner, item in model.objects.items():
        own |= {(f"unit of '{owner}.{name}'", unit_label(u)) for name, u in item.units.items()}
    shown: set[tuple[str, Any]] = set()
    for node in tree.subtree:
        parameters = json.loads(node.attrs["parameters"]) if "network_seed" in node.attrs else {}
        for owner, described in parameters.items():
            shown |= {(f"unit of '{owner}.{name}'", p["units"]) for name, p in described.items()}
        for name, variable in node.variables.items():
            if {"lag", "sender"} <= set(variable.dims):
                shown.add(("delay", variable.sizes["lag"]))
            elif name in node.coords and "units" in variable.attrs:
                shown.add((f"unit of '{name}'", variable.attrs["units"]))
    return sorted({what for what, _ in shown - own} & {what for what, _ in own})
