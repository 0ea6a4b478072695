import json
import shutil
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from engine.fixture_files import BATCHES, driven, fixture_atoms, fixture_network, fixture_training
from engine.random_networks import random_network
from support import assert_trees_close, recurrent

import ratesim as rs
from ratesim import ms

FIXTURES = sorted(Path(__file__).with_name("formats").glob("v*"))


@pytest.mark.parametrize("seed", range(8))
def test_networks_and_recordings_come_back_whole(seed, tmp_path):
    network, options = random_network(seed)
    network.save(tmp_path / "network.nc")
    rec = network.run(1.2, backend="numpy", **options)
    assert_trees_close(rs.load(tmp_path / "network.nc").run(1.2, backend="numpy", **options), rec)
    rs.save_recording(rec, tmp_path / "run.nc")
    with rs.open_recording(tmp_path / "run.nc") as opened:
        xr.testing.assert_identical(opened, rec)
        assert_trees_close(
            *(network.run(0.3, start=origin, backend="numpy") for origin in (opened, rec))
        )


def test_every_setting_of_a_network_is_saved(tmp_path):
    network = fixture_network()
    network.save(tmp_path / "network.nc")
    loaded = rs.load(tmp_path / "network.nc")
    assert (loaded.dt, loaded.method, loaded.seed) == (network.dt, "heun", 3)
    for name, item in network.objects.items():
        assert (loaded[name].equations, loaded[name].trainable) == (item.equations, item.trainable)
    assert (loaded["E"].tau, loaded["E"].sign, loaded["learning"].bounds) == (
        10 * ms,
        "excitatory",
        (0, 2),
    )
    assert loaded["down"].tied_to is loaded["up"]
    xr.testing.assert_identical(
        loaded.run(3 * ms, backend="numpy"), network.run(3 * ms, backend="numpy")
    )


def test_there_is_a_fixture_of_the_present_format():
    assert FIXTURES[-1].name == f"v{rs.storage.version.FORMAT_VERSION}"


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_files_of_every_released_format_open_whole(folder, tmp_path):
    network, whole = (
        rs.load(folder / "network.nc"),
        fixture_network().run(6 * ms, trials=2, backend="numpy"),
    )
    assert_trees_close(network.run(6 * ms, trials=2, backend="numpy"), whole, 1e-12)
    with rs.open_recording(folder / "recording.nc") as rec:
        np.testing.assert_allclose(rec["E"].r, whole["E"].r.isel(time=slice(6)), atol=1e-12)
        assert_trees_close(
            network.run(3 * ms, start=rec, backend="numpy")["final"], whole["final"], 1e-12
        )
    path = shutil.copy(folder / "recording.nc", tmp_path)
    assert_trees_close(
        network.run(6 * ms, trials=2, backend="numpy", to=path, resume=True), whole, 1e-12
    )
    resumed, history = fixture_training(2, shutil.copy(folder / "checkpoint.nc", tmp_path))
    assert history.sizes["step"] == 2 * len(BATCHES)
    np.testing.assert_allclose(resumed["up"].w, fixture_training(2, None)[0]["up"].w, atol=1e-10)


@pytest.mark.parametrize("folder", FIXTURES, ids=lambda folder: folder.name)
def test_released_files_resume_only_for_the_call_that_they_show(folder, tmp_path):
    def resume(**change):
        network, options = driven(**change)
        return network.run(8 * ms, to=tmp_path / "driven.nc", resume=True, **options)

    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    for change in ({"tau": 10 * rs.second}, {"delay": 2 * rs.second}, {"label": "V"}):
        with pytest.raises(rs.RatesimError, match=r"another (unit of '(P.tau|level)'|delay)"):
            resume(**change)
    network, options = driven()
    assert_trees_close(resume(), network.run(8 * ms, **options), 1e-12)
    np.testing.assert_allclose(fixture_atoms(tmp_path / "atoms.npz"), fixture_atoms(None), 0, 1e-5)
    with pytest.raises(rs.RatesimError, match="other images"):
        fixture_atoms(tmp_path / "atoms.npz", seed=1)


@pytest.mark.parametrize(
    ("name", "opener"), [("network", rs.load), ("recording", rs.open_recording)]
)
def test_newer_truncated_and_foreign_files_are_explained(name, opener, tmp_path):
    good = FIXTURES[-1] / f"{name}.nc"
    newer, truncated, foreign, text = (tmp_path / f"{n}.nc" for n in range(4))
    with netCDF4.Dataset(shutil.copy(good, newer), "a") as file:
        file.format_version = 99
    truncated.write_bytes(good.read_bytes()[:-2000])
    xr.Dataset({"temperature": ("day", [1.0])}).to_netcdf(foreign)
    text.write_text("1,2,3")
    for path, words in (
        (newer, "version 99.*Upgrade"),
        (truncated, "truncated"),
        (foreign, f"not a ratesim {name}"),
        (text, "not a netCDF4 file"),
        (FIXTURES[-1] / "checkpoint.nc", "is a ratesim checkpoint"),
        (tmp_path / "absent.nc", "no file"),
    ):
        with pytest.raises(rs.RatesimError, match=words):
            opener(path)


def test_a_saved_network_is_data(tmp_path):
    path, marker = tmp_path / "network.nc", tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"

    def tampered(change):
        recurrent(w=scipy.sparse.eye_array(5)).save(path, overwrite=True)
        with netCDF4.Dataset(path, "a") as file:
            change(file)
        return path

    def outside(file):
        file["P_to_P"]["w indices"][0] = 10**6

    for change in (
        lambda file: file["P"].setncattr("equations", f"dr/dt = {code}"),
        lambda file: file["P"].setncattr("params", json.dumps([code])),
        lambda file: file["P"]["value(tau)"].setncattr("units", code),
        lambda file: file.setncattr("method", code),
        lambda file: file["P_to_P"].delncattr("settings"),
        outside,
    ):
        with pytest.raises(rs.RatesimError):
            rs.load(tampered(change))
    text = f'dr/dt = 1 # """; {code} \\n {{x}} \n I \n drive'
    network = rs.load(tampered(lambda file: file["P"].setncattr("equations", text)))
    assert network.run(1).attrs["complete"]
    assert not marker.exists()


def test_a_failed_save_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    path = tmp_path / "network.nc"
    recurrent().save(path)
    before = path.read_bytes()

    def fail(tree, scratch, **options):
        scratch.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", fail)
    with pytest.raises(rs.RatesimError, match="No space left"):
        recurrent(3).save(path, overwrite=True)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])
