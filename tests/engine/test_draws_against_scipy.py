import hashlib
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtri

from ratesim.backends.cpu.operators.draws import fill
from ratesim.running.noise import NoiseSource

GOLDEN, MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
ROUNDING = {"float64": 1e-15, "float32": 5e-7}


def splitmix(keys, counters):
    z = keys[..., None] + (np.array(counters, np.uint64) + np.uint64(1)) * np.uint64(GOLDEN)
    z = (z ^ z >> 30) * np.uint64(MULTIPLIERS[0])
    z = (z ^ z >> 27) * np.uint64(MULTIPLIERS[1])
    return z ^ z >> 31


def uniforms(keys, steps, units):
    """The first release's, over (trial, step, unit)."""
    return ((splitmix(splitmix(keys, steps), range(units)) >> 12) + 0.5) * 2.0**-52


def key_before(bits):
    """The key whose first SplitMix64 output is `bits`."""
    for shift, multiplier in ((31, MULTIPLIERS[1]), (27, MULTIPLIERS[0]), (30, 1)):
        bits ^= bits >> shift ^ bits >> 2 * shift
        bits = bits * pow(multiplier, -1, 2**64) % 2**64
    return (bits - GOLDEN) % 2**64


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("shape", [(3, 5, 1), (700, 3, 7), (40, 50, 256), (2, 300, 601)])
def test_draws_are_the_quantiles_of_the_hash(dtype, shape):
    out, keys = np.empty(shape, dtype), np.arange(shape[1], dtype=np.uint64) * 977
    expected = uniforms(keys, range(11, 11 + shape[0]), shape[2]).swapaxes(0, 1)
    fill(out, keys, 11, True)
    np.testing.assert_array_equal(out, expected.astype(dtype))
    fill(out, keys, 11, False)
    np.testing.assert_allclose(out, ndtri(expected), rtol=2 * ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING)
def test_the_farthest_tails_and_the_middle(dtype):
    small = [0, *(int(2**power) for power in np.arange(12, 63, 0.01))]
    bits = [b for n in small for b in (n, 2**64 - 1 - n, 2**63 + n, 2**63 - 1 - n)]
    keys = np.array([key_before(key_before(b)) for b in bits], np.uint64)
    expected, out = ndtri(uniforms(keys, [0], 1)).ravel(), np.empty((1, len(keys), 1), dtype)
    assert expected.min() < -8.2
    assert expected.max() > 8.2
    fill(out, keys, 0, False)
    np.testing.assert_allclose(out.ravel(), expected, rtol=2 * ROUNDING[dtype])


@pytest.mark.parametrize("dtype", ROUNDING)
def test_no_bit_depends_on_how_the_draws_are_cut(dtype):
    slot = SimpleNamespace(space=SimpleNamespace(size=37))
    noise = SimpleNamespace(slot=slot, stream="P.xi", uniform=False)
    source = NoiseSource(5, np.arange(3, 12))
    whole = source.feed(noise, range(4000), np.dtype(dtype)).data
    key = np.array(int.from_bytes(hashlib.sha256(b"5 P.xi").digest()[:8]), np.uint64)
    expected = ndtri(uniforms(splitmix(key, range(3, 12)), range(4000), 37))
    np.testing.assert_allclose(whole, expected, rtol=2 * ROUNDING[dtype])
    padded = np.zeros((3990, 9, 40), dtype)
    for first, stop in ((0, 1), (1, 5), (5, 9)):
        fill(padded[:, first:stop, :37], source.keys(noise)[first:stop], 10, False)
    np.testing.assert_array_equal(padded[..., :37], whole[:, 10:].swapaxes(0, 1))
    assert not padded[..., 37:].any()
