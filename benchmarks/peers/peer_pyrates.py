"""PyRates through PopulationTemplate/Connectivity, on its numpy or jax backend.

CircuitTemplate.run() regenerates the model on each call, so for a warm run the vector field is
generated once (get_run_func) and stepped by the Euler loop PyRates uses for that backend.
"""

import copy
import os
import tempfile

import jax
import numpy as np
from harness import main
from protocol import Unsupported
from pyrates import (
    CircuitTemplate,
    Connectivity,
    EdgeTemplate,
    NodeTemplate,
    OperatorTemplate,
    PopulationTemplate,
)
from workloads import DT, ETA, TAU, as_one_network

SETTINGS = 16  # sweep: settings per block-diagonal (densely stored) batch


def population(name, drive, inputs, r0, I, r="r"):
    variables = {r: "output(0.0)", "tau": TAU, "bias": 0.0, **dict.fromkeys(inputs, "input(0.0)")}
    op = OperatorTemplate(
        f"{name}_op", equations=[f"{r}' = ({drive} - {r}) / tau"], variables=variables
    )
    return PopulationTemplate(
        name,
        NodeTemplate(f"{name}_node", operators=[op]),
        len(r0),
        params={f"{name}_op/{r}": r0, f"{name}_op/bias": I},
    )


def delayed_circuit(w):
    """Connectivity takes one delay per matrix, so per-synapse delays need an edge list."""
    op = OperatorTemplate(
        "op",
        equations=["r' = (tanh(u + bias) - r) / tau"],
        variables={"r": "output(0.0)", "u": "input(0.0)", "bias": 0.0, "tau": TAU},
    )
    nodes = {
        f"n{i}": NodeTemplate(f"n{i}", operators={op: {"bias": float(w.I[i])}}) for i in range(w.n)
    }
    edges = [
        (
            f"n{j}/op/r",
            f"n{i}/op/u",
            None,
            {"weight": float(w.W[i, j]), "delay": w.delays[i, j] * DT},
        )
        for i, j in np.ndindex(w.W.shape)
    ]
    return CircuitTemplate("net", nodes=nodes, edges=edges)


def build(w, args):
    if w.name == "sparse":
        raise Unsupported("Connectivity takes dense matrices only (3.2 GB here)")
    if w.name == "delay" and args.config == "jax":
        raise Unsupported("the jax backend has no edge delay buffer")
    if w.name == "ei":
        raise Unsupported("only state variables are recorded")
    batches = 1
    if w.name == "sweep":
        batches, w = len(w.gains) // SETTINGS, as_one_network(w, SETTINGS)
        w.W = w.W.toarray()
    tmp = tempfile.TemporaryDirectory()
    os.chdir(tmp.name)  # PyRates writes its generated module to the working directory
    pops = {"p": population("p", "tanh(u + bias)", ["u"], w.r0, w.I)}
    if w.name == "oja":
        # Were both rates called r, the edge would silently read the post rate for both.
        pops["s"] = population("s", "tanh(bias)", [], w.x0, w.Ix, r="x")
        rule = OperatorTemplate(
            "rule",
            equations=["v' = eta * b * (a - b * v)", "c = v * a"],
            variables={
                "c": "output(0.0)",
                "v": "variable(0.0)",
                "a": "input(0.0)",
                "b": "input(0.0)",
                "eta": ETA,
            },
        )
        link = Connectivity(
            "s/s_op/x",
            "p/p_op/u",
            np.ones_like(w.W),
            edge=EdgeTemplate("oja", operators=[rule]),
            edge_var_map={"a": "source", "b": "p/p_op/r"},
        )
    else:
        link = Connectivity("p/p_op/r", "p/p_op/u", w.W)
    circuit = (
        delayed_circuit(w)
        if w.name == "delay"
        else CircuitTemplate("net", populations=pops, connections=[link])
    )
    field, (_, y0, *params), _, layout = circuit.get_run_func(
        "field", DT, backend=args.config, solver="euler", float_precision=args.dtype, verbose=False
    )
    y0, rates = np.array(y0), slice(*layout.get("p/p_op/r", (0, w.n)))
    if w.name == "oja":  # edge states accept only a scalar initial value, so patch the state vector
        weights = slice(*max(layout.values(), key=lambda span: span[1] - span[0]))
        y0[weights] = w.W.ravel()
    record = w.name == "small"

    def numpy_loop(y, params, steps):
        if w.name == "delay":  # the history buffer is one of the parameters
            params = copy.deepcopy(params)
        y, trace = y.copy(), np.empty((steps if record else 0, y.size), y.dtype)
        for t in range(steps):
            y += DT * field(t, y, *params)
            if record:
                trace[t] = y
        return y, trace

    def jax_loop(y, params, steps):
        return jax.lax.scan(
            lambda y, _: (y + DT * field(0, y, *params), y if record else None), y, length=steps
        )

    loop = jax.jit(jax_loop, static_argnums=2) if args.config == "jax" else numpy_loop

    def run(steps, _keep=tmp):
        y = np.asarray(loop(y0, params, steps)[0])
        assert y.dtype == w.dtype
        return {"r": y[rates], "batches": batches, **({"W": y[weights]} if w.name == "oja" else {})}

    return run


if __name__ == "__main__":
    main(build, learns_from_old_rates=True)
