"""SDPC against explicit matrices and SciPy's solvers, which share no code with the engine."""

import numpy as np
import pytest
import xarray as xr
from scipy.optimize import nnls

import ratesim as rs
from ratesim.models import sdpc

SHAPE = (2, 12, 9)  # the stride does not divide 12 - 3
IMAGES = np.random.default_rng(0).normal(size=(3, *SHAPE))
LAYERS = [
    sdpc.Layer.random((3, 2, 3, 3), 0.1, stride=2, gain=1.25, seed=1),
    sdpc.Layer.random((3, 3, 2, 2), 0.15, gain=1.5, seed=2),
    sdpc.Layer.random((2, 3, 2, 1), 0.05, seed=3),
]


def matrices(layers, shape=SHAPE):
    """Each dictionary with one row for each unit."""
    result = []
    for layer in layers:
        count, _, height, width = layer.atoms.shape
        rows = []
        ys, xs = (
            range(0, n - k + 1, layer.stride)
            for n, k in zip(shape[1:], (height, width), strict=True)
        )
        for atom in layer.atoms:
            for y in ys:
                for x in xs:
                    rows.append(np.zeros(shape))
                    rows[-1][:, y : y + height, x : x + width] = atom
        result.append(np.reshape(rows, (len(rows), -1)))
        shape = (count, len(ys), len(xs))
    return result


def lasso(design, target, cost):
    """The minimum of |design g - target|^2 / 2 + cost . g over g >= 0, at full column rank."""
    shift = design @ np.linalg.solve(design.T @ design, np.broadcast_to(cost, design.shape[1:]))
    return nnls(design, target - shift)[0]


