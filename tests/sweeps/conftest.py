import pytest
from distributed import Client, LocalCluster
from sweeps.cases import DRIVES, noisy

import ratesim as rs


@pytest.fixture(scope="module")
def client():
    """Workers that are threads of this process, which start quickly and can be watched."""
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=False, **options,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):  # fmt: skip
        yield client


@pytest.fixture
def sweep(client):
    def call(net=None, duration=0.5, **options):
        options = {"inputs": DRIVES, "client": client, "backend": "numpy"} | options
        return rs.sweep(net or noisy(), duration, **options)

    return call
