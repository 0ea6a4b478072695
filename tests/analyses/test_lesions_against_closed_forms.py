"""Lesion studies of a linear readout, where each unit's share is known."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import ratesim as rs
from ratesim import analyses

WEIGHTS = np.array([1.0, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048])
RATES = xr.DataArray(np.random.default_rng(0).normal(1, 0.5, (8, 12)), dims=("trial", "unit"))
SHARES = RATES.values * WEIGHTS
RUN = {"inputs": {"P.r": RATES}, "backend": "numpy"}


def readout(weights=WEIGHTS, shape=None, lines="r : 1"):
    cells = rs.Population(shape or len(weights), lines, name="P")
    cells.r = 1
    out = rs.Population(1, "I : 1 \n y = I", name="out")
    line = "I_post = w * r_pre (summed)"
    return rs.Network(cells, out, rs.Synapses(cells, out, line, w=weights[None]), dt=1)


def output(rec):
    return rec["out"].I.isel(time=-1, unit=0, drop=True)


def test_effects_and_intervals_are_those_of_a_paired_test():
    lesions = {"two": ("P", [1, 3]), "mask": ("P", WEIGHTS > 1000), "all": "P_to_out"}
    study = analyses.lesion_study(readout(), lesions, output, 2, controls=3, **RUN)
    for label, units in {"two": [1, 3], "mask": [10, 11], "all": slice(None)}.items():
        row, lost = study.sel(lesion=label), -SHARES[:, units].sum(1)
        expected = stats.ttest_1samp(lost, 0)
        np.testing.assert_allclose(row.lesioned - row.intact, lost)
        np.testing.assert_allclose([row.effect, row.p], [lost.mean(), expected.pvalue])
        np.testing.assert_allclose(
            [row.effect_low, row.effect_high], expected.confidence_interval()
        )
    assert study.p_control.isnull().values.tolist() == [False, False, True]


@pytest.mark.parametrize("pool", ["population", "spared"])
def test_controls_have_the_same_size_and_come_from_the_pool(pool):
    lesions = {"low": ("P", range(4))}
    study = analyses.lesion_study(readout(), lesions, output, 1, pool=pool, backend="numpy")
    # The weights are powers of two, so an effect's binary digits are the lesioned units.
    drawn = [int(-effect) for effect in study.control_effect.values[0]]
    assert {units.bit_count() for units in drawn} == {4}
    assert len(set(drawn)) > 10
    assert any(units & 0b1111 for units in drawn) == (pool == "population")
    assert study.effect_low.isnull().all()
    assert study.excess.item() == pytest.approx(-15 + np.mean(drawn))


def test_results_depend_on_neither_batching_nor_other_lesions():
    one = {"a": ("P", [0, 5])}
    alone = analyses.lesion_study(readout(), one, output, 1, controls=4, memory=1, **RUN)
    more = {"b": {"P": [2], "P_to_out": None}} | one
    together = analyses.lesion_study(readout(), more, output, 1, controls=4, **RUN)
    xr.testing.assert_allclose(alone, together.sel(lesion=["a"]))


def test_noise_is_shared_so_that_an_idle_unit_has_exactly_no_effect():
    net = readout(np.array([0.0, 1, 1]), lines="dr/dt = -r + xi")
    result = analyses.lesion_map(net, "P", output, 3, trials=5, memory=1, backend="numpy")
    assert result.intact.std() > 0.1
    assert (result.effect[0], result.effect_high[0], result.p[0]) == (0, 0, 1)


def test_a_lesion_starts_at_its_onset_and_other_dimensions_stay():
    levels = xr.DataArray([1.0, 3.0], coords={"level": [1.0, 3.0]})
    study = analyses.lesion_study(
        readout(),
        {"one": ("P", [2]), "all": "P_to_out"},
        lambda rec: rec["out"].I.sum("unit"),
        4,
        controls=2,
        onset=2,
        inputs={"P.r": levels},
        backend="numpy",
    )
    np.testing.assert_array_equal(
        study.effect.sel(level=3), [[0, 0, -12, -12], [0, 0, -12285, -12285]]
    )


def test_random_lesions_are_not_found_special_and_intervals_cover():
    """Units differ, and so do trials. Each of 300 worlds is one draw of both."""
    rng = np.random.default_rng(1)
    worlds = {"world": np.arange(300)}
    own = xr.DataArray(rng.normal(size=(300, 40)), worlds, ("world", "unit"))
    shared = xr.DataArray(rng.normal(0, 0.3, (300, 6)), worlds, ("world", "trial"))
    study = analyses.lesion_study(
        readout(np.ones(40)),
        {"first": ("P", range(5))},
        output,
        1,
        controls=19,
        inputs={"P.r": own + shared},
        backend="numpy",
    ).squeeze("lesion")
    truth = -5 * own.mean("unit")
    assert 0.92 < ((study.control_low < truth) & (truth < study.control_high)).mean() < 0.995
    assert 0.02 < (study.p_control <= 0.05).mean() < 0.09


def test_dose_response_removes_the_highest_ranked_first():
    curve = analyses.dose_response(
        readout(), "P", output, 1, fractions=[0, 0.25, 1], rank_by=WEIGHTS, controls=3, **RUN
    )
    means = SHARES.mean(0)
    np.testing.assert_allclose(curve.effect, [0, -means[-3:].sum(), -means.sum()])
    np.testing.assert_allclose(curve.control_mean[[0, 2]], [0, -means.sum()])
    assert list(curve["count"]) == [0, 3, 12]
    assert list(curve.p_control[[0, 2]]) == [1, 1]


def test_maps_of_units_sheets_and_projections():
    result = analyses.lesion_map(readout(), "P", output, 1, **RUN)
    np.testing.assert_allclose(result.effect, -SHARES.mean(0))
    np.testing.assert_allclose(result.q, stats.false_discovery_control(result.p))
    sheet = analyses.lesion_map(readout(shape=(3, 4)), "P", output, 1, backend="numpy")
    np.testing.assert_array_equal(sheet.effect.transpose("y", "x"), -WEIGHTS.reshape(3, 4))
    whole = analyses.lesion_map(readout(), None, output, 1, backend="numpy")
    assert whole.effect.sel(projection="P_to_out") == -WEIGHTS.sum()
    each = analyses.lesion_map(readout(), "P", lambda rec: rec["out"].I[0], 1, backend="numpy")
    assert each.effect.dims == ("lesioned_unit", "unit")


def test_memory_stays_within_its_budget():
    net = readout(np.ones(100), lines="dr/dt = -r")
    one = net.run(500, backend="numpy").nbytes
    tracemalloc.start()
    analyses.lesion_map(net, "P", output, 500, memory=40 * one, backend="numpy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * one


@pytest.mark.parametrize(
    ("lesion", "options", "cause"),
    [
        (("p", [0]), {}, "Did you mean 'P'"),
        (("P", [12]), {}, "only 12"),
        (("P_to_out", [0]), {}, "lesioned whole"),
        (("P", range(7)), {"pool": "spared"}, "too few"),
        ([0, 1], {}, "A lesion is"),
        ("P", {"onset": 5}, "outside the run"),
    ],
)
def test_errors_name_the_cause(lesion, options, cause):
    with pytest.raises(rs.RatesimError, match=cause):
        analyses.lesion_study(readout(), {"x": lesion}, output, 1, backend="numpy", **options)


def test_rounding_in_a_batch_is_no_effect_on_any_backend(backend):
    weights = np.random.default_rng(2).uniform(size=40) * (np.arange(40) >= 20)
    result = analyses.lesion_map(
        readout(weights), "P", output, 1, trials=3, dtype="float32", backend=backend
    )
    np.testing.assert_allclose(result.effect, -weights, atol=1e-5)
    assert (result.p[:20] == 1).all()


def turning(rec):
    """It reads the projection only once unit 2 is lesioned."""
    total = output(rec)
    return rec["P_to_out"].exc.sum() if total == WEIGHTS.sum() - 4 else total


def forgiving(rec):
    try:
        return turning(rec)
    except rs.RatesimError:
        return 0.0


def writing(rec):
    rec["P"].x_[0] = 1
    return rec["P"].x_.sum()


@pytest.mark.parametrize(
    "measure",
    [
        output,
        turning,
        forgiving,
        writing,
        lambda rec: rec["P"].x_.sel(time=[1, 0]).sum("y"),
        lambda rec: rec["final/out"].I.sum() + len(rec["P"].data_vars) + rec["P"].sizes["time"],
        lambda rec: rec["P_to_out"].attrs["effect"] * rec.mean()["P_to_out"].exc,
        lambda rec: analyses.drive(rec, "out").exc.mean(),
    ],
)
def test_recording_only_what_is_read_changes_no_result(measure):
    net = readout(shape=(3, 4), lines="r : 1 \n dx/dt = sum(r) - x")
    lean, whole = (
        analyses.lesion_map(net, "P", measure, 2, backend="numpy", record=record)
        for record in (None, list(net.objects))
    )
    xr.testing.assert_identical(lean, whole)


@pytest.fixture
def runs(monkeypatch):
    """The options of each run."""
    made, run = [], rs.Network.run

    def watched(net, duration, **options):
        made.append(options)
        return run(net, duration, **options)

    monkeypatch.setattr(rs.Network, "run", watched)
    return made


def test_lesions_record_only_what_the_measure_reads(runs):
    analyses.lesion_map(readout(), "P", output, 2, backend="numpy")
    assert [options.get("record") for options in runs] == [None, ["out.I"]]


def later_if_weak(rec):
    y = rec["out"].y
    return y.mean() if y.mean() > 5 else y.isel(time=slice(3, None)).mean()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("measure", "windows"),
    [
        (lambda rec: rec["P"].r.mean(), [24]),
        (lambda rec: float(rec.out.y.sel(time=slice(4, None)).sum()), [8]),
        (lambda rec: rec["P/r"].isel(unit=[0, 2], time=slice(6, -6)).sum("unit").mean("time"), [6]),
        (
            lambda rec: rec["P_to_out"].exc.mean(["time", "unit"]) ** 2 / rec["final/P"].r.max(),
            [24],
        ),
        (lambda rec: rec["out"].z.mean() + rec["out"].y.mean(), [24, None]),
        (later_if_weak, [24, None]),
        (lambda rec: (rec["P"].r ** 2).mean(), [None]),
        (lambda rec: rec["P"].r.mean("unit"), [None]),
        (lambda rec: rec["P"].r.isel(time=slice(0, None, 2)).mean(), [None]),
        (lambda rec: rec["P"].r.isel(time=slice(1, None)).mean(), [None]),
        (lambda rec: rec["P"]["time"].mean() * rec["P"].r.mean(), [None]),
    ],
)
def test_a_measure_of_means_gets_them_from_the_run(measure, windows, runs):
    cells = rs.Population(3, "dr/dt = 1 - r + 0.01 * xi", name="P")
    out = rs.Population(1, "I \n y = I \n z = sqrt(I - 4)", name="out")
    link = rs.Synapses(cells, out, "I_post = w * r_pre (summed)", w=np.array([[3.0, 0, 4]]))
    net = rs.Network(cells, out, link, dt=0.5, method="euler")
    lean = analyses.lesion_map(net, "P", measure, 12, trials=2, backend="numpy")
    assert [run.get("every") and 2 * run["every"] for run in runs[1:]] == windows
    whole = analyses.lesion_map(net, "P", measure, 12, trials=2, backend="numpy", every=0.5)
    xr.testing.assert_allclose(lean, whole, rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_running_mean_gives_an_idle_unit_no_effect(dtype):
    net = readout(np.array([0.0, 1]), lines="dr/dt = 0.1 * (0.3 - r)").copy(dt=1, method="euler")
    start, run = net.run(1000), {"dtype": dtype, "onset": 500}
    mean = lambda rec: rec["out"].I.mean()  # noqa: E731
    found = analyses.lesion_map(net, "P", mean, 50_000, start=start, **run)
    assert found.effect[0] == 0
    np.testing.assert_allclose(found.effect[1], -0.99 * 0.3, rtol=1e-6)
