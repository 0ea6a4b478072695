"""One hand-written model as eager torch, with its step through torch.compile, and as jitted JAX.

torch.compile gets one step, since a whole unrolled run would take it minutes to compile.
"""

import os
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import torch


def by_hand(model, step, arrays, device, learned=0):
    """`model(scan, *arrays)` gives the answer, or a loss for the first `learned` arrays.

    `step(xp, state, sample, *constants)` gives the next state, and what to keep.
    """
    own = tensors(device, *arrays)
    by = [tensor.requires_grad_() for tensor in own[:learned]]
    xp = SimpleNamespace(
        tanh=torch.tanh,
        addmm=torch.addmm,
        concatenate=torch.cat,
        noise=lambda _, like: torch.randn_like(like),
    )

    def run(step):
        def scan(state, samples, *constants, keeps=True):
            kept = []
            for sample in [None] * samples if isinstance(samples, int) else samples.unbind():
                state, value = step(xp, state, sample, *constants)
                kept += [value] * keeps
            return state, torch.stack(kept) if keeps else None

        answer = model(scan, *own)
        return flat_gradient(answer, by) if by else answer.cpu().numpy(), None

    compiled = torch.compile(step, dynamic=False)
    peers = {"eager torch": partial(run, step), "torch.compile": partial(run, compiled)}
    return peers | ({"JAX": with_jax(model, step, arrays, learned)} if find_spec("jax") else {})


def with_jax(model, step, arrays, learned):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")
    key = jax.random.key(0)
    xp = SimpleNamespace(
        tanh=jnp.tanh,
        addmm=lambda bias, left, right: bias + left @ right,
        concatenate=jnp.concatenate,
        noise=lambda number, like: jax.random.normal(jax.random.fold_in(key, number), like.shape),
    )

    def scan(state, samples, *constants, keeps=True):
        samples = jnp.arange(samples) if isinstance(samples, int) else samples
        return jax.lax.scan(lambda s, x: step(xp, s, x, *constants), state, samples, unroll=4)

    def answer(*own):
        if not learned:
            return model(scan, *own)
        parts = jax.grad(partial(model, scan), range(learned))(*own)
        return jnp.concatenate([part.ravel() for part in parts])

    jitted, own = jax.jit(answer), [jnp.asarray(array) for array in arrays]
    return lambda: (np.asarray(jitted(*own)), None)


def tensors(device, *arrays):
    made = [torch.tensor(array, device=device) for array in arrays]
    return [tensor.float() if tensor.is_floating_point() else tensor for tensor in made]


def flat_gradient(loss, by):
    return torch.cat([part.ravel() for part in torch.autograd.grad(loss, by)]).cpu().numpy()
