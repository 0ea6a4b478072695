"""The table and the chart of compare.py."""

import statistics

from matplotlib.figure import Figure

NAMES = {
    "ratesim": "ratesim",
    "numpy": "NumPy loop",
    "brainpy": "BrainPy",
    "annarchy": "ANNarchy",
    "brian2": "Brian 2",
    "pyrates": "PyRates",
}
MARKERS = {"numpy": "x", "brainpy": "o", "annarchy": "s", "brian2": "^", "pyrates": "D"}


def ratios(row):
    """Each peer's time over ratesim's."""
    times = {
        peer: result["seconds"] for peer, result in row["peers"].items() if "seconds" in result
    }
    return {
        peer: seconds / times["ratesim"] for peer, seconds in times.items() if peer != "ratesim"
    }


def table(rows):
    peers = list(rows[0]["peers"])[1:]
    header = [
        "Workload",
        "dtype",
        "ratesim",
        *(NAMES[peer] for peer in peers),
        "Memory added",
    ]
    lines = [header, ["---"] * len(header)]
    for row in rows:
        own, others = row["peers"]["ratesim"], ratios(row)
        cells = []
        for peer in peers:
            missing = "failed" if "failed" in row["peers"][peer] else "cannot"
            text = (
                f"{others[peer]:.2f}" if others.get(peer, 10) < 10 else f"{others.get(peer, 0):.0f}"
            )
            is_best = others.get(peer) == min(others.values())
            cells.append(missing if peer not in others else f"**{text}**" if is_best else text)
        memory = f"{own['added_megabytes']:.0f} MB"
        lines.append([row["workload"], row["dtype"], f"{own['seconds']:.3f} s", *cells, memory])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows):
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots(1, 2, sharex=True, sharey=True)
    for ax, dtype in zip(axes, ("float64", "float32"), strict=True):
        shown = [row for row in rows if row["dtype"] == dtype]
        ax.axvline(1, color="black", label="ratesim")
        for peer, marker in MARKERS.items():
            values = [ratios(row).get(peer, float("nan")) for row in shown]
            ax.plot(
                values, [row["workload"] for row in shown], marker, label=NAMES[peer], alpha=0.85
            )
        ax.set(xscale="log", title=dtype)
        ax.set_xticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
        ax.grid(axis="y", alpha=0.3)
    axes[0].invert_yaxis()
    figure.supxlabel(
        "Run time over ratesim's (right of the line: slower than ratesim)", fontsize="medium"
    )
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def write_report(results, folder):
    rows = results["rows"]
    lines = [table(rows), ""]
    if against_brian := [ratios(row)["brian2"] for row in rows if "brian2" in ratios(row)]:
        mean = statistics.geometric_mean(against_brian)
        lines.append(f"- Against Brian 2, geometric mean: {mean:.1f} times")
    lines += [
        f"- First run, {name}: {seconds:.2f} s"
        for name, seconds in results["first_runs"].items()
        if seconds
    ]
    (folder / "results.md").write_text("\n".join(lines) + "\n")
    chart(rows).savefig(folder / "performance.png", dpi=110)
    return "\n".join(lines)
