"""Two CPU processes under torchrun end with the weights and losses of one."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from engine import training_cases
from engine.training_cases import SHARED, loader, train


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ended = subprocess.run(
        [*launcher, *address, training_cases.__file__, "torchrun", folder],
        env=os.environ | loopback, capture_output=True, text=True, timeout=600,
    )  # fmt: skip
    assert ended.returncode == 0, ended.stderr
    return folder


@pytest.fixture
def ranks(folder):
    return [dict(np.load(folder / f"rank{rank}.npz")) for rank in range(2)]


@pytest.mark.parametrize("case", SHARED)
def test_two_processes_give_the_result_of_one(case, ranks):
    torch.manual_seed(0)
    np.testing.assert_allclose(ranks[0][case], SHARED[case](), rtol=1e-10, atol=1e-14)
    np.testing.assert_array_equal(ranks[1][case], ranks[0][case])


def test_two_processes_resume_exactly_and_one_can_take_over(ranks, folder):
    for rank in ranks:
        np.testing.assert_array_equal(rank["resumed"], rank["shuffled"])
    longer = train(loader(), epochs=4, dtype="float64", checkpoint=folder / "shared.nc")
    torch.manual_seed(0)
    np.testing.assert_allclose(longer, train(loader(), epochs=4, dtype="float64"), rtol=1e-10)


def test_processes_with_different_batches_are_refused(ranks):
    assert all("different batches at step 0" in str(rank["refusal"]) for rank in ranks)
