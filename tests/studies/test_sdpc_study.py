import json

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure
from PIL import Image

import ratesim as rs
from ratesim import analyses, data
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import (
    contours,
    dictionaries,
    findings,
    measuring,
    pretrained,
    reproduce,
    sources,
    study,
    upper_layer,
)
from ratesim.analyses.studies.sdpc.resuming import accumulate, checkpoint_path
from ratesim.cli import main
from ratesim.models import sdpc


@pytest.mark.parametrize(("name", "size"), [("natural", 22), ("faces", 33)])
def test_shipped_dictionaries_have_the_papers_shape_and_oriented_atoms(name, size):
    layers = pretrained(name)
    assert sdpc.receptive_fields(layers, backend="torch").shape[::3] == (128, size)
    assert analyses.fit_gabors(layers[0].atoms).oriented.sum() >= 40
    for layer in layers:
        np.testing.assert_allclose(np.sum(layer.atoms**2, axis=(1, 2, 3)), 1, atol=2e-3)


def test_the_command_runs_from_pictures_to_report_and_resumes(tmp_path, monkeypatch):
    # Small crops and a few atoms keep this quick. They test the plumbing, not the claims.
    photographs = data.sample_photographs()[:3, :, 20:56, 30:66].copy()
    photographs[0, :, :4] = 0
    monkeypatch.setattr(data, "sample_photographs", lambda: photographs)
    monkeypatch.setattr(data, "sample_portraits", lambda: photographs[:, :1])

    def few_atoms(name):
        lower, upper = pretrained(name)
        return [
            sdpc.Layer(lower.atoms[:12], lower.sparseness, lower.stride, lower.gain),
            sdpc.Layer(upper.atoms[:8, :12], 0.3),
        ]

    monkeypatch.setattr(dictionaries, "pretrained", few_atoms)
    monkeypatch.setattr(measuring, "_BATCH_SIZE", 2)
    ends = {
        experiment: {name: (values[0], values[-1]) for name, values in series.items()}
        for experiment, series in contours.SERIES.items()
    }
    monkeypatch.setattr(contours, "SERIES", ends)
    monkeypatch.setattr(upper_layer, "BLOCK_SIZE", 1)
    monkeypatch.setattr(upper_layer, "FACTORS", (4, 1))
    monkeypatch.setattr(study, "_SHORT_SIZES", (3, 2, 1, 3))

    def draw_once(figure, path, save=Figure.savefig, **options):
        figure.set_layout_engine(None)
        save(figure, path, **options | {"bbox_inches": None, "dpi": 40})

    monkeypatch.setattr(Figure, "savefig", draw_once)
    assert main(["reproduce", "sdpc", "--out", str(tmp_path), "--tol", "0.2"]) == 0
    claims = {claim["id"]: claim for claim in json.loads((tmp_path / "claims.json").read_text())}
    assert {"end-zone", "side-zone", "tolerance", "black-bars", "lesion"} <= set(claims)
    assert {"contour-flankers", "contour-path-lesion", "layer2-denser"} <= set(claims)
    assert not claims["oriented-atoms"]["holds"]
    assert len(list((tmp_path / "figures").glob("*.png"))) == 12
    ratios = xr.load_dataset(tmp_path / "recordings" / "ratios.nc")
    centre = ratios.per_centre.sel(measure="centre activity", condition="1")
    assert claims["centre"]["measured"][0] == pytest.approx(float(centre.median()))

    monkeypatch.setattr(measuring, "settle", None)
    monkeypatch.setattr(Report, "figure", lambda *_: None)
    again = {claim.id: claim.measured for claim in reproduce(tmp_path, tol=0.2)}
    assert again == {id: claim["measured"] for id, claim in claims.items()}


def test_training_gives_the_dictionaries_that_it_writes(tmp_path):
    images = data.preprocess(data.sample_photographs()[:2])
    layers, history = dictionaries.train(Report(tmp_path, "sdpc", ""), "natural", images, 1, 0)
    written = sdpc.load_layers(tmp_path / "dictionaries" / "natural.npz")
    np.testing.assert_array_equal(layers[1].atoms, written[1].atoms)
    assert history.error.isnull().values.tolist() == [[False, True], [False, False]]


def test_an_interrupted_measurement_goes_on_where_it_stopped(tmp_path):
    asked = []

    def measure(which):
        asked.append(which.start)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return xr.Dataset({"total": np.arange(5)[which].sum()})

    with pytest.raises(KeyboardInterrupt):
        accumulate(tmp_path / "a.nc", 5, 2, measure, np.add)
    assert accumulate(tmp_path / "a.nc", 5, 2, measure, np.add).total == 10
    assert asked == [0, 2, 2, 4]


def test_a_checkpoint_keeps_the_name_that_the_first_release_gave_it(tmp_path):
    report, values = Report(tmp_path, "sdpc", ""), (np.arange(6.0), 0.5)
    new = checkpoint_path(report, "maps-{}.nc", *values)
    assert new != checkpoint_path(report, "maps-{}.nc", values[0].reshape(2, 3), 0.5)
    (old := report.path("checkpoints/maps-6cdd18a774.nc")).touch()
    assert checkpoint_path(Report(tmp_path, "sdpc", ""), "maps-{}.nc", *values) == old
    assert checkpoint_path(report, "maps-{}.nc", 0, formerly=values) == old


def test_training_and_test_pictures_are_kept_apart(tmp_path):
    for n in range(10):
        Image.new("L", (8, 8), n).save(tmp_path / f"{n}.png")
    source = sources.face_images(tmp_path, train=True)
    assert len(source.train) == 8
    np.testing.assert_allclose(255 * source.test.mean((1, 2, 3)), [9, 8], rtol=1e-4)


@pytest.mark.parametrize(("ratio", "holding"), [(1.2, "end-zone"), (0.7, "centre")])
def test_claims_follow_the_measurements(ratio, holding):
    measures = [*findings.PUBLISHED, "end-zone activity, doubled angles"]
    measures += ["end-zone co-circularity", "side-zone co-circularity"]
    coords = {"measure": measures, "condition": [*"1234", "lesion"], "centre": range(20)}
    ratios = xr.DataArray(ratio + np.zeros((8, 5, 1)) + np.linspace(-0.01, 0.01, 20), coords)
    holds = {claim.id: claim.holds for claim in findings.field_claims(ratios)}
    assert [id for id in ("end-zone", "centre", "cocircularity", "lesion") if holds[id]] == [
        holding
    ]
    assert holds["side-zone"] == (ratio < 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": True}, "--data"),
        ({"images": 0}, "--images"),
        ({"trials": 2}, "--trials"),
        ({"seed": 3}, "training only"),
        ({"data": "absent"}, "not a folder"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(rs.RatesimError, match=message):
        reproduce(tmp_path, **options)
