"""A sweep's file goes on where it stopped, and is never mixed with another's."""

import itertools
import shutil
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from engine.fixture_files import driven
from sweeps.cases import DRIVES, mean_rate, noisy

import ratesim as rs
from ratesim.storage import format1, store
from ratesim.sweeping.experiment import Experiment


@pytest.fixture
def computed(monkeypatch):
    """The points that the workers run."""
    points, run = [], Experiment.run
    monkeypatch.setattr(
        Experiment, "run", lambda self, part, *more: points.extend(part) or run(self, part, *more)
    )
    return points


def stop_after(parts, monkeypatch, error=KeyboardInterrupt):
    """The part after these is cut short while it is written."""
    calls, write = itertools.count(), xr.DataTree.to_netcdf

    def failing(tree, path, **options):
        if next(calls) == parts:
            path.write_bytes(b"\x89HDF")
            raise error
        return write(tree, path, **options)

    monkeypatch.setattr(xr.DataTree, "to_netcdf", failing)


@pytest.mark.parametrize(
    "reduce", [None, mean_rate, lambda rec: {"n": 1, "name": "é" * int(rec["P"].trial)}]
)
def test_a_rerun_does_only_the_rest_with_any_split(sweep, reduce, tmp_path, monkeypatch, request):
    options = {"trials": 4, "reduce": reduce, "to": tmp_path / "my sweep é.nc"}
    expected = sweep(**options | {"to": None})
    stop_after(3, monkeypatch, OSError(28, "No space left on device"))
    with pytest.raises(rs.RatesimError, match="disk full"):
        sweep(part_size=2, **options)
    damaged, *kept = (tmp_path / "my sweep é.nc.parts").iterdir()
    assert len(kept) == 2
    damaged.write_bytes(damaged.read_bytes()[:500])
    sweep(duration=0.1)  # lets the cancelled parts end
    computed = request.getfixturevalue("computed")
    resumed = sweep(part_size=5, **options)
    xr.testing.assert_allclose(resumed, expected, rtol=1e-12)
    assert len(computed) == len(set(computed)) == 12 - 4
    assert list(tmp_path.iterdir()) == [options["to"]]
    xr.testing.assert_identical(sweep(**options), resumed)
    assert len(computed) == 8
    with xr.open_datatree(options["to"]) as plain:
        assert plain.attrs["format_version"] == 1


def scaled(factor):
    return lambda rec: factor * mean_rate(rec)


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_sweep_is_neither_mixed_in_nor_destroyed(sweep, is_finished, tmp_path, monkeypatch):
    options = {"reduce": scaled(1), "to": tmp_path / "sweep.nc"}
    if is_finished:
        sweep(**options)
    else:
        stop_after(1, monkeypatch)
        with pytest.raises(KeyboardInterrupt):
            sweep(**options)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.nc")}
    assert len(before) == 1
    for name, change in [
        ("network", {"net": noisy().lesion("P", [0])}),
        ("duration", {"duration": 0.6}),
        ("inputs", {"inputs": {"P.drive": DRIVES["P.drive"] * 1.001}}),
        ("points", {"trials": 2}),
        ("seed", {"seed": 1}),
        ("record", {"every": 0.2}),
        ("dtype", {"dtype": "float32"}),
        ("start", {"start": noisy().run(0.1, backend="numpy")}),
        ("reduce", {"reduce": scaled(2)}),
    ]:
        with pytest.raises(rs.RatesimError, match=f"another sweep, which differs in: {name}\\."):
            sweep(**options | change)
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.nc")} == before
    doubled = sweep(**options | {"reduce": scaled(2)}, overwrite=True)
    np.testing.assert_allclose(doubled, 2 * sweep(reduce=mean_rate))
    assert list(tmp_path.iterdir()) == [options["to"]]


def test_foreign_and_newer_files_are_left_alone(sweep, tmp_path, monkeypatch):
    notes, network, newer = (tmp_path / name for name in ("notes.nc", "net.nc", "newer.nc"))
    notes.write_text("mine")
    noisy().save(network)
    with monkeypatch.context() as patch:
        patch.setattr(
            store, "format_attrs", lambda k: {"format": f"ratesim {k}", "format_version": 99}
        )
        sweep(to=newer)
    for path, message in {
        notes: "not a netCDF4",
        network: "a ratesim network",
        newer: "99",
    }.items():
        before = path.read_bytes()
        with pytest.raises(rs.RatesimError, match=f"{message}.*overwrite=True"):
            sweep(to=path)
        assert path.read_bytes() == before


@pytest.mark.parametrize(("name", "left"), [("finished.nc", []), ("begun.nc", [2])])
def test_files_of_format_1_still_serve(sweep, name, left, computed, tmp_path):
    """They were written by this same call, the second with its last part missing."""
    shutil.copytree(Path(__file__).with_name("sweep_format_1"), tmp_path, dirs_exist_ok=True)
    net = rs.Network(rs.Population(1, "dr/dt = drive \n drive : 1", name="P"), dt=0.5)
    result = sweep(net, 1, reduce=itemgetter("final/P/r"), to=tmp_path / name)
    assert result.values.tolist() == [[0], [0.5], [1]]
    assert computed == left


def test_a_sweep_of_format_1_stays_one_and_is_refused_for_another_unit(sweep, computed, tmp_path):
    """It has the first of two points."""

    def resume(**change):
        network, options = driven(**change)
        return sweep(network, 4 * rs.ms, to=tmp_path / "driven.nc", **options)

    shutil.copytree(Path(__file__).with_name("sweep_format_1"), tmp_path, dirs_exist_ok=True)
    for change in ({"tau": 10 * rs.second}, {"delay": 2 * rs.second}):
        with pytest.raises(rs.RatesimError, match=r"differs in: (unit of 'P.tau'|delay)"):
            resume(**change)
    network, options = driven()
    np.testing.assert_allclose(resume()["P"].r, network.run(4 * rs.ms, **options)["P"].r)
    assert computed == [1]
    assert not (tmp_path / "driven.nc.parts").exists()
    with xr.open_datatree(tmp_path / "driven.nc") as finished:
        assert format1.began(finished.attrs)


@pytest.mark.parametrize("change", [{"tau": 10 * rs.second}, {"label": "V"}])
def test_a_sweep_notices_another_unit(sweep, change, tmp_path):
    shared = {"duration": 4 * rs.ms, "reduce": mean_rate, "to": tmp_path / "sweep.nc"}
    (first, options), (second, other_options) = driven(), driven(**change)
    sweep(first, **options, **shared)
    with pytest.raises(rs.RatesimError, match="another sweep"):
        sweep(second, **other_options, **shared)


@pytest.mark.parametrize(
    ("earlier", "first", "second", "left"),
    [
        (scaled(1), True, True, 1),
        (scaled(1), True, False, 1),
        (scaled(2), True, False, 1),
        (None, True, True, 1),
        (None, False, True, 3),
    ],
)
def test_an_interrupted_overwrite_resumes_and_any_other_starts_afresh(
    sweep, earlier, first, second, left, tmp_path, monkeypatch, request
):
    options = {"reduce": scaled(2), "to": tmp_path / "sweep.nc"}
    if earlier:
        sweep(**options | {"reduce": earlier})
    stop_after(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        sweep(overwrite=first, **options)
    expected = 2 * sweep(reduce=mean_rate)  # also lets the cancelled parts end
    computed = request.getfixturevalue("computed")
    np.testing.assert_allclose(sweep(overwrite=second, **options), expected)
    assert len(computed) == left
    assert list(tmp_path.iterdir()) == [options["to"]]
