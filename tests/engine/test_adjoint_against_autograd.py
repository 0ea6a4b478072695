"""The compiled backward pass, against the interpreter's autograd and against finite differences."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from engine.random_networks import random_network
from support import CURRENT

import ratesim as rs


def leaves(arrays, dtype=torch.float64):
    return {
        k: torch.tensor(np.asarray(v), dtype=dtype, requires_grad=True) for k, v in arrays.items()
    }


def weighed(outputs):
    """A loss that gives every output value a weight of its own."""
    generator = torch.Generator().manual_seed(0)
    tensors = [x for key, x in outputs.items() if key != "final"]
    tensors += outputs["final"].values() if "final" in outputs else []
    return sum((x * torch.randn(x.shape, generator=generator)).sum() for x in tensors)


def both_ways(network, steps, arrays, record, dtype="float64", **options):
    """Each backend's outputs, and then its gradients by the inputs and the parameters."""
    for backend in ("numba", "torch"):
        module = network.to_torch(dtype, backend=backend)
        inputs = leaves(arrays, getattr(torch, dtype))
        outputs = module(steps, inputs, record, seed=3, **options)
        named = inputs | dict(module.named_parameters())
        found = torch.autograd.grad(weighed(outputs), [*named.values()], materialize_grads=True)
        outputs |= {f"final {key}": x for key, x in outputs.pop("final", {}).items()}
        yield outputs | {f"by {key}": x for key, x in zip(named, found, strict=True)}


def assert_agree(compiled, interpreted, tolerance=1e-9):
    assert list(compiled) == list(interpreted)
    for key, expected in interpreted.items():
        scale = max(1e-3, expected.abs().max().item())
        np.testing.assert_allclose(
            compiled[key].detach(), expected.detach(), 0, tolerance * scale, False, key
        )


def random_case(seed):
    network, options = random_network(seed)
    network.lesions.pop("S0", None)  # it varies along a dimension of its own
    rng, size, trials = np.random.default_rng(seed), network["P0"].size, [1, 2, 5, 19][seed % 4]
    arrays = {
        "P0.drive": rng.normal(size=(trials, 12, size)),
        "P0.r": rng.normal(0, 0.5, (trials, size)),
        "P0.tau": rng.uniform(1, 2, [size, (trials, size)][seed % 3 == 0]),
        "S0.gain": np.float64(0.6),
    }
    for name, synapses in network.synapses.items():
        if synapses.tied_to is None and not synapses.normalize:
            w = synapses.w
            arrays[f"{name}.w"] = w.toarray() if scipy.sparse.issparse(w) else np.asarray(w)
    return network, arrays, [*options["record"], "final"]


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(seed):
    network, arrays, record = random_case(seed)
    assert_agree(*both_ways(network, 12, arrays, record))
