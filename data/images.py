"""Any folder of pictures as one array, and photographs that need no download."""

import os
import re
import zipfile
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ratesim import RatesimError

SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpeg .jpg .npz .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
# Those of scikit-image's photographs that are inside its wheel.
_PHOTOGRAPHS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "rocket.jpg",
    "motorcycle_left.png",
    "camera.png",
)


def load_images(
    folder: str | os.PathLike[str],
    shape: tuple[int, int] = (96, 96),
    *,
    grey: bool = False,
    count: int | None = None,
) -> NDArray[np.float32]:
    """The pictures in a folder and its subfolders, as (image, channel, y, x) in 0..1.

    Each is turned upright, cut centrally to the proportions of `shape`, and resized. Transparent
    parts become white, and floating-point pictures keep their values. A ``.npz`` file gives the
    8-bit pictures in its array ``images``. Hidden files and other kinds of file are passed over.

    Parameters
    ----------
    folder
        Files are read in the order of their paths, with ``2`` before ``10``.
    shape
        Height and width of the result.
    grey
        Give one channel rather than three.
    count
        Read at most this many pictures.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise RatesimError(f"'{folder}' is not a folder. Name the folder that holds the pictures.")
    if len(shape) != 2 or min(shape) < 1:
        raise RatesimError(f"`shape` is a positive (height, width), not {shape}.")
    if count is not None and count < 1:
        raise RatesimError(f"`count` must be at least 1, not {count}.")
    images: list[NDArray[np.float32]] = []
    for path in _picture_files(folder):
        try:
            images += [_fit(picture, shape, grey) for picture in _read(path)]
        except (OSError, ValueError, EOFError, SyntaxError, zipfile.BadZipFile) as error:
            raise RatesimError(
                f"Cannot read the picture '{path}' ({error}). Replace it, or move it away."
            ) from error
        if count is not None and len(images) >= count:
            break
    if not images:
        raise RatesimError(
            f"There are no pictures in '{folder}'. Known kinds: {' '.join(sorted(SUFFIXES))}."
        )
    return np.stack(images[:count])


def sample_photographs() -> NDArray[np.float32]:
    """Colour images of 96 x 96, cut from six photographs that come with scikit-image.

    The first six show each photograph whole. The others are 24 quarters, at twice the scale.
    """
    pictures = [_bundled(name) for name in _PHOTOGRAPHS]
    whole = [_fit(picture, (96, 96), grey=False) for picture in pictures]
    large = [_fit(picture, (192, 192), grey=False) for picture in pictures]
    corners = [(y, x) for y in (0, 96) for x in (0, 96)]
    return np.stack(
        whole + [image[:, y : y + 96, x : x + 96] for y, x in corners for image in large]
    )


def sample_portraits() -> NDArray[np.float32]:
    """Four grey images of 112 x 92: two framings of scikit-image's astronaut, and their mirrors."""
    astronaut = _bundled("astronaut.png")
    boxes = ((165, 45, 285, 191), (155, 30, 295, 200))
    faces = np.stack([_fit(astronaut.crop(box), (112, 92), grey=True) for box in boxes])
    return np.concatenate([faces, faces[..., ::-1]])


def _bundled(name: str) -> Image.Image:
    return _read(Path(str(files("skimage.data") / name)))[0]


def _picture_files(folder: Path) -> list[Path]:
    def natural(path: Path) -> tuple[str, Path]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix().lower()), path

    paths = (
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    return sorted(paths, key=natural)


def _read(path: Path) -> list[Image.Image]:
    if path.suffix.lower() != ".npz":
        with Image.open(path) as picture:
            return [ImageOps.exif_transpose(picture)]
    with path.open("rb") as file, np.load(file) as arrays:
        if "images" not in arrays:
            return []
        stack = arrays["images"]
    if stack.dtype != np.uint8 or not (stack.ndim == 3 or stack.shape[3:] in ((3,), (4,))):
        raise ValueError("`images` must be uint8, as (image, y, x) or (image, y, x, colour)")
    return [Image.fromarray(pixels) for pixels in stack]


def _fit(picture: Image.Image, shape: tuple[int, int], grey: bool) -> NDArray[np.float32]:
    # Pillow clips, rather than scales, when it converts the deep modes to 8 bits.
    deep = picture.mode.startswith(("I", "F"))
    if deep:
        planes = [np.asarray(picture, np.float32) / (1 if picture.mode == "F" else 65535)]
    else:
        white = Image.new("RGBA", picture.size, "white")
        opaque = Image.alpha_composite(white, picture.convert("RGBA"))
        bands = opaque.convert("L" if grey else "RGB").split()
        planes = [np.asarray(band, np.float32) / 255 for band in bands]
    size = (shape[1], shape[0])
    fitted = [ImageOps.fit(Image.fromarray(p), size, Image.Resampling.HAMMING) for p in planes]
    return np.broadcast_to(np.array(fitted, np.float32), (1 if grey else 3, *shape))
