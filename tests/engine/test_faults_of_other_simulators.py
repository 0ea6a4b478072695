"""Each test rules out a kind of fault that users have reported in another simulator."""

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import xarray as xr
from support import CURRENT, joined, recurrent, sweep

import ratesim as rs
from ratesim import ms, second


def relay(size, **options):
    source, target = rs.Population(size, "r", name="A"), rs.Population(size, "I", name="B")
    return [source, target, rs.Synapses(source, target, CURRENT, **options)]


def test_a_delay_equation_matches_its_method_of_steps_solution(backend):  # Brian 2, 467
    cells = rs.Population(1, "dr/dt = I \n I", name="P")
    cells.r = 1
    network = rs.Network(cells, rs.Synapses(cells, cells, CURRENT, w=-1, delay=1), dt=0.002)
    r = network.run(3, every=0.1, backend=backend)["P"].r[:, 0]
    t = r.time.values
    exact = 1 - t + np.maximum(t - 1, 0) ** 2 / 2 - np.maximum(t - 2, 0) ** 3 / 6
    np.testing.assert_allclose(r, exact, atol=0.002)


@pytest.mark.parametrize("steps", [0, 1, 20])
def test_a_pulse_arrives_exactly_its_delay_later(steps, backend):  # BrainPy, 709
    network = rs.Network(*relay(1, w=1, delay=steps * 0.1 * ms), dt=0.1 * ms)
    pulse = xr.DataArray([1, 0], {"time": [0.3, 0.4]})
    rec = network.run(3 * ms, inputs={"A.r": pulse}, backend=backend)
    assert np.flatnonzero(rec["B"].I).tolist() == [3 + steps]


@pytest.mark.parametrize("storage", [np.array, scipy.sparse.csr_array])
def test_no_backend_ignores_delays_for_each_synapse(storage, backend):  # Brian2GeNN, 49
    network = rs.Network(*relay(3, w=storage(np.eye(3)), delay=storage(np.diag([4, 0, 7]))), dt=1)
    rec = network.run(12, inputs={"A.r": xr.DataArray([1, 0], {"time": [2, 3]})}, backend=backend)
    assert rec["B"].I.argmax("time").values.tolist() == [6, 2, 9]


def test_two_projections_sum_into_one_variable(backend):  # Brian 2, 766
    source, target, first = relay(1, w=2)
    second_one = rs.Synapses(source, target, CURRENT, w=-5, name="other")
    rec = rs.Network(source, target, first, second_one, dt=1).run(
        1, inputs={"A.r": 3}, backend=backend
    )
    assert (rec["A_to_B"].exc.item(), rec["other"].inh.item(), rec["B"].I.item()) == (6, -15, -9)


@pytest.mark.parametrize("dt", [0.1 * ms, 0.002 * second])
def test_synaptic_equations_use_the_networks_step(dt, backend):  # Brian 2, 1248
    source, target, _ = relay(2, w=0)
    growing = rs.Synapses(source, target, "dw/dt = 3 * Hz", w=0)
    rec = rs.Network(source, target, growing, dt=dt).run(20 * ms, backend=backend)
    np.testing.assert_allclose(rec["final/A_to_B"].w, 0.06)


@pytest.mark.parametrize("dt", [0.1, 0.02])
def test_noise_is_normal_and_its_effect_does_not_depend_on_dt(dt, backend):  # BrainPy, 850 and 713
    cells = rs.Population(
        4000,
        "dx/dt = -x / tau + 3 * sqrt(2 / tau) * xi \n dB/dt = xi : ms**0.5",
        name="P",
        params={"tau": 2 * ms},
    )
    network = rs.Network(cells, dt=dt * ms, method="heun")
    assert network.run(8 * ms, record=[], backend=backend)["final/P"].x.var() == pytest.approx(
        9, rel=0.08
    )
    increments = network.run(5 * dt * ms, backend=backend)["P"].B.diff("time") / dt**0.5
    assert scipy.stats.kstest(increments.values.ravel(), "norm").pvalue > 0.001


def test_a_noisy_run_is_the_same_when_cut_into_chunks(backend):  # neurolib, 52
    network = recurrent(cell="dr/dt = -r + I + xi \n I \n drive", delay=0.4)
    first = network.run(0.7, seed=3, backend=backend)
    both = joined(first, network.run(1.3, start=first, backend=backend), "P")
    np.testing.assert_array_equal(both.r, network.run(2, seed=3, backend=backend)["P"].r)


