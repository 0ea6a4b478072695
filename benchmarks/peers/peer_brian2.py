"""Brian 2 in C++ standalone mode, timed by its own clock around the step loop."""

import brian2 as b2
import numpy as np
import scipy.sparse as sp
from harness import main
from protocol import Unsupported
from workloads import CACHE, DT, ETA, TAU, as_one_network


def build(w, args):
    if w.name == "delay":
        raise Unsupported("delays apply to spike events only, not to summed variables")
    if w.name == "sweep":
        w = as_one_network(w)
    folder = str(CACHE / f"brian2_{w.name}_{args.dtype}_{args.config}_{args.threads}")
    b2.prefs.core.default_float_dtype = w.dtype.type
    b2.set_device("cpp_standalone", build_on_run=False)
    b2.prefs.devices.cpp_standalone.openmp_threads = args.threads if args.threads > 1 else 0
    b2.defaultclock.dt = DT * b2.ms
    constants = {"tau": TAU * b2.ms, "eta": ETA / b2.ms}

    def connect(pre, post, W, model, name, **kwargs):
        # Synapses are ordered by source (Brian's usual order) unless the config says 'bypost'.
        W = (sp.csr_matrix if args.config.endswith("bypost") else sp.csc_matrix)(W).tocoo()
        syn = b2.Synapses(pre, post, model, name=name, **kwargs)
        syn.connect(i=W.col, j=W.row)
        syn.w = W.data
        return syn

    if w.name == "ei":
        eqs = "dr/dt = (clip(exc + inh + I, 0, inf) - r) / tau : 1\nI : 1\nexc : 1\ninh : 1"
    else:
        eqs = "dr/dt = (tanh(u + I) - r) / tau : 1\nI : 1\nu : 1"
    pop = b2.NeuronGroup(w.n, eqs, method="euler", name="pop")
    pop.r, pop.I = w.r0, w.I
    net = b2.Network(pop)
    fixed = "w : 1 (constant)\n{}_post = w * r_pre : 1 (summed)".format
    if w.name == "ei":
        net.add(
            connect(pop, pop, np.maximum(w.W, 0), fixed("exc"), "syn_e"),
            connect(pop, pop, np.minimum(w.W, 0), fixed("inh"), "syn_i"),
            b2.StateMonitor(pop, ["exc", "inh"], True, when="end", name="mon"),
        )
    elif w.name == "oja":
        src = b2.NeuronGroup(
            w.n, "dr/dt = (tanh(I) - r) / tau : 1\nI : 1", method="euler", name="src"
        )
        src.r, src.I = w.x0, w.Ix
        rule = (
            "dw/dt = eta * r_post * (r_pre - r_post * w) : 1 (clock-driven)\n"
            "u_post = w * r_pre : 1 (summed)"
        )
        net.add(src, connect(src, pop, w.W, rule, "syn", method="euler", order=1))
    else:
        net.add(connect(pop, pop, w.W, fixed("u"), "syn"))
    if w.name == "small":
        net.add(b2.StateMonitor(pop, "r", True, when="end", name="mon"))

    net.run(args.steps * b2.defaultclock.dt, namespace=constants)
    b2.device.build(directory=folder, run=False, with_output=False)

    def run(steps):
        b2.device.run(directory=folder, with_output=False)
        out = {"r": np.array(pop.r[:]), "loop_s": b2.device._last_run_time}
        if w.name == "ei":
            out.update(exc=net["mon"].exc[:, -1], inh=net["mon"].inh[:, -1])
        if w.name == "oja":
            out["W"] = sp.coo_matrix(
                (net["syn"].w[:], (net["syn"].j[:], net["syn"].i[:]))
            ).toarray()
        return out

    return run


if __name__ == "__main__":
    main(build)