def optimum(layers, image, k, lesioned=False):
    """Each layer in turn minimises its own loss exactly, until none changes."""
    dictionaries = matrices(layers)
    g = [np.zeros(len(d)) for d in dictionaries]
    gains = [
        np.resize(np.repeat(x.gain, len(a) // np.size(x.gain)), len(a))
        for x, a in zip(layers, g, strict=True)
    ]
    for _ in range(2000):
        before = np.concatenate(g)
        for n, layer in enumerate(layers):
            design, target = dictionaries[n].T, gains[n - 1] * g[n - 1] if n else image.ravel()
            if n + 1 < len(layers):
                wanted = dictionaries[n + 1].T @ g[n + 1] / gains[n] * (not lesioned)
                design = np.vstack([design, k**0.5 * np.eye(len(wanted))])
                target = np.concatenate([target, k**0.5 * wanted])
            g[n] = lasso(design, target, layer.sparseness)
        if np.abs(np.concatenate(g) - before).max() < 1e-11:
            return g
    raise AssertionError("the oracle did not converge")


def infer(net, images=IMAGES, **options):
    defaults = {"tol": 1e-8, "dtype": "float64", "backend": "numpy", "progress": False}
    return sdpc.infer(net, images, **defaults | options)


def assert_optimal(result, layers, k, atol=1e-5, **options):
    for trial, image in enumerate(IMAGES):
        for n, expected in enumerate(optimum(layers, image, k, **options), 1):
            assert 0 < np.mean(expected > 0) < 1
            found = result[f"layer{n}"].g.isel(trial=trial).values.ravel()
            np.testing.assert_allclose(found, expected, atol=atol)


@pytest.mark.parametrize("backend", ["numpy", "numba", "torch"])
@pytest.mark.parametrize("dynamics", ["fista", "rate"])
def test_both_dynamics_reach_the_optimum(dynamics, backend):
    net = sdpc.network(LAYERS[:2], SHAPE, dynamics=dynamics)
    assert_optimal(infer(net, backend=backend), LAYERS[:2], 1)


@pytest.mark.parametrize("dynamics", ["fista", "rate"])
@pytest.mark.parametrize(("depth", "k"), [(1, 0), (2, 0), (2, 4), (3, 0.5)])
def test_any_depth_and_strength(dynamics, depth, k):
    net = sdpc.network(LAYERS[:depth], SHAPE, feedback=k, dynamics=dynamics)
    assert_optimal(infer(net), LAYERS[:depth], k)


def test_two_layers_minimise_one_joint_loss():
    (lower, upper), k, gain = matrices(LAYERS[:2]), 2.0, LAYERS[0].gain
    design = np.block(
        [
            [lower.T, np.zeros((lower.shape[1], len(upper)))],
            [k**0.5 * np.eye(len(lower)), -(k**0.5) * upper.T / gain],
        ]
    )
    cost = np.repeat([0.1, 0.15 * k / gain**2], [len(lower), len(upper)])
    expected = lasso(design, np.concatenate([IMAGES[0].ravel(), np.zeros(len(lower))]), cost)
    result = infer(sdpc.network(LAYERS[:2], SHAPE, feedback=k), IMAGES[0])
    found = np.concatenate([result[name].g.values.ravel() for name in ("layer1", "layer2")])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_gain_for_each_atom_and_atoms_of_any_norm():
    layers = [sdpc.Layer(7 * LAYERS[0].atoms, 0.3, 2, [5, 7, 9]), LAYERS[1]]
    assert_optimal(infer(sdpc.network(layers, SHAPE)), layers, 1)


def test_feedback_strength_is_a_parameter_that_can_be_swept():
    k = xr.DataArray([0.0, 3.0], coords={"k": [0.0, 3.0]})
    result = infer(sdpc.network(LAYERS[:2], SHAPE), inputs={"layer1.k": k})
    for value in k.values:
        assert_optimal(result.sel(k=value), LAYERS[:2], value)


def test_the_lesion_leaves_the_quadratic_cost():
    result = infer(sdpc.network(LAYERS[:2], SHAPE).lesion("layer2_to_layer1"))
    assert_optimal(result, LAYERS[:2], 1, lesioned=True)


@pytest.mark.parametrize("dynamics", ["fista", "rate"])
def test_a_warm_start_saves_steps_and_changes_nothing(dynamics):
    net = sdpc.network(LAYERS[:2], SHAPE, dynamics=dynamics)
    cold = infer(net, start=infer(sdpc.network(LAYERS[:1], SHAPE, dynamics=dynamics)))
    assert_optimal(cold, LAYERS[:2], 1)
    assert (infer(net, start=cold, tol=1e-6, check_every=1)["steps"] == 1).all()


def test_stopping_early_is_an_error():
    with pytest.raises(rs.RatesimError):
        infer(sdpc.network(LAYERS[:2], SHAPE), max_steps=10)


def test_reconstructions_and_receptive_fields_are_products_of_the_dictionaries():
    first, second, third = matrices(LAYERS)
    g = np.random.default_rng(0).random((4, 2, 3, 3))
    image = sdpc.reconstruct(LAYERS, g, SHAPE, backend="numpy")
    expected = g.reshape(4, -1) @ third @ second @ first / 1.25 / 1.5
    np.testing.assert_allclose(image.values.reshape(4, -1), expected, atol=1e-12)

    np.testing.assert_allclose(sdpc.receptive_fields(LAYERS[:1], backend="numpy"), LAYERS[0].atoms)
    corner_units = (second @ first / 1.25).reshape(3, -1, *SHAPE)[:, 0, :, :5, :5]
    fields = sdpc.receptive_fields(LAYERS[:2], backend="numpy")
    np.testing.assert_allclose(fields, corner_units, atol=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sdpc.network(LAYERS, (3, 12, 9)), "layer 1"),
        (lambda: sdpc.network(LAYERS, (2, 4, 9)), "layer 2"),
        (lambda: sdpc.network(LAYERS, SHAPE, feedback=-1), "feedback"),
        (lambda: sdpc.network(LAYERS, SHAPE, dynamics="ista"), "dynamics"),
        (lambda: sdpc.Layer(np.ones((3, 3)), 0.1), "shape"),
        (lambda: sdpc.Layer(np.ones((3, 1, 2, 2)), 0.1, gain=[1, 2]), "gain"),
        (lambda: sdpc.reconstruct(LAYERS[:2], np.ones((1, 3, 5, 4)), SHAPE), "up to the one"),
    ],
)
def test_faults_are_named(build, message):
    with pytest.raises(rs.RatesimError, match=message):
        build()