def test_the_recorded_random_value_is_the_one_used(backend):  # Brian 2, 721
    cells = rs.Population(3, "dx/dt = kick \n kick = xi + randn()", name="P")
    rec = rs.Network(cells, dt=0.25, method="heun").run(5, backend=backend)["P"]
    np.testing.assert_allclose(rec.x.diff("time"), 0.25 * rec.kick[:-1], atol=1e-14)


def test_no_state_leaks_between_batch_elements(backend):  # Nengo, 888
    network = recurrent(
        line="I_post = w * prev(r_pre) (summed) \n dw/dt = r_pre * r_post", delay=0.2
    )
    together = network.run(
        2, inputs={"P.drive": sweep("level", np.linspace(-2, 2, 9))}, backend=backend
    )
    for level in (-2, 0.5):
        alone = network.run(2, inputs={"P.drive": level}, backend=backend)
        np.testing.assert_allclose(together["P"].r.sel(level=level), alone["P"].r, atol=1e-14)


def test_steps_are_counted_in_integers(backend):  # Brian 2, 949
    network = recurrent()
    for steps in (3, 7, 29, 57):
        assert network.run(steps * 0.1, backend=backend)["P"].sizes["time"] == steps
    with pytest.raises(rs.RatesimError, match="whole number"):
        network.run(0.25, backend=backend)


def test_signs_hold_after_initialisation_training_and_reloading(tmp_path):  # PsychRNN, 35
    signs = np.array([1, 1, -1, -1])
    cells = rs.Population(4, "dr/dt = -r + relu(1 + I - J) \n I \n J", name="P", sign=signs)
    added = rs.Synapses(
        cells, cells, CURRENT, w=np.full((4, 4), 0.05) * signs, trainable=True, name="added"
    )
    taken = rs.Synapses(
        cells, cells, "J_post = w * r_pre (summed)", w=-added.w, trainable=True, name="taken"
    )
    trained, _ = rs.train(
        rs.Network(cells, added, taken, dt=0.2),
        [{}] * 30,
        lambda out: out["P.r"].mean(),
        steps=6,
        lr=0.02,
    )
    trained.save(tmp_path / "trained.nc")
    loaded = rs.load(tmp_path / "trained.nc")
    for effective in (loaded["added"].w, -loaded["taken"].w):
        assert (effective[:, :2] == 0).all()
        assert (effective[:, 2:] < -0.05).all()
    with pytest.raises(rs.RatesimError, match="Dale"):
        loaded["added"].w = -np.ones((4, 4))


@pytest.mark.parametrize("summand", ["w * cos(r_pre)", "w * cos(r_pre - r_post)"])
def test_a_zero_weight_no_synapse_and_a_lesion_deliver_the_same(summand, backend):  # PyRates, 26
    line = f"I_post = {summand} (summed)"
    intact = recurrent(line=line)
    zeroed = intact["P_to_P"].w * [1, 1, 0, 1, 1]
    networks = (
        recurrent(w=zeroed, line=line),
        recurrent(w=scipy.sparse.csr_array(zeroed), line=line),
        intact.lesion("P", [2]),
    )
    first, *others = (network.run(1, backend=backend)["P_to_P"].dataset for network in networks)
    for other in others:
        xr.testing.assert_allclose(first, other, rtol=0, atol=1e-15)


def test_wiring_follows_the_seed_and_delays_are_saved_as_times(tmp_path):  # ANNarchy 5.0
    def network(seed):
        return rs.Network(*relay(20, w=rs.connect.random(0.5), delay=2 * ms), dt=1 * ms, seed=seed)

    network(1).save(tmp_path / "network.nc")
    loaded = rs.load(tmp_path / "network.nc")
    assert (loaded["A_to_B"].w != network(1)["A_to_B"].w).nnz == 0
    assert (loaded["A_to_B"].w != network(2)["A_to_B"].w).nnz > 0
    finer = rs.Network(*loaded.objects.values(), dt=0.25 * ms)
    rec = finer.run(5 * ms, inputs={"A.r": xr.DataArray([1], {"time": [1]})})
    assert (rec["B"].I.sum("unit") > 0).idxmax() == 3
