"""The API on arrays, which needs no torch."""

import array
import ctypes

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import allhands
from ranks import FORK, die, fork, free_port, with_group


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float32", "complex128"])
def test_collectives(dtype):
    def body(group):
        rank, everyone = group.rank, np.arange(18).reshape(3, 6).astype(dtype)
        total = everyone.sum(0)
        group.all_reduce(result := everyone[rank].copy())
        assert_array_equal(result, total)
        group.start.reduce(result := everyone[rank].copy(), "avg", root=1).wait()
        assert_array_equal(result, total / 3 if rank == 1 else everyone[rank])
        group.broadcast(result := everyone[rank].copy(), 2)
        assert_array_equal(result, everyone[2])
        group.all_gather(everyone[rank, :rank], result := np.empty(3, dtype), [0, 1, 2])
        assert_array_equal(result, [6, 12, 13])
        group.reduce_scatter(everyone[rank], result := np.empty(2, dtype))
        assert_array_equal(result, total.reshape(3, 2)[rank])
        group.gather(everyone[rank], result := np.empty_like(everyone) if rank == 0 else None)
        assert_array_equal(result, everyone if rank == 0 else None)
        group.scatter(everyone if rank == 0 else None, result := np.empty(6, dtype))
        assert_array_equal(result, everyone[rank])
        group.all_to_all(everyone[rank], result := np.empty((3, 2), dtype))
        assert_array_equal(result, everyone.reshape(3, 3, 2)[:, rank])

        work = group.start.receive(result := np.zeros(6, dtype), tag=4)
        group.send(everyone[rank, :2], (rank + 1) % 3, tag=4)
        assert (work.wait().source, work.wait().count, work.is_done()) == ((rank - 1) % 3, 2, True)
        assert_array_equal(result[:2], everyone[rank - 1, :2])

    with_group(body)


def test_scan():
    def body(group):
        group.scan(result := np.array([group.rank + 1, 10]))
        assert result.tolist() == [[1, 10], [3, 20], [6, 30]][group.rank]
        group.start.scan(result := np.array([[2.0, 7.0, 1.0][group.rank]]), "max").wait()
        assert result == [2, 7, 7][group.rank]

    with_group(body)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (0, 2)])
def test_gathers_make_their_output(shape):
    def body(group):
        everyone = np.arange(3 * np.prod(shape)).reshape(3, *shape).astype("complex64")
        own = everyone[group.rank]
        assert_array_equal(group.all_gather(own), everyone, strict=True)
        assert_array_equal(group.start.all_gather(own).wait(), everyone, strict=True)
        for result in group.gather(own, root=1), group.start.gather(own, None, 1).wait():
            assert_array_equal(result, everyone if group.rank == 1 else None, strict=True)
        assert group.all_gather(np.full(group.rank, group.rank), counts=[0, 1, 2]).tolist() == [1, 2, 2]
        assert group.all_gather(own, np.empty_like(everyone)) is None
        with pytest.raises(allhands.Error, match="pass one with a bytes"):
            group.all_gather(b"text")

    with_group(body)


def test_other_exporters(device):
    def body(group):
        for wrap in OnlyDLPack, OldDLPack:
            group.all_reduce(wrap(result := np.full((2, 1, 2), group.rank + 1.0)))
            assert_array_equal(result, np.full((2, 1, 2), 3))
        group.all_reduce(result := torch.tensor([0, group.rank, 4], dtype=torch.bfloat16, device=device)[1:])
        assert result.tolist() == [1, 8]
        group.all_reduce(result := array.array("i", [group.rank - 5]), "min")
        assert result[0] == -5
        group.all_reduce(result := (ctypes.c_double * 1)(group.rank + 0.25))
        assert result[0] == 1.5
        group.all_reduce(result := np.array(group.rank + 1.0))
        assert result == 3
        group.broadcast(result := b"hello" if group.rank == 0 else bytearray(5))
        assert result == b"hello"
        group.broadcast(result := np.array([(group.rank, 2)], [("One", "i2"), ("two", "f8")]), 1)
        assert result.tolist() == [(1, 2)]

    with_group(body, 2)


def test_bad_arrays_are_refused():
    def body(group):
        frozen = np.broadcast_to(np.ones(2), 2)
        for wrap in (lambda array: array), OnlyDLPack:
            for text, bad in (
                ("not contiguous", np.ones(4)[::2]),
                ("not contiguous", np.ones((2, 2)).T),
                ("only", frozen),
            ):
                with pytest.raises(allhands.Error, match=text):
                    group.all_reduce(wrap(bad))
        for text, bad in ("Python objects", np.array([None])), ("big-endian", np.ones(2, ">f4")):
            with pytest.raises(allhands.Error, match=text):
                group.broadcast(bad)
        with pytest.raises(allhands.Error, match="median"):
            group.all_reduce(np.ones(2), "median")
        with pytest.raises(TypeError, match="not list"):
            group.all_reduce([1.0])
        group.barrier()

    with_group(body, 1)


@pytest.mark.parametrize("option", [{"timeout": 0}, {"timeout": -1}, {"timeout": "soon"}, {"ports": (1, 70000)}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"the option {next(iter(option))} "):
        allhands.connect(0, 1, "127.0.0.1:29500", allhands.Options(**option))


def test_survivors_go_on():
    def body(group):
        if group.rank == 1:
            for peer in 0, 2:
                group.receive(bytearray(1), peer)
            die()
        with pytest.raises(allhands.Error) as raised:
            group.send(b"x", 1)
            group.barrier()
        assert (raised.value.kind, raised.value.ranks) == ("died", (1,))
        with group.subgroup(group.survivors()) as rest:
            rest.all_reduce(result := np.array([group.rank + 1]))
            assert result == 4

    with_group(body, killed=[1])


def test_a_child_of_multiprocessing_says_goodbye():
    address = f"127.0.0.1:{free_port()}"

    def body(_):
        child = FORK.Process(target=allhands.connect, args=(1, 2, address))
        child.start()
        with pytest.raises(allhands.Error) as raised:
            allhands.connect(0, 2, address).barrier()
        child.join()
        assert (raised.value.kind, child.exitcode) == ("left", 0)

    fork(body, 1)
