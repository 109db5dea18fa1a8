#!/usr/bin/env python3
"""Times the f32 allreduce of device buffers beside torch's Gloo backend and the floor, and beside the host's over TCP.

Every contender runs once a round, in turn, and its median round counts.
The floor needs nvcc, and Gloo a torch with CUDA.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import contenders
import flags
from contenders import Cell, Contenders, RunError, Times, note
from flags import format_size

FLOOR_SEGMENT_BYTES = 2 << 20
# The last column of a table is the time of the second over that of the first.
TABLES = {
    "on one host": ["allhands", "gloo", "floor"],
    "over TCP": ["host", "device"],
}


def main() -> None:
    parser = flags.parser(__doc__)
    flags.add_sweep(parser, ranks=(2, 4))
    options = parser.parse_args()
    cells = [Cell("all_reduce", size) for size in options.sizes]
    program = contenders.find_program(options.allhands)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        floor = build_floor(folder)
        for ranks in options.ranks:
            rounds: dict[tuple[str, Cell], list[float]] = {}
            for _ in range(options.rounds):
                for contender, run in turns(program, folder, floor, cells, ranks).items():
                    for cell, timing in run().items():
                        rounds.setdefault((contender, cell), []).append(timing.time_us)
            show({key: statistics.median(times) for key, times in rounds.items()}, cells, ranks)


def build_floor(folder: Path) -> Path | None:
    source, program = contenders.HERE / "peers/floor_cuda.cc", folder / "floor_cuda"
    try:
        contenders.output(["nvcc", "-O3", "-std=c++17", "-Xcompiler", "-march=native", source, "-o", program])
    except RunError as error:
        note(f"the floor is left out: {error}")
        return None
    return program


def turns(
    program: Path, folder: Path, floor: Path | None, cells: list[Cell], ranks: int
) -> dict[str, Callable[[], Times]]:
    device, host = (Contenders(program, folder, "cuda"), Contenders(program, folder, "cpu"))

    def run_floor() -> Times:
        sizes = [cell.size for cell in cells]
        return contenders.run_floor([floor, ranks, FLOOR_SEGMENT_BYTES], sizes) if floor else {}

    return {
        "allhands": lambda: device.allhands(cells, ["--ranks", ranks]),
        "gloo": lambda: device.gloo(cells, device.local_launcher(ranks)),
        "floor": run_floor,
        "host": lambda: host.allhands(cells, ["--ranks", ranks, "--transport", "tcp"]),
        "device": lambda: device.allhands(cells, ["--ranks", ranks, "--transport", "tcp"]),
    }


def show(medians: dict[tuple[str, Cell], float], cells: list[Cell], ranks: int) -> None:
    for title, names in TABLES.items():
        print(f"\n{ranks} ranks {title}, in microseconds")
        print(f"{'size':>9}", *(f"{name:>11}" for name in names), f" {names[1]} / {names[0]}")
        for cell in cells:
            times = [medians.get((name, cell), float("nan")) for name in names]
            print(f"{format_size(cell.size):>9}", *(f"{time:11.1f}" for time in times), f" {times[1] / times[0]:.2f}")
    sys.stdout.flush()


if __name__ == "__main__":
    contenders.run(main)
