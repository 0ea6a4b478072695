"""The compiled backend's products and Fourier forms, against numpy's sums over the synapses."""

import numpy as np
import pytest
import scipy.signal
import scipy.sparse
import scipy.special
import torch
import xarray as xr
from engine.test_adjoint_against_autograd import assert_agree, both_ways
from engine.test_compiled_shortcuts import on_three_threads
from support import CURRENT, assert_trees_close, sweep

import ratesim as rs
from ratesim.backends.cpu.operators import fourier_plans, products

SEPARABLE = [
    "w * (x_pre - x_post)",
    "k * w * sin(x_pre - x_post - 0.3) / 2",
    "w * (sin(2 * (x_post - x_pre)) + cos(x_pre - x_post + lag))",
    "w * tanh(x_pre) * y_pre",
    "w * cos(angle_pre - angle_post) * x_pre",
]


def coupled(delay=None, method="euler", summands=SEPARABLE, density=1.0):
    rng, size = np.random.default_rng(0), 9
    cell = "dx/dt = 1 - x / 5 + I \n y = cos(x) \n I \n angle"
    cells = rs.Population(size, cell, name="P", trainable=["x"])
    cells.x, cells.angle = rng.normal(size=(2, size))
    links = []
    for n, summand in enumerate(summands):
        w = rng.normal(0, 0.2, (size, size)) * (rng.random((size, size)) < density)
        links.append(
            rs.Synapses(
                cells, cells, f"I_post = {summand} (summed)", name=f"S{n}", delay=delay,
                w=w if density == 1 else scipy.sparse.csr_array(w), trainable=True, effect=1,
                params={"k": 0.7, "lag": rng.normal(size=(size, size))},
            )
        )  # fmt: skip
    return rs.Network(cells, *links, dt=0.1, method=method)


LAGS = np.random.default_rng(1).integers(0, 20, (9, 9)) / 10


@pytest.mark.parametrize(
    ("delay", "method", "density"), [(None, "euler", 0.5), (LAGS, "heun", 1.0)], ids=["", "lags"]
)
def test_separated_sums_with_lesions_that_differ_across_the_batch(delay, method, density):
    mask = xr.DataArray(np.eye(9, dtype=bool)[:3], dims=("trial", "unit"))
    network = coupled(delay, method, density=density).lesion("P", mask)
    options = {"record": ["P.x", "P.I", "S0", "S3"]}
    whole = network.run(6.0, **options)
    assert_trees_close(whole, network.run(6.0, backend="numpy", **options), 1e-11)
    rest = network.run(3.7, start=network.run(2.3, **options), **options)
    assert_trees_close(rest["final"], whole["final"])


@pytest.mark.parametrize("density", [1, 0.3])
def test_a_swept_weight_is_a_factor_of_one_product(density):
    network = coupled(summands=["w * x_pre * (1 - x_post) / 9"], density=density)
    matrices = xr.DataArray(
        np.random.default_rng(0).random((3, 9, 9)), dims=("trial", "post", "pre")
    )
    for weights in sweep("strength", [-0.5, 0, 0.7]), matrices:
        if weights.ndim == 1 or density == 1:
            options = {"inputs": {"S0.w": weights}}
            assert ("for row in" in network.source(**options)) == (weights.ndim > 1)
            reference = network.run(2.0, backend="numpy", **options)
            assert_trees_close(network.run(2.0, **options), reference, 1e-12)


