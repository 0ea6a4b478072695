import numpy as np
import pytest
import xarray as xr

from ratesim import Hz, analyses, models, ms, second


@pytest.mark.parametrize("seed", range(3))
def test_ojas_rule_finds_the_first_principal_component(seed):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    samples = rng.normal(size=(20_000, 5)) * [1.5, 1, 0.7, 0.5, 0.2] @ rotation
    inputs = {"inputs.x": xr.DataArray(samples, dims=("time", "unit"))}
    rec = models.oja(5, seed=seed).run(20 * second, inputs=inputs, record=[])
    w = rec["final/inputs_to_cell"].w.values[0]
    component = np.linalg.svd(samples, full_matrices=False).Vh[0]
    assert np.linalg.norm(w) == pytest.approx(1, abs=0.01)
    assert abs(w @ component) > 0.99


@pytest.mark.parametrize("target", [5.0, 12.0])
def test_inhibition_learns_to_balance_excitation_at_the_target_rate(target):
    net = models.inhibitory_plasticity(target=target * Hz)
    learning = net.run(60 * second, record=["I_to_cell.w"], every=100 * ms)
    assert learning["I_to_cell"].w.min() >= 0

    before, after = (
        state.run(30 * second, plastic=False, seed=1, every=5 * ms).sel(time=slice(200, None))
        for state in (net, net.with_state(learning))
    )
    excitatory = net["channels_to_cell"].w[0]
    assert before["cell"].r.mean() == pytest.approx(10 * excitatory.sum(), rel=0.05)
    # Learning stops when the rate is the target on average, weighted by each interneuron's rate.
    late = net.run(30 * second, start=learning, every=5 * ms)
    weighted = (late["I"].r * late["cell"].r.sel(unit=0)).mean("time") / late["I"].r.mean("time")
    np.testing.assert_allclose(weighted, target, rtol=0.01)
    assert after["cell"].r.mean() == pytest.approx(target, rel=0.1)

    inhibitory = learning["I_to_cell"].w.sel(time=slice(30_000, None)).mean("time")[0]
    assert np.corrcoef(excitatory, inhibitory)[0, 1] > 0.99
    drives = analyses.drive(after, "cell")
    assert analyses.ei_correlation(drives).peak > 0.95
    expected = target / (20 * excitatory.sum() - target)
    assert analyses.balance(drives).balance.item() == pytest.approx(expected, rel=0.15)


def test_a_target_out_of_reach_leaves_inhibition_at_zero_and_not_below(backend):
    net = models.inhibitory_plasticity(target=200 * Hz)
    net["I_to_cell"].w = 0.1
    rec = net.run(100 * ms, backend=backend, record=[])
    assert (rec["final/I_to_cell"].w == 0).all()
