"""A network as a netCDF4 tree: equation text and numbers, and nothing that could run."""

import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse
import xarray as xr

from ratesim import connect
from ratesim.description.component import Bounds, Component
from ratesim.description.constraints import weight_signs
from ratesim.description.model import Model
from ratesim.description.population import Population
from ratesim.description.subgroup import Subgroup
from ratesim.description.synapses import Synapses
from ratesim.description.wiring import Convolution, Implicit
from ratesim.errors import RatesimError
from ratesim.storage.netcdf import format_attrs
from ratesim.storage.version import __version__
from ratesim.units import ONE, Unit, parse_unit, split_unit, unit_label, with_unit

_CSR_PARTS = ("data", "indices", "indptr")


def to_tree(model: Model) -> xr.DataTree:
    attrs = format_attrs("network") | {
        "ratesim_version": __version__,
        "objects": json.dumps(list(model.objects)),
        "dt": model.clock.dt,
        "time_units": unit_label(model.clock.unit),
        "method": model.method,
        "seed": model.seed,
    }
    attrs |= {} if model.method_is_named else {"method_is_chosen": 1}
    attrs |= {} if model.noise_seed == model.seed else {"noise_seed": model.noise_seed}
    nodes = {"/": xr.Dataset(attrs=attrs)}
    for name, item in model.objects.items():
        is_population = isinstance(item, Population)
        own = _population_node(item) if isinstance(item, Population) else _synapses_node(item)
        shared = {
            "kind": "population" if is_population else "synapses",
            "equations": item.equations,
        }
        nodes[name] = own.assign(_stored_values(item)).assign_attrs(shared, **_names(item))
        for position, mask in enumerate(model.lesions.get(name, ())):
            nodes[f"{name}/lesion {position}"] = mask.to_dataset(name="lesion mask")
    return xr.DataTree.from_dict(nodes)


def _pack(label: str, value: Any, unit: Unit = ONE) -> dict[str, xr.Variable]:
    """A number, an array or a sparse matrix, with dimensions of its own."""
    attrs: dict[str, Any] = {"units": unit_label(unit)}
    if not scipy.sparse.issparse(value):
        dims = [f"{label} axis {n}" for n in range(np.ndim(value))]
        return {label: xr.Variable(dims, value, attrs)}
    matrix, attrs = scipy.sparse.csr_array(value), attrs | {"matrix_shape": list(value.shape)}
    return {
        f"{label} {part}": xr.Variable(f"{label} {part} axis", getattr(matrix, part), attrs)
        for part in _CSR_PARTS
    }


def _unpack(node: xr.DataTree, label: str) -> Any:
    if label in node.data_vars:
        value, attrs = node.data_vars[label].values, node.data_vars[label].attrs
    elif f"{label} data" in node.data_vars:
        attrs = node.data_vars[f"{label} data"].attrs
        parts = tuple(node.data_vars[f"{label} {part}"].values for part in _CSR_PARTS)
        value = scipy.sparse.csr_array(parts, shape=tuple(attrs["matrix_shape"]))
        value.check_format(full_check=True)  # compiled code trusts these indices
        value.sum_duplicates()
    else:
        return None
    return with_unit(value, parse_unit(attrs["units"]))


def _stored_values(item: Component) -> dict[str, xr.Variable]:
    packed = [
        _pack(f"value({name})", value, item.units[name]) for name, value in item.stored.items()
    ]
    return {label: variable for entry in packed for label, variable in entry.items()}


def _names(item: Component) -> dict[str, str]:
    params = [name for name in item.units if name not in item.declared]
    return {"params": json.dumps(params), "trainable": json.dumps(item.trainable)}


def _population_node(population: Population) -> xr.Dataset:
    labels = population.layout.labels
    attrs = {
        "dims": json.dumps(population.dims),
        "shape": json.dumps(population.shape),
        "labels": json.dumps({name: label.dims[0] for name, label in labels.items()}),
    }
    variables = {
        f"labels({name})": xr.Variable(f"labels({name}) axis", label.values, label.attrs)
        for name, label in labels.items()
    }
    if isinstance(population.sign, str):
        attrs["sign"] = population.sign
    elif population.sign is not None:
        variables |= _pack("sign", population.sign)
    return xr.Dataset(variables, attrs=attrs)


def _synapses_node(synapses: Synapses) -> xr.Dataset:
    site, variables = synapses.site, dict[str, xr.Variable]()
    settings: dict[str, Any] = {
        "pre": [site.pre.name, *(site.pre.slice_ends or ())],
        "post": [site.post.name, *(site.post.slice_ends or ())],
        "effect": synapses.given_effect,
        "bounds": synapses.bounds,
        "normalize": synapses.normalize,
        "weight_units": unit_label(site.unit),
        "transpose_of": synapses.tied_to.name if synapses.tied_to else None,
    }
    for end, group in (("pre", site.pre), ("post", site.post)):
        if group.slice_ends is None:
            variables |= _pack(f"{end} units", group.indices.reshape(group.shape))
    if synapses.tied_to is None:
        variables |= _pack("w", synapses.connection.as_given(), site.unit)
        if isinstance(wiring := synapses.connection.wiring, Convolution):
            settings["conv2d"] = {"stride": wiring.stride, "padding": wiring.padding}
        elif isinstance(wiring, Implicit):
            settings["rule"] = wiring.recipe()
    if pairs := synapses.allowed_pairs:
        variables |= _pack("mask", pairs.matrix(np.ones(pairs.size, np.int8)))
    if synapses.delay is not None:
        delay, unit = split_unit(synapses.delay)
        variables |= _pack("delay", delay, ONE if unit is None else unit)
    return xr.Dataset(variables, attrs={"settings": json.dumps(settings)})


