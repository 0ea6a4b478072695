"""The authors' protocol, the intervals, and the claims on what the paper leaves open."""

import numpy as np
import pytest
import torch
import xarray as xr
from torch.nn.functional import conv2d, conv_transpose2d

import ratesim as rs
from ratesim import analyses, data
from ratesim.analyses.studies.report import Report
from ratesim.analyses.studies.sdpc import (
    authors,
    contours,
    jackknife,
    ladder,
    measuring,
    pretrained,
    questions,
    reproduce,
)
from ratesim.models import sdpc

RAW = data.sample_photographs()[:6, :, 30:58, 30:58]


@pytest.fixture(scope="module")
def layers():
    lower, upper = pretrained()
    gain = np.linspace(1, 1.5, 5)
    return [
        sdpc.Layer(lower.atoms[:5], 0.4, 2, gain),
        sdpc.Layer(upper.atoms[:3, :5, 2:5, 2:5], 0.05),
    ]


@pytest.mark.parametrize("k", [0, 1])
def test_the_authors_inference_is_textbook_fista_with_their_rule(layers, k):
    images = authors.preprocess(RAW[:2])
    x, v = torch.tensor(images).double(), torch.tensor(layers[0].gain)[:, None, None]
    atoms = [torch.tensor(layer.atoms) for layer in layers]
    z = [torch.zeros_like(conv2d(x, atoms[0], stride=2))]
    z.append(torch.zeros_like(conv2d(z[0], atoms[1])))
    g, t, history = list(z), 1, []

    def loss(n):
        above = conv_transpose2d(z[1], atoms[1])
        if n:
            return (v * z[0] - above).square().sum() / 2
        below = x - conv_transpose2d(z[0], atoms[0], stride=2)
        return (below.square().sum() + k * (z[0] - above / v).square().sum()) / 2

    while len(history) < 5 or not np.allclose(history[-1], history[-2], rtol=0.005, atol=0):
        t, before = (1 + (1 + 4 * t**2) ** 0.5) / 2, t
        history.append([])
        for n, eigenvalue in enumerate((37.3, 505)):
            z[n].requires_grad_()
            (gradient,) = torch.autograd.grad(value := loss(n), z[n])
            new = torch.relu(z[n].detach() - (gradient + layers[n].sparseness) / eigenvalue)
            z[n], g[n] = new + (before - 1) / t * (new - g[n]), new
            history[-1].append(value.item())

    found = authors.infer(authors.network(layers, images.shape[1:], k), images, backend="numpy")
    assert found[2] == len(history) > 5
    assert g[1].any()
    np.testing.assert_allclose(found[:2], [z[0], g[0]], atol=1e-4)


def test_the_cheap_lesion_is_the_lesion(layers):
    images = data.preprocess(RAW[:1])
    whole = sdpc.network(layers, images.shape[1:], feedback=2).lesion("layer2_to_layer1")
    cheap, _ = measuring.network_for(layers, images.shape[1:], "lesion", 0, lesion_at=2)
    a, b = (
        sdpc.infer(net, images, tol=1e-3, backend="numpy")["layer1"].g for net in (whole, cheap)
    )
    np.testing.assert_allclose(a, b, atol=2e-3)


def test_the_jackknife_against_students_interval_and_a_loop():
    samples = xr.DataArray(np.random.default_rng(0).normal(1, 2, 9), dims="block")
    found, exact = (
        jackknife.interval(jackknife.mean(samples)),
        analyses.mean_interval(samples, "block"),
    )
    np.testing.assert_allclose([found.low, found.high], [exact.low, exact.high])
    d_prime, rest = jackknife.d_prime(samples), [np.delete(samples.values, n) for n in range(9)]
    np.testing.assert_allclose(d_prime.without, [r.mean() / r.std(ddof=1) for r in rest])
    np.testing.assert_allclose(
        d_prime.estimate, analyses.detectability(samples, 0 * samples, "block").d_prime
    )


