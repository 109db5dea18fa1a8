"""Arrays, tensors, buckets and FSDP2's buffers in shared memory."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

import allhands
from allhands.torch import defer_ddp_all_reduce, share_ddp_buckets, share_fsdp_buffers, shared_tensor
from ranks import fork, with_gloo_replaced, with_group, with_torch
from test_training import SIZE, mesh_of, network, train

WIDTH = 300


def mappings(permissions):
    """The address ranges at which this process maps memfds."""
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "/memfd:" in line]
    return [range(*(int(end, 16) for end in words[0].split("-"))) for words in lines if words[1] == permissions]


def is_shared(address):
    return any(address in mapping for mapping in mappings("rw-s"))


def has_read_a_peers_buffer():
    return any(len(mapping) >= 64 << 10 for mapping in mappings("r--s"))


def test_shared_arrays_mix_with_ordinary_ones():
    def body(group):
        ordinary = np.random.default_rng(group.rank).random((4, 100_000), np.float32)
        array = allhands.shared_array(ordinary.shape, np.float32) if group.rank else np.zeros_like(ordinary)
        assert not array.any() and is_shared(array.ctypes.data) == bool(group.rank)
        array[:] = ordinary
        group.all_reduce(ordinary[1:])
        assert not has_read_a_peers_buffer()
        group.all_reduce(array[1:])
        assert has_read_a_peers_buffer() and (array == ordinary).all()

    with_group(body)


def test_shared_tensors_mix_with_ordinary_ones():
    def body(rank):
        tensor = (shared_tensor if rank else torch.zeros)((3, 100_000), dtype=torch.bfloat16).add_(rank)
        dist.all_reduce(tensor, async_op=True).wait()
        assert has_read_a_peers_buffer() and (tensor == 3).all()

    with_torch(body)


@pytest.mark.parametrize("make", [allhands.shared_array, shared_tensor])
def test_any_shape_is_made_and_freed_and_a_bad_one_is_refused(make):
    def body(_):
        for shape in [(), (0,), (2, 0), (5,), (2, 3)]:
            assert make(shape).shape == shape and not make(shape).any()
        view = make(7)[2:]
        gc.collect()
        assert len(mappings("rw-s")) == 1 and view.sum() == 0
        del view
        assert not mappings("rw-s")
        with pytest.raises((ValueError, RuntimeError), match=r"negative"):
            make(-1)
        with pytest.raises(MemoryError, match="cannot allocate"):
            make(1 << 58)
        with pytest.raises(TypeError):
            make(1, object)

    fork(body, 1)


@pytest.mark.parametrize("run", [with_torch, with_gloo_replaced])
@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"])
def test_ddp_has_shared_buckets_before_and_after_it_rebuilds_them(run, option):
    def body(rank):
        def wrapped():
            options = {option: True} if option else {}
            return DistributedDataParallel(network("cpu", WIDTH), bucket_cap_mb=0.1, **options)

        def note(_, bucket):
            addresses.append(is_shared(bucket.buffer().data_ptr()))
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        expected = train(wrapped(), [rank])
        assert not has_read_a_peers_buffer()
        share_ddp_buckets()
        assert_close(train(wrapped(), [rank]), expected, rtol=0, atol=0)
        assert has_read_a_peers_buffer()

        model, addresses = wrapped(), []
        model.register_comm_hook(None, note)
        train(model, [rank])
        assert model._has_rebuilt_buckets == (option != "find_unused_parameters")
        assert addresses and all(addresses)

        share_ddp_buckets(False)
        model, addresses = wrapped(), []
        model.register_comm_hook(None, note)
        train(model, [rank], steps=1)
        assert addresses and not any(addresses)

    run(body, SIZE)


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "find_unused_parameters", "static_graph"])
def test_a_deferred_all_reduce_trains_alike_and_lets_a_rank_run_out_of_inputs(option):
    def body(rank):
        def trained(prepare):
            # With two types, even the first pass has two buckets.
            layers = network("cpu", WIDTH)
            layers[3].double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
            model = DistributedDataParallel(layers, bucket_cap_mb=0.001, **{option: True})
            prepare(model)
            with model.join():
                return train(model, [rank], steps=3 + 2 * rank)

        expected = trained(lambda _: None)
        share_ddp_buckets()
        assert_close(trained(defer_ddp_all_reduce), expected, rtol=1e-5, atol=1e-6)
        with pytest.raises(ValueError, match="skip_all_reduce_unused_params"):
            defer_ddp_all_reduce(DistributedDataParallel(network("cpu"), skip_all_reduce_unused_params=True))
        defer_ddp_all_reduce(model := DistributedDataParallel(network("cpu")))
        with pytest.raises((ValueError, RuntimeError), match="cannot go with join"), model.join(False):
            train(model, [rank])

    with_torch(body, SIZE)


def test_fsdp2_reuses_shared_buffers_but_none_that_holds_a_gradient():
    def body(rank):
        def sharded():
            model = network("cpu", WIDTH)
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
            return model

        mesh = mesh_of("cpu")
        expected, model = train(sharded(), [0, rank]), sharded()
        share_fsdp_buffers(model)
        assert_close([p.to_local() for p in train(model, [0, rank])], [p.to_local() for p in expected], rtol=0, atol=0)
        assert has_read_a_peers_buffer()
        before = mappings("rw-s")
        train(model, [0, rank])
        assert len(mappings("rw-s")) == len(before)
        with pytest.raises(ValueError, match="fully_shard"):
            share_fsdp_buffers(network("cpu"))

    with_torch(body, SIZE)


def test_a_forked_data_loader_reads_shared_tensors_and_cannot_change_them():
    class Rows:
        def __init__(self):
            self.rows = shared_tensor((4, 50_000)).add_(1)

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            return self.rows[index].add_(1).sum().item() + shared_tensor(5).sum().item()

    def body(_):
        data = Rows()
        dist.all_reduce(data.rows)
        assert list(DataLoader(data, batch_size=None, num_workers=1, multiprocessing_context="fork")) == [150_000] * 4
        dist.all_reduce(data.rows)
        assert (data.rows == 4).all()

    with_torch(body, 2)
