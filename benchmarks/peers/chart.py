# SPDX-License-Identifier: Apache-2.0
"""Draws the rows of a run."""

from collections.abc import Sequence
from pathlib import Path

from race import Row


def draw(rows: Sequence[Row], machine: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.9 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    low, median, high = zip(*(row.speedup for row in rows), strict=True)
    places = range(len(rows))
    axes.barh(places, median, color="#3b73b9", height=0.65)
    axes.hlines(places, low, high, color="black")
    for place in places:
        axes.text(high[place], place, f"  {median[place]:.2f}", va="center")
    axes.set_yticks(places, [f"{row.work}, against {row.peer}" for row in rows])
    axes.axvline(1, color="grey", linestyle="dashed", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"speed-up of FuseStep: median and quartiles\n{machine}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusestep"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