def from_tree(tree: xr.DataTree) -> tuple[list[Population | Synapses], dict[str, Any]]:
    """The objects and the options of the `Network`. All go through the checks of user input."""
    order = json.loads(tree.attrs["objects"])
    nodes = {name: tree.children[name] for name in order}
    settings = {n: json.loads(node.attrs.get("settings", "{}")) for n, node in nodes.items()}
    objects: dict[str, Any] = {}
    for name in sorted(
        order, key=lambda n: (bool(settings[n]), bool(settings[n].get("transpose_of")))
    ):
        node = nodes[name]
        params = {key: _unpack(node, f"value({key})") for key in json.loads(node.attrs["params"])}
        if node.attrs["kind"] == "population":
            objects[name] = _load_population(name, node, params)
        else:
            objects[name] = _load_synapses(name, node, params, settings[name], objects)
            objects[name]._define(excused=frozenset({"w", float(tree.attrs["dt"])}))
        item = objects[name]
        for key in item.declared:
            if (value := _unpack(node, f"value({key})")) is not None:
                item.set(key, value)
        trainable = json.loads(node.attrs["trainable"])
        item._declare_trainable({k: _bounds(b, item.units[k]) for k, b in trainable.items()})
    dt = with_unit(float(tree.attrs["dt"]), parse_unit(tree.attrs["time_units"]))
    method = None if "method_is_chosen" in tree.attrs else tree.attrs["method"]
    options = {"dt": dt, "method": method, "seed": tree.attrs["seed"]}
    return [objects[name] for name in order], options


def restore_dales_law(model: Model, tree: xr.DataTree) -> None:
    """Give the populations their signs.

    Version 0.1.0 misjudged some effects, and held those weights to the wrong sign. They keep to it,
    so that the network does what it did.
    """
    for name, population in model.populations.items():
        node = tree.children[name]
        population._define(
            sign=population._check_sign(node.attrs.get("sign", _unpack(node, "sign")))
        )
    for synapses in (s for s in model.synapses.values() if s.obeys_dale):
        weights, wiring = synapses.connection.weights, synapses.connection.wiring
        kept = [f for f in (1, -1) if (weights * weight_signs(synapses, wiring, f) >= 0).all()]
        with suppress(RatesimError):
            if model.signs().dale_factor(synapses) in (0, *kept):
                continue
        if kept:
            model[synapses.name]._define(saved_polarity=kept[0])
            warnings.warn(
                f"The weights of '{synapses.name}' keep the signs that they were saved with, but "
                f"by the equations they need not do what sign= says of '{synapses.pre.name}'. "
                "Build the network again to have Dale's law hold.",
                stacklevel=3,
            )
    model.signs().check_weights()


def stored_lesions(tree: xr.DataTree) -> list[tuple[str, xr.DataArray]]:
    return [
        (name, node.children[f"lesion {position}"].to_dataset()["lesion mask"])
        for name, node in tree.children.items()
        for position in range(len(node.children))
    ]


def _bounds(bounds: Bounds, unit: Unit) -> list[Any]:
    return [None if np.isinf(bound) else with_unit(bound, unit) for bound in bounds]


def _load_population(name: str, node: xr.DataTree, params: Mapping[str, Any]) -> Population:
    coords = {
        key: xr.Variable(dim, node[f"labels({key})"].values, node[f"labels({key})"].attrs)
        for key, dim in json.loads(node.attrs["labels"]).items()
    }
    return Population(
        json.loads(node.attrs["shape"]),
        node.attrs["equations"],
        name=name,
        params=params,
        dims=json.loads(node.attrs["dims"]),
        coords=coords,
    )


def _load_group(population: Population, ends: list[int], units: Any) -> Subgroup:
    if ends:
        return population[slice(*ends)]
    if units.ndim == len(population.shape):
        return population[units.reshape(len(units), -1)[:, 0] // units[0].size]
    return population[np.ones(population.shape, bool)][units]


def _as_wired(w: Any, settings: Mapping[str, Any], rows: int) -> Any:
    """The saved values in the rule that gives them their meaning, if they are no matrix."""
    plain = ["conv2d", settings["conv2d"]] if "conv2d" in settings else None
    match settings.get("rule", plain):
        case None:
            return w
        case ["conv1d" | "conv2d" as rule, options]:
            return getattr(connect, rule)(w, **options)
        case ["avg_pool2d" | "max_pool2d" as rule, options]:
            return getattr(connect, rule)(weight=w, **options)
        case ["low_rank", _]:
            return connect.low_rank(w[:rows], w[rows:])
    raise RatesimError(
        f"This version does not know the wiring {settings['rule']}. Upgrade ratesim."
    )


def _load_synapses(
    name: str,
    node: xr.DataTree,
    params: Mapping[str, Any],
    settings: Mapping[str, Any],
    objects: Mapping[str, Any],
) -> Synapses:
    pre, post = (
        _load_group(objects[owner], ends, _unpack(node, f"{end} units"))
        for end, (owner, *ends) in (("pre", settings["pre"]), ("post", settings["post"]))
    )
    w = objects[settings["transpose_of"]].T if settings["transpose_of"] else _unpack(node, "w")
    return Synapses(
        pre.population if pre.is_whole else pre,
        post.population if post.is_whole else post,
        node.attrs["equations"],
        w=_as_wired(w, settings, post.size),
        mask=_unpack(node, "mask"),
        name=name,
        params=params,
        delay=_unpack(node, "delay"),
        effect=settings["effect"],
        bounds=tuple(_bounds(settings["bounds"], parse_unit(settings["weight_units"]))),
        normalize=settings["normalize"],
    )
