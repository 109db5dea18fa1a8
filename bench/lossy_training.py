"""What bf16 and int8 between hosts cost a model in loss, and gain a step of DDP in time, beside Gloo.

    sudo bench/netlab 4 none python bench/lossy_training.py loss
    sudo bench/netlab 2 1gbit python bench/lossy_training.py step

`loss` trains a classifier of scikit-learn's handwritten digits, from a new seed in each round. It fails if the median
round's final loss is more than 1% from the exact one. `step` times the model of pytorch.py. The contenders take turns
in each round, and it prints a Markdown table.
"""

import argparse
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import flags
import torch
import torch.distributed as dist
from pytorch import ddp_step
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

import allhands

ENCODINGS = ["bf16", "int8"]
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "Adam": partial(torch.optim.Adam, lr=0.002),
}
EPOCHS = 15
# Over all ranks.
BATCH_SIZE = 128
TEST_IMAGES = 389
# With two hidden layers the gradients take 332 KiB, which is enough to be encoded.
WIDTH = 256
TOLERANCE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["loss", "step"])
    parser.add_argument("--rounds", type=flags.count, default=5, help="default: 5")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "eth0")
    torch.set_num_threads(1)

    dist.init_process_group("gloo")
    groups: dict[str, Any] = {"Gloo": dist.group.WORLD}
    for name in ["exact", *ENCODINGS]:
        options = allhands.Options(bf16_between_hosts=name == "bf16", int8_between_hosts=name == "int8")
        groups[name] = dist.new_group(backend="allhands", pg_options=options)
    faults = []
    if arguments.what == "loss":
        faults = compare_losses(groups, arguments.rounds)
    else:
        compare_steps(groups, arguments.rounds)
    dist.destroy_process_group()
    sys.exit("\n".join(faults) or None)


def compare_losses(groups: dict[str, Any], rounds: int) -> list[str]:
    """Returns what is wrong."""
    faults = []
    report("| optimizer | sums | images | median loss | median change | worst change |\n|---|---|---|--:|--:|--:|")
    for optimizer in OPTIMIZERS:
        runs = [{name: train(group, optimizer, seed) for name, group in groups.items()} for seed in range(rounds)]
        for name in groups:
            for images in "training", "test":
                loss = median(run[name][images] for run in runs)
                changes = [abs(run[name][images] / run["exact"][images] - 1) for run in runs]
                report(f"| {optimizer} | {name} | {images} | {loss:.5f} | {median(changes):.3%} | {max(changes):.3%} |")
                if name in ENCODINGS and not 0 < median(changes) <= TOLERANCE:
                    fault = f"is {median(changes):.2%} off" if median(changes) else "is exact: is there only one host?"
                    faults.append(f"with {optimizer} and {name}, the {images} loss {fault}")
    return faults


def train(group: Any, optimizer_name: str, seed: int) -> dict[str, float]:
    """Returns the final loss on the training images and on the test images."""
    torch.manual_seed(seed)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    test, training = torch.randperm(len(images)).tensor_split([TEST_IMAGES])

    network = nn.Sequential(nn.Linear(64, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 10))
    model = nn.parallel.DistributedDataParallel(network, process_group=group)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        # Every rank draws the same order, and takes its share of each batch.
        for batch in training[torch.randperm(len(training))].split(BATCH_SIZE):
            share = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[share]), labels[share]).backward()
            optimizer.step()
        schedule.step()
    with torch.no_grad():
        losses = nn.functional.cross_entropy(network(images), labels, reduction="none")
    return {"training": float(losses[training].mean()), "test": float(losses[test].mean())}


def compare_steps(groups: dict[str, Any], rounds: int) -> None:
    steps = {name: ddp_step(group, "cpu") for name, group in groups.items()}
    steps["Gloo with bf16_compress_hook"] = ddp_step(groups["Gloo"], "cpu", bf16_compress_hook)
    rounds_ms = defaultdict(list)
    for _ in range(1 + rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            slowest = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            rounds_ms[name].append(1e3 * float(slowest))
    report("| sums | median ms | least ms | most ms | Gloo's time over it |\n|---|--:|--:|--:|--:|")
    # The first round warms up.
    for name, (_, *times_ms) in rounds_ms.items():
        gain = median(rounds_ms["Gloo"][1:]) / median(times_ms)
        report(f"| {name} | {median(times_ms):.0f} | {min(times_ms):.0f} | {max(times_ms):.0f} | {gain:.2f} |")
    report(f"\nThe load average was {os.getloadavg()[0]:.1f}.")


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    main()
