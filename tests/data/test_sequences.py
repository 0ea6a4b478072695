import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ratesim as rs
from ratesim.data import image_sequences, scale_variation, sequence_batches, sequence_indices


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(12, 60), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 99)
)
def test_sequences_count_up_without_replacement_until_a_class_runs_out(counts, length, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(counts)), counts))
    indices = sequence_indices(labels, length=length, seed=seed)
    assert indices.shape[1] == length
    assert len(np.unique(indices)) == indices.size
    assert (np.diff(labels[indices]) % len(counts) == 1 % len(counts)).all()
    left = counts - np.bincount(labels[indices].ravel(), minlength=len(counts))
    assert left.min() < np.ceil(length / len(counts))


def test_the_test_set_of_mnist_gives_the_990_trials_of_the_thesis():
    counts = [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    labels = np.repeat(range(10), counts)
    trials = [len(sequence_indices(labels, seed=seed)) for seed in range(20)]
    assert np.mean(trials) == pytest.approx(990, abs=8)


def test_starts_are_uniform_and_shuffled_steps_are_independent():
    labels = np.arange(9000) % 5
    assert stats.chisquare(np.bincount(labels[sequence_indices(labels)[:, 0]])).pvalue > 0.01
    steps = labels[sequence_indices(labels, shuffled=True)]
    transitions = stats.contingency.crosstab(steps[:, :-1].ravel(), steps[:, 1:].ravel()).count
    assert stats.chi2_contingency(transitions).pvalue > 0.01


def test_any_images_with_any_labels():
    names = np.array(["cat", "ant", "bee"] * 20)
    images = np.arange(60)[:, None, None, None] + np.ones((2, 1, 3))
    sequences = image_sequences(images, names, length=4, units=8, seed=(1, 2))
    assert sequences.dims == ("trial", "time", "unit")
    assert (names[sequences[..., 5].values.astype(int) - 1] == sequences.label.values).all()
    assert (sequences[..., 6:] == 0).all()
    assert " ".join(sequences.label.values[0]) in "ant bee cat ant bee cat"
    batches = list(sequence_batches(images, names, batch_size=4, length=4, units=8, seed=(1, 2)))
    np.testing.assert_array_equal(np.concatenate(batches), sequences[: len(sequences) // 4 * 4])
    assert not sequences.equals(image_sequences(images, names, length=4, units=8, seed=(1, 3)))


@pytest.mark.parametrize(
    ("images", "labels", "options", "message"),
    [
        (np.ones((19, 4)), [0, 1] * 10, {}, "19 images, but 20 labels"),
        (np.ones((20, 4)), [0, 1] * 10, {"units": 3}, "too many for 3 units"),
        (np.ones((20, 4)), [0, 1] * 10, {"length": 0}, "length must be"),
        (np.ones((20, 4)), [0, 1] * 10, {}, "too few for one batch of 32"),
        (np.ones((20, 4)), [0] * 19 + [7], {}, "class '7' has 1"),
        (np.ones((20, 4)), np.eye(20), {}, "one class for each image"),
        (np.ones((20, 4)), [0, np.nan] * 10, {}, "NaN"),
        ([np.ones(2), np.ones(3)] * 10, [0, 1] * 10, {}, "differ in size"),
    ],
)
def test_bad_input_is_named(images, labels, options, message):
    with pytest.raises(rs.RatesimError, match=message):
        sequence_batches(images, labels, **options)


@pytest.mark.parametrize("reliability", [0, 0.3, 0.8])
def test_transitions_have_the_stated_frequencies_whatever_came_before(reliability):
    labels = np.arange(40_000) % 4
    moves = np.diff(labels[sequence_indices(labels, reliability=reliability)]) % 4
    chances = (1 - reliability) / 4 + reliability * (np.arange(4) == 1)
    pairs = np.bincount((4 * moves[:, ::2] + moves[:, 1::2]).ravel())
    assert stats.chisquare(pairs, pairs.sum() * np.outer(chances, chances).ravel()).pvalue > 0.001


def test_all_three_functions_take_the_reliability_and_shuffled_is_none():
    labels = np.arange(400) % 4
    indices = sequence_indices(labels, reliability=0.5)
    images = np.arange(400)
    np.testing.assert_array_equal(image_sequences(images, labels, reliability=0.5)[..., 0], indices)
    batch = next(sequence_batches(images, labels, reliability=0.5))
    np.testing.assert_array_equal(batch[..., 0], indices[:32])
    shuffled = sequence_indices(labels, shuffled=True)
    np.testing.assert_array_equal(sequence_indices(labels, reliability=0), shuffled)


def test_variation_is_scaled_about_each_median():
    images, labels = np.uint8([[0], [7], [2], [10], [9]]), list("ababa")
    for factor, expected in ((0, [2, 8.5, 2, 8.5, 2]), (2, [-2, 5.5, 2, 11.5, 16])):
        np.testing.assert_array_equal(scale_variation(images, labels, factor)[:, 0], expected)
    np.testing.assert_array_equal(scale_variation(images, labels, 1), images)


def test_a_bad_reliability_or_factor_is_refused():
    labels = np.arange(90) % 3
    for bad in (-0.1, 80, np.nan, "high"):
        with pytest.raises(rs.RatesimError, match="probability from 0 to 1"):
            sequence_indices(labels, reliability=bad)
    with pytest.raises(rs.RatesimError, match="Give one"):
        sequence_indices(labels, reliability=0.5, shuffled=True)
    with pytest.raises(rs.RatesimError, match="at least 0"):
        scale_variation(labels, labels, -1)
    with pytest.raises(rs.RatesimError, match="4 images, but 90 labels"):
        scale_variation(np.ones((4, 2)), labels, 0.5)
