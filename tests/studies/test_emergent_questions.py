"""The questions' measures, on networks that are wired by hand to have a known answer."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr
from scipy import stats

from ratesim.analyses.studies.emergent_pc import questions
from ratesim.analyses.studies.emergent_pc.questions import dale, hierarchy, movies, predictability
from ratesim.analyses.studies.emergent_pc.questions.method import (
    Condition,
    Experiment,
    Hypothesis,
    late_baselines,
    show,
)
from ratesim.analyses.studies.emergent_pc.questions.stimuli import Digits, Movies
from ratesim.data import LabelledImages
from ratesim.models import bathtub, convolutional_bathtub, hierarchical_bathtub

# Four classes, of which each lights one pixel. NEXT takes a class to the one after it.
DOTS = LabelledImages(
    np.tile(np.eye(4, dtype="f").reshape(4, 2, 2), (150, 1, 1)), np.arange(600) % 4
)
DIGITS = Digits(DOTS, DOTS)
ONE, NEXT, NONE = np.eye(4), np.roll(np.eye(4), 1, axis=0), np.zeros((4, 4))
# Error units excite a ring of four free units, which two steps later inhibit the right pixel.
GAIN = 0.01
UP, RING, DOWN = GAIN * ONE, NEXT, -NEXT @ NEXT / GAIN


def measured(question, net, stimuli=DIGITS):
    condition = Condition("wired", stimuli, lambda seed: net, epochs=1)
    return question.measure(Experiment("test", condition, 0), net, None)


@pytest.mark.parametrize("reliability", [0, 0.2, 0.6, 1])
def test_the_ideal_observer_bets_on_a_dot_only_if_it_is_likelier_than_not(reliability):
    digits = replace(DIGITS, reliability=reliability)
    hit = reliability + (1 - reliability) / 4
    assert digits.ideal_activity == pytest.approx(min(1, 2 * (1 - hit)) / 4, abs=0.015)
    assert late_baselines(digits.like_training)["global median"] == 1 / 4


def test_a_ring_of_prediction_units_is_found_and_its_lesion_costs_everything():
    net = bathtub(8)
    net["tub_to_tub"].w = np.block([[NONE, DOWN], [UP / 2, RING]])
    found = measured(predictability, net)
    # The ring gathers half of each error, two steps late, and so overshoots.
    errors, known = [1.0, 1.0], 0.0
    for step in range(2, 9):
        known += max(errors[step - 2], 0) / 2
        errors.append(1 - known)
    assert errors[5:] == [-0.25] * 4
    assert found["prediction_units"] == 4
    assert found["prediction_rate"] == pytest.approx(1.25 * GAIN)
    assert found["saving"] == pytest.approx(0.75 - 1.25 * GAIN)
    assert found["lesion_cost"] == pytest.approx(0.75 - 0.75 * GAIN)
    assert (found["ideal_saving"], found["error_rate"], found["surprise"]) == (1, 0, 1)
    assert [found["cancelled"], found["cancelled_by_errors"]] == pytest.approx([1.25, 0])


def test_errors_go_up_and_predictions_down_in_a_hierarchy_that_is_built_so():
    net = hierarchical_bathtub((4, 4, 4))
    wired = {"area1_to_area2": UP / 2, "area2_to_area2": RING, "area2_to_area1": DOWN}
    for name, synapses in net.synapses.items():
        synapses.w = wired.get(name, NONE)
    found = measured(hierarchy, net)
    assert [found["from_above_1"], found["from_within_1"]] == pytest.approx([1.25, 0])
    assert found["gap"] == pytest.approx(0.75 - 1.25 * GAIN)
    # A deviant in another class adds an error of 1, and so 0.5 to the ring's 1.25.
    labels = DIGITS.ordered.labels.values[:, 5]
    added = 0.5 * np.mean(labels != np.roll(labels, 1))
    assert found["surprise_up_1"] == 1
    assert found["surprise_down_1"] == pytest.approx(added / (2.5 + added))
    assert found["lesion_cost_1"] > 0.7
    assert found["lesion_cost_2"] == found["surprise_up_2"] == found["size_down_2"] == 0


def test_inhibitory_units_carry_a_prediction_that_an_excitatory_ring_holds():
    net = bathtub(12, sign=[1] * 8 + [-1] * 4)
    # The inhibitory units copy what the excitatory ring receives.
    ring = [UP / 2, RING, NONE]
    net["tub_to_tub"].w = np.block([[NONE, NONE, DOWN], ring, ring])
    found = measured(dale, net)
    assert found["gap"] == pytest.approx(0.75 - 2.5 * GAIN)
    shares = [found["cancelled_by_inhibition"], found["cancelled_by_excitation"]]
    assert shares == pytest.approx([1.25, 0])
    assert [found["correlation"], found["imbalance"]] == pytest.approx([1, 0.25 / 2.25])
    assert found["inhibitory_lesion_cost"] > found["excitatory_lesion_cost"] > 0.2


def test_directions_are_read_from_the_next_frame_and_not_from_an_earlier_one(monkeypatch):
    monkeypatch.setattr(questions.stimuli, "TEST_MOVIES", 20)
    noise = Movies(np.random.default_rng(0).random((12, 1, 24, 24), dtype="f"))
    frames = noise.steady(1, seed=0).isel(channel=0)
    assert movies.direction_read(3 * frames.values + 1, frames) == 1
    assert movies.direction_read(frames.roll(time=2).values, frames) == 0
    net = convolutional_bathtub((2, 12, 12))
    net["tub_to_tub"].w = np.zeros((2, 2, 3, 3))
    found = measured(movies, net, noise)
    # The mean of a uniform number, and its mean distance from its median and from another.
    errors = [found[name] for name in ("error", "median_error", "copy_error")]
    assert errors == pytest.approx([1 / 2, 1 / 4, 1 / 3], abs=0.02)
    train, test = noise.split(seed=8)
    np.testing.assert_array_equal(test, noise.images[[2, 8]])
    assert len(train) == 10


def test_a_claim_holds_only_if_its_whole_interval_does():
    values = [0.9, 1.0, 1.4]
    results = xr.Dataset({"x": ("seed", values), "broken": ("seed", [1, np.nan, 1])})
    low, high = stats.ttest_1samp(values, 0).confidence_interval()

    def holds(side, threshold, name="x"):
        return Hypothesis("", "", lambda r: r[name], side, threshold).judge("", results).holds

    assert [holds("above", low - 1e-6), holds("below", high + 1e-6)] == [True, True]
    assert [holds("above", low + 1e-6), holds("below", high - 1e-6)] == [False, False]
    assert [holds("above", 0, "broken"), holds("below", 9, "broken")] == [False, False]


def test_each_training_has_its_own_file_and_its_loss_counts_every_area():
    noise = np.random.default_rng(0).random(DOTS.images.shape, dtype="f")
    data = LabelledImages(noise, DOTS.labels)
    asked = [
        *questions.experiments(data, data, 2, [0, 1]),
        *questions.experiments(data, data, 4, [0]),
    ]
    assert len({(one.folders, one.name) for one in asked}) == len(asked)

    one = next(one for one in asked if one.name == "3-areas-seed0")
    net, lessons = one.untrained(), one.lessons(None)
    batch = next(iter(lessons.batches(0)))["area1.x"]
    loss = lessons.loss(net.to_torch(backend="torch")(9, {"area1.x": torch.tensor(batch)}))
    rec = show(net, xr.DataArray(batch, dims=("trial", "time", "unit")), None)
    activity = np.concatenate([rec[name].a for name in net.populations], axis=-1)
    assert loss.item() == pytest.approx(9 * abs(activity).mean(), rel=1e-5)
