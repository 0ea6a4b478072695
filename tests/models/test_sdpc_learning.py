import signal

import numpy as np
import pytest
from scipy.signal import convolve, correlate

import ratesim as rs
from ratesim.models import sdpc
from ratesim.models.sdpc import learning

PLANTED = np.zeros((3, 5, 5))
PLANTED[0, 2, 1:4] = PLANTED[1, 1:4, 2] = 3**-0.5
PLANTED[2, [1, 2, 3], [1, 2, 3]] = -(3**-0.5)
SOURCES = 3.0 * (np.random.default_rng(0).random((60, 3, 12, 12)) < 0.01)
IMAGES = np.array([[sum(map(convolve, maps, PLANTED))] for maps in SOURCES])
START = [sdpc.Layer.random((6, 1, 5, 5), 0.5), sdpc.Layer.random((4, 6, 3, 3), 0.5)]


def learn(layers=START, images=IMAGES, **options):
    defaults = {"steps": 25, "batch_size": 4, "iterations": 8, "backend": "numpy"}
    return sdpc.learn(layers, images, **defaults | options, progress=False)


def test_learning_finds_planted_atoms():
    (layer,), history = learn(START[:1], steps=100, batch_size=8, iterations=15)
    for planted in PLANTED:
        assert max(correlate(atom[0], planted).max() for atom in layer.atoms) > 0.95
    np.testing.assert_allclose(np.sum(layer.atoms**2, axis=(1, 2, 3)), 1)
    assert history.error[-10:].mean() < history.error[:3].mean() / 3


def test_atoms_that_never_fire_are_seeded_afresh():
    _, history = learn([sdpc.Layer(np.ones((4, 1, 5, 5)) * np.resize([1, -1], (5, 5)), 2.0)])
    assert history.silent[:4].mean() == 1
    assert history.silent[-10:].mean() < 0.5


def test_an_interrupted_run_resumes_to_the_same_atoms(tmp_path, monkeypatch):
    expected, history = learn()
    turned, calls = learning._turned, []

    def interrupt_once(*arguments):
        calls.append(None)
        if len(calls) == 2 * 22:
            raise KeyboardInterrupt
        return turned(*arguments)

    monkeypatch.setattr(learning, "_turned", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        learn(checkpoint=tmp_path / "run.npz")
    layers, resumed = learn(checkpoint=tmp_path / "run.npz")
    assert len(calls) == 2 * (22 + 5)
    assert resumed.equals(history)
    for found, wanted in zip(layers, expected, strict=True):
        np.testing.assert_array_equal(found.atoms, wanted.atoms)


def test_sigterm_keeps_the_step_under_way(tmp_path, monkeypatch):
    turned = learning._turned
    monkeypatch.setattr(
        learning, "_turned", lambda *given: signal.raise_signal(signal.SIGTERM) or turned(*given)
    )
    with pytest.raises(SystemExit, match="143"):
        learn(checkpoint=tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz") as saved:
        assert len(saved["history"]) == 1


def test_another_runs_checkpoint_or_a_users_file_is_left_alone(tmp_path):
    learn(steps=1, checkpoint=tmp_path / "run.npz")
    with pytest.raises(rs.RatesimError, match="other images"):
        learn(images=IMAGES[1:], steps=1, checkpoint=tmp_path / "run.npz")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(rs.RatesimError, match="not a checkpoint"):
        learn(checkpoint=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"


def test_layers_survive_a_file(tmp_path):
    layers = [sdpc.Layer(START[0].atoms, 0.25, 2, np.arange(1, 7)), START[1]]
    sdpc.save_layers(tmp_path / "layers.npz", layers)
    for found, saved in zip(sdpc.load_layers(tmp_path / "layers.npz"), layers, strict=True):
        np.testing.assert_equal(vars(found), vars(saved))
    with pytest.raises(rs.RatesimError, match="absent"):
        sdpc.load_layers(tmp_path / "absent")
