import tracemalloc

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import wilcoxon

import ratesim as rs
from ratesim import analyses

ANGLES = np.arange(-90, 90, 15.0)
DY, DX = np.mgrid[-4:5, -4:5]
BEARING = np.degrees(np.arctan2(-DY, DX))


def planted(channel, orientation, strength=1.0, images=6, seed=0):
    """Weak noise, and in each image a peak of `channel` with the given field around it."""
    rng = np.random.default_rng(seed)
    activity = 1 + 0.01 * rng.random((images, len(ANGLES), 30, 34))
    tuning = strength * (1 + np.cos(2 * np.radians(ANGLES[:, None, None] - orientation)))
    for image in activity:
        y, x = rng.integers(20, size=2)
        image[:, y : y + 9, x : x + 9] += tuning
        image[channel, y + 4, x + 4] += 5
    return activity


def field_of(activity, orientations=ANGLES, **options):
    return analyses.association_field(
        analyses.interaction_maps(activity, orientations, peaks=1), **options
    )


def angle_between(a, b):
    return np.abs((np.asarray(a) - np.asarray(b) + 90) % 180 - 90)


def test_maps_match_a_plain_loop_with_silent_and_rare_channels():
    rng = np.random.default_rng(0)
    activity = rng.random((5, 4, 11, 13)) * (
        rng.random((5, 4, 11, 13)) < [[[0.5]], [[0.03]], [[0.3]], [[0.3]]]
    )
    activity[1, 2] = 0
    maps = analyses.interaction_maps(activity, [0, 30, 60, np.nan], radius=2, peaks=4)
    own = analyses.around_peaks(activity**2, activity, [0, 30, 60, np.nan], radius=2, peaks=4)
    assert list(maps.centre) == [0, 1, 2]
    for centre, channel in np.ndindex(3, 3):
        found = []
        for index, image in enumerate(activity):
            inner = [(image[centre, y, x], y, x) for y in range(2, 9) for x in range(2, 11)]
            best = [(y, x) for value, y, x in sorted(inner)[-4:] if value > 0]
            if best and image[channel].any():
                near = np.array([image[channel, y - 2 : y + 3, x - 2 : x + 3] for y, x in best])
                found.append(near.mean(0) / image[channel].mean() - 1)
                if channel == centre:
                    np.testing.assert_allclose(own[index, centre], np.mean(near**2, 0))
        np.testing.assert_allclose(maps.modulation[centre, channel], np.mean(found, 0), atol=1e-12)
        assert maps.images[centre, channel] == len(found)


@pytest.mark.parametrize("channel", [0, 3, 8])
@pytest.mark.parametrize("geometry", ["colinear", "cocircular"])
def test_a_planted_geometry_is_recovered(channel, geometry):
    axis = ANGLES[channel]
    ideal = axis + 0 * BEARING if geometry == "colinear" else 2 * BEARING - axis
    ideal[4, 4] = axis
    field = field_of(planted(channel, ideal))
    assert angle_between(field.orientation.sel(centre=channel), ideal).max() < 1
    result = analyses.alignment(field).sel(centre=channel)
    assert (result.deviation.sel(geometry=geometry) < 0.5).all()
    assert (result.deviation.drop_sel(geometry=geometry) > 20).all()
    assert (result["index"].sel(geometry=geometry) > 50).all()


def test_unstructured_activity_is_at_chance():
    result = analyses.alignment(field_of(np.random.default_rng(0).random((40, 12, 20, 20))))
    np.testing.assert_allclose(result.chance, 45, atol=3)
    np.testing.assert_allclose(result["index"].median("centre"), 1, atol=0.1)


@pytest.mark.parametrize("channel", [2, 6, 10])
def test_strength_planted_along_the_axis_shows_in_the_end_zone_and_the_profile(channel):
    along = np.abs(np.sin(np.radians(BEARING - ANGLES[channel]))) <= 0.625
    along[4, 4] = False
    weak, strong = (
        field_of(
            planted(channel, ANGLES[channel] + 0 * BEARING, 0.1 * (1 + gain * along))
        ).magnitude
        for gain in (0, 1)
    )
    ratio = (analyses.zone_means(strong) / analyses.zone_means(weak)).sel(centre=channel)
    np.testing.assert_allclose(ratio.sel(zone=["end", "side", "centre"]), [2, 1, 1], rtol=0.1)
    profile = (analyses.axis_profile(strong) / analyses.axis_profile(weak)).sel(centre=channel)
    np.testing.assert_allclose(profile.sel(distance=[-4, -3, 0, 3, 4]), [2, 2, 1, 2, 2], rtol=0.1)


