#!/usr/bin/env python3
"""Times allhands beside Intel MPI, MPICH and Open MPI 5 on this host, with one core a rank for everyone.

The contenders take turns in each round, and the median round counts. The exit status is 1 if a cell is lost.
"""

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import contenders
import flags
from contenders import Cell, Times, note, output
from flags import format_size

SIZES = [64, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]


class Mpi(NamedTuple):
    folder: str
    launcher: str
    flags: str
    program: str
    """`peers/mpi.cc`, as `mpi_kit` built it for this library's ABI."""


INTEL_FLAGS = "-launcher fork -hosts localhost -genv I_MPI_FABRICS shm -genv I_MPI_PIN 0"
OPEN_MPI_FLAGS = "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 0"
RIVALS = {
    "intel": Mpi("intel", "mpiexec.hydra", INTEL_FLAGS, "mpi12"),
    "mpich": Mpi("mpich", "mpiexec", "", "mpi12"),
    "ompi5": Mpi("ompi5", "mpiexec", OPEN_MPI_FLAGS, "mpi40"),
}
OPEN_MPI_OVER_TCP = RIVALS["ompi5"]._replace(
    flags=f"{OPEN_MPI_FLAGS} --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo"
)


def main() -> None:
    parser = flags.parser(__doc__)
    flags.add_sweep(parser, ranks=(2, 8, 16), sizes=SIZES)
    flags.add_subset(parser, "--collectives", flags.COLLECTIVES)
    add_kit(parser)
    options = parser.parse_args()
    if max(options.ranks) > flags.CORES:
        parser.error(f"there are only {flags.CORES} cores")
    kit = installed(options.kit)

    ratios: dict[tuple[int, Cell], float] = {}
    with contenders.field(options.allhands) as field:
        for ranks in options.ranks:
            cores, cells = spread_cores()[:ranks], contenders.cells(options.collectives, options.sizes, ranks)
            runs: dict[str, Callable[[], Times]] = {
                "allhands": partial(field.allhands, cells, ["--ranks", ranks], confined_to(cores)),
                **{name: partial(time_rival, kit, mpi, cells, cores) for name, mpi in RIVALS.items()},
            }
            rounds = [{name: run() for name, run in runs.items()} for _ in range(options.rounds)]
            for cell in cells:
                times = {name: statistics.median(each[name][cell].time_us for each in rounds) for name in runs}
                ratio = ratios[ranks, cell] = min(times[name] for name in RIVALS) / times["allhands"]
                label = f"{cell.collective:14} {ranks:2} ranks {format_size(cell.size):>8}:"
                print(label, *(f"{name} {time:<9.5g}" for name, time in times.items()), f"{ratio:.2f}", flush=True)
    summarise(ratios)
    sys.exit(min(ratios.values()) < 1)


def add_kit(parser: argparse.ArgumentParser) -> None:
    default = contenders.HERE.parent / "target/mpi-kit"
    parser.add_argument("--kit", type=Path, default=default, help="the rivals' folder, made if it is missing")


def installed(kit: Path) -> Path:
    kit = kit.resolve()
    if not kit.exists():
        note(f"installing the rivals in {kit}")
        output([contenders.HERE / "mpi_kit", kit])
    return kit


def time_rival(kit: Path, mpi: Mpi, cells: Sequence[Cell], cores: Sequence[int]) -> Times:
    home = kit / mpi.folder
    # Each rank takes the core at its own place in the list.
    pin = 'cores=($0); exec taskset -c "${cores[${PMI_RANK:-$OMPI_COMM_WORLD_RANK}]}" "$@"'
    rank = ["bash", "-c", pin, " ".join(map(str, cores)), kit / mpi.program, *contenders.words(cells)]
    command = [*confined_to(cores), home / "bin" / mpi.launcher, *mpi.flags.split(), "-n", len(cores), *rank]
    variables = {"LD_LIBRARY_PATH": f"{home}/lib", "PATH": f"{home}/bin:{os.environ['PATH']}", "I_MPI_ROOT": str(home)}
    return contenders.parse(output(command, **variables))


def spread_cores() -> list[int]:
    """This process's cores, with every physical core's first thread before any second one."""

    def is_second_thread(core: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0]) != core

    return sorted(sorted(os.sched_getaffinity(0)), key=is_second_thread)


def confined_to(cores: Sequence[int]) -> contenders.Command:
    return ["taskset", "-c", ",".join(map(str, cores))]


def summarise(ratios: dict[tuple[int, Cell], float]) -> None:
    print("\nThe best rival's time over allhands':")
    for collective in dict.fromkeys(cell.collective for _, cell in ratios):
        own = [ratio for (_, cell), ratio in ratios.items() if cell.collective == collective]
        lost, mean = sum(ratio < 1 for ratio in own), statistics.geometric_mean(own)
        print(f"{collective:14} geometric mean {mean:.2f}, worst {min(own):.2f}, {lost} of {len(own)} cells lost")


if __name__ == "__main__":
    contenders.run(main)
