#!/usr/bin/env python3
"""Times two ranks beside the MPIs and the floors, apart for when their cores are near each other and when they are far.

A virtual machine's cores share a last-level cache at one moment and not at the next, which can change a time threefold.
So the round trip between the cores is measured before and after each run. A run counts if both say the same.
"""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import contenders
import flags
import rivals
from contenders import Cell, Contenders, Times

FAR_FROM_NANOSECONDS = 280


def main() -> None:
    parser = flags.parser(__doc__)
    flags.add_subset(parser, "--collectives", flags.COLLECTIVES)
    parser.add_argument("--sizes", type=flags.listed(flags.size), default=rivals.SIZES[:-1], help="default: up to 16M")
    parser.add_argument("--transport", choices=flags.TRANSPORTS, default="shm", help="default: shm")
    parser.add_argument("--seconds", type=flags.count, default=300, help="how long to go on (default: 300)")
    rivals.add_kit(parser)
    options = parser.parse_args()
    if flags.CORES < 2:
        parser.error("there is only one core")
    kit, cores = rivals.installed(options.kit), rivals.spread_cores()[:2]
    cells = {name: contenders.cells([name], options.sizes, 2) for name in options.collectives}

    # By placement and cell, and then by contender.
    times: dict[tuple[str, Cell], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with contenders.field(options.allhands) as field:
        os.sched_setaffinity(0, cores)
        runs = {collective: turns(field, kit, own, cores, options.transport) for collective, own in cells.items()}
        end = time.monotonic() + options.seconds
        while time.monotonic() < end:
            for name, run in (turn for own in runs.values() for turn in own.items()):
                before, taken, after = placement(field), run(), placement(field)
                for cell, timing in taken.items() if before == after else ():
                    times[before, cell][name].append(timing.time_us)

    print("Median microseconds, and in brackets the number of runs:")
    for (where, cell), by_name in sorted(times.items()):
        columns = (f"{name} {statistics.median(each):.5g} ({len(each)})" for name, each in sorted(by_name.items()))
        print(f"{where:4} {cell.collective:14} {flags.format_size(cell.size):>8}:", "; ".join(columns))


def turns(
    field: Contenders, kit: Path, cells: Sequence[Cell], cores: Sequence[int], transport: str
) -> dict[str, Callable[[], Times]]:
    """Each contender's run of `cells`. A floor's is empty unless they are allreduces."""
    allhands = partial(field.allhands, cells)
    job = contenders.job_flags(2, transport)
    runs: dict[str, Callable[[], Times]] = {
        "allhands": partial(allhands, job),
        "floor": partial(field.floor, cells, 2, transport),
    }
    if transport == "tcp":
        return runs | {"ompi5": partial(rivals.time_rival, kit, rivals.OPEN_MPI_OVER_TCP, cells, cores)}
    if cells[0].collective == "all_reduce":
        runs |= {"shared": partial(allhands, [*job, "--shared"]), "shared floor": partial(field.direct_floor, cells, 2)}
    return runs | {name: partial(rivals.time_rival, kit, mpi, cells, cores) for name, mpi in rivals.RIVALS.items()}


def placement(field: Contenders) -> str:
    return "far" if field.round_trip_ns() >= FAR_FROM_NANOSECONDS else "near"


if __name__ == "__main__":
    contenders.run(main)
