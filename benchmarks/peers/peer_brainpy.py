"""BrainPy: Variables advanced by a jitted bm.for_loop (XLA picks its own thread count)."""

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from harness import main
from workloads import DT, ETA, MAX_DELAY, TAU

A = DT / TAU


def build(w, args):
    bm.set_platform("cpu")
    if args.dtype == "float64":
        bm.enable_x64()
    I = jnp.asarray(w.I)
    initial = {"r": np.tile(w.r0, (len(w.gains), 1)) if w.name == "sweep" else w.r0}
    if w.name == "oja":
        initial.update(x=w.x0, W=w.W)
    state = {key: bm.Variable(jnp.asarray(value)) for key, value in initial.items()}
    r = state["r"]
    if w.name == "sparse":
        W = (w.W.data, w.W.indices, w.W.indptr)
    elif w.name == "ei":
        W = np.vstack([np.maximum(w.W, 0), np.minimum(w.W, 0)])
    else:
        W = w.W
    W = jax.tree.map(jnp.asarray, W)
    if w.name == "delay":
        history = bm.LengthDelay(r, MAX_DELAY)
        lags, sources = jnp.asarray(w.delays), jnp.broadcast_to(jnp.arange(w.n), (w.n, w.n))

    def relax(var, target):
        var.value = var.value + A * (target - var.value)

    def step(W):
        """Advance one step; what is returned is recorded."""
        if w.name == "ei":
            parts = (W @ r.value).reshape(2, -1)
            relax(r, jnp.maximum(parts[0] + parts[1] + I, 0))
            return parts
        if w.name == "sparse":
            u = bm.sparse.csrmv(*W, r.value, shape=w.W.shape)
        elif w.name == "delay":
            u = (W * history(lags, sources)).sum(1)
        elif w.name == "sweep":
            u = w.gains[:, None] * (r.value @ W.T)
        elif w.name == "oja":
            u = state["W"].value @ state["x"].value
        else:
            u = W @ r.value
        relax(r, jnp.tanh(bm.as_jax(u) + I))
        if w.name == "delay":
            history.update(r.value)
        if w.name == "oja":
            relax(state["x"], jnp.tanh(w.Ix))
            post, V = r.value[:, None], state["W"].value
            state["W"].value = V + DT * ETA * post * (state["x"].value - post * V)
        return r.value if w.name == "small" else None

    loop = bm.jit(lambda W, ticks: bm.for_loop(lambda _: step(W), ticks))

    def run(steps):
        for key, value in initial.items():
            state[key].value = jnp.asarray(value)
        if w.name == "delay":
            history.data.value = jnp.zeros_like(history.data.value)
        recorded = jax.block_until_ready(loop(W, jnp.arange(steps)))
        out = {key: np.asarray(var.value) for key, var in state.items()}
        assert out["r"].dtype == w.dtype
        if w.name == "ei":
            out["exc"], out["inh"] = np.asarray(recorded)[-1]
        return out

    return run


if __name__ == "__main__":
    main(build)