@pytest.mark.parametrize(
    ("networks", "holding"),
    [
        ([], set()),
        (
            ["intact", "lesioned"],
            {"flankers", "path", "path-layer2", "flankers-feedback", "path-feedback"},
        ),
    ],
)
def test_a_contour_claim_on_the_prediction_needs_the_lesion_to_remove_the_effect(networks, holding):
    def holds(networks):
        labels = {
            "experiment": ["flankers", "path", "layer 2"],
            "case": list(contours.cases("flankers") | contours.cases("path")),
            "network": ["intact", "lesioned"],
        }
        noise = np.random.default_rng(0).normal(0, 0.01, (*map(len, labels.values()), 8))
        samples = xr.DataArray(noise, labels, (*labels, "block"))
        samples += samples.network.isin(networks) & (samples.case == "reference")
        return {
            c.id.removeprefix("contour-")
            for c in contours.claims(jackknife.mean(samples))
            if c.holds
        }

    assert holds(networks) == holding
    tests = ("lesion", "bend", "spacing", "aligned")
    assert holds(["intact"]) - holding >= {f"{e}-{t}" for e in ("flankers", "path") for t in tests}


def test_the_ladder_ends_at_the_studys_own_ratios(tmp_path, monkeypatch, layers):
    monkeypatch.setattr(authors, "BATCH_SIZE", 2)
    monkeypatch.setattr(authors, "LEFT_OUT", [0])
    monkeypatch.setattr(authors, "_SMALL_CHANGE", 0.05)
    monkeypatch.setattr(Report, "figure", lambda *_: None)
    report, on = Report(tmp_path, "sdpc", ""), {"backend": "numpy"}
    claims = questions.protocols(report, layers, layers, RAW, 4, 0.2, **on)
    assert all(claim.id.startswith("ladder-") for claim in claims)
    rungs = xr.load_dataset(tmp_path / "recordings" / "ladder.nc")
    assert rungs.images.values.tolist() == [6] * 4 + [4] * 6
    assert rungs.atoms.values.tolist() == [4] * 2 + [5] * 8

    side = rungs.estimate.sel(measure=ladder.SIDE)
    np.testing.assert_allclose(side.sel(part="change")[1:], side.sel(part="level").diff("rung"))
    unchanged = side.rung[side.sel(part="change") == 0].values.tolist()
    assert unchanged == ["authors", "chance", "dictionaries"]
    images, orientations, means = (
        data.preprocess(RAW[:4]),
        measuring.gabors(layers[0]).orientation,
        [],
    )
    for k, tol in ((0, 0.02), (1, 0.2)):
        net = sdpc.network(layers[: k + 1], images.shape[1:])
        maps = analyses.interaction_maps(
            sdpc.infer(net, images, tol=tol, **on)["layer1"].g, orientations
        )
        field = analyses.association_field(maps, angles="single")
        means.append(analyses.zone_means(field.magnitude).sel(zone="side"))
    assert side.sel(part="level")[-1] == pytest.approx(
        float((means[1] / means[0]).median()), rel=0.01
    )


def test_the_authors_file_is_checked_before_any_work(tmp_path):
    shapes = {"D1": (64, 3, 8, 8), "D2": (128, 64, 8, 8), "v": (64,)}
    arrays = {name: np.ones(shape, "float16") for name, shape in shapes.items()}
    np.savez(tmp_path / "whole.npz", **arrays)
    np.savez(tmp_path / "short.npz", **arrays | {"v": np.ones(3)})
    np.save(tmp_path / "one.npy", arrays["D1"])
    messages = {
        "whole.npz": "at least 80",
        "short.npz": "v has",
        "one.npy": "Cannot",
        "no": "Cannot",
    }
    for name, message in messages.items():
        with pytest.raises(rs.RatesimError, match=message):
            reproduce(tmp_path / "out", authors=tmp_path / name)
