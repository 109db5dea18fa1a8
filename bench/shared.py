#!/usr/bin/env python3
"""Times an allreduce of shared buffers beside one of ordinary buffers and the floor, by the median of rounds, in µs."""

from functools import partial
from statistics import median

import contenders
import flags


def main() -> None:
    parser = flags.parser(__doc__)
    flags.add_sweep(parser)
    parser.set_defaults(sizes=[1 << 20, 16 << 20, 128 << 20])
    options = parser.parse_args()

    with contenders.field(options.allhands) as field:
        for ranks in options.ranks:
            cells = contenders.cells(["all_reduce"], options.sizes, ranks)
            # The floor has one thread a rank. By default allhands also uses the spare cores.
            ordinary, one_thread = ["--ranks", ranks], ["env", "ALLHANDS_THREADS=1"]
            runs = {
                "floor": partial(field.direct_floor, cells, ranks),
                "shared, 1 thread": partial(field.allhands, cells, [*ordinary, "--shared"], one_thread),
                "ordinary, 1 thread": partial(field.allhands, cells, ordinary, one_thread),
                "shared": partial(field.allhands, cells, [*ordinary, "--shared"]),
                "ordinary": partial(field.allhands, cells, ordinary),
            }
            rounds = [{name: run() for name, run in runs.items()} for _ in range(options.rounds)]
            for cell in cells:
                names = [name for name in runs if cell in rounds[0][name]]
                times = (f"{name} {median(taken[name][cell].time_us for taken in rounds):,.0f}" for name in names)
                print(f"{ranks} ranks, {flags.format_size(cell.size)}:", "; ".join(times), flush=True)


if __name__ == "__main__":
    contenders.run(main)
