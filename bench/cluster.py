#!/usr/bin/env python3
"""Times allhands and Gloo between pretend hosts with slow links, beside what the wire allows. It needs root."""

import json

import contenders
import flags
from contenders import Cell

LAYOUTS = [(4, 1), (2, 2)]
COLLECTIVES = ["all_reduce", "reduce_scatter", "all_gather", "broadcast"]
# An Ethernet frame of 1514 bytes carries 1448 of a TCP stream.
FRAMING = 1514 / 1448


def main() -> None:
    parser = flags.parser(__doc__)
    parser.add_argument("--size", type=flags.size, default=16 << 20, help="default: 16M")
    parser.add_argument("--megabits", type=flags.count, default=1000, help="each link's rate; default: 1000")
    parser.add_argument("--no-gloo", action="store_true", help="leave Gloo out")
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")
    options = parser.parse_args()
    if options.size % 16:
        parser.error("the size must be a multiple of 16 bytes")
    cells = [Cell(collective, options.size) for collective in COLLECTIVES]

    with contenders.field(options.allhands) as field:
        if not options.json:
            print("hosts x ranks  collective      allhands ms  limit ms   ratio   gloo ms  algorithm")
        for hosts, ranks in LAYOUTS:
            launcher = [contenders.HERE / "netlab", f"{hosts}x{ranks}", f"{options.megabits}mbit"]
            ours = field.allhands(cells, launcher=launcher)
            gloo = {} if options.no_gloo else field.gloo(cells, launcher, "eth0")
            for cell in cells:
                time_ms, limit_ms = ours[cell].time_us / 1e3, wire_limit_ms(cell, hosts, options.megabits)
                gloo_ms = gloo[cell].time_us / 1e3 if gloo else None
                if options.json:
                    layout = {"hosts": hosts, "ranks": hosts * ranks, "collective": cell.collective, "bytes": cell.size}
                    times = {"time_ms": time_ms, "limit_ms": limit_ms, "gloo_ms": gloo_ms}
                    print(json.dumps(layout | times | {"algorithm": ours[cell].algorithm}), flush=True)
                else:
                    print(f"{hosts:5} x {ranks:<5}  {cell.collective:15}{time_ms:12.1f}{limit_ms:10.1f}", end="")
                    peer = f"{gloo_ms:.1f}" if gloo_ms else "-"
                    print(f"{time_ms / limit_ms:8.2f}{peer:>10}  {ours[cell].algorithm}", flush=True)


def wire_limit_ms(cell: Cell, hosts: int, megabits: int) -> float:
    """How long the least that each host must send or receive takes."""
    others = (hosts - 1) / hosts
    share = {"all_reduce": 2 * others, "broadcast": 1}.get(cell.collective, others)
    return share * cell.size * 8 * FRAMING / (megabits * 1e3)


if __name__ == "__main__":
    contenders.run(main)