@pytest.mark.parametrize(("size", "trials", "dtype"), [(67, 1, "float64"), (130, 2, "float32")])
def test_a_sine_and_a_cosine_share_a_pass_over_the_weights(size, trials, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    w, phases = rng.normal(size=(size, size)), rng.normal(size=(trials, size))
    cells = rs.Population(size, "dx/dt = I \n I", name="P")
    link = rs.Synapses(cells, cells, "I_post = w * sin(x_pre - x_post) (summed)", w=w)
    network = rs.Network(cells, link, dt=0.1)
    options = {"inputs": {"P.x": xr.DataArray(phases, dims=("trial", "unit"))}, "record": ["P.I"]}
    assert network.source(**options).count("operate(table") == 1
    alone = network.run(0.2, dtype=dtype, **options)
    expected = (w * np.sin(phases[:, None] - phases[..., None])).sum(2)
    np.testing.assert_allclose(alone["P"].I[:, 0], expected, atol=1000 * np.finfo(dtype).eps)
    on_three_threads(monkeypatch, is_team=True)
    assert_trees_close(network.run(0.2, dtype=dtype, **options), alone)


def test_no_sine_is_taken_at_a_synapse():
    source = coupled(LAGS, summands=SEPARABLE[:4]).source(record=[])
    assert "sin(" in source
    assert "offsets" not in source


def test_gradients_through_separated_sums():
    network = coupled(LAGS, summands=SEPARABLE[:2]).lesion("P", [4])
    assert_agree(*both_ways(network, 25, {"S1.k": [0.5, 1.0]}, ["P.x", "final"], recompute=11))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_units_that_are_alike_feel_exactly_no_difference(dtype):
    network = coupled(summands=[SEPARABLE[0], "abs(w) * (1 - cos(x_pre - x_post))"])
    network["P"].x = -65.1
    assert not network.run(5.0, record=["P.I"], dtype=dtype)["P"].I.any()


def test_a_unit_without_synapses_gets_nothing_whatever_its_own_factor():
    cells = rs.Population(3, "dx/dt = I \n I \n degree", name="P")
    cells.x, cells.degree = [1, 2, 4], [2, 0, 1]
    w = scipy.sparse.csr_array([[0, 1.0, 1], [0, 0, 0], [1, 0, 0]])
    link = rs.Synapses(cells, cells, "I_post = w * (x_pre - x_post) / degree_post (summed)", w=w)
    rec = rs.Network(cells, link, dt=0.1).run(0.1, record=["P.I"])
    np.testing.assert_allclose(rec["P"].I[0], [2, 0, -3])


@pytest.fixture
def transforms(monkeypatch):
    """Grows by one for each Fourier form that is laid out."""
    made, spectra = [], fourier_plans._spectra
    monkeypatch.setattr(fourier_plans, "_spectra", lambda *a: made.append(a[0]) or spectra(*a))
    return made


def sums(w, x, post=None, **options):
    """One step's sum, and its two parts."""
    source = rs.Population(x.shape[1:], "r \n J", name="S")
    target = rs.Population(post or x.shape[1:], "I \n r", name="P")
    link = rs.Synapses(source, target, CURRENT, w=w, name="L", effect=1)
    back = rs.Synapses(target, source, "J_post = w * I_pre (summed)", w=link.T, effect=1)
    inputs = {"S.r": xr.DataArray(x[:, None], dims=("trial", "time", *source.layout.dims))}
    network = rs.Network(source, target, link, back, dt=1)
    rec = network.run(1, inputs=inputs, record=["P.I", "S.J", "L"], **options)
    return [
        array.isel(time=0).values for array in (rec["P"].I, rec["S"].J, rec["L"].exc, rec["L"].inh)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_large_kernels_against_torch(seed, transforms):
    rng = np.random.default_rng(seed)
    channels, taps = rng.integers(1, [4, 4, 7][seed % 3], 2), rng.integers(15, 32, 2)
    side, padding = taps + rng.integers(20, 50, 2), rng.integers(0, taps)
    if seed % 4 == 0:
        side, taps, padding = (1, 40 * side[1]), (1, 9 * taps[1]), (0, padding[1])
    kernel, x = rng.normal(size=(*channels, *taps)), rng.normal(size=(2, channels[1], *side))
    padding = tuple(map(int, padding))
    weights, maps = torch.tensor(kernel), torch.tensor(x)
    total = torch.nn.functional.conv2d(maps, weights, padding=padding)
    gross = torch.nn.functional.conv2d(maps.abs(), weights.abs(), padding=padding)
    back = torch.nn.functional.conv_transpose2d(total, weights, padding=padding)
    found = sums(rs.connect.conv2d(kernel, padding=padding), x, tuple(total.shape[1:]))
    assert transforms
    for ours, theirs in zip(
        found, (total, back, (total + gross) / 2, (total - gross) / 2), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-13 * theirs.abs().max().item())


def by_offset(grid, wraps, reach, rng):
    places = np.indices(grid).reshape(len(grid), -1)
    w, table = True, rng.normal(size=[2 * n for n in grid])
    offsets = []
    for along, size, wrap in zip(places, grid, wraps, strict=True):
        offset = along - along[:, None]
        offsets.append((offset + size // 2) % size - size // 2 if wrap else offset)
        w = w & (abs(offsets[-1]) <= reach)
    return w * table[tuple(offsets)]


@pytest.mark.parametrize(
    ("grid", "shape", "wraps", "reach"),
    [
        ((512,), (512,), [True], 999),
        ((701,), (701,), [True], 60),
        ((600,), (600,), [False], 999),
        ((24, 32), (24, 32), [True, True], 99),
        ((31, 29), (31, 29), [False, True], 6),
        ((30, 30), (900,), [True, False], 7),
    ],
)
def test_a_matrix_that_is_a_convolution(grid, shape, wraps, reach, transforms):
    rng = np.random.default_rng(0)
    w, x = by_offset(grid, wraps, reach, rng), rng.normal(size=(2, *shape))
    edited, cut = w.copy(), w.copy()
    edited[300, 301] += 1e-9
    cut[300, 301] = 0
    for matrix, is_convolution in ((w, True), (edited, False), (cut, False)):
        transforms.clear()
        given = matrix if reach > 90 else scipy.sparse.csr_array(matrix)
        total, back, *_ = (array.reshape(2, -1) for array in sums(given, x))
        assert bool(transforms) == is_convolution
        np.testing.assert_allclose(total, x.reshape(2, -1) @ matrix.T, rtol=0, atol=1e-11)
        np.testing.assert_allclose(back, total @ matrix, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("stacked", "period", "grid", "wraps", "reach"),
    [
        (1, (1, 1), (19, 23), [True, True], 1),
        (1, (1, 1), (30, 17), [False, True], 2),
        (1, (2, 2), (16, 16), [True, True], 99),
        (1, (1, 3), (12, 20), [False, True], 1),
        (2, (1, 1), (1, 400), [False, True], 999),
        (3, (2, 1), (7, 16), [True, False], 1),
    ],
)
def test_lattices_and_channels_that_are_stacked_or_interleaved(
    stacked, period, grid, wraps, reach, monkeypatch
):
    rng, found, search = np.random.default_rng(0), [], products.as_convolution
    monkeypatch.setattr(
        products, "as_convolution", lambda *a: found.append(search(*a)) or found[-1]
    )
    shape = stacked, grid[0] * period[0], grid[1] * period[1]
    layer, y, x = np.indices(shape).reshape(3, -1)
    _, channel = np.unique([layer, y % period[0], x % period[1]], axis=1, return_inverse=True)
    w = np.zeros((len(x), len(x)))
    for post, pre in np.ndindex(channel.max() + 1, channel.max() + 1):
        w[np.ix_(channel == post, channel == pre)] = by_offset(grid, wraps, reach, rng)
    edited, values = w.copy(), rng.normal(size=(2, *shape))
    edited[300, 300] += 1e-9
    flat = values.reshape(2, -1)
    for matrix in (edited, w):
        found.clear()
        given = matrix if reach > 90 else scipy.sparse.csr_array(matrix)
        total, back, excitation, _ = (array.reshape(2, -1) for array in sums(given, values))
        assert all(found) if matrix is w else not any(found)
        np.testing.assert_allclose(total, flat @ matrix.T, rtol=0, atol=1e-11)
        np.testing.assert_allclose(back, total @ matrix, rtol=0, atol=1e-10)
        gross = abs(flat) @ abs(matrix).T
        np.testing.assert_allclose(excitation, (total + gross) / 2, rtol=0, atol=1e-11)
    on_three_threads(monkeypatch, is_team=True)
    np.testing.assert_array_equal(sums(given, values)[1].reshape(2, -1), back)


@pytest.mark.parametrize("trials", [2, 9])
def test_a_crowded_sparse_wiring_passes_an_infinity_through_its_synapses_alone(trials):
    rng = np.random.default_rng(0)
    w = scipy.sparse.csr_array(rng.normal(size=(50, 40)) * (rng.random((50, 40)) < 0.5))
    x = rng.normal(size=(trials, 40))
    x[1, 7] = np.inf
    total, _, excitation, _ = sums(w, x, (50,), strict=False)
    expected = [np.maximum(w.multiply(row).toarray(), 0).sum(1) for row in x]
    np.testing.assert_allclose(total, (w @ x.T).T, rtol=0, atol=1e-13)
    np.testing.assert_allclose(excitation, expected, rtol=0, atol=1e-13)


@pytest.mark.parametrize("trials", [3, 21])
def test_a_batch_takes_a_sparse_wiring_together_and_changes_no_bit_of_its_sums(trials, monkeypatch):
    rng = np.random.default_rng(0)
    w = rng.normal(size=(150, 301)) * (rng.random((150, 301)) < rng.uniform(0, 0.05, (150, 1)))
    x = rng.normal(size=(trials, 301))
    monkeypatch.setenv("NUMBA_NUM_THREADS", "1")
    total, back, excitation, _ = sums(scipy.sparse.csr_array(w), x, (150,))
    np.testing.assert_allclose(back, x @ w.T @ w, rtol=0, atol=1e-12)
    np.testing.assert_allclose(excitation, (w * x[:, None]).clip(0).sum(2), rtol=0, atol=1e-13)
    np.testing.assert_array_equal(sums(scipy.sparse.csr_array(w), x[:1], (150,))[0], total[:1])


@pytest.mark.parametrize(
    ("rows", "own", "stray"), [(33, -0.3, 0), (45, 0, 0), (45, 2.5, 0), (45, None, 0), (45, 0, 1)]
)
def test_one_weight_throughout_makes_one_sum(rows, own, stray, monkeypatch):
    w, x = np.full((rows, 45), -0.3), np.random.default_rng(0).normal(size=(4, 45))
    np.fill_diagonal(w, own or 0)
    w[-1, 3] += stray
    x[1], x[2, 7], x[3] = 0.1, 1e20, abs(x[3])  # alike, outweighed by one, and of one sign
    used, choose = [], products.ProductBuilder._uniform
    monkeypatch.setattr(
        products.ProductBuilder, "_uniform", lambda *a: used.append(1) or choose(*a)
    )
    given = scipy.sparse.csr_array(w) if own is None else w
    total, back, excitation, _ = sums(given, x, (rows,))
    assert bool(used) != bool(stray)
    np.testing.assert_allclose(total, x @ w.T, rtol=1e-13, atol=1e-13)
    np.testing.assert_allclose(back, total @ w, rtol=1e-12, atol=1e-12)
    if not stray:
        np.testing.assert_allclose(excitation, (w * x[:, None]).clip(0).sum(2), 1e-13, 1e-13)
        assert np.ptp(total[1]) == 0
        assert (own or 0) > 0 or not excitation[3].any()
        on_three_threads(monkeypatch, is_team=True)
        np.testing.assert_array_equal(sums(given, x, (rows,))[0], total)


@pytest.mark.parametrize(("rows", "columns"), [(1, 80), (5, 1003)])
def test_a_readout_of_many_units(rows, columns):
    rng = np.random.default_rng(0)
    w, x = rng.normal(size=(rows, columns)), rng.normal(size=(2, columns))
    found = sums(w, x, (rows,))
    terms = w * x[:, None]
    expected = x @ w.T, x @ w.T @ w, terms.clip(0).sum(2), terms.clip(None, 0).sum(2)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("groups", [3, 24])
def test_threads_that_each_take_some_groups_of_a_convolution(groups, monkeypatch):
    rng = np.random.default_rng(0)
    kernel, x = rng.normal(size=(24, 24 // groups, 3, 3)), rng.normal(size=(2, 24, 30, 27))
    on_three_threads(monkeypatch, is_team=True)
    total = sums(rs.connect.conv2d(kernel, padding=1, groups=groups), x)[0]
    maps, weights = torch.tensor(x), torch.tensor(kernel)
    expected = torch.nn.functional.conv2d(maps, weights, padding=1, groups=groups)
    np.testing.assert_allclose(total, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_silence_signs_and_counts_survive_the_transform(dtype, transforms):
    rng, x = np.random.default_rng(0), np.zeros((1, 90, 90))
    x[0, :30] = rng.random((30, 90)) < 0.5
    counts = sums(rs.connect.conv2d(np.ones((21, 21)), padding=10), x, dtype=dtype)[0]
    np.testing.assert_array_equal(
        counts[0], scipy.signal.convolve2d(x[0], np.ones((21, 21)), "same")
    )
    bell = np.exp(-(np.hypot(*np.mgrid[-10:11, -10:11]) ** 2))
    total, _, excitation, _ = sums(rs.connect.conv2d(bell, padding=10), x * np.pi, dtype=dtype)
    assert transforms
    assert min(total.min(), excitation.min()) == 0
    assert not total[0, 41:].any()


def test_many_like_populations_share_their_code_and_the_threads(monkeypatch):
    def modules(count):
        rng = np.random.default_rng(0)
        cells = [f"dr/dt = -r + {f}(I + 0.3) \n I" for f in ("tanh", "relu")]
        groups = [rs.Population(3 + n % 7, cells[n % 2], name=f"P{n}") for n in range(count)]
        links = [
            rs.Synapses(pre, post, CURRENT, w=rng.normal(0, 0.2, (post.size, pre.size)))
            for n, post in enumerate(groups)
            for pre in (groups[n - 1], groups[n - 3])
        ]
        return rs.Network(*groups, *links, dt=0.1, method="euler")

    network = modules(20)
    assert_trees_close(network.run(2.0), network.run(2.0, backend="numpy"), 1e-12)
    assert len(modules(60).source().splitlines()) == len(network.source().splitlines())
    alone = network.run(50.0)
    on_three_threads(monkeypatch, is_team=True)
    assert_trees_close(network.run(50.0), alone)


@pytest.mark.parametrize("wraps", [[False, False], [True, True]])
def test_a_lattice_with_weights_of_its_own_at_each_synapse(wraps):
    rng = np.random.default_rng(0)
    w = by_offset((37, 33), wraps, 1, rng)[:-40] * rng.normal(size=(1181, 1221))
    x = rng.normal(size=(3, 1221))
    total, back, excitation, _ = sums(scipy.sparse.csr_array(w), x, (1181,))
    np.testing.assert_allclose(total, x @ w.T, rtol=0, atol=1e-13)
    np.testing.assert_allclose(back, total @ w, rtol=0, atol=1e-12)
    np.testing.assert_allclose(excitation, (total + abs(x) @ abs(w).T) / 2, rtol=0, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_vectorised_functions_against_numpy_in_units_of_the_last_place(dtype):
    rng = np.random.default_rng(0)
    odd = [0, -0.0, 1, -1, 2, -2, 3, 10, 0.5, -0.5, 1e-30, 1e30, np.inf, -np.inf, np.nan]
    wide = rng.normal(size=(2, 4000)) * 10.0 ** rng.uniform([[-9], [-2]], [[9], [1]], (2, 4000))
    wide[0, :1000] = rng.uniform(-6, 6, 1000)
    whole = rng.integers(-6, 7, (2, 200))
    x, y = np.hstack([wide, whole, np.reshape(np.meshgrid(odd, odd), (2, -1))]).astype(dtype)
    texts = {"a": "log(x)", "b": "log1p(x)", "c": "x**y", "d": "sin(x)", "e": "cos(x)"}
    texts |= {"f": "tan(x)", "g": "erf(x)", "h": "sinh(x)", "k": "cosh(x)", "m": "sigmoid(x)"}
    texts |= {"n": "arctan(x)", "o": "arcsin(x)", "p": "arccos(x)", "q": "log10(x)"}
    functions = vars(np) | {"erf": scipy.special.erf, "sigmoid": scipy.special.expit}
    cells = rs.Population(len(x), "\n".join(["x \n y", *map(" = ".join, texts.items())]), name="P")
    inputs = {
        f"P.{k}": xr.DataArray(v[None], dims=("time", "unit")) for k, v in (("x", x), ("y", y))
    }
    found = rs.Network(cells, dt=1).run(1, inputs=inputs, dtype=dtype, strict=False)["P"]
    with np.errstate(all="ignore"):
        for name, text in texts.items():
            expected = eval(text, functions | {"x": x.astype("f8"), "y": y.astype("f8")}).astype(
                dtype
            )
            kept = ~((abs(x) > 1e15) & np.isfinite(x)) if name in "def" else slice(None)
            info, ours = np.finfo(dtype), found[name].values[0]
            np.testing.assert_allclose(
                ours[kept], expected[kept], 3 * info.eps, info.tiny, err_msg=text
            )
            if name == "q":
                assert (ours[x == 10] == 1).all()
            if name == "c":
                is_exact = slice(4000, 4200), whole[1] >= 0
                assert (ours[is_exact[0]] == expected[is_exact[0]])[is_exact[1]].all()
