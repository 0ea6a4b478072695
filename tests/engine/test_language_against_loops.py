"""Functions, links, bounds, resets, clamps and stepped learning, against hand-written loops."""

import numpy as np
import pytest
import torch
import xarray as xr
from engine.test_adjoint_against_autograd import assert_agree, both_ways
from support import CURRENT, assert_trees_close, driven, evaluate, joined, sweep, system

import ratesim as rs
from ratesim import Hz, RatesimError, ms, mV

BACKENDS = ["numba", "numpy", "torch"]
DT, STEPS = 0.1, 40
RNG = np.random.default_rng(0)
W, DRIVE = RNG.uniform(-0.3, 0.3, (4, 4)), np.array([-1.0, 0.5, 1.5, 3.0])
ON = np.zeros((STEPS, 4), bool)
ON[:3, 0] = ON[10:20, 1] = True
HELD = 0.3 + 0.01 * np.arange(STEPS)

CELL = """
    H(x, k) = x / (1 - exp(-k*x))
    gain(x) = a * H(x, 2)
    dr/dt = -r + gain(I + drive) - 0.2
    y = 2 * r
    gap = r - min(r) + 0.1 * (i == argmax(r))
    count : 1
    last : 1
    I : 1
    drive : 1
"""


def circuit(method="euler", **limits):
    vta = rs.Population(2, "dd/dt = 1 + i - d", name="vta")
    cells = rs.Population(
        4, CELL, name="P", params={"a": 0.9}, bounds={"r": (0, None)}, trainable=["a"],
        threshold="y > 2", reset="count += 1; r = r - 0.75; last = y + t",
    )  # fmt: skip
    cells.drive = DRIVE
    reader = rs.Population(
        4, "dz/dt = x - z", name="Q", params={"x": rs.link(cells[[3, 0, 2, 1]], "gap")}
    )
    rule = rs.Synapses(
        cells, cells, CURRENT + "\n w = prev(w) + 0.05 * dopamine * r_post * r_pre", w=W, name="S",
        params={"dopamine": rs.link(vta[1:], "d")}, trainable=True, **limits,
    )  # fmt: skip
    net = rs.Network(reader, cells, vta, rule, dt=DT, method=method)
    timed = {"time": DT * np.arange(STEPS)}
    units = xr.DataArray(ON, timed, ("time", "unit"))
    return net.clamp("P.r", xr.DataArray(HELD, timed), units)


def by_hand(limit=lambda w: w, eta=0.05):
    r, count, last, z, d, w, rows = *np.zeros((4, 4)), 0.0, limit(W), []
    for k in range(STEPS):
        r = np.where(ON[k], HELD[k], r)
        w = limit(w + eta * d * np.outer(r, r))
        gap, x = r - r.min() + 0.1 * (np.arange(4) == r.argmax()), w @ r + DRIVE
        rows.append({"P/r": r, "P/count": count, "P/last": last, "Q/z": z, "S/w": w})
        rows[-1] |= {"S/exc": (w * r).clip(min=0).sum(axis=1)}
        rate = np.where(ON[k], 0, -r + 0.9 * x / (1 - np.exp(-2 * x)) - 0.2)
        r, z, d = np.maximum(r + DT * rate, 0), z + DT * (gap[[3, 0, 2, 1]] - z), d + DT * (2 - d)
        met = 2 * r > 2
        count, r = count + met, r - 0.75 * met
        last = np.where(met, 2 * r + k * DT, last)
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


RECORD = ["P", "Q", "S", "S.w"]


def assert_as_by_hand(rec, expected, tolerance=1e-12):
    for key, values in expected.items():
        np.testing.assert_allclose(rec[key], values, atol=tolerance, err_msg=key)


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_at_once(backend):
    expected = by_hand()
    assert expected["P/count"][-1, 3] > 3
    assert (expected["P/r"][-1] == 0).any()
    assert_as_by_hand(circuit().run(STEPS * DT, record=RECORD, backend=backend), expected)


