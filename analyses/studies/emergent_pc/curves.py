"""Figures of activity, training and input over time."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ratesim.analyses import mean_interval, plot_drive, plot_lesion_study, welch_test
from ratesim.analyses.studies.emergent_pc import pictures
from ratesim.analyses.studies.emergent_pc.jobs import LENGTH
from ratesim.analyses.studies.emergent_pc.pictures import new_figure
from ratesim.analyses.studies.emergent_pc.trials import Trials
from ratesim.analyses.studies.emergent_pc.weights import Trained

BASELINES = {"input only": ":", "global median": "--", "category median": "-."}
COLOURS = {"Bathtub": "#0072b2", "lesioned": "#d55e00", "LSTM": "#009e73", "SRN": "#cc79a7"}
TIMES = np.arange(1, LENGTH + 1)


def draw_activity(ax: Axes, curves: xr.DataArray) -> None:
    """Each model's mean activity at each step, with its standard error."""
    summary = mean_interval(curves)
    for name in curves.model.values.tolist():
        mean, sem = (summary[part].sel(model=name).values for part in ("mean", "sem"))
        if name in BASELINES:
            ax.plot(TIMES, mean, BASELINES[name], color="0.35", linewidth=1.1, label=name)
            ax.fill_between(TIMES, mean - sem, mean + sem, color="0.92", linewidth=0)
        else:
            ax.errorbar(TIMES, mean, sem, marker="o", ms=4, color=COLOURS.get(name), label=name)
    ax.set(xlabel="step t", ylabel="mean absolute presynaptic activity", xticks=TIMES)
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)


def activity(curves: xr.DataArray, pairs: Sequence[tuple[str, str]] = ()) -> Figure:
    """Figures 5 and 11. Under the curves, each of `pairs` gets a row of Welch's tests."""
    strip = 0.24 * len(pairs)
    figure = new_figure(9 if pairs else 7.5, 4.2 + strip)
    if not pairs:
        draw_activity(figure.subplots(), curves)
        return figure
    top, bottom = figure.subplots(2, height_ratios=(3.8, strip))
    draw_activity(top, curves)
    for row, pair in enumerate(pairs):
        first, second = (curves.sel(model=name, drop=True) for name in pair)
        test = welch_test(first, second)
        for step, p in zip(TIMES, test.p.values, strict=True):
            stars = "*" * sum(p < level for level in (0.05, 0.01, 0.001))
            bottom.text(step, row, stars or "-", ha="center", va="center")
    bottom.set_yticks(range(len(pairs)), [" vs ".join(pair) for pair in pairs], fontsize="small")
    bottom.set(xlim=top.get_xlim(), ylim=(len(pairs) - 0.5, -0.5), xticks=[], frame_on=False)
    bottom.tick_params(length=0)
    return figure


def overview(
    rec: xr.DataTree, curves: xr.DataArray, predicting: xr.DataArray, trials: Trials
) -> Figure:
    """The result at a glance: a sequence, the prediction units, and what their lesion does."""
    figure = new_figure(9, 6.2)
    grid = figure.add_gridspec(2, height_ratios=(1, 1.1))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    top.suptitle("Trained only to stay quiet, the network learns to inhibit the next digit")
    pictures.draw_tiles(top, pictures.example_rows(rec), pictures.STEPS, trials.shape)
    left, right = bottom.subplots(1, 2, width_ratios=(1, 1.6))
    pictures.draw_roles(left, predicting, trials.shape)
    draw_activity(right, curves)
    right.set(title="With and without those units", ylabel="mean |presynaptic activity|")
    return figure


def training(networks: Mapping[str, Trained]) -> Figure:
    """Figure 4."""
    figure = new_figure(11, 3.2)
    *panels, together = figure.subplots(1, len(networks) + 1, sharey=True)
    for ax, (name, trained) in zip(panels, networks.items(), strict=True):
        epochs = np.arange(1, len(trained.train_loss) + 1)
        ax.plot(epochs, trained.train_loss, color="0.75", linewidth=4, label="training")
        ax.plot(epochs, trained.test_loss, color=COLOURS[name], label="test")
        together.plot(epochs, trained.test_loss, color=COLOURS[name], label=name)
        ax.set_title(name)
    together.set_title("Test loss")
    # The first epoch of an untrained network would flatten everything after it.
    later = np.concatenate([trained.test_loss for trained in networks.values()])
    if np.isfinite(later).all():
        margin = 0.1 * np.ptp(later) + 0.01
        together.set_ylim(later.min() - margin, later.max() + margin)
    panels[0].set_ylabel("loss")
    for ax in figure.axes:
        ax.set_xlabel("epoch")
        ax.legend(frameon=False)
    return figure


