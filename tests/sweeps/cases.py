"""The network and the comparison that the tests of sweeps share."""

import xarray as xr
from support import recurrent
from support import sweep as over

NOISY = "dr/dt = (-r + tanh(I + drive)) / tau + 0.2 * xi \n I : 1 \n drive : 1"
DRIVES = {"P.drive": over("level", [0.0, 0.5, 1.0])}


def noisy(**options):
    return recurrent(3, cell=NOISY, **options)


def mean_rate(rec):
    return rec["P"].r.mean("time")


def assert_same(result, expected):
    assert set(result.groups) == set(expected.groups)
    for path, node in expected.subtree_with_keys:
        actual = result[path].to_dataset()
        assert actual.attrs == node.attrs
        if node.data_vars:
            actual = actual.drop_vars("diverged")
            xr.testing.assert_allclose(actual, node.to_dataset(), rtol=1e-12, atol=1e-12)
            assert all(actual[name].attrs == node[name].attrs for name in node.variables)
