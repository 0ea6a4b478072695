import base64
import json
import re

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

import ratesim as rs
from ratesim.analyses.studies.claims import Claim, claims_as_json, claims_as_text
from ratesim.analyses.studies.report import Report

CLAIMS = [
    Claim.within("near", "A is 1", 1.0, xr.DataArray(1.05), 0.1),
    Claim.within("far", "B is 1", 1.0, np.float32(1.5), 0.1, note="Too few trials."),
    Claim.within("nan", "C is 1", 1.0, np.nan, 0.1),
]


def write(folder, study="demo", text="Title", value=1.0):
    report = Report(folder, study, text, text)
    report.section(text, text)
    report.table([text], [[text], [0.123456]])
    figure = Figure(figsize=(1, 1))
    report.figure("plot", figure, text)
    report.recording("run", xr.Dataset({"r": value}))
    return report.finish([*CLAIMS, Claim(text, text, text, {text: text}, True, text)])


def test_claims_are_computed_and_strict_json():
    rows = json.loads(claims_as_json(CLAIMS))
    assert [list(row) for row in rows] == [["id", "claim", "published", "measured", "holds"]] * 3
    assert [(row["measured"], row["holds"]) for row in rows] == [
        (1.05, True),
        (1.5, False),
        (None, False),
    ]


def test_the_terminal_shows_failures():
    text = claims_as_text(CLAIMS)
    assert "FAILS  B is 1" in text
    assert "Too few trials." in text
    assert text.endswith("1 of 3 claims hold.")


def test_the_report_is_self_contained_and_text_stays_text(tmp_path):
    page = write(tmp_path, text='<script>"é" {{ 6 * 7 }}').read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;&#34;é&#34; {{ 6 * 7 }}" in page
    assert "<td>0.1235</td>" in page
    (source,) = re.findall(r'(?:src|href)="([^"]*)"', page)
    image = base64.b64decode(source.removeprefix("data:image/png;base64,"))
    assert image == (tmp_path / "figures/plot.png").read_bytes()


def test_a_rerun_replaces_its_own_files_only(tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/mine.png").write_text("mine")
    write(tmp_path)
    write(tmp_path, value=2.0)
    assert xr.load_dataset(tmp_path / "recordings/run.nc").r == 2.0
    assert (tmp_path / "figures/mine.png").read_text() == "mine"
    assert not list(tmp_path.rglob(".draft*"))


@pytest.mark.parametrize("name", ["report.html", "claims.json", "figures/plot.png", "figures"])
def test_a_file_of_the_user_is_never_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    for _ in range(2):
        with pytest.raises(rs.RatesimError, match=name):
            write(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_another_study_keeps_its_folder_once_it_has_results(tmp_path):
    Report(tmp_path, "gave-up", "Title")
    write(tmp_path, "first")
    with pytest.raises(rs.RatesimError, match="study 'first'"):
        write(tmp_path, "second")
