"""A file is what its suffix says, as the format's own library reads it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pynwb
import pytest
import xarray as xr

import ratesim as rs
from ratesim import ms, mV

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NAMES = ["Área 2", "007", "=A1"]


def network(dt=0.5 * ms):
    cell = "dv/dt = (-v + I + drive + xi * mV * sqrt(tau)) / tau : mV \n I : mV \n drive : mV"
    cells = rs.Population(3, cell, name="P", params={"tau": 10 * ms}, coords={"unit": NAMES})
    loop = rs.Synapses(cells, cells, "I_post = w * v_pre : mV (summed)", w=0.1, delay=1 * ms)
    return rs.Network(cells, loop, dt=dt, seed=2**62 + 1)


def run(duration=10 * ms, **options):
    drive = xr.DataArray([0, 2.0], {"name": ["off", "on"]}, attrs={"units": "mV"})
    return network().run(duration, inputs={"P.drive": drive}, trials=2, backend="numpy", **options)


def test_zarr_opens_in_plain_xarray_and_goes_on_exactly(tmp_path):
    rs.save_recording(rec := run(), tmp_path / "r.zarr")
    assert not rs.open_recording(tmp_path / "r.zarr")["P"].drive.sel(name="off").any()
    xr.testing.assert_identical(xr.open_datatree(tmp_path / "r.zarr", engine="zarr"), rec)
    opened = rs.open_recording(tmp_path / "r.zarr")
    assert run(start=opened)["P"].v.equals(run(20 * ms)["P"].v[..., 20:, :])
    rs.save_recording(opened, tmp_path / "r.nc")
    rs.save_recording(rs.open_recording(tmp_path / "r.nc"), tmp_path / "again.zarr")
    xr.testing.assert_equal(rs.open_recording(tmp_path / "again.zarr"), rec)


def test_a_zarr_folder_is_replaced_whole_or_not_at_all(tmp_path):
    path, first, second = tmp_path / "r.zarr", run(), run(seed=1, record=["P.v"])
    rs.save_recording(first, path)
    opened = rs.open_recording(path)
    with pytest.raises(rs.RatesimError, match="overwrite=True"):
        rs.save_recording(second, path)
    broken = second.copy()
    broken["P"].attrs["note"] = object()
    with pytest.raises(rs.RatesimError, match="cannot be stored"):
        rs.save_recording(broken, path, overwrite=True)
    assert opened["P"].v.equals(first["P"].v)
    rs.save_recording(second, path, overwrite=True)
    assert rs.open_recording(path).equals(second)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(rs.RatesimError, match="was replaced"):
        opened["P"].v.load()
    next((path / "P" / "v").glob("0*")).unlink()
    with pytest.raises(rs.RatesimError, match="has lost"):
        rs.open_recording(path).load()


def test_another_folder_is_never_deleted(tmp_path):
    (tmp_path / "mine.zarr").mkdir()
    (tmp_path / "mine.zarr" / "notes.txt").write_text("keep")
    with pytest.raises(rs.RatesimError, match="is a folder"):
        rs.save_recording(run(), tmp_path / "mine.zarr", overwrite=True)
    with pytest.raises(rs.RatesimError, match="not a Zarr"):
        rs.open_recording(tmp_path / "mine.zarr")


def test_nwb_is_valid_and_in_seconds(tmp_path):
    rec = run(start=run(), every=1 * ms)
    rs.save_recording(rec, path := tmp_path / "r.nwb")
    assert pynwb.validate(path=path) == []
    with pynwb.NWBHDF5IO(path) as io:
        nwb = io.read()
        v = nwb.acquisition["P.v"]
        np.testing.assert_allclose(v.get_timestamps(), np.arange(10, 20) / 1000, rtol=1e-12)
        np.testing.assert_array_equal(v.data, rec["P"].v.transpose(*json.loads(v.comments)["dims"]))
        assert rs.units.parse_unit(v.unit) == mV
        assert list(nwb.processing["labels"]["P.unit"]["unit"][:]) == NAMES
        weights = nwb.processing["final"]["P_to_P.w"]
        assert (weights.timestamps[0], weights.data[0, 1, 2]) == (0.02, 0.1)
    with pytest.raises(rs.RatesimError, match="pynwb"):
        rs.open_recording(path)


@pytest.mark.parametrize("suffix", [".zarr", ".nwb"])
def test_a_streamed_sheet_is_written_in_parts(tmp_path, monkeypatch, suffix):
    sheet = rs.Population((2, 3, 4), "dr/dt = (i - r) / (5*ms)", name="V1")
    net = rs.Network(sheet, dt=1 * ms)
    rec = net.run(9 * ms, trials=2, to=tmp_path / "r.nc", backend="numpy").isel(time=[0, 1, 5, 8])
    for module in ("zarr_store", "nwb"):
        monkeypatch.setattr(f"ratesim.storage.{module}._AT_ONCE", 500)
    rs.save_recording(rec, path := tmp_path / f"r{suffix}")
    if suffix == ".zarr":
        assert rs.open_recording(path).equals(rec)
        return
    assert pynwb.validate(path=path) == []
    with pynwb.NWBHDF5IO(path) as io:
        r = io.read().acquisition["V1.r"]
        np.testing.assert_allclose(r.timestamps, [0, 0.001, 0.005, 0.008])
        values = r.data[:].reshape(json.loads(r.comments)["shape"])
        np.testing.assert_array_equal(values, rec["V1"].r.transpose("time", ...))


def test_times_without_a_unit_are_not_called_seconds(tmp_path):
    rec = rs.Network(rs.Population(1, "dr/dt = -r", name="P"), dt=0.1).run(1, backend="numpy")
    with pytest.raises(rs.RatesimError, match="seconds"):
        rs.save_recording(rec, tmp_path / "r.nwb")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "library"), [("r.zarr", "zarr"), ("r.NWB", "pynwb")])
def test_names_tell_the_truth(tmp_path, monkeypatch, name, library):
    path = tmp_path / name
    for write in (
        lambda: run(to=path),
        lambda: network().save(path),
        lambda: rs.sweep(network(), 1 * ms, trials=2, to=path),
    ):
        with pytest.raises(rs.RatesimError, match="save_recording"):
            write()
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(rs.RatesimError, match=f'pip install "{library}'):
        rs.save_recording(run(), path)
    assert not list(tmp_path.iterdir())
    # The first release wrote netCDF under any name.
    shutil.copy(released := Path(__file__).parent / "formats/v1/recording.nc", path)
    assert rs.open_recording(path).identical(rs.open_recording(released))