def test_in_float32_frozen_and_within_limits():
    options = {"record": RECORD, "backend": "numpy"}
    assert_as_by_hand(circuit().run(4, dtype="float32", **options), by_hand(), 1e-5)
    assert_as_by_hand(circuit().run(4, plastic=False, **options), by_hand(eta=0))
    bounded = circuit(bounds=(-0.3, 0.3)).run(4, **options)
    assert_as_by_hand(bounded, by_hand(lambda w: w.clip(-0.3, 0.3)))
    normed = circuit(normalize="l2").run(4, **options)
    assert_as_by_hand(normed, by_hand(lambda w: w / np.linalg.norm(w, axis=1, keepdims=True)))


def test_saved_joined_and_stepped(tmp_path):
    net = circuit()
    whole = net.run(4, record=RECORD)
    net.save(tmp_path / "net.nc")
    loaded = rs.load(tmp_path / "net.nc")
    assert rs.storage.fingerprint(loaded) == rs.storage.fingerprint(net)
    assert loaded.summary() == net.summary()
    first = loaded.run(1.5, record=RECORD)
    second = loaded.copy().run(2.5, record=RECORD, start=first)
    for name in "PQS":
        xr.testing.assert_equal(joined(first, second, name), whole[name].to_dataset())
    sim = net.simulator(record=RECORD)
    for _ in range(STEPS):
        sim.step()
    assert_trees_close(sim.recording(), whole)
    np.testing.assert_array_equal(net.with_state(whole)["S"].w, whole["S"].w[-1])


def test_stepped_weights_go_between_frozen_and_plastic():
    net, options = circuit(), {"record": ["S.w"], "backend": "numpy"}
    learned = net.run(2, **options)
    frozen = net.run(1, start=learned, plastic=False, **options)
    again = net.run(1, start=frozen, **options)
    assert (frozen["S"].w.values == learned["S"].w.values[-1]).all()
    r, d = frozen["final/P"].r.values, frozen["final/vta"].d.values[1]
    np.testing.assert_allclose(again["S"].w[0], frozen["S"].w[0] + 0.05 * d * np.outer(r, r))
    for plastic in (True, False):
        sim = net.simulator(plastic=plastic, backend="numpy")
        sim["S.w"] = 2 * W
        np.testing.assert_allclose(sim["S.w"], 2 * W)


def test_gradients():
    net, record = circuit(), ["P.r", "P.last", "Q.z", "final"]
    compiled, interpreted = both_ways(net, 25, {"P.drive": DRIVE}, record)
    assert_agree(compiled, interpreted)
    rec = net.run(2.5, backend="numpy")
    np.testing.assert_allclose(compiled["P.r"].detach()[0], rec["P"].r, atol=1e-12)
    module = net.to_torch(backend="torch")
    drive = torch.tensor(DRIVE, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: module(12, {"P.drive": x}, "Q.z")["Q.z"][0, -1], drive
    )


def test_everything_is_shown_and_fingerprinted():
    net = circuit()
    for text in ("H(x, k) =", "threshold: y > 2", "r within [0, inf]", "dopamine = vta[1:2].d"):
        assert text in net.summary()
    assert "r at 0.3 to 0.69 in 2 of 4 units, by time" in net.summary()
    for text in (r"H(x, k) &=", r"\mathrm{gain}\left(I + ", r"\leftarrow", r"r &\in", "vta[1:2]"):
        assert text in net.latex()

    def made(**options):
        return rs.Network(rs.Population(1, "dr/dt = 1", name="P", **options), dt=1)

    plain = made()
    nets = [plain, plain.clamp("P.r", 1), plain.clamp("P.r", 2), made(bounds={"r": (0, 1)})]
    nets += [made(threshold=f"r > {n}", reset=f"r = {m}") for n, m in ((1, 0), (2, 0), (1, 1))]
    assert len(set(map(rs.storage.fingerprint, nets))) == len(nets)