def feedback_histograms(feedback: Mapping[str, Mapping[str, xr.DataArray]]) -> Figure:
    """Figure 6: a row for each model, and a column for each stage of training."""
    figure = new_figure(8, 2.4 * len(feedback))
    grid = figure.subplots(len(feedback), 2, sharex=True, sharey=True, squeeze=False)
    edges = np.linspace(-1.2, 1.2, 97)
    for row, (model, stages) in zip(grid, feedback.items(), strict=True):
        for ax, (stage, values) in zip(row, stages.items(), strict=True):
            counts, _ = np.histogram(values.values.clip(edges[0], edges[-1]), edges)
            ax.stairs(counts[:48], edges[:49], fill=True, color="#2166ac")
            ax.stairs(counts[48:], edges[48:], fill=True, color="#b2182b")
            ax.set(title=f"{model}, {stage}", yscale="log", xlabel="feedback p", ylabel="count")
            ax.label_outer()
    return figure


def excitation_and_inhibition(drives: xr.Dataset, predicting: xr.DataArray) -> Figure:
    """The two kinds of unit: their input over time, and its two signs at the last step."""
    figure = new_figure(11, 4)
    *panels, scatter = figure.subplots(1, 3)
    drives = drives.assign_coords(time=TIMES)
    last = drives[["exc", "inh"]].isel(time=-1).sum("source")
    groups = (("Error units", ~predicting, "#e08214"), ("Prediction units", predicting, "#542788"))
    for ax, (name, mask, colour) in zip(panels, groups, strict=True):
        if mask.any():
            plot_drive(drives.isel(unit=mask.values), ax=ax)
            scatter.scatter(last.exc[mask], -last.inh[mask], s=8, color=colour, label=name.lower())
            ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, frameon=False)
        ax.set(title=name, xlabel="step t", xticks=TIMES)
    scatter.axline((0, 0), slope=1, color="0.55", linewidth=0.6)
    scatter.set(title="Each unit at t = 9", xlabel="excitation", ylabel="inhibition")
    scatter.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), frameon=False)
    return figure


def lesions_and_controls(study: xr.Dataset) -> Figure:
    """Each lesion's effect at t = 9, beside random lesions of its size."""
    figure = new_figure(7.5, 1.5 + 0.6 * study.sizes["lesion"])
    ax = plot_lesion_study(study, ax=figure.subplots())
    ax.set_xlabel("rise in activity at t = 9")
    ax.locator_params("x", nbins=5)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")
    return figure


def conditions(results: xr.Dataset, trials: Trials) -> Figure:
    """A column for each way of training: each seed's activity, and the first seed's feedback."""
    names = results.condition.values.tolist()
    figure = new_figure(11, 5.8)
    lines, sheets = figure.subplots(2, len(names), height_ratios=(1.3, 1))
    baselines = trials.baselines(results.sizes["unit"]).mean("trial")
    for line, sheet, name in zip(lines, sheets, names, strict=True):
        result = results.sel(condition=name)
        for baseline, style in BASELINES.items():
            values = baselines.sel(model=baseline)
            line.plot(TIMES, values, style, color="0.35", linewidth=1.1, label=baseline)
        seeds = line.plot(TIMES, result.activity.T, color=COLOURS["Bathtub"], linewidth=1.2)
        seeds[0].set_label("one seed")
        line.set(title=name, xlabel="step t", xticks=TIMES)
        feedback = result.feedback.isel(seed=0)
        limit = max(1.0, float(abs(feedback).max()))
        style_of_sheet = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
        pictures.draw_sheet(sheet, feedback, trials.shape, "", **style_of_sheet)
    lines[0].set_ylabel("mean absolute presynaptic activity")
    sheets[0].set_ylabel(f"feedback when a {results.attrs['expected']} is due")
    figure.legend(*lines[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure
