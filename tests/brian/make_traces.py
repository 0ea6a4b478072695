"""Run each case in Brian 2, and write traces.npz.

Brian gets the very equation text, values and weights that the ratesim network holds; ratesim
simulates nothing here. Brian 2.9 needs an older NumPy, so give it an environment of its own:

    python -m venv brian-env
    brian-env/bin/pip install brian2==2.9.0 "numpy<2.4" -e .
    brian-env/bin/python tests/brian/make_traces.py
"""

from pathlib import Path

import brian2 as b2
import numpy as np
import pint
import scipy.sparse
from cases import CASES, EVERY, INPUTS, STEPS

BASE_UNITS = {
    "[length]": b2.metre, "[mass]": b2.kilogram, "[time]": b2.second, "[current]": b2.amp,
}  # fmt: skip
# Brian lacks these two.
FUNCTIONS = {
    "relu": b2.Function(lambda x: np.maximum(x, 0), arg_units=[None], return_unit=lambda u: u),
    "sigmoid": b2.Function(lambda x: 1 / (1 + np.exp(-x)), arg_units=[1], return_unit=1),
}


def in_brian_units(value):
    if not isinstance(value, pint.Quantity):
        return value
    result = value.to_base_units().magnitude
    for dimension, power in value.dimensionality.items():
        result = result * BASE_UNITS[dimension] ** power
    return result


def namespace(owner):
    values = {name: in_brian_units(value) for name, value in owner.params.items()}
    return FUNCTIONS | {name: value for name, value in values.items() if np.ndim(value) == 0}


def neuron_group(population, method):
    """Brian's namespace holds single numbers, so a per-unit entry of params gets a line."""
    per_unit = {n: in_brian_units(v) for n, v in population.params.items() if np.ndim(v)}
    lines = [f"{n} : {b2.get_unit(b2.get_dimensions(v))!r}" for n, v in per_unit.items()]
    text = "\n".join([population.equations, *lines]).replace("Unit(1)", "1")
    group = b2.NeuronGroup(
        population.size, text, method=method, namespace=namespace(population), order=1
    )
    for name in population.stored.keys() - group.namespace.keys():
        setattr(group, name, in_brian_units(population.get(name)))
    return group


def synapses(projection, groups, method):
    pre, post = (groups[end.name][end.span] for end in (projection.site.pre, projection.site.post))
    declares_w = projection.declared["w"].line != "w : 1"
    text = projection.equations + ("" if declares_w else "\nw : 1")
    # Brian looks here for the names in a definition that the synapses read from their source.
    names = namespace(projection.site.pre.population) | namespace(projection)
    # Order 0 comes before the groups' order 1, so that synapses read the rates before the step.
    made = b2.Synapses(pre, post, text, method=method, namespace=names, order=0)
    w = projection.w
    sparse = scipy.sparse.issparse(w)
    targets, sources = w.nonzero() if sparse else np.indices(w.shape).reshape(2, -1)
    made.connect(i=sources, j=targets)
    made.w = in_brian_units(w[targets, sources])
    for name in projection.stored.keys() - made.namespace.keys():
        setattr(made, name, in_brian_units(projection.get(name)))
    for updater in made.summed_updaters.values():
        updater.when, updater.order = "before_groups", 0
    return made


def traces(net, inputs):
    """Every declared variable and each plastic weight, in SI units, with time first."""
    b2.defaultclock.dt = dt = in_brian_units(net.dt)
    groups = {name: neuron_group(p, net.method) for name, p in net.populations.items()}
    projections = {name: synapses(s, groups, net.method) for name, s in net.synapses.items()}
    for key, values in inputs.items():
        name, variable = key.split(".")
        groups[name].namespace["table"] = b2.TimedArray(values.values, dt=dt)
        groups[name].run_regularly(f"{variable} = table(t, i)")
    wanted = {name: list(net[name].declared) for name in groups}
    wanted |= {name: ["w"] for name in projections if net[name].kind("w") == "state"}
    objects = groups | projections
    # After the sums and before the step, where a ratesim sample is taken.
    monitors = {
        name: b2.StateMonitor(objects[name], variables, True, when="before_groups", order=1)
        for name, variables in wanted.items()
    }
    b2.Network(*objects.values(), *monitors.values()).run(STEPS * dt, namespace={})
    return {
        f"{name}.{variable}": np.asarray(getattr(monitors[name], variable)).T[::EVERY]
        for name, variables in wanted.items()
        for variable in variables
    }


if __name__ == "__main__":
    b2.prefs.codegen.target = "numpy"
    arrays = {
        f"{case}/{key}": values
        for case, build in CASES.items()
        for key, values in traces(build(), INPUTS.get(case, {})).items()
    }
    np.savez_compressed(Path(__file__).with_name("traces.npz"), brian=b2.__version__, **arrays)
