# SPDX-License-Identifier: Apache-2.0
"""Replays the exchange's itinerary in SimGrid, models it beyond, and draws how it scales."""

import argparse
import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Point = dict[str, Any]


def line_of(point: Point) -> str:
    def timing(seconds: float | None) -> str:
        if seconds is None:
            return " " * 18
        return f"{seconds * 1e3:8.2f} ms ({seconds / point['least']:.2f})"

    return (
        f"{point['ranks']:6}{point['rounds']:8}{point['bytes_over_ring']:12.2f}"
        f"{point['least'] * 1e3:8.2f} ms{timing(point['simulated'])}{timing(point['modelled'])}"
    )


def draw(planned: Sequence[Point], measured: Sequence[Point], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    series = [
        (measured, "measured", "o", "measured: TCP at 1 Gbit/s, 1 rank a node, fp32"),
        (planned, "simulated", "s-", "simulated in SimGrid: 4 ranks and 4 links a node, bf16"),
        (planned, "modelled", "x:", "modelled: the same, but one round at a time"),
    ]
    for points, key, style, label in series:
        known = [point for point in points if point[key] is not None]
        ratios = [point[key] / point["least"] for point in known]
        axes.plot([point["ranks"] for point in known], ratios, style, label=label)
    axes.axhline(1.5, color="grey", linestyle="dashed", linewidth=1)
    axes.annotate("the floor for bf16 with sums in fp32", (600, 1.36), color="grey")
    axes.set_xscale("log", base=2)
    ticks = sorted({point["ranks"] for point in (*measured, *planned)})
    axes.set_xticks(ticks, [f"{ranks:,}" for ranks in ticks])
    axes.set_ylim(0, 3.2)
    axes.set_xlabel("ranks")
    axes.set_ylabel(
        "time of the exchange, over that which the links\nneed for gradients and weights"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusestep"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/dev scaling", description=__doc__)
    parser.add_argument("program", help=argparse.SUPPRESS)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4**k for k in range(2, 8)])
    parser.add_argument("--chart", type=Path, help="draw the points in this file")
    parser.add_argument(
        "--measured", type=Path, nargs="+", default=[], help="files from scripts/dev network --json"
    )
    arguments = parser.parse_args()

    print(" ranks  rounds  bytes/ring      least  simulated (ratio)  modelled (ratio)")
    points = []
    for ranks in arguments.ranks:
        command = [arguments.program, str(ranks)]
        points.append(json.loads(subprocess.check_output(command)))
        print(line_of(points[-1]), flush=True)
    if arguments.chart:
        draw(points, [json.loads(file.read_text()) for file in arguments.measured], arguments.chart)


if __name__ == "__main__":
    main()
