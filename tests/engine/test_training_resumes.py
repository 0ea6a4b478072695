"""However a training is stopped, resuming gives the uninterrupted result to the last bit."""

import itertools
import random
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from engine import training_cases
from engine.training_cases import (
    at_call,
    coupled_loss,
    listed,
    loader,
    mean_loss,
    network,
    press_ctrl_c,
    samples,
    train,
)
from numpy.testing import assert_array_equal
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import ratesim as rs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "entraînement 1.nc"


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    random.seed(seed)


def saved(path):
    """The number of steps in a checkpoint, and whether it is marked as complete."""
    with xr.open_datatree(path) as tree:
        return tree["history"].sizes["step"], tree.attrs["complete"]


def interrupt(batches, call, path, loss=mean_loss, **options):
    with pytest.raises(KeyboardInterrupt):
        train(batches, at_call(call, press_ctrl_c, loss), checkpoint=path, **options)


def drawn_from(draw):
    x, y = samples()
    return lambda epoch: (({"P.x": x[:4] * draw()}, y[:4]) for _ in range(3))


def with_generator(seed):
    rng = np.random.default_rng(seed)
    return drawn_from(lambda: rng.normal())


class Task:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def batches(self, epoch):
        return self.rng.sample(listed(), 3)


def sampled(generator):
    data = loader().dataset
    return DataLoader(
        data, batch_sampler=BatchSampler(RandomSampler(data, generator=generator), 4, False)
    )


def shuffled_in_place():
    rng, batches = random.Random(0), listed()
    return lambda epoch: rng.shuffle(batches) or batches


