#!/usr/bin/env python3
"""Prints the peak resident memory of a rank in an allreduce, beyond its buffer.

That counts the program itself, and every shared page that the rank has touched, its peers' too. It does not count
the kernel's socket buffers.
"""

import re
import sys

import contenders
import flags
from flags import count, format_size, listed, size

# Runs a rank and prints its peak in KiB.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def main() -> None:
    parser = flags.parser(__doc__)
    parser.add_argument("--ranks", type=count, default=8, help="default: 8")
    parser.add_argument("--sizes", type=listed(size), default="100M,1G", help="default: 100M,1G")
    options = parser.parse_args()
    program = contenders.find_program(options.allhands)

    print(f"transport       size  MiB beyond the buffer, in the largest of {options.ranks} ranks")
    for transport, flag in [("shm", "auto"), ("tcp", "tcp")]:
        for buffer_bytes in options.sizes:
            launcher = [program, "run", "--ranks", options.ranks, "--", sys.executable, "-c", METER]
            bench = [program, "bench", "all_reduce", "--sizes", buffer_bytes, "--transport", flag, "-n", 1]
            peak_bytes = 1024 * max(map(int, re.findall(r"peak (\d+)", contenders.output([*launcher, *bench]))))
            beyond = (peak_bytes - buffer_bytes) / (1 << 20)
            print(f"{transport:9} {format_size(buffer_bytes):>10}  {beyond:.1f}", flush=True)


if __name__ == "__main__":
    contenders.run(main)
