"""Draws docs/benchmarks.svg from the rows of docs/benchmarks.md that have a lead and a target."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
RATIO = re.compile(r"(\d+(?:\.\d+)?)x")


def rows_of(page):
    """Where a cell has a figure for each loop, the lower one counts."""
    for table in re.findall(r"(?:^\|.*\n)+", page, re.MULTILINE):
        header, _, *lines = (line.strip("|").split("|") for line in table.splitlines())
        for line in lines:
            cells = dict(zip(map(str.strip, header), map(str.strip, line), strict=True))
            leads, targets = (RATIO.findall(cells.get(name, "")) for name in ("Lead", "Target"))
            if leads and targets:
                yield line[0].strip().replace("`", ""), min(map(float, leads)), float(targets[0])


def draw(rows):
    names, leads, targets = zip(*rows, strict=True)
    places = range(len(rows))
    figure = Figure(figsize=(8.5, 0.24 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    colours = ["#3b7dd8" if lead >= target else "#e08a2e" for _, lead, target in rows]
    axes.barh(places, leads, color=colours, height=0.7)
    axes.scatter(targets, places, marker="|", s=130, color="black", label="Target", zorder=3)
    for place, (_, lead, target) in enumerate(rows):
        axes.text(1.06 * max(lead, target), place, f"{lead:g}x", va="center", fontsize=8)
    axes.set(xscale="log", xlim=(0.5, 2 * max(leads)), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Lead over the best peer")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}x" for tick in ticks])
    axes.set_yticks(places, names, fontsize=8, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    chart = draw(list(rows_of((DOCS / "benchmarks.md").read_text(encoding="utf-8"))))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "repertory"}):
        chart.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})
