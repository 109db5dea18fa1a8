#!/usr/bin/env python3
"""Times the f32 allreduce of device buffers, blocking and queued, beside torch's Gloo backend and the floors.

There are three tables: ranks as "processes" of one host, as "threads" of one process at 8 KiB, and over "tcp" beside
host buffers. A contender that ends in "pinned" goes through pinned memory, and the others through device memory where
they can. "floor-staged" blocks, and sums on the CPU. A "share" is ranks x bytes / time, over the rate at which the link
moves bytes in each direction while both are in use. That counts on all ranks sharing one GPU.

Every contender runs once a round, in turn, and its median round counts. One that fails is reported and left out.
The link takes its turn too, since other users of the host slow it, and as a limit counts by its best round.
The floors need nvcc, and Gloo a torch with CUDA.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import nan
from pathlib import Path

import contenders
import flags
from contenders import Cell, Command, Contenders, RunError, Times, note
from flags import format_size

SIZES = [8, 8 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
THREADS_BYTES = 8 << 10
LINK_BYTES = 128 << 20
FLOOR_SEGMENT_BYTES = 2 << 20
# A floor's call is a chain of 16, so its batches are then about as long as allhands'.
FLOOR_CHAINS = "12"

TABLES = {
    "processes": [
        *("blocking", "queued", "floor"),
        *("blocking-pinned", "queued-pinned", "floor-pinned", "floor-staged", "gloo"),
    ],
    "threads": ["queued", "floor", "queued-pinned", "floor-pinned"],
    "tcp": ["host", "blocking", "queued"],
}
# The time of the first over that of the second. Over "link", it is the share of the link's rate.
RATIOS = {
    "processes": [("gloo", "blocking"), ("queued", "floor"), ("blocking-pinned", "link"), ("queued-pinned", "link")],
    "threads": [("queued", "floor"), ("queued-pinned", "floor-pinned")],
    "tcp": [("blocking", "host"), ("queued", "host")],
}
NAMES = list(dict.fromkeys(name for names in TABLES.values() for name in names))


class Field:
    """Runs the contenders."""

    def __init__(self, program: Path, folder: Path, names: Sequence[str]) -> None:
        self._device, self._host = Contenders(program, folder, "cuda"), Contenders(program, folder, "cpu")
        self.has_failures = False
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(build, folder, "floor_stream.cu", "-arch=native", "-lcuda")
            self._staged_floor = None
            if "floor-staged" in names:
                self._staged_floor = build(folder, "floor_cuda.cc", "-Xcompiler", "-march=native")
            self._stream_floor = stream.result()

    def link_bytes_per_us(self) -> list[float]:
        """One rate, or none if it cannot be measured."""
        times = self._attempt("link", partial(run_floor, self._stream_floor, ["link"], [LINK_BYTES]))
        return [cell.size / timing.time_us for cell, timing in times.items()]

    def time(self, table: str, name: str, ranks: int, cells: list[Cell]) -> Times:
        return self._attempt(f"{name} ({table})", partial(self._time, table, name, ranks, cells))

    def _time(self, table: str, name: str, ranks: int, cells: list[Cell]) -> Times:
        sizes, is_pinned = [cell.size for cell in cells], name.endswith("pinned") or table == "tcp"
        if name == "gloo":
            return self._device.gloo(cells, self._device.local_launcher(ranks))
        if name == "floor-staged":
            return run_floor(self._staged_floor, [ranks, FLOOR_SEGMENT_BYTES], sizes)
        if name.startswith("floor"):
            # Processes take turns on a GPU, and a kernel that spins would waste a whole one.
            arguments = [ranks, table, "spin" if table == "threads" else "memops", "host" if is_pinned else "device"]
            return run_floor(self._stream_floor, arguments, sizes, CALLS=FLOOR_CHAINS)
        job = [*contenders.job_flags(ranks, table)]
        launcher = ["env", f"ALLHANDS_STREAM_ORDERED={name.startswith('queued'):d}"]
        launcher += [f"ALLHANDS_DEVICE_MEMORY={not is_pinned:d}"]
        if table == "threads":
            # Each rank's streams need hardware queues of their own.
            job, launcher = [*job, "--as-threads"], [*launcher, "CUDA_DEVICE_MAX_CONNECTIONS=32"]
        return (self._host if name == "host" else self._device).allhands(cells, job, launcher)

    def _attempt(self, what: str, run: Callable[[], Times]) -> Times:
        try:
            return run()
        except RunError as error:
            note(f"{what} is left out: {error}")
            self.has_failures = True
            return {}


def main() -> None:
    parser = flags.parser(__doc__)
    flags.add_sweep(parser, ranks=(2, 4), sizes=SIZES)
    flags.add_subset(parser, "--tables", list(TABLES))
    flags.add_subset(parser, "--contenders", NAMES)
    parser.add_argument("--no-gloo", action="store_true", help="leave out Gloo, which takes most of the time")
    parser.add_argument("--patience", type=flags.count, default=300, help="seconds for one run (default: 300)")
    options = parser.parse_args()
    chosen = [name for name in options.contenders if not (name == "gloo" and options.no_gloo)]
    program = contenders.find_program(options.allhands)
    with tempfile.TemporaryDirectory() as folder:
        field = Field(program, Path(folder), chosen)
        contenders.PATIENCE_SECONDS = options.patience
        for ranks in options.ranks:
            for table in options.tables:
                cells = contenders.cells(
                    ["all_reduce"], [THREADS_BYTES] if table == "threads" else options.sizes, ranks
                )
                names = [name for name in TABLES[table] if name in chosen]
                compare(field, table, ranks, names, cells, options.rounds)
    sys.exit(field.has_failures)


def compare(field: Field, table: str, ranks: int, names: list[str], cells: list[Cell], round_count: int) -> None:
    needs_link = any(first in names and second == "link" for first, second in RATIOS[table])
    rounds: dict[tuple[str, Cell], list[float]] = {}
    link_rates: list[float] = []
    for _ in range(round_count):
        for name in names:
            for cell, timing in field.time(table, name, ranks, cells).items():
                rounds.setdefault((name, cell), []).append(timing.time_us)
        if needs_link:
            link_rates += field.link_bytes_per_us()
    medians = {key: statistics.median(times) for key, times in rounds.items()}
    medians |= {("link", cell): ranks * cell.size / max(link_rates, default=nan) for cell in cells}
    show(table, ranks, names, cells, medians)
    if link_rates:
        rates = ", ".join(f"{rate / 1e3:.1f}" for rate in link_rates)
        print(f"The link moved {rates} GB/s in each direction at once.", flush=True)


def build(folder: Path, name: str, *arguments: str) -> Path | None:
    source = contenders.HERE / "peers" / name
    try:
        contenders.output(["nvcc", "-O3", "-std=c++17", source, "-o", folder / source.stem, *arguments])
    except RunError as error:
        note(f"peers/{name} is left out: {error}")
        return None
    return folder / source.stem


def run_floor(program: Path | None, arguments: Command, sizes: list[int], **variables: str) -> Times:
    return contenders.run_floor([program, *arguments], sizes, **variables) if program else {}


def show(table: str, ranks: int, names: list[str], cells: list[Cell], medians: dict[tuple[str, Cell], float]) -> None:
    def row(label: str, texts: list[str]) -> None:
        print(f"{label:<33}", *(f"{text:>10}" for text in texts), flush=True)

    def times(name: str) -> list[float]:
        return [medians.get((name, cell), nan) for cell in cells]

    print()
    row(f"{ranks} ranks, {table}, microseconds", [format_size(cell.size) for cell in cells])
    for name in names:
        row(name, [f"{time:.1f}" for time in times(name)])
    for first, second in RATIOS[table]:
        pairs = list(zip(times(first), times(second), strict=True))
        if first in names and second == "link":
            row(f"share of {first}", [f"{least / time:.0%}" for time, least in pairs])
        elif first in names and second in names:
            row(f"{first} / {second}", [f"{time / other:.2f}" for time, other in pairs])


if __name__ == "__main__":
    contenders.run(main)