def test_the_zones_of_a_horizontal_centre():
    masks = analyses.zones(field_of(planted(6, BEARING))).sel(centre=6)
    drawn = np.select(list(masks.values), ["e", "s", "c"], ".")
    assert ["".join(row) for row in drawn[:5]] == [
        "sssssssss",
        "essssssse",
        "eesssssee",
        "eee...eee",
        "eeeeceeee",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_rotating_the_activity_rotates_the_result(seed):
    rng = np.random.default_rng(seed)
    activity, angles = rng.random((3, 7, 15, 18)) ** 4, rng.uniform(-90, 90, 7)
    turned_activity = np.rot90(activity, axes=(2, 3))
    field, turned = field_of(activity, angles), field_of(turned_activity, angles + 90)
    expected = np.rot90(field.orientation.values, axes=(1, 2)) + 90
    assert angle_between(turned.orientation, expected).max() < 1e-6
    np.testing.assert_allclose(turned.magnitude, np.rot90(field.magnitude.values, axes=(1, 2)))
    for measure in (analyses.zone_means, lambda m: analyses.axis_profile(m).sum("distance")):
        np.testing.assert_allclose(measure(turned.magnitude), measure(field.magnitude))
    np.testing.assert_allclose(*(analyses.alignment(f).deviation for f in (turned, field)))
    # Single angles lack this symmetry, which is why they are not the default.
    single = field_of(activity, angles, angles="single").magnitude.sum()
    assert (
        abs(field_of(turned_activity, angles + 90, angles="single").magnitude.sum() / single - 1)
        > 1e-4
    )


def test_batches_and_merging_equal_one_array():
    activity = planted(1, BEARING)
    activity[:2, 3] = 0
    whole = analyses.interaction_maps(activity, ANGLES)
    batches = [activity[:2], activity[2:]]
    xr.testing.assert_allclose(analyses.interaction_maps(iter(batches), ANGLES), whole)
    merged = analyses.merge_maps(analyses.interaction_maps(part, ANGLES) for part in batches)
    xr.testing.assert_allclose(merged.modulation, whole.modulation)
    labelled = xr.DataArray(activity, dims=("trial", "channel", "y", "x")).transpose()
    xr.testing.assert_allclose(analyses.interaction_maps(labelled, ANGLES), whole)


def test_memory_does_not_grow_with_the_number_of_images():
    def peak(batches):
        tracemalloc.start()
        analyses.interaction_maps((planted(0, BEARING, seed=n) for n in range(batches)), ANGLES)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20) < 1.1 * peak(3)


def test_a_centre_that_never_fires_is_left_out_of_the_summary():
    activity = planted(1, BEARING)
    activity[:, 0] = 0
    means = analyses.zone_means(field_of(activity).magnitude).sel(zone="end")
    assert list(means.isnull()) == [True] + [False] * 11
    summary = analyses.summarize_ratios(means)
    assert summary["median"] == np.median(means[1:])
    assert summary.p == wilcoxon(means.values[1:] - 1).pvalue


@pytest.mark.parametrize(
    ("activity", "message"),
    [
        (-np.ones((1, 12, 9, 9)), "not negative"),
        (np.ones((1, 11, 9, 9)), "11 channels"),
        (np.ones((1, 12, 8, 9)), "too small"),
        (np.ones((2, 1, 12, 9, 9)), "axes"),
        ([], "no images"),
    ],
)
def test_bad_activity_is_refused(activity, message):
    with pytest.raises(rs.RatesimError, match=message):
        analyses.interaction_maps(activity, ANGLES)


def test_bars_are_drawn_at_the_fields_angle():
    field = field_of(planted(8, 30 + 0 * BEARING)).sel(centre=8)
    ax = analyses.plot_association_field(field, ax=Figure().subplots())
    (run, fall), *_ = np.diff(ax.collections[-1].get_segments()[0], axis=0)
    assert np.degrees(np.arctan2(-fall, run)) == pytest.approx(30, abs=1)


def test_the_mean_of_equal_blocks_vectors_gives_the_field_of_all_images():
    activity = planted(3, BEARING)
    parts = [analyses.interaction_maps(some, ANGLES, peaks=1) for some in np.split(activity, 3)]
    mean = xr.concat([analyses.field_vectors(part) for part in parts], "block").mean("block")
    field = analyses.association_field(mean, angles="single")
    np.testing.assert_allclose(field.magnitude, field_of(activity, angles="single").magnitude)


def test_signed_activity_keeps_its_negative_values():
    activity = np.array([[[[-1.0, 1, 1], [1, 3, 1], [1, 1, 1]]]])
    maps = analyses.interaction_maps(activity, [0], radius=1, signed=True)
    np.testing.assert_allclose(maps.modulation, activity - 1)
