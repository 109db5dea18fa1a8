"""The calls among the GPUs of one process, on as many as there are."""

import pytest
import torch
from torch.testing import assert_close

import allhands.cuda
from ranks import fork


@pytest.mark.cuda
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_collectives(step):
    def body(_):
        count = torch.cuda.device_count()
        everyone = torch.arange(count * count * 4.0).reshape(count, count * 4) + 1

        def spread(rows):
            return [torch.zeros(len(row) * step, device=index)[::step].copy_(row) for index, row in enumerate(rows)]

        def check(tensors, expected):
            assert_close([tensor.cpu() for tensor in tensors], list(expected))

        assert allhands.cuda.is_available(spread(everyone))
        allhands.cuda.broadcast(results := spread(everyone), count - 1)
        check(results, [everyone[-1]] * count)
        allhands.cuda.reduce(results := spread(everyone), "max")
        check(results, [everyone.amax(0), *everyone[1:]])
        allhands.cuda.all_reduce(results := spread(everyone), "avg")
        check(results, [everyone.mean(0)] * count)
        allhands.cuda.all_gather(spread(everyone), results := spread(torch.zeros(count, everyone.numel())))
        check(results, [everyone.flatten()] * count)
        inputs, results = spread(everyone), spread(torch.zeros(count, 4))
        torch.cuda.synchronize()
        streams = [torch.cuda.Stream(index) for index in range(count)]
        with torch.cuda.stream(streams[0]):
            torch.cuda._sleep(300_000_000)
            inputs[0].add_(100)
        allhands.cuda.reduce_scatter(inputs, results, streams=streams)
        check(results, (everyone.sum(0) + 100).chunk(count))

    fork(body, 1)


@pytest.mark.cuda
def test_replicate_and_sparse_broadcast():
    def body(_):
        devices = range(torch.cuda.device_count())
        for source in torch.eye(3), torch.eye(3).to_sparse(), torch.eye(3).cuda(), torch.eye(3).to_sparse().cuda():
            replicas = allhands.cuda.replicate(source, devices)
            assert (replicas[0] is source) == source.is_cuda
            assert_close(replicas, [source.to(index) for index in devices])
        allhands.cuda.broadcast(results := [(torch.eye(3) * (index == 0)).to_sparse().to(index) for index in devices])
        assert_close(results, [torch.eye(3).to_sparse().to(index) for index in devices])
        with pytest.raises(allhands.Error, match="device 0"):
            allhands.cuda.all_reduce([torch.ones(2, device=0), torch.ones(2, device=0)])

    fork(body, 1)


def test_refusals():
    assert not allhands.cuda.is_available([torch.ones(2)])
    for text, call in {
        "empty": lambda: allhands.cuda.all_reduce([]),
        "host": lambda: allhands.cuda.all_reduce([torch.ones(2)]),
        "one type": lambda: allhands.cuda.all_gather([torch.ones(2)], [torch.ones(2).int()]),
        "root 1 is outside": lambda: allhands.cuda.broadcast([torch.ones(2)], 1),
        "all different": lambda: allhands.cuda.replicate(torch.ones(2), [0, "cuda:0"]),
        "not a CUDA device": lambda: allhands.cuda.replicate(torch.ones(2), ["cpu"]),
    }.items():
        with pytest.raises(allhands.Error, match=text):
            call()
