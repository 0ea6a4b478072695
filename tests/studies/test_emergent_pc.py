import json
from functools import partialmethod

import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from mnist_files import write_mnist

import ratesim as rs
from ratesim import cli
from ratesim.analyses.studies.emergent_pc import pretrained, reproduce, study, training
from ratesim.analyses.studies.emergent_pc.jobs import MODELS, Job, Recipe, untrained
from ratesim.analyses.studies.emergent_pc.questions import QUESTIONS
from ratesim.analyses.studies.emergent_pc.trials import Trials, activity
from ratesim.analyses.studies.report import Report
from ratesim.data import LabelledImages, mnist_sample, sequence_batches
from ratesim.training.module import NetworkModule


@pytest.fixture(scope="module")
def digits():
    return mnist_sample()


@pytest.fixture(scope="module")
def thumbnails(digits, tmp_path_factory):
    """A folder of a few digits at 7 x 7 pixels."""
    parts = [part.sample(count) for part, count in zip(digits, (70, 20), strict=True)]
    small = [(255 * images[:, 2::4, 2::4], labels) for images, labels in parts]
    return write_mnist(tmp_path_factory.mktemp("thumbnails"), *small)


@pytest.fixture(scope="module")
def trials(digits):
    train, test = digits
    return Trials(train, test.sample(40))


