# SPDX-License-Identifier: Apache-2.0
"""Draws a run's speed-up over the fastest peer, for each kind of work."""

from collections.abc import Sequence
from pathlib import Path

from race import Row


def against_fastest_peers(rows: Sequence[Row]) -> list[Row]:
    shown = [row for row in rows if "groups" not in row.work]  # thousands of them are rare
    # The searches take steps of another kind.
    shown = [row for row in shown if not row.work.startswith(("L-BFGS", "Broyden"))]
    return [
        min((row for row in shown if row.work == work), key=lambda row: row.speedup[1])
        for work in dict.fromkeys(row.work for row in shown)
    ]


def draw(rows: Sequence[Row], machine: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = against_fastest_peers(rows)
    figure = Figure(figsize=(8, 0.9 + 0.34 * len(rows)), layout="constrained")
    axes = figure.subplots()
    low, median, high = zip(*(row.speedup for row in rows), strict=True)
    places = range(len(rows))
    axes.set_xscale("log")
    axes.barh(places, [ratio - 1 for ratio in median], left=1, color="#3b73b9", height=0.65)
    axes.hlines(places, low, high, color="black")
    for place in places:
        axes.text(1.08 * high[place], place, f"{median[place]:.2f}", va="center")
    axes.set_yticks(places, [f"{row.work}, against {row.peer}" for row in rows])
    axes.axvline(1, color="grey", linestyle="dashed", linewidth=1)
    axes.invert_yaxis()
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1", "2", "5", "10", "20", "50"])
    axes.minorticks_off()
    axes.set_xlim(min(0.8, *low), 1.8 * max(high))
    axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"speed-up over the fastest peer: median and quartiles ({machine})", size=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusestep"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
