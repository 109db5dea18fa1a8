"""The flags that the scripts beside this file share."""

import argparse
import os
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

COLLECTIVES = ["all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
TRANSPORTS = ["shm", "tcp"]
SIZES = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20]
CORES = len(os.sched_getaffinity(0))

T = TypeVar("T")


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--allhands", metavar="PATH", help="the program to measure (default: build it with cargo)")
    return parser


def add_sweep(parser: argparse.ArgumentParser, ranks: Sequence[int] = (2, 4, 8), sizes: Sequence[int] = SIZES) -> None:
    """Adds --ranks, --sizes and --rounds."""
    fitting = [count for count in ranks if count <= max(CORES, 2)]
    parser.add_argument("--ranks", type=listed(count), default=fitting, help=f"default: {','.join(map(str, fitting))}")
    shown = ", ".join(map(format_size, sizes))
    parser.add_argument("--sizes", type=listed(size), default=sizes, help=f"default: {shown}")
    parser.add_argument("--rounds", type=count, default=3, help="default: 3")


def add_subset(parser: argparse.ArgumentParser, flag: str, choices: Sequence[str]) -> None:
    def choose(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    parser.add_argument(flag, type=listed(choose), default=list(choices), help=f"default: {','.join(choices)}")


def listed(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    def parse_all(text: str) -> list[T]:
        items = list(dict.fromkeys(parse(item.strip()) for item in text.split(",") if item.strip()))
        if not items:
            raise argparse.ArgumentTypeError("the list is empty")
        return items

    return parse_all


def size(text: str) -> int:
    """Reads 8, 64K or 16MiB."""
    match = re.fullmatch(r"([1-9]\d*) ?([KMG]?)I?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 16M")
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def format_size(size: float) -> str:
    shift, unit = next(pair for pair in [(30, "GiB"), (20, "MiB"), (10, "KiB"), (0, "B")] if size >= 1 << pair[0])
    return f"{size / (1 << shift):.4g} {unit}"
