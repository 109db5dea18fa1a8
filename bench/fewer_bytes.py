#!/usr/bin/env python3
"""Times an allreduce between pretend hosts as it is, as bf16 and as int8, by the median of rounds. It needs root."""

import os
from collections import defaultdict
from statistics import median

import contenders
import flags
from contenders import Cell

LAYOUTS = ["2x1", "4x1", "2x2"]
ENCODINGS = ["bf16", "int8"]


def main() -> None:
    parser = flags.parser(__doc__)
    parser.add_argument("--size", type=flags.size, default=16 << 20, help="default: 16M")
    parser.add_argument("--datatype", choices=["f32", "f16", "bf16"], default="f32", help="default: f32")
    parser.add_argument("--megabits", type=flags.count, default=1000, help="each link's rate; default: 1000")
    parser.add_argument("--rounds", type=flags.count, default=5, help="default: 5")
    flags.add_subset(parser, "--layouts", LAYOUTS)
    options = parser.parse_args()
    cell = Cell("all_reduce", options.size)
    encodings = ENCODINGS if options.datatype == "f32" else ["int8"]

    with contenders.field(options.allhands) as field:
        print("hosts x ranks  encoding  median ms  least ms  most ms   gain   load")
        for layout in options.layouts:
            lab = [contenders.HERE / "netlab", layout, f"{options.megabits}mbit"]
            rounds_ms = defaultdict(list)
            for _ in range(options.rounds):
                for encoding in ["none", *encodings]:
                    settings = [f"ALLHANDS_{name.upper()}_BETWEEN_HOSTS={int(name == encoding)}" for name in ENCODINGS]
                    times = field.allhands([cell], ["--datatype", options.datatype], ["env", *settings, *lab])
                    rounds_ms[encoding].append(times[cell].time_us / 1e3)
            for encoding, times_ms in rounds_ms.items():
                gain = median(rounds_ms["none"]) / median(times_ms)
                print(f"{layout:15}{encoding:8}{median(times_ms):11.1f}{min(times_ms):10.1f}", end="")
                print(f"{max(times_ms):9.1f}{gain:7.2f}{os.getloadavg()[0]:7.1f}", flush=True)


if __name__ == "__main__":
    contenders.run(main)
