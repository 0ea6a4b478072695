import numpy as np
import pytest
from scipy import stats

import ratesim as rs
from ratesim.data import panning_movies

IMAGES = np.random.default_rng(0).random((3, 2, 14, 17), dtype="float32")


def moves(movies):
    return np.diff(movies.top), np.diff(movies.left)


@pytest.mark.parametrize(("speed", "reliability"), [(1, 1), (2, 1), (2, 0.5)])
def test_frames_are_slices_that_move_at_the_speed(speed, reliability):
    options = {"length": 5, "speed": speed, "reliability": reliability, "channels": 3}
    movies = panning_movies(IMAGES, 40, (6, 4), **options)
    assert (movies.shape, movies.dtype) == ((40, 5, 3, 6, 4), "float32")
    for trial, time in np.ndindex(40, 5):
        top, left = movies.top.values[trial, time], movies.left.values[trial, time]
        source = IMAGES[movies.image.values[trial], :, top : top + 6, left : left + 4]
        assert np.array_equal(movies.values[trial, time, :2], source)
    assert not movies[:, :, 2].any()
    assert (np.abs(moves(movies)).max(axis=0) == speed).all()
    assert (movies.top.min(), movies.top.max(), movies.left.max()) == (0, 8, 13)


@pytest.mark.parametrize("reliability", [0, 0.6, 1])
def test_directions_are_uniform_and_last_as_stated(reliability):
    dy, dx = moves(panning_movies(IMAGES, 4000, (1, 1), reliability=reliability))
    direction = 3 * dy + dx
    counts = np.unique(direction[:, -1], return_counts=True)[1]
    assert len(counts) == 8
    assert stats.chisquare(counts).pvalue > 0.001
    kept = (np.diff(direction) == 0).mean()
    assert kept == pytest.approx(reliability + (1 - reliability) / 8, abs=0.01)


def test_the_seed_fixes_the_movies():
    first, again, other = (panning_movies(IMAGES, 4, (3, 3), seed=(1, k)) for k in (0, 0, 1))
    assert first.identical(again)
    assert not first.equals(other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGES[:, 0]}, "For grey images"),
        ({"images": [IMAGES[0], IMAGES[0, :, 1:]]}, "differ in size"),
        ({"shape": (7, 7)}, "travels 8 pixels does not fit"),
        ({"shape": 4}, "height, width"),
        ({"speed": 0.5}, "speed must be a whole number"),
        ({"count": 0}, "count must be"),
        ({"channels": 1}, "2 channels, too many"),
        ({"reliability": 2}, "probability"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(rs.RatesimError, match=message):
        panning_movies(**{"images": IMAGES, "count": 2, "shape": (4, 4), **change})
