"""Load the libraries that write to the environment when they are imported, and undo that."""

import os


def load_libraries() -> None:
    before = set(os.environ)
    # HDF5 reads this once, and otherwise fails on file systems without locks. Ours lock themselves.
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
    try:
        import netCDF4  # noqa: F401
        import threadpoolctl  # noqa: F401
    finally:
        for name in set(os.environ) - before:
            del os.environ[name]
