import functools
import gzip
import hashlib
import http.server
import socket
import threading

import numpy as np
import pooch
import pytest
from mnist_files import idx_bytes, write_mnist

import ratesim as rs
from ratesim.data import download_mnist, load_mnist, mnist, mnist_sample

RNG = np.random.default_rng(0)
TRAIN = RNG.integers(256, size=(12, 5, 3)), np.arange(12) % 3
TEST = RNG.integers(256, size=(4, 5, 3)), np.array([2, 0, 1, 1])
IMAGES = "train-images-idx3-ubyte.gz"


def assert_is_the_data(loaded):
    for part, (pixels, labels) in zip(loaded, (TRAIN, TEST), strict=True):
        assert part.images.dtype == np.float32
        np.testing.assert_allclose(part.images, pixels / 255, rtol=1e-6)
        np.testing.assert_array_equal(part.labels, labels)


@pytest.mark.parametrize("place", [".", "MNIST/raw", "raw"])
@pytest.mark.parametrize("separator", ["-", "."])
@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), ("", bytes), (".gz", bytes)])
def test_every_usual_layout(tmp_path, place, separator, suffix, pack):
    write_mnist(tmp_path / place, TRAIN, TEST, separator, suffix, pack)
    assert_is_the_data(load_mnist(str(tmp_path)))


def test_a_folder_named_like_a_file_is_passed_over(tmp_path):
    write_mnist(tmp_path, TRAIN, TEST, ".", "", bytes)
    (tmp_path / "train-images-idx3-ubyte").mkdir()
    assert_is_the_data(load_mnist(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an IDX file of images"),
        (b"<html>Forbidden, and long enough</html>", "not an IDX file of images"),
        (idx_bytes(TRAIN[1]), "not an IDX file of images"),
        (idx_bytes(TRAIN[0])[:-1], "announces 180 values and holds 179"),
        (gzip.compress(idx_bytes(TRAIN[0]))[:-20], "damaged"),
        (idx_bytes(TEST[0]), "4 images.*12 labels"),
    ],
    ids=["empty", "web page", "labels", "cut short", "gzip cut short", "wrong set"],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (write_mnist(tmp_path, TRAIN, TEST) / IMAGES).write_bytes(content)
    with pytest.raises(rs.RatesimError, match=f"{IMAGES}.*{message}"):
        load_mnist(tmp_path)


def test_missing_files_are_listed(tmp_path):
    (write_mnist(tmp_path, TRAIN, TEST) / IMAGES).unlink()
    with pytest.raises(rs.RatesimError) as error:
        load_mnist(tmp_path)
    assert str(error.value).endswith(f"in '{tmp_path}':\n    {IMAGES}")
    with pytest.raises(rs.RatesimError, match="not a folder"):
        load_mnist(tmp_path / "nowhere")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache" / "mnist"


@pytest.fixture
def url(tmp_path, monkeypatch):
    served = write_mnist(tmp_path / "served", TRAIN, TEST)
    for file in served.iterdir():
        checksum = "md5:" + hashlib.md5(file.read_bytes()).hexdigest()
        monkeypatch.setitem(mnist.CHECKSUMS, file.name, checksum)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_download_happens_once(tmp_path, cache, url):
    assert_is_the_data(load_mnist(url=url))
    for file in (tmp_path / "served").iterdir():
        file.unlink()
    assert_is_the_data(load_mnist(url=url))
    assert len(list(cache.iterdir())) == 4


def test_a_wrong_checksum_leaves_no_file(tmp_path, cache, url):
    (tmp_path / "served" / IMAGES).write_bytes(gzip.compress(idx_bytes(TRAIN[0][::-1])))
    with pytest.raises(rs.RatesimError, match="hash"):
        download_mnist(url=url)
    assert not list(cache.iterdir())


def test_offline_the_error_says_which_files_go_where(cache):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(rs.RatesimError) as error:
            load_mnist(url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert all(text in str(error.value) for text in [str(cache), *mnist.CHECKSUMS])


def test_the_bundled_sample_looks_like_mnist():
    for part, per_class in zip(mnist_sample(), (1000, 200), strict=True):
        assert part.images.shape == (10 * per_class, 28, 28)
        assert np.bincount(part.labels).tolist() == [per_class] * 10
        assert part.images.mean() == pytest.approx(0.1307, abs=0.004)  # the well-known mean
        ink = [part.images[part.labels == digit].mean() for digit in range(10)]
        assert (np.argmin(ink), np.argmax(ink)) == (1, 0)
