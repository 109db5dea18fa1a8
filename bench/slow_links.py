#!/usr/bin/env python3
"""Times what several streams and two interfaces gain on slow links between two pretend hosts. It needs root."""

from typing import NamedTuple

import contenders
import flags
from contenders import Cell


class Trial(NamedTuple):
    name: str
    rate: str
    lab: list[str]
    without: str
    using: str


TRIALS = [
    Trial(
        "4 streams, 500 Mbit/s each", "none", ["NETLAB_FLOW_RATE=500mbit"], "ALLHANDS_STREAMS=1", "ALLHANDS_STREAMS=4"
    ),
    Trial(
        "2 interfaces, 1 Gbit/s each",
        "1gbit",
        ["NETLAB_INTERFACES=2"],
        "ALLHANDS_INTERFACE=eth0",
        "ALLHANDS_INTERFACE=eth0,eth1",
    ),
]


def main() -> None:
    parser = flags.parser(__doc__)
    parser.add_argument("--size", type=flags.size, default=16 << 20, help="of the allreduce; default: 16M")
    options = parser.parse_args()
    cell = Cell("all_reduce", options.size)
    with contenders.field(options.allhands) as field:
        print(f"{'':30}{'without ms':>12}{'with ms':>12}{'gain':>8}")
        for trial in TRIALS:
            lab = [*trial.lab, contenders.HERE / "netlab", "2", trial.rate]
            without, using = (
                field.allhands([cell], launcher=["env", setting, *lab])[cell].time_us / 1e3
                for setting in (trial.without, trial.using)
            )
            print(f"{trial.name:30}{without:12.1f}{using:12.1f}{without / using:8.2f}", flush=True)


if __name__ == "__main__":
    contenders.run(main)
