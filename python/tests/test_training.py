"""Torch's ways of training in parallel, each against the same training in one process."""

import copy

import pytest
import torch
import torch._inductor.compile_fx  # Here and below, the ranks would otherwise each import it.
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import allhands
from ranks import with_torch

SIZE = 2
STEPS = 5


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "stream-ordered"))])
def device(request, monkeypatch):
    if request.param == "stream-ordered":
        monkeypatch.setenv("ALLHANDS_STREAM_ORDERED", "1")
    return "cpu" if request.param == "cpu" else "cuda"


def network(device, width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3)).to(device)


def batch(step, rank):
    return torch.randn(4, 8, generator=torch.Generator().manual_seed(SIZE * step + rank))


def train(model, ranks, *, optimizer=None, batch=batch, steps=STEPS, loss=lambda output: output.square().mean()):
    """Trains on the mean loss of the batches of `ranks`, and returns the parameters."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    device = next(model.parameters()).device
    for step in range(steps):
        optimizer.zero_grad()
        (sum(loss(model(batch(step, rank).to(device))) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def mesh_of(device):
    if device == "cuda":
        torch.cuda.set_device(0)
        torch.cuda.init()
    return init_device_mesh(device, (SIZE,))


@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook", "ALLREDUCE", "FP16_COMPRESS"])
def test_ddp(device, hook):
    def body(rank):
        model = DistributedDataParallel(network(device), bucket_cap_mb=0.0005)
        if hook and hook.isupper():
            model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        elif hook:
            model.register_comm_hook(None, getattr(default_hooks, hook))
        tolerance = {"atol": 1e-3, "rtol": 0} if "fp16" in str(hook).lower() else {}
        assert_close(train(model, [rank]), train(network(device), range(SIZE)), **tolerance)

    with_torch(body, SIZE)


@pytest.mark.parametrize("buckets", ["one", "several"])
def test_ddp_with_power_sgd(device, buckets, monkeypatch):
    # If there is a GPU, the hook synchronises its tensors' device, which fails for the CPU.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")

    def body(rank):
        model = DistributedDataParallel(network(device, 32), bucket_cap_mb=25 if buckets == "one" else 0.0005)
        # The gradients have rank 8 at most, so compression loses nothing.
        state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2, min_compression_rate=1)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        assert_close(train(model, [rank]), train(network(device, 32), range(SIZE)), atol=1e-3, rtol=0)
        assert state.compression_stats()[0] > 1

    with_torch(body, SIZE, pg_options=allhands.Options(ordered_callbacks=buckets == "several"))


def test_ddp_with_uneven_inputs(device):
    def body(rank):
        model, alone = DistributedDataParallel(network(device)), network(device)
        with model.join(divide_by_initial_world_size=False):
            train(model, [rank], steps=2 + 2 * rank)
        train(alone, range(SIZE), steps=2)
        expected = train(alone, [1], steps=2, batch=lambda step, rank: batch(step + 2, rank))
        assert_close(list(model.parameters()), expected)

    with_torch(body, SIZE)


def test_ddp_with_unused_parameters_and_sparse_embeddings(device):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embedding = nn.Embedding(20, 4, sparse=True)
            self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(3))

        def forward(self, words):
            return self.heads[words[0] % 2](self.embedding(words))

    def words(step, rank):
        return torch.tensor([rank, step + 3, 2 * step + rank, 7])

    def body(rank):
        model = DistributedDataParallel(Branches().to(device), find_unused_parameters=True)
        assert_close(train(model, [rank], batch=words), train(Branches().to(device), range(SIZE), batch=words))

    with_torch(body, SIZE)


def test_zero(device):
    def body(rank):
        model, alone = DistributedDataParallel(network(device)), network(device)
        sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        whole = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
        assert_close(train(model, [rank], optimizer=sharded), train(alone, range(SIZE), optimizer=whole))
        sharded.consolidate_state_dict()
        if rank == 0:
            assert_close(sharded.state_dict()["state"], whole.state_dict()["state"], check_device=False)

    with_torch(body, SIZE)


def test_fsdp2_and_checkpoints(device, tmp_path):
    def body(rank):
        model, mesh, alone = network(device), mesh_of(device), network(device)
        for module in model[0], model[2], model:
            fully_shard(module, mesh=mesh)
        assert_close([shard.full_tensor() for shard in train(model, [rank])], train(alone, range(SIZE)))

        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
        loaded = network(device).state_dict()
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        assert_close(loaded, alone.state_dict())

    with_torch(body, SIZE)


def test_dtensor(device):
    def body(rank):
        mesh, whole = mesh_of(device), torch.arange(35.0, device=device).reshape(5, 7)
        tensor = distribute_tensor(whole + rank, mesh, [Shard(0)])
        for placement in Shard(1), Replicate(), Shard(0):
            tensor = tensor.redistribute(mesh, [placement])
            assert_close(tensor.full_tensor(), whole)
        product = tensor.t() @ tensor
        assert product.placements == (Partial(),)
        assert_close(product.redistribute(mesh, [Shard(0)]).full_tensor(), whole.t() @ whole)

        model = parallelize_module(network(device)[:3], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        assert_close([shard.full_tensor() for shard in train(model, [0])], train(network(device)[:3], [0]))

    with_torch(body, SIZE)


def test_functional_collectives_under_compile(device):
    def exchange(tensor, group):
        gathered = functional.all_gather_tensor(functional.all_reduce(tensor, "avg", group) + tensor, 0, group)
        scattered = functional.reduce_scatter_tensor(gathered * 2, "sum", 0, group)
        return functional.all_to_all_single(scattered, None, None, group) + 1

    def body(rank):
        inputs = [batch(0, r).to(device) for r in range(SIZE)]
        # This backend traces as Inductor does, and needs no C++ compiler.
        result = torch.compile(exchange, fullgraph=True, backend="aot_eager")(inputs[rank], dist.group.WORLD)
        scattered = [(sum(inputs) / SIZE + tensor) * 2 * SIZE for tensor in inputs]
        assert_close(result, torch.cat([tensor.chunk(SIZE)[rank] for tensor in scattered]) + 1)

    with_torch(body, SIZE)


def test_pipelining(device):
    def body(rank):
        alone = network(device)
        part = slice(2 * rank, 2 * rank + 2)
        module, inputs, target = copy.deepcopy(alone[part]), batch(0, 0).to(device), torch.ones(4, 3, device=device)
        stage = PipelineStage(module, rank, SIZE, inputs.device)
        schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(inputs) if rank == 0 else schedule.step(target=target)
        nn.functional.mse_loss(alone(inputs), target).backward()
        assert_close([p.grad for p in module.parameters()], [p.grad for p in alone[part].parameters()])

    with_torch(body, SIZE)
