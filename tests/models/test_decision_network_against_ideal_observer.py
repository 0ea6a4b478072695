import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ratesim as rs
from ratesim import models, ms, second


def batches(epoch):
    for number in range(10):
        evidence, answers = models.decision_trials(64, seed=10 * epoch + number)
        yield {"sensors.evidence": evidence}, answers


@pytest.fixture(scope="module")
def trained():
    options = {"epochs": 12, "steps": 50, "lr": 0.01, "schedule": "cosine", "clip": 1.0}
    return rs.train(models.decision_network(), batches, models.decision_loss, **options)[0]


def decide(net, trials, backend):
    """The final activity of the choice units on new trials, and the share that is correct."""
    evidence, answers = models.decision_trials(trials, seed=1000)
    inputs = {"sensors.evidence": xr.DataArray(evidence, dims=("trial", "unit"))}
    rec = net.run(1 * second, inputs=inputs, record=[], seed=1000, backend=backend)
    votes = rec["final/choice"].I_e.values
    return votes, np.mean(votes.argmax(axis=1) == answers)


def test_training_brings_it_from_chance_to_near_the_ideal_observer(trained):
    # The last step's choice has seen 49 samples of each sensor, of deviation 0.25 * sqrt(5).
    ideal = stats.norm.cdf(np.array([0.1, 0.2, 0.4, 0.8]) * 7 / (0.25 * np.sqrt(10))).mean()
    assert decide(models.decision_network(), 4000, "numba")[1] < 0.6
    assert 0.9 < decide(trained, 4000, "numba")[1] < ideal + 0.01


def test_numba_makes_the_same_choices_as_torch(trained):
    compiled, reference = (decide(trained, 200, backend)[0] for backend in ("numba", "torch"))
    np.testing.assert_allclose(compiled, reference, atol=1e-9)


def test_no_sign_is_violated(trained):
    weights = np.concatenate([s.w.ravel() for s in trained.synapses.values()])
    assert weights.min() == 0  # some weights did press against the limit
    rec = trained.run(1 * second, trials=5)
    for name in ("E_to_E", "E_to_I", "E_to_choice"):
        assert not rec[name].inh.any()
    for name in ("I_to_E", "I_to_I"):
        assert not rec[name].exc.any()
        assert rec[name].inh.any()


def test_time_constants_and_biases_learn_within_their_bounds(trained):
    assert trained["E"].tau.min() >= 40 * ms
    assert trained["E"].tau.std() > 10 * ms
    assert trained["E"].bias.std() > 0.01
