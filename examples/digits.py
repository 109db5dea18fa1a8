"""Trains a classifier of handwritten digits with DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/digits.py [--device cuda] [--backend allhands gloo]

The data are the 1,797 images of 8 x 8 pixels that come with scikit-learn, from the UCI set "Optical Recognition of
Handwritten Digits" (E. Alpaydin and C. Kaynak). Each backend that is named trains the same model from the same start.
"""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

import allhands  # noqa: F401

EPOCHS = 15
BATCH_SIZE = 32
TEST_IMAGES = 360


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", nargs="+", default=["allhands"])
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())

    dist.init_process_group(arguments.backend[0])
    for backend in arguments.backend:
        accuracy = train(dist.new_group(backend=backend), device)
        if dist.get_rank() == 0:
            print(f"{backend}: accuracy {accuracy:.4f} on {TEST_IMAGES} images that it has not seen")
    dist.destroy_process_group()


def train(group: object, device: torch.device) -> float:
    """Returns the accuracy on the test images."""
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32, device=device), torch.tensor(digits, device=device)
    test, training = torch.randperm(len(images)).tensor_split([TEST_IMAGES])

    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    model = nn.parallel.DistributedDataParallel(network, process_group=group)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    rank, size = dist.get_rank(), dist.get_world_size()
    for _ in range(EPOCHS):
        # Every rank draws the same order, and takes an equal share of it.
        order = training[torch.randperm(len(training))][: len(training) // size * size]
        for batch in order[rank::size].split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return float((network(images[test]).argmax(1) == labels[test]).float().mean())


if __name__ == "__main__":
    main()