def test_a_function_sees_its_own_arguments_only():
    lines = "g(x) = a * x \n f(a) = g(1) + a \n add(x, i) = x - i \n y = f(10) + add(2, 1)"
    assert evaluate(lines, "numpy", params={"a": 3}).y == 14


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_min_and_argmax(dtype):
    net = system("dx/dt = 0.1 \n min = min(x) \n argmax = argmax(x)", size=4)
    net["P"].x = [1.1, 5.1, 5.1, 2.1]
    masks = xr.DataArray([[0, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]], dims=("trial", "unit")) > 0
    rec = net.lesion("P", masks).run(0.03, dtype=dtype, backend="numpy")["P"]
    np.testing.assert_allclose(rec["min"][:, -1, 0], [1.102, 2.102, 0], rtol=1e-6)
    assert (rec["argmax"][..., 0].T == [1, 2, -1]).all()


def test_units_and_a_shared_reset():
    source = rs.Population(1, "v = 2*mV : mV", name="V")
    cells = rs.Population(
        2, "f(u) = u / ms : mV/ms \n dv/dt = (1 + i) * f(u) : mV \n u : volt \n n : 1 (shared)",
        name="P", params={"u": rs.link(source, "v")}, bounds={"v": (None, 9 * mV)},
        threshold="min(v) >= 6*mV", reset="v = 0; n += 1",
    )  # fmt: skip
    rec = rs.Network(source, cells, dt=1 * ms).run(4 * ms)["P"]
    assert rec.v.values.tolist() == [[0, 0], [2, 4], [4, 8], [0, 0]]
    assert rec.n.values.tolist() == [0, 0, 0, 1]


def test_a_threshold_sees_held_values_as_they_were():
    lines = "dx/dt = 1 \n held = x (constant over dt) \n old = prev(x) \n a : 1 \n b : 1 \n c : 1"
    cells = rs.Population(
        1, lines, name="P", threshold="True", reset="a = held; b = old; c = prev(x)"
    )
    end = rs.Network(cells, dt=1, method="rk4").run(5, record=[])["final/P"]
    assert [end[name].item() for name in "xabc"] == pytest.approx([5, 4, 3, 4])


def test_a_lesioned_source_of_a_link_is_silent():
    source = rs.Population(2, "r = 1 + i \n all = -3 (shared)", name="V")
    links = {"each": rs.link(source, "r"), "one": rs.link(source, "all")}
    net = rs.Network(source, rs.Population(2, "y = each + one", name="P", params=links), dt=1)
    for units, expected in (([0], [-3, -1]), (None, [0, 0])):
        assert list(net.lesion("V", units).run(1, backend="numpy")["P"].y[0]) == expected


@pytest.mark.parametrize("method", ["rk4", "exponential_euler"])
def test_a_clamp_holds_within_the_step(method):
    lines = "dx/dt = -x \n dy/dt = m - y \n m = 2 * x"
    net = system(lines, 0.1, {"x": 1}, 2, method)
    held = net.clamp("P.x", sweep("level", [1.0, 3.0]), [0]).run(1, backend="numpy")["P"]
    np.testing.assert_allclose(held.y[..., 0], np.outer([2, 6], 1 - np.exp(-held.time)), 1e-5)
    np.testing.assert_allclose(held.y[0, :, 1], net.run(1, backend="numpy")["P"].y[:, 1], 1e-14)
    defined = net.clamp("P.m", 5).run(1, backend="numpy", start=net.run(1, backend="numpy"))
    assert (defined["P"].m == 5).all()


def test_fixed_points_keep_bounds_and_clamps():
    cells = rs.Population(3, "dr/dt = i - 1 - r", name="P", bounds={"r": (0, None)})
    net = rs.Network(cells, dt=0.1).clamp("P.r", 4, [1])
    assert net.vector_field()([0, 4, 1]).tolist() == [0, 0, 0]
    np.testing.assert_allclose(
        net.settle(tol=1e-9, max_steps=999, backend="numpy")["P"].r, [0, 4, 1]
    )


