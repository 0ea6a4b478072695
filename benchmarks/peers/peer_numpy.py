"""The plain hand-written numpy/scipy loop; also the reference for every other peer."""

import numpy as np
from harness import main
from workloads import DT, ETA, MAX_DELAY, TAU

A = DT / TAU


def build(w, args, learns_from_old_rates=False):
    W, I = w.W, w.I

    def plain(steps):
        r = w.r0.copy()
        for _ in range(steps):
            r += A * (np.tanh(W @ r + I) - r)
        return {"r": r}

    def small(steps):
        r, trace = w.r0.copy(), np.empty((steps, w.n), w.dtype)
        for t in range(steps):
            r += A * (np.tanh(W @ r + I) - r)
            trace[t] = r
        return {"r": trace[-1]}

    def delay(steps):
        # The ring is stored twice over, so that one flat gather needs no modulo.
        depth = MAX_DELAY + 1
        r, ring = w.r0.copy(), np.zeros((2 * depth, w.n), w.dtype)
        index = (depth - w.delays) * w.n + np.arange(w.n)
        for t in range(steps):
            k = t % depth
            ring[k] = ring[k + depth] = r
            r += A * (np.tanh(np.einsum("ij,ij->i", W, ring[k:].take(index)) + I) - r)
        return {"r": r}

    def sweep(steps):
        r, g, Wt = np.tile(w.r0, (len(w.gains), 1)), w.gains[:, None], W.T.copy()
        for _ in range(steps):
            r += A * (np.tanh(g * (r @ Wt) + I) - r)
        return {"r": r}

    def ei(steps):
        r, rec = w.r0.copy(), np.empty((steps, 2, w.n), w.dtype)
        both = np.vstack([np.maximum(W, 0), np.minimum(W, 0)])  # valid as r >= 0
        for t in range(steps):
            exc, inh = rec[t] = (both @ r).reshape(2, -1)
            r += A * (np.maximum(exc + inh + I, 0) - r)
        return {"r": r, "exc": rec[-1, 0], "inh": rec[-1, 1]}

    def oja(steps):
        r, x, V = w.r0.copy(), w.x0.copy(), W.copy()
        for _ in range(steps):
            old = r, x
            r, x = r + A * (np.tanh(V @ x + I) - r), x + A * (np.tanh(w.Ix) - x)
            post, pre = old if learns_from_old_rates else (r, x)
            V *= (1 - DT * ETA * post * post)[:, None]
            V += np.outer(DT * ETA * post, pre)
        return {"r": r, "W": V}

    return {"small": small, "delay": delay, "sweep": sweep, "ei": ei, "oja": oja}.get(w.name, plain)


if __name__ == "__main__":
    main(build)