def test_the_main_job_on_the_shipped_bathtub(digits, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    assert cli.main(["reproduce", "emergent-pc", "--pretrained", "--out", str(tmp_path)]) == 0
    claims = {claim["id"]: claim for claim in json.loads((tmp_path / "claims.json").read_text())}
    assert claims["gap-intact"]["measured"] == pytest.approx(0.77, abs=0.1)
    assert claims["gap-lesioned"]["measured"] == pytest.approx(0.1, abs=0.1)
    assert all(claim["holds"] for claim in claims.values())
    assert f"{len(claims)} of {len(claims)} claims hold" in capsys.readouterr().out
    assert (tmp_path / "notes.txt").read_text() == "mine"

    # Algorithm 1 and the lesion, written out in NumPy.
    images = Trials(*digits).sequences.values
    weights = pretrained()["tub_to_tub"].w

    def last_feedback(sending):
        feedback = np.zeros_like(images[:, 0])
        for step in range(8):
            feedback = (np.maximum(images[:, step] + feedback, 0) * sending) @ weights.T
        return feedback

    predicting = last_feedback(1).clip(min=0).mean(axis=0) > images[:, 8].mean(axis=0)
    roles = xr.load_dataset(tmp_path / "recordings/roles.nc")
    np.testing.assert_array_equal(roles.feedback_driven, predicting)
    curves = xr.load_dataset(tmp_path / "recordings/activity.nc").activity
    expected = abs(images[:, 8] + last_feedback(~predicting)).mean(axis=1)
    np.testing.assert_allclose(curves.sel(model="lesioned", time=8), expected, rtol=1e-4)
    with xr.open_datatree(tmp_path / "recordings/intact.nc") as rec:
        np.testing.assert_allclose(rec["tub"].x, images[:64])


@pytest.mark.parametrize(
    ("model", "published"), [("lstm", 0.0972), ("srn", 0.0984), ("bathtub-extra", 0.0996)]
)
def test_the_shipped_networks_are_as_far_above_the_optimum_as_published(model, published, trials):
    measured = activity(trials.run(pretrained(model), model), model)
    optimum = trials.baselines(848).sel(model="category median")
    assert (measured - optimum)[:, 8].mean() == pytest.approx(published - 0.0945, abs=0.003)


def test_baselines_and_decoding_on_perfectly_predictable_images():
    images = np.tile(np.eye(4, dtype="float32").reshape(4, 2, 2), (20, 1, 1))
    data = LabelledImages(images, np.arange(80) % 4)
    trials = Trials(data, data)
    means = trials.baselines(8).mean(["trial", "time"])
    np.testing.assert_allclose(means, [1 / 8, 1 / 8, 0])
    assert trials.decoded(-50 * trials.images() - 3) == 1
    assert trials.decoded(-trials.images().roll(time=1)) == 0


@pytest.mark.parametrize("model", MODELS)
def test_the_loss_is_the_reported_activity_summed_over_steps(model, trials):
    net, job = untrained(model), Job(model, Recipe(True, 1e-3, None))
    population = MODELS[model].population
    images = torch.tensor(trials.images(net[population].size).values)
    loss = job.loss(net.to_torch(dtype="float32")(9, {f"{population}.x": images}))
    expected = activity(trials.run(net, model), model).mean("trial").sum()
    assert loss.item() == pytest.approx(float(expected), rel=1e-4)


def test_the_other_losses_by_hand():
    net = untrained("bathtub", pixels=2)
    net["tub_to_tub"].w = np.array([[1.0, -2.0], [0.0, -1.0]])
    images = torch.tensor([[[1.0, 1.0], [4.0, 0.0]]])
    # Step 2 has p = (-1, -1), so a = (3, -1), and its synapses carry 1, -2 and -1.
    for objective, expected in (("presynaptic", 1 + 2), ("rates", 1 + 1.5), ("transmission", 2)):
        job = Job("bathtub", Recipe(False, 1e-3, None), objective=objective)
        outputs = net.to_torch(dtype="float32")(2, {"tub.x": images}, record=list(job.reads))
        assert job.loss(outputs).item() == pytest.approx(expected)


@pytest.fixture
def in_miniature(monkeypatch):
    """Few seeds and movies, no compiling for a few updates, and figures drawn once and small."""
    sizes = {"study.SEEDS": 2, "study.QUESTION_SEEDS": 2}
    sizes |= {"questions.stimuli.MOVIE_BATCHES": 1, "questions.stimuli.TEST_MOVIES": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(f"{study.__package__}.{name}", size)
    interpreted = partialmethod(NetworkModule.__init__, backend="torch")
    monkeypatch.setattr(NetworkModule, "__init__", interpreted)
    save = Figure.savefig

    def thumbnail(figure, path, **options):
        figure.set_layout_engine(None)
        save(figure, path, format="png", dpi=30)

    monkeypatch.setattr(Figure, "savefig", thumbnail)


@pytest.mark.usefixtures("in_miniature")
def test_everything_runs_on_other_images_and_failures_are_reported(thumbnails, tmp_path):
    claims = reproduce(tmp_path, full=True, beyond=True, data=thumbnails, epochs=2)
    numbers = sorted(int(path.name[3:5]) for path in tmp_path.glob("figures/fig*.png"))
    assert numbers == list(range(1, 17))
    assert (tmp_path / "report.html").read_text().count("<img") == len(
        list(tmp_path.glob("figures/*"))
    )
    outcomes = {claim.id: claim.holds for claim in claims}
    assert len(outcomes) == len(claims)
    assert not any(outcomes[name] for name in ("gap-intact", "t9-848-lstm", "beyond-presynaptic"))
    for name, question in QUESTIONS.items():
        found = xr.load_dataset(tmp_path / f"recordings/beyond-{name}.nc")
        assert all(found[measure].dims == ("condition", "seed") for measure in question.MEASURES)
        assert found.training_loss.diff("seed").all()
        assert sum(id.startswith(f"beyond-{name}-") for id in outcomes) == len(question.HYPOTHESES)
    assert not any(outcomes[f"beyond-{name}"] for name in ("dale-emerges", "movies-copy"))


def test_interrupted_and_parallel_training_end_like_a_plain_one(thumbnails, tmp_path, monkeypatch):
    recipe = Recipe(True, 1e-2, "cosine", epochs=4, folder=thumbnails)
    jobs = [Job("bathtub", recipe), Job("srn", recipe)]
    sampler, drawn = sequence_batches, []

    def train(folder, workers=1):
        return training.train_all(jobs, Report(tmp_path / folder, "test", ""), workers, None)

    def interrupted_once(*args, seed, **options):
        drawn.append(seed[1])
        if len(drawn) == 3:
            raise KeyboardInterrupt
        return sampler(*args, seed=seed, **options)

    plain, parallel = train("plain"), train("parallel", workers=2)
    monkeypatch.setattr(f"{Job.__module__}.sequence_batches", interrupted_once)
    monkeypatch.setattr("ratesim.training.loop.CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train("resumed")
    resumed = train("resumed")
    train("resumed")
    # The Bathtub goes on from the end of epoch 1, then the SRN trains, and then nothing does.
    assert drawn == [0, 1, 2, 1, 2, 3, 0, 1, 2, 3]
    for job in jobs:
        assert plain[job].test_loss[-1] < plain[job].test_loss[0]
        for other in (parallel, resumed):
            np.testing.assert_allclose(other[job].train_loss, plain[job].train_loss, rtol=1e-5)
            for name, synapses in plain[job].net.synapses.items():
                np.testing.assert_allclose(other[job].net[name].w, synapses.w, atol=1e-5)

    next(tmp_path.glob("plain/training/*/srn*.npz")).write_bytes(b"PK\x03\x04")
    with pytest.raises(rs.RatesimError, match=r"srn-seed0\.npz' is damaged"):
        train("plain")


def test_other_data_or_settings_never_resume_a_training(digits):
    train, test = digits
    recipe = Recipe(False, 1e-3, None)
    keys = [recipe.keys(train), recipe.keys(test), Recipe(False, 1e-3, None, epochs=5).keys(train)]
    assert len({key for pair in keys for key in pair}) == 6


def test_a_recipe_knows_the_folder_that_the_first_release_gave_it():
    tiny = rs.data.LabelledImages(np.arange(8, dtype=np.uint8).reshape(2, 2, 2), np.uint8([0, 1]))
    assert Recipe(False, 1e-3, None).keys(tiny)[1] == "short-eb017a99"