def test_signs_follow_links_bounds_resets_and_clamps():
    def effect(lines="dg/dt = -g", clamp=None, params=None, others=(), **options):
        lines += "\n dr/dt = g * J - r \n J : 1"
        cells = rs.Population(1, lines, name="P", params=params, **options)
        if not params:
            cells.g = 1
        net = rs.Network(
            cells, *others, rs.Synapses(cells, cells, "J_post = r_pre (summed)", w=1), dt=0.1
        )
        return (net if clamp is None else net.clamp("P.g", clamp)).signs().effect(net["P_to_P"])

    assert effect() == effect(clamp=2) == effect("dg/dt = -1", bounds={"g": (0, None)}) == 1
    assert effect("dg/dt = -1") is effect(clamp=-1) is None
    assert effect(threshold="t > 1", reset="g = -1") is None
    source = rs.Population(1, "x = -exp(t)", name="X")
    assert effect("", params={"g": rs.link(source, "x")}, others=[source]) == -1
    for winner, sign in (("i == argmax(J)", 1), ("-(i == argmax(J))", -1), ("-min(J)", -1)):
        assert driven(f"r = {winner}").effect("S_to_P") == sign
    assert driven("r = argmax(J)").signs().effects()["S_to_P"] is None


def population(lines="dr/dt = -r \n y = r \n c : 1", size=2, **options):
    return rs.Population(size, lines, name="P", **options)


def alone(*arguments, **options):
    return rs.Network(population(*arguments, **options), dt=1)


OTHER = rs.Population(3, "r = 1*Hz : Hz", name="O")
LATE = xr.DataArray([1.0], {"time": [2]})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: alone("f(x) = g(x) \n g(x) = f(x) \n y = f(1)"), "calls itself"),
        (lambda: alone("f(x) = x \n y = f(1, 2)"), "takes 1 argument"),
        (lambda: alone("exp(x) = x"), "built in"),
        (lambda: alone("f(x) = x \n f = 1"), "already declared"),
        (lambda: alone("f(x) = x * x \n y = f(randn())"), "draw anew"),
        (lambda: alone("f(x) = x : Hz \n y = f(1)"), r"f\(\) gives 1"),
        (lambda: alone("f(x) = x*x \n y = " + "f(" * 40 + "t" + ")" * 40), "too long"),
        (lambda: alone("y = min(1, 2)"), "minimum"),
        (lambda: alone(threshold="r > 1"), "go together"),
        (lambda: alone(threshold="r - 1", reset="r = 0"), "a comparison"),
        (lambda: alone(threshold="q > 1", reset="r = 0"), "Unknown name 'q'"),
        (lambda: alone(threshold="r > 1", reset="y = 0"), "Only a state"),
        (lambda: alone(threshold="r > 1", reset="r = 1*ms"), "units do not match"),
        (lambda: alone(threshold="r > 1", reset="r = 0").vector_field(), "has a reset"),
        (lambda: alone("dr/dt = 1 \n n (shared)", threshold="r > 1", reset="n = 1"), "each unit"),
        (lambda: alone(bounds={"c": (0, 1)}), "no equation"),
        (lambda: alone(bounds=(0, 1)), "must be a dict"),
        (lambda: alone(params={"x": rs.link(OTHER, "r")}), r"shape \(3,\)"),
        (lambda: alone(params={"x": rs.link(OTHER[:1], "r")}), "not in the network"),
        (lambda: alone(params={"c": rs.link(OTHER[:1], "r")}), "is in Hz"),
        (lambda: alone().clamp("P.c", 1), "is a parameter"),
        (lambda: alone().clamp("P.r", 1 * Hz), "The clamp of 'P.r'"),
        (lambda: alone().clamp("P.r", LATE).run(4), "no value before"),
        (lambda: rs.Synapses(OTHER, OTHER, "w = 1", w=1), "must be a rule"),
        (lambda: circuit().run(1, inputs={"Q.x": 1}), "its link"),
    ],
)
def test_bad_use_names_its_cause(make, cause):
    with pytest.raises(RatesimError, match=cause):
        make()