SOURCES = {
    "list": lambda seed: listed(),
    "shuffling loader": lambda seed: loader(),
    "loader's generator": lambda seed: loader(generator=torch.Generator().manual_seed(seed)),
    "global numpy": lambda seed: drawn_from(np.random.rand),
    "global torch": lambda seed: drawn_from(lambda: torch.rand(()).item()),
    "sampler's generator": lambda seed: sampled(torch.Generator().manual_seed(seed)),
    # These start alike in every process, and are brought back by drawing again.
    "closure": lambda seed: with_generator(0),
    "attribute": lambda seed: Task(0).batches,
    "counter": lambda seed: drawn_from(itertools.count(1).__next__),
    "shuffled in place": lambda seed: shuffled_in_place(),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("calls", [(2, 7), (4,)])
def test_ctrl_c_loses_no_step_and_the_order_of_the_data_is_restored(source, calls, path):
    seed_everything(0)
    expected = train(SOURCES[source](0), coupled_loss, schedule="cosine")
    for seed, call in enumerate(calls):  # a new process has other random states
        seed_everything(seed)
        interrupt(SOURCES[source](seed), call, path, coupled_loss, schedule="cosine")
        assert seed or saved(path) == (call - 1, 0)
    seed_everything(9)
    resumed = train(SOURCES[source](9), coupled_loss, schedule="cosine", checkpoint=path)
    assert_array_equal(resumed, expected)
    assert saved(path) == (9, 1)


def test_a_generator_of_batches_resumes(path):
    expected = train(with_generator(0)(0), epochs=1)
    interrupt(with_generator(0)(0), 3, path, epochs=1)
    assert_array_equal(train(with_generator(0)(0), epochs=1, checkpoint=path), expected)


@pytest.mark.parametrize("call", [2, 4, 5, 13, 14])
@pytest.mark.parametrize("shared", [False, True])
def test_a_generator_that_validation_draws_from_is_replayed(call, shared, path):
    def script():
        rng = np.random.default_rng(0)
        batches = drawn_from(rng.normal) if shared else listed()
        return batches, {"validate": lambda module: rng.normal(), "epochs": 6}

    batches, options = script()
    expected = train(batches, **options)
    batches, options = script()
    interrupt(batches, call, path, **options)
    batches, options = script()
    assert_array_equal(train(batches, checkpoint=path, **options), expected)


@pytest.mark.parametrize("call", [2, 5])
def test_a_generator_in_the_loss_resumes_only_if_it_is_named(call, path, tmp_path):
    def script(seed, is_named):
        rng = np.random.default_rng(seed)
        options = {"generators": [rng] if is_named else []}
        return lambda outputs, y: mean_loss(outputs, y + rng.normal()), options

    interrupt(listed(), call, path, script(0, False)[0])
    with pytest.raises(rs.RatesimError, match="generators="):
        train(listed(), script(0, False)[0], checkpoint=path)
    loss, options = script(0, True)
    interrupt(listed(), call, tmp_path / "named.nc", loss, **options)
    loss, options = script(1, True)
    resumed = train(listed(), loss, checkpoint=tmp_path / "named.nc", **options)
    assert_array_equal(resumed, train(listed(), script(0, False)[0]))


def test_a_released_training_ends_as_it_did_in_that_release(path):
    """It has a time constant in ms, a generator in a closure, and noise in its validation."""
    folder = Path(__file__).with_name("formats") / "v1"
    shutil.copy(folder / "unfinished_training.nc", path)
    expected = np.load(folder / "unfinished_training_result.npy")
    np.testing.assert_allclose(training_cases.as_in_release(checkpoint=path), expected, rtol=1e-10)


def two_rates(parameters, lr):
    first, second = parameters
    return torch.optim.Adam([{"params": [second], "lr": lr / 10}, {"params": [first]}], lr)


@pytest.mark.parametrize(
    "optimizer", [None, torch.optim.NAdam, partial(torch.optim.SGD, momentum=0.9), two_rates]
)
def test_the_optimisers_state_and_the_noise_of_validation_are_restored(optimizer, path):
    def validate(module):
        return module(3, record=["P.r"])["P.r"].sum()

    options = {"optimizer": optimizer, "dtype": "float64"}
    expected = train(listed(), validate=validate, **options)
    with pytest.raises(KeyboardInterrupt):
        train(listed(), validate=at_call(2, press_ctrl_c, validate), checkpoint=path, **options)
    assert saved(path) == (6, 0)
    assert_array_equal(train(listed(), validate=validate, checkpoint=path, **options), expected)


def test_ctrl_c_inside_an_update_waits_for_its_end(path):
    def optimizer(parameters, lr):
        adam = torch.optim.Adam(parameters, lr)
        adam.register_step_post_hook(at_call(4, press_ctrl_c, lambda *_: None))
        return adam

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(listed(), optimizer=optimizer, checkpoint=path)
    assert saved(path) == (4, 0)
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = train(listed(), optimizer=torch.optim.Adam, checkpoint=path)
    assert_array_equal(resumed, train(listed(), optimizer=torch.optim.Adam))


def test_an_update_that_fails_halfway_is_not_saved(path):
    def optimizer(parameters, lr):
        adam = torch.optim.Adam(parameters, lr)
        adam.register_step_post_hook(at_call(4, lambda: 1 / 0, lambda *_: None))
        return adam

    with pytest.raises(ZeroDivisionError):
        train(listed(), optimizer=optimizer, checkpoint=path)
    assert not path.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
@pytest.mark.parametrize(("how", "status"), [("SIGKILL", -9), ("SIGTERM", 143), ("full", 1)])
def test_a_process_that_is_killed_or_runs_out_of_disk_resumes(how, status, path):
    command = [sys.executable, training_cases.__file__, how, path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == status, ended.stderr
    assert how != "full" or "Is the disk full?" in ended.stderr
    assert saved(path) == (4, 0)
    assert list(path.parent.iterdir()) == [path]
    torch.manual_seed(0)
    expected = train(loader())
    assert_array_equal(train(loader(), checkpoint=path), expected)


def test_more_epochs_go_on_from_a_finished_training(path):
    train(listed(), epochs=2, checkpoint=path)
    expected = train(listed(), epochs=4)
    assert_array_equal(train(listed(), epochs=4, checkpoint=path), expected)
    assert_array_equal(train(listed(), epochs=4, checkpoint=path), expected)


def changed(position):
    batches = listed()
    batches[position][1][0, 0] += 1e-3
    return batches


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batches": changed(0)}, "other data for epoch 0"),
        ({"batches": changed(2)}, "other data for epoch 0"),
        ({"batches": listed()[:2]}, "other data"),
        ({"batches": listed() * 2}, "other data"),
        ({"loss": lambda outputs, y: 1.01 * mean_loss(outputs, y)}, "the loss gives another"),
        ({"lr": 0.01}, "another lr"),
        ({"seed": 1}, "another seed"),
        ({"optimizer": partial(torch.optim.Adam, betas=(0.5, 0.9))}, "another betas"),
        ({"noise": False}, "another network"),
        ({"epochs": 1}, "longer than epochs=1"),
    ],
)
def test_another_training_is_refused_and_the_file_left_alone(change, message, path):
    interrupt(listed(), 5, path)
    before = path.read_bytes()
    with pytest.raises(rs.RatesimError, match=message):
        train(**{"batches": listed()} | change, checkpoint=path)
    assert path.read_bytes() == before


def test_another_schedule_is_refused(path):
    interrupt(listed(), 5, path, schedule="cosine")
    with pytest.raises(rs.RatesimError, match="another schedule"):
        train(listed(), schedule=lambda done: 1 - done, checkpoint=path)


@pytest.mark.parametrize("call", [7, 8])
def test_hidden_state_in_the_batches_is_detected_and_can_be_waived(call, path):
    expected = train(with_generator(0))
    interrupt(with_generator(0), call, path)
    with pytest.raises(rs.RatesimError, match=r"other data for epoch 1.*generators=.*exact=False"):
        train(with_generator(1), checkpoint=path)
    _, history = rs.train(
        network(), with_generator(1), mean_loss, epochs=3, lr=0.01, checkpoint=path, exact=False
    )
    assert history.sizes["step"] == 9
    assert_array_equal(history.loss[: call - 1], expected[-9:][: call - 1])


def test_a_truncated_or_foreign_file_is_named_and_kept(path):
    train(listed(), epochs=1, checkpoint=path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(rs.RatesimError, match="truncated"):
        train(listed(), checkpoint=path)
    network().save(path, overwrite=True)
    with pytest.raises(rs.RatesimError, match="not a checkpoint"):
        train(listed(), checkpoint=path)
    assert rs.load(path)["P"].size == 4
