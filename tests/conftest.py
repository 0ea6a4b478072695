import matplotlib
import pytest

matplotlib.use("Agg")


@pytest.fixture(params=["numpy", "numba", "torch"])
def backend(request):
    return request.param
