"""Every test starts from the same process state, however the suite was started."""

import os
import shutil
import signal
from importlib.util import find_spec

_SETTINGS = ("NUMBA_", "OMP_", "KMP_", "HDF5_", "DASK_", "TQDM_", "TORCHELASTIC_", "PYTHONWARNINGS")
_SETTINGS += ("TRITON_INTERPRET",)
for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
    if name != "NUMBA_CPU_NAME":  # which `make test-generic` sets
        del os.environ[name]
# Parallel test workers already fill the cores. Tests of threading choose their own thread counts.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import matplotlib  # noqa: E402
import pytest  # noqa: E402

import ratesim  # noqa: E402  (before any library that would write to the environment)

matplotlib.use("Agg")

# Triton chooses between a GPU and its interpreter when it is imported, which torch may do.
if find_spec("triton") and not shutil.which("nvidia-smi"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        import ratesim.backends.triton.maths  # noqa: F401


@pytest.fixture(autouse=True)
def usual_signals():
    """A shell's background job ignores SIGINT, and so would the processes that a test starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT, signal.SIGTERM})


@pytest.fixture(params=["numpy", "numba", "torch"])
def backend(request):
    return request.param
