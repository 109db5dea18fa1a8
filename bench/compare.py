#!/usr/bin/env python3
"""Times allhands beside Open MPI, Gloo and the floor on this host, and draws the plots.

Every contender runs once a round, in turn, and its median round counts. A peer that is not installed is left out.
"""

import argparse
import importlib.util
import json
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import contenders
import flags
from contenders import Cell, Contenders, RunError, Times, note
from flags import format_size

PEERS = ["openmpi", "gloo", "floor"]

Row = dict[str, Any]


def main() -> None:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    results_path = options.output / "results.json"
    rows: list[Row] = []
    with contenders.field(options.allhands, options.device, not options.torch_gloo) as field:
        machine = describe_machine(field, options.peers)
        for ranks in options.ranks:
            new_rows = compare(field, ranks, options)
            show(new_rows)
            # Written as it grows, so that a run that is cut short leaves what it had.
            rows += new_rows
            results = {"version": 1, "machine": machine, "device": options.device, "rows": rows}
            results_path.write_text(json.dumps(results, indent=1) + "\n")
    if importlib.util.find_spec("matplotlib"):
        contenders.output([sys.executable, contenders.HERE / "plot.py", results_path])
        note(f"wrote {results_path} and its plots")
    else:
        note(f"wrote {results_path}; bench/plot.py draws it where there is matplotlib")


def parse_options() -> argparse.Namespace:
    parser = flags.parser(__doc__)
    flags.add_sweep(parser)
    flags.add_subset(parser, "--collectives", flags.COLLECTIVES)
    flags.add_subset(parser, "--transports", flags.TRANSPORTS)
    flags.add_subset(parser, "--peers", PEERS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda's only peer is torch's Gloo")
    parser.add_argument("--torch-gloo", action="store_true", help="measure Gloo through torch even if there is libgloo")
    parser.add_argument("--quick", action="store_true", help="one round, and sizes up to 16M")
    results = contenders.HERE.parent / "target/compare"
    parser.add_argument("--output", type=Path, default=results, metavar="FOLDER", help="default: target/compare")
    options = parser.parse_args()
    if options.quick:
        options.rounds, options.sizes = 1, [size for size in options.sizes if size <= 16 << 20]
    return options


def compare(field: Contenders, ranks: int, options: argparse.Namespace) -> list[Row]:
    cells = contenders.cells(options.collectives, options.sizes, ranks)
    rows: dict[tuple[str, Cell], Row] = {
        (transport, cell): {
            "collective": cell.collective,
            "transport": transport,
            "ranks": ranks,
            "bytes": cell.size,
            "rounds_us": {},
        }
        for transport in options.transports
        for cell in cells
    }
    for number in range(1, options.rounds + 1):
        note(f"{ranks} ranks, round {number} of {options.rounds}")
        for name, transports, run in turns(field, cells, ranks, options.transports):
            for cell, timing in attempt(name, run, options.peers).items():
                for row in (rows[transport, cell] for transport in transports):
                    row["rounds_us"].setdefault(name, []).append(timing.time_us)
                    if timing.algorithm:
                        row["algorithm"] = timing.algorithm
    for row in rows.values():
        times = row["time_us"] = {name: statistics.median(rounds) for name, rounds in row["rounds_us"].items()}
        row["speedup"] = {name: times[name] / times["allhands"] for name in PEERS if name in times}
    return list(rows.values())


def turns(
    field: Contenders, cells: list[Cell], ranks: int, transports: list[str]
) -> Iterator[tuple[str, list[str], Callable[[], Times]]]:
    """Each run of a round: whose it is, and the transports that it counts for."""
    for transport in transports:
        yield "allhands", [transport], partial(field.allhands, cells, contenders.job_flags(ranks, transport))
        yield "openmpi", [transport], partial(field.open_mpi, cells, ranks, transport)
        yield "floor", [transport], partial(field.floor, cells, ranks, transport)
    yield "gloo", transports, partial(field.gloo, cells, field.local_launcher(ranks))


def attempt(name: str, run: Callable[[], Times], peers: list[str]) -> Times:
    """A peer that fails loses its round. If allhands fails or is wrong, there is nothing to compare."""
    if name == "allhands":
        return run()
    try:
        return run() if name in peers else {}
    except RunError as error:
        note(f"{name} is left out of this round: {error}")
        return {}


def show(rows: list[Row]) -> None:
    for (collective, transport), group in groupby(rows, lambda row: (row["collective"], row["transport"])):
        table = list(group)
        peers = [name for name in PEERS if any(name in row["speedup"] for row in table)]
        print(f"\n{collective}, {transport}, {table[0]['ranks']} ranks: microseconds (and times as long as allhands)")
        print(f"{'size':>9} {'allhands':>11}", *(f"{name:>11}{'':9}" for name in peers), " algorithm")
        for row in table:
            times, ratios = row["time_us"], {name: f"({ratio:.2f})" for name, ratio in row["speedup"].items()}
            columns = (f"{times[name]:11.2f} {ratios[name]:<8}" if name in times else " " * 20 for name in peers)
            print(f"{format_size(row['bytes']):>9} {times['allhands']:11.2f}", *columns, "", row["algorithm"])
    sys.stdout.flush()


def describe_machine(field: Contenders, peers: list[str]) -> dict[str, object]:
    def version(program: object) -> str | None:
        try:
            return contenders.output([program, "--version"]).partition("\n")[0]
        except RunError:
            return None

    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": flags.CORES,
        "kernel": platform.release(),
        "allhands": version(field.program),
        "openmpi": version(contenders.open_mpi_tool("mpirun")) if "openmpi" in peers else None,
        "gloo": field.gloo_source if "gloo" in peers else None,
    }


if __name__ == "__main__":
    contenders.run(main)
