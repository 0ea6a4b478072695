import numpy as np
import pytest
from PIL import Image

import ratesim as rs
from ratesim.data import load_images, sample_photographs, sample_portraits

COLOUR = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def palette_picture():
    picture = Image.fromarray(255 - GREY)
    picture.putpalette(np.repeat(np.arange(255, -1, -1, dtype=np.uint8), 3).tobytes())
    return picture


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("UPPER.PGM", Image.fromarray(GREY)),
        ("colour.bmp", Image.fromarray(GREY).convert("RGB")),
        ("alpha.png", Image.fromarray(GREY).convert("RGBA")),
        ("grey and alpha.png", Image.fromarray(GREY).convert("LA")),
        ("palette.gif", palette_picture()),
        ("cmyk.tif", Image.fromarray(GREY).convert("CMYK")),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("deep.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("big-endian.TIFF", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2"))),
        ("float.tif", Image.fromarray(GREY / np.float32(255))),
    ],
)
@pytest.mark.parametrize("grey", [True, False])
def test_every_encoding_gives_the_same_pixels(tmp_path, name, picture, grey):
    picture.save(tmp_path / name)
    images = load_images(tmp_path, GREY.shape, grey=grey)
    assert images.shape == (1, 1 if grey else 3, 12, 16)
    np.testing.assert_allclose(images, np.broadcast_to(GREY / 255, images.shape), atol=1e-6)


def test_a_photograph_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_allclose(
        load_images(tmp_path, (12, 16))[0] * 255, COLOUR.transpose(2, 0, 1), atol=1e-3
    )


def test_colours_hidden_by_transparency_stay_hidden(tmp_path):
    Image.fromarray(np.dstack([COLOUR, 0 * GREY])).save(tmp_path / "a.png")
    np.testing.assert_allclose(load_images(tmp_path), 1, atol=1e-6)


def test_mixed_sizes_are_cut_rather_than_squeezed(tmp_path):
    for name, (height, width) in {"wide": (60, 200), "tall": (300, 120)}.items():
        y, x = np.indices((height, width))
        disc = np.hypot(y - height / 2 + 0.5, x - width / 2 + 0.5) < min(height, width) / 4
        Image.fromarray(disc).save(tmp_path / f"{name}.png")
    for (disc,) in load_images(tmp_path, (40, 40), grey=True):
        assert disc.sum() == pytest.approx(np.pi * 10**2, rel=0.03)
        np.testing.assert_allclose(disc, disc.T, atol=0.01)


def test_stray_files_are_passed_over_and_numbers_sort_naturally(tmp_path):
    for person in (10, 2):
        (tmp_path / f"s{person}").mkdir()
        Image.new("L", (5, 5), person).save(tmp_path / f"s{person}" / "1.pgm")
    for stray in ("README", "notes.txt", "Thumbs.db", ".DS_Store", "s2/._1.pgm"):
        (tmp_path / stray).write_text("no picture")
    np.savez(tmp_path / "t.npz", images=np.full((2, 5, 5), 20, np.uint8))
    np.savez(tmp_path / "weights.npz", w=np.ones(3))
    np.testing.assert_allclose(load_images(tmp_path).mean((1, 2, 3)) * 255, [2, 10, 20, 20], 1e-4)
    assert len(load_images(tmp_path, count=3)) == 3


@pytest.mark.parametrize("kept", [0, 10, 200])
def test_a_damaged_picture_is_named(tmp_path, kept):
    path = tmp_path / "cut.png"
    Image.fromarray(COLOUR).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(rs.RatesimError, match=r"cut\.png"):
        load_images(tmp_path)


def test_a_folder_without_pictures_is_an_error(tmp_path):
    with pytest.raises(rs.RatesimError, match="no pictures"):
        load_images(tmp_path)
    with pytest.raises(rs.RatesimError, match="not a folder"):
        load_images(tmp_path / "absent")


def test_the_bundled_pictures_are_all_different():
    for images, shape in (
        (sample_photographs(), (30, 3, 96, 96)),
        (sample_portraits(), (4, 1, 112, 92)),
    ):
        assert images.shape == shape
        assert len(np.unique(images, axis=0)) == len(images)
