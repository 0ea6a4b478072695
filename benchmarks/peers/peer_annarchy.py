"""ANNarchy. --config is the storage format; '+simd' turns on its hand-written AVX products."""

import os
import sys
import time

import numpy as np
import scipy.sparse as sp
from harness import main
from workloads import CACHE, DT, ETA, TAU, as_one_network

# ANNarchy's cmake step looks for python on PATH, and it parses sys.argv itself.
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
argv, sys.argv = sys.argv, sys.argv[:1]
import ANNarchy as ann  # noqa: E402
from ANNarchy.generator import Utils  # noqa: E402

sys.argv = argv

# Its AVX-512 products do not compile in this version, so it is shown AVX, whose products do.
_has_instructions = Utils.check_simd_instructions_type
Utils.check_simd_instructions_type = lambda name, *rest: (
    name != "avx512f" and _has_instructions(name, *rest)
)


def build(w, args):
    sys.argv = sys.argv[:1]
    if w.name == "sweep":
        w = as_one_network(w)
    storage, _, simd = args.config.partition("+")
    net = ann.Network(dt=DT, seed=0)
    net.config(num_threads=args.threads, dtype=getattr(ann, args.dtype), suppress_warnings=True)
    if simd:
        net.config(disable_SIMD_SpMV=False)

    def population(drive):
        return net.create(
            w.n,
            ann.Neuron(
                parameters={"tau": TAU, "I": ann.Parameter(0.0, locality="local")},
                equations=[f"tau * dr/dt = {drive} - r"],
            ),
        )

    def connect(pre, target, W, synapse=None, **kwargs):
        proj = net.connect(pre, pop, target, synapse)
        if sp.issparse(W):
            return proj.from_sparse(W.T.astype(float), storage_format=storage)  # wants [pre, post]
        return proj.from_matrix(W.astype(float), storage_format=storage, **kwargs)

    pop = population("pos(sum(exc) + sum(inh) + I)" if w.name == "ei" else "tanh(sum(exc) + I)")
    pop.I, pop.r = w.I, w.r0
    monitor = None
    if w.name == "ei":
        form = np.asarray if storage == "dense" else sp.csr_matrix
        connect(pop, "exc", form(np.maximum(w.W, 0)))
        connect(pop, "inh", form(np.minimum(w.W, 0)))
        monitor = net.monitor(pop, ["sum(exc)", "sum(inh)"])
    elif w.name == "oja":
        src = population("tanh(I)")
        src.I, src.r = w.Ix, w.x0
        rule = ann.Synapse(
            parameters={"eta": ETA}, equations=["dw/dt = eta * post.r * (pre.r - post.r * w)"]
        )
        plastic = connect(src, "exc", w.W, rule)
    elif w.name == "delay":  # a delay of one dt is ANNarchy's undelayed connection
        connect(pop, "exc", w.W, delays=(w.delays + 1) * DT)
    else:
        connect(pop, "exc", w.W)
    if w.name == "small":
        monitor = net.monitor(pop, "r")
    kept = CACHE / f"annarchy_{w.name}_{args.dtype}_{storage}{simd}_{args.threads}"
    net.compile(directory=str(kept), silent=True)

    def run(steps):
        net.reset()
        if w.name == "oja":
            plastic.w = w.W.tolist()
        start = time.perf_counter()
        net.simulate(steps * DT)
        out = {"loop_s": time.perf_counter() - start, "r": np.array(pop.r)}
        assert net.current_step == steps, f"ran {net.current_step} steps, not {steps}"
        recorded = monitor.get() if monitor else None
        if w.name == "ei":
            out.update(exc=recorded["sum(exc)"][-1], inh=recorded["sum(inh)"][-1])
        if w.name == "oja":
            out["W"] = np.array(plastic.w)
        return out

    return run


if __name__ == "__main__":
    main(build)
