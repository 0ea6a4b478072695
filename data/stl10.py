"""STL-10 photographs (Coates, Lee and Ng 2011). They are for research use only."""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ratesim import RatesimError
from ratesim.storage import atomic

STL10_URL = "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz"
CHECKSUM = "md5:91f7769df0f17e558f3565bffb0c7dfb"

_SPLITS = ("train", "test")
_IMAGE_SHAPE = (3, 96, 96)
IMAGE_BYTES = 3 * 96 * 96


def load_stl10(
    folder: str | os.PathLike[str] | None = None,
    split: str = "train",
    count: int | None = None,
    *,
    url: str = STL10_URL,
) -> NDArray[np.float32]:
    """Images of STL-10, as (image, channel, y, x) in 0..1.

    Parameters
    ----------
    folder
        Holds ``train_X.bin`` or ``test_X.bin``, itself or up to two folders down. It is only
        read. Without it, the data set (2.6 GB) is downloaded once into the user's cache.
    split
        ``"train"`` or ``"test"``.
    count
        Read only the first `count` images.
    url
        The address of the archive to download.
    """
    if split not in _SPLITS:
        raise RatesimError(f"STL-10's split is 'train' or 'test', not {split!r}.")
    folder = download_stl10(url=url) if folder is None else Path(folder).expanduser()
    path = find_stl10(folder, split)
    if path is None:
        raise RatesimError(f"There is no {split}_X.bin in '{folder}'. Unpack {url} there.")
    available, spare = divmod(path.stat().st_size, IMAGE_BYTES)
    if spare or not available:
        raise RatesimError(
            f"'{path}' is damaged: its size is not that of whole 96 x 96 colour images. "
            "Fetch it again."
        )
    count = available if count is None else count
    if not 0 < count <= available:
        raise RatesimError(f"'{path}' holds {available} images, so {count} cannot be read.")
    pixels = np.fromfile(path, np.uint8, count * IMAGE_BYTES).reshape(count, *_IMAGE_SHAPE)
    # The file stores each colour plane column by column.
    return np.divide(pixels.swapaxes(-1, -2), 255, dtype=np.float32, order="C")


def find_stl10(folder: str | os.PathLike[str], split: str = "train") -> Path | None:
    """The file of a split's images in `folder` or up to two folders down, if there is one."""
    for depth in range(3):
        found = sorted(Path(folder).expanduser().glob("*/" * depth + f"{split}_X.bin"))
        if found:
            return found[0]
    return None


def download_stl10(folder: str | os.PathLike[str] | None = None, *, url: str = STL10_URL) -> Path:
    """Download STL-10, check its checksum, and unpack the images that `folder` lacks.

    Parameters
    ----------
    folder
        By default ``ratesim/stl10`` in the user's cache folder.
    url
        The address of the official archive.

    Returns
    -------
    The folder.
    """
    import pooch

    folder = Path(pooch.os_cache("ratesim") / "stl10" if folder is None else folder).expanduser()
    missing = [f"stl10_binary/{s}_X.bin" for s in _SPLITS if find_stl10(folder, s) is None]
    if not missing:
        return folder
    try:
        archive = pooch.retrieve(url, CHECKSUM, "stl10_binary.tar.gz", folder, progressbar=True)
        with tarfile.open(archive) as contents:
            for name in missing:
                # An interrupted unpacking must not leave a file that passes for a short data set.
                (folder / name).parent.mkdir(exist_ok=True)
                with atomic(folder / name) as scratch, scratch.open("wb") as file:
                    shutil.copyfileobj(contents.extractfile(name), file)  # type: ignore[arg-type]
    except (OSError, ValueError) as error:
        raise RatesimError(
            f"Could not download STL-10. Fetch {url} and unpack it in '{folder}'.\n"
            f"The cause: {error}"
        ) from error
    return folder
