import functools
import hashlib
import http.server
import tarfile
import threading

import numpy as np
import pooch
import pytest

import ratesim as rs
from ratesim.data import load_stl10, stl10

PIXELS = np.random.default_rng(0).integers(256, size=(3, 3, 96, 96), dtype=np.uint8)


@pytest.fixture
def folder(tmp_path):
    """As MATLAB wrote the official files: (y, x, channel, image), with y varying fastest."""
    folder = tmp_path / "data" / "stl10_binary"
    folder.mkdir(parents=True)
    for split, images in (("train", PIXELS), ("test", PIXELS[:0:-1])):
        (folder / f"{split}_X.bin").write_bytes(images.transpose(2, 3, 1, 0).tobytes(order="F"))
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    return tmp_path / "cache" / "stl10"


@pytest.fixture
def url(folder, cache, monkeypatch):
    archive = folder.with_suffix(".tar.gz")
    with tarfile.open(archive, "w:gz") as contents:
        contents.add(folder, folder.name)
    monkeypatch.setattr(stl10, "CHECKSUM", "md5:" + hashlib.md5(archive.read_bytes()).hexdigest())
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    server = http.server.HTTPServer(("127.0.0.1", 0), files)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}/{archive.name}"
    server.shutdown()
    server.server_close()


def test_images_come_upright_from_the_folder_or_its_parents(folder):
    for place in (folder, folder.parent, folder.parent.parent):
        np.testing.assert_allclose(load_stl10(place), PIXELS / 255, rtol=1e-6)
    np.testing.assert_allclose(load_stl10(folder, "test", 1), PIXELS[2:] / 255, rtol=1e-6)


def test_faults_are_named(folder):
    with pytest.raises(rs.RatesimError, match="holds 2 images"):
        load_stl10(folder, "test", 3)
    (folder / "test_X.bin").write_bytes(bytes(30000))
    with pytest.raises(rs.RatesimError, match="damaged"):
        load_stl10(folder, "test")
    with pytest.raises(rs.RatesimError, match=r"no train_X\.bin"):
        load_stl10(folder / "absent")


def test_one_download_serves_both_splits(folder, url):
    np.testing.assert_allclose(load_stl10(url=url), PIXELS / 255, rtol=1e-6)
    folder.with_suffix(".tar.gz").unlink()
    assert len(load_stl10(split="test", url=url)) == 2


def test_a_wrong_checksum_leaves_no_file(folder, cache, url):
    folder.with_suffix(".tar.gz").write_bytes(b"an error page")
    with pytest.raises(rs.RatesimError, match="hash"):
        load_stl10(url=url)
    assert not list(cache.iterdir())


def test_a_failed_download_says_what_to_put_where(cache, url):
    with pytest.raises(rs.RatesimError, match="unpack it in") as error:
        load_stl10(url=url + ".absent")
    assert str(cache) in str(error.value)
