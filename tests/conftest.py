import os

# Parallel test workers already fill the cores. Tests of threading choose their own thread counts.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import matplotlib
import pytest

matplotlib.use("Agg")


@pytest.fixture(params=["numpy", "numba", "torch"])
def backend(request):
    return request.param
