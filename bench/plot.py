#!/usr/bin/env python3
"""Draws the results of compare.py: one SVG file for each collective, with a panel for each transport and rank count."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from flags import format_size
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLES: dict[str, dict[str, Any]] = {
    "gloo": {"label": "Gloo (TCP)", "color": "#009e73", "marker": "^"},
    "openmpi": {"label": "Open MPI", "color": "#0072b2", "marker": "s"},
    "floor": {"label": "floor", "color": "#777777", "linestyle": ":"},
    "allhands": {"label": "allhands", "color": "#d55e00", "marker": "o", "linewidth": 2.2},
}
TRANSPORTS = {"shm": "shared memory", "tcp": "TCP"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a results.json")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="default: beside the results")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    folder = options.output or options.results.parent
    folder.mkdir(parents=True, exist_ok=True)
    # The same results give the same small files.
    matplotlib.rcParams.update({"svg.hashsalt": "allhands", "svg.fonttype": "none", "font.size": 9})
    for collective in dict.fromkeys(row["collective"] for row in results["rows"]):
        figure = draw([row for row in results["rows"] if row["collective"] == collective])
        machine = results["machine"]
        place = " on CUDA" if results["device"] == "cuda" else ""
        figure.suptitle(
            f"{collective} of f32{place}, lower is better\n{machine['processor']}, {machine['cores']} cores"
        )
        figure.savefig(folder / f"{collective}.svg", metadata={"Date": None})


def draw(rows: list[dict[str, Any]]) -> Figure:
    transports = list(dict.fromkeys(row["transport"] for row in rows))
    rank_counts = sorted({row["ranks"] for row in rows})
    panels = [(transport, ranks) for transport in transports for ranks in rank_counts]
    columns = len(rank_counts) if len(rank_counts) > 1 else len(transports)
    lines = len(panels) // columns
    figure = Figure(figsize=(4.2 * columns, 3.1 * lines + 0.5), layout="constrained")
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False)
    for axes, (transport, ranks) in zip(grid.flat, panels, strict=True):
        axes.set_title(f"{TRANSPORTS[transport]}, {ranks} ranks")
        draw_panel(axes, [row for row in rows if (row["transport"], row["ranks"]) == (transport, ranks)])
    for axes in grid[:, 0]:
        axes.set_ylabel("microseconds a call")
    grid[0, 0].legend(frameon=False)
    return figure


def draw_panel(axes: Axes, rows: list[dict[str, Any]]) -> None:
    for name, style in STYLES.items():
        if points := sorted((row["bytes"], row["time_us"][name]) for row in rows if name in row["time_us"]):
            axes.loglog(*zip(*points, strict=True), markersize=4, **style)
    sizes = sorted(row["bytes"] for row in rows)
    ticks = sizes[:: 1 + len(sizes) // 8]
    axes.set_xticks(ticks, [format_size(size) for size in ticks], rotation=30)
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    main()
