#!/usr/bin/env python3
"""Checks the cost model on this host: its choices against every forced algorithm, and its predictions against runs.

Every algorithm runs once a round, in turn, and its median round counts.
"""

import json
import os
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import contenders
import flags
from contenders import Cell, Contenders
from flags import format_size

TOLERANCE = 1.1


class Row(NamedTuple):
    collective: str
    transport: str
    ranks: int
    bytes: int
    chosen: str
    predicted_us: dict[str, float]
    time_us: dict[str, float]

    def loss(self) -> float:
        """The time of the chosen algorithm divided by the best one's."""
        return self.time_us[self.chosen] / min(self.time_us.values())

    def error(self) -> float:
        """The time of the chosen algorithm divided by its prediction."""
        return self.time_us[self.chosen] / self.predicted_us[self.chosen]


def main() -> None:
    parser = flags.parser(__doc__)
    flags.add_sweep(parser)
    flags.add_subset(parser, "--collectives", flags.COLLECTIVES)
    flags.add_subset(parser, "--transports", flags.TRANSPORTS)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write each row there, as a line")
    options = parser.parse_args()
    rows = []
    with contenders.field(options.allhands) as field, open(options.json or os.devnull, "w") as record:
        print(f"{'':31}{'chosen':>19} {'time, us':>11} {'predicted':>10} {'of best':>8}  best")
        for ranks, transport, collective in product(options.ranks, options.transports, options.collectives):
            cells = contenders.cells([collective], options.sizes, ranks)
            for row in measure(field, cells, ranks, transport, options.rounds):
                rows.append(row)
                show(row)
                print(json.dumps(row._asdict()), file=record, flush=True)
    summarise(rows)


def measure(field: Contenders, cells: list[Cell], ranks: int, transport: str, rounds: int) -> Iterator[Row]:
    job = contenders.job_flags(ranks, transport)
    plans = {cell: predict(field, cell, ranks, job) for cell in cells}
    times: dict[Cell, dict[str, list[float]]] = {cell: {} for cell in cells}
    for _, algorithm in product(range(rounds), plans[cells[0]]):
        for cell, timing in field.allhands(cells, [*job, "--algorithm", algorithm]).items():
            times[cell].setdefault(algorithm, []).append(timing.time_us)
    for cell in cells:
        medians = {algorithm: statistics.median(rounds_us) for algorithm, rounds_us in times[cell].items()}
        yield Row(cell.collective, transport, ranks, cell.size, next(iter(plans[cell])), plans[cell], medians)


def predict(field: Contenders, cell: Cell, ranks: int, job: contenders.Command) -> dict[str, float]:
    """Each algorithm's predicted time, the chosen one's first."""
    crowded = ["--crowded"] if ranks > flags.CORES else []
    command = [field.program, "plan", cell.collective, "--size", cell.size, "--json", *job, *crowded]
    plan = json.loads(contenders.output(command))
    return {candidate["algorithm"]: candidate["predicted_us"] for candidate in [plan, *plan["alternatives"]]}


def show(row: Row) -> None:
    best = min(row.time_us, key=row.time_us.__getitem__)
    cell = f"{row.collective:14} {row.transport} {row.ranks:2} {format_size(row.bytes):>9}"
    times = f"{row.time_us[row.chosen]:11.2f} {row.predicted_us[row.chosen]:10.2f}"
    print(f"{cell}{row.chosen:>19} {times} {row.loss():8.2f}  {best}", flush=True)


def summarise(rows: list[Row]) -> None:
    close = sum(row.loss() <= TOLERANCE for row in rows)
    worst = max(row.loss() for row in rows)
    print(f"\nThe choice is within 10% of the best in {close} of {len(rows)} cells; at worst it is {worst:.2f}.")
    errors = [row.error() for row in rows]
    low, middle, high = min(errors), statistics.median(errors), max(errors)
    print(f"A run takes {low:.2f} to {high:.2f} times its prediction, and {middle:.2f} times at the median.")


if __name__ == "__main__":
    contenders.run(main)
