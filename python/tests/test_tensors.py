"""Every tensor that torch lets through is right, or clearly refused."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import allhands.torch
from ranks import with_torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

VIEWS = [
    lambda whole: whole[:, 1],
    lambda whole: whole[::2, 1:, ::3],
    lambda whole: whole.permute(2, 0, 1),
    lambda whole: whole[1, 2, 3],
    lambda whole: whole[:0],
]


def noise(rank):
    return torch.randint(100, (4, 5, 6), generator=torch.Generator().manual_seed(rank), device="cpu").float()


@pytest.mark.parametrize("async_op", [False, True])
def test_views_are_right_and_the_rest_is_untouched(device, async_op):
    def body(rank):
        def check(call, view, result):
            whole, expected = noise(rank).to(device), noise(rank)
            view(expected).copy_(result)
            if work := call(view(whole)):
                work.wait()
            assert_close(whole.cpu(), expected)

        for view in VIEWS:
            first, second = view(noise(0)), view(noise(1))
            own, other = (view(noise(r).to(device)) for r in (rank, 1 - rank))
            check(lambda out: dist.all_reduce(out, async_op=async_op), view, first + second)
            check(lambda out: dist.broadcast(out, 1, async_op=async_op), view, second)
            check(lambda out, o=own: dist.reduce_scatter(out, [o, o], async_op=async_op), view, first + second)
            check(lambda out, o=own, p=other: dist.all_gather([p, out], o, async_op=async_op), view, second)
            send = dist.isend(own, 1 - rank)
            check(lambda out: dist.irecv(out, 1 - rank), view, view(noise(1 - rank)))
            send.wait()

    with_torch(body, 2)


def test_ranks_may_lay_a_tensor_out_differently():
    def body(rank):
        tensor = noise(rank)[None].contiguous(memory_format=[torch.channels_last, torch.contiguous_format][rank])
        dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert_close(tensor[0], noise(0) + noise(1))

    with_torch(body, 2)


def test_types(device):
    def body(rank):
        torch.set_default_device(device)
        for dtype in [
            *(torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.complex128),
            *(torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
        ]:
            dist.all_reduce(result := torch.tensor([rank + 1, 10]).to(dtype))
            assert result.tolist() == [3, 20]

        for op, expected in [
            (ReduceOp.SUM, [0, 1, 1]),
            (ReduceOp.AVG, [0, 1, 1]),
            (ReduceOp.PRODUCT, [0, 0, 1]),
            (ReduceOp.BXOR, [0, 1, 0]),
        ]:
            dist.all_reduce(result := torch.tensor([False, rank == 0, True]), op)
            assert result.view(torch.uint8).tolist() == expected

        # These calls get complex tensors as they are, not as pairs.
        inputs = [torch.tensor([1j * rank + 1]), torch.tensor([2j, 3 + rank]).conj()]
        dist.reduce_scatter(result := torch.empty_like(inputs[rank].resolve_conj()), inputs)
        assert result.tolist() == [[2 + 1j], [-4j, 7]][rank]

        for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
            own = torch.tensor([rank + 0.5, 3]).to(dtype)
            dist.all_gather_into_tensor(result := own.new_empty(4), own)
            assert result.float().tolist() == [0.5, 3, 1.5, 3]
            dist.broadcast(own, 1)
            assert own.float().tolist() == [1.5, 3]

    with_torch(body, 2)


def test_autograd_does_not_see_the_write():
    def body(rank):
        with torch.inference_mode():
            inferred = torch.ones(3, 2).t()
        for tensor in torch.nn.Parameter(torch.ones(2, 3)), torch.ones(3, 2).t().requires_grad_(), inferred:
            dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert tensor.tolist() == [[2] * 3] * 2
            assert tensor.grad_fn is None

    with_torch(body, 2)


def test_sparse_tensors(device):
    def sparse(rank):
        indices = torch.tensor([[0, rank + 1, 0][: 3 * (rank > 0)]], dtype=torch.long)
        values = torch.arange(indices.numel() * 2.0).reshape(-1, 2) + rank
        return torch.sparse_coo_tensor(indices, values, (5, 2), check_invariants=True).to(device)

    def body(rank):
        total = sum(sparse(r).to_dense() for r in range(3))
        for op, expected in (
            (ReduceOp.SUM, total),
            (ReduceOp.AVG, total / 3),
            (dist._make_nccl_premul_sum(2.0), total * 2),
        ):
            dist.all_reduce(result := sparse(rank), op)
            assert_close(result.to_dense(), expected)
        for root in range(3):
            dist.broadcast(result := sparse(rank), root, async_op=True).wait()
            assert_close(result.to_dense(), sparse(root).to_dense())
        with pytest.raises(allhands.Error, match=r"rank 0 has shape \(2,\).*rank 1 has shape \(3,\)"):
            dist.all_reduce(torch.ones(2 + rank, device=device).to_sparse())

    with_torch(body)


def test_refusals_leave_the_group_usable():
    def body(rank):
        for text, call in {
            "overlaps itself": lambda: dist.all_reduce(torch.ones(1).expand(4)),
            "strides .1, 1. overlaps": lambda: dist.all_reduce(torch.ones(5).unfold(0, 3, 1)),
            "moved but not reduced": lambda: dist.all_reduce(torch.ones(2).to(torch.float8_e5m2)),
            "not defined for complex": lambda: dist.reduce(torch.ones(2).cfloat(), 0, ReduceOp.PRODUCT),
            "bit-and.*f32": lambda: dist.all_reduce(torch.ones(2), ReduceOp.BAND),
            "needs floats": lambda: dist.all_reduce(torch.ones(2).int(), dist._make_nccl_premul_sum(0.5)),
            "max is not defined": lambda: dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX),
            "must have 4 elements": lambda: dist.all_gather_into_tensor(torch.ones(5), torch.ones(2)),
            "has 1 tensors": lambda: dist.all_gather([torch.ones(2)], torch.ones(2)),
            "3 rows do not split": lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2)),
            "rank 5 is outside": lambda: dist.broadcast(torch.ones(2), group_src=5),
        }.items():
            with pytest.raises(allhands.torch.Error, match=text) as raised:
                call()
            assert raised.value.kind == "invalid_argument"
        # Depending on the base, torch refuses these itself.
        with pytest.raises(RuntimeError, match=r"(?i)sparse"):
            dist.all_reduce(torch.ones(2, 2).to_sparse_csr())
        with pytest.raises(RuntimeError, match=r"(?i)sparse"):
            dist.reduce(torch.ones(2).to_sparse(), 0)
        dist.broadcast(result := torch.ones(1).expand(4) if rank == 0 else torch.zeros(4), 0)
        assert result.tolist() == [1] * 4

    with_torch(body, 2)


def test_a_coalesced_call_that_is_refused_has_made_none_of_its_parts():
    def body(rank):
        def pair(count, dtype):
            return [torch.ones(count, dtype=torch.int32), torch.ones(count).to(dtype)]

        bit_or, float8 = dist.distributed_c10d.AllreduceCoalescedOptions(), torch.float8_e5m2
        bit_or.reduceOp = ReduceOp.BOR
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        for text, call, arguments in [
            ("needs integers", backend.allreduce_coalesced, (pair(1, torch.float32), bit_or)),
            ("not reduced", backend.reduce_scatter_tensor_coalesced, (pair(1, float8), pair(2, float8))),
            ("another type", backend.allgather_into_tensor_coalesced, (pair(2, torch.float64), pair(1, torch.float32))),
        ]:
            # Only one rank tries, so a part that it had made would not match the other's barrier.
            if rank == 0:
                with pytest.raises(allhands.Error, match=text):
                    call(*arguments)
            dist.barrier()

    with_torch(body, 2)


def test_tensors_live_as_long_as_their_call_and_no_longer():
    def body(rank):
        tensor = torch.full((1 << 20,), rank + 1.0)
        storage = weakref.ref(tensor.untyped_storage())
        if rank == 0:
            dist.all_reduce(tensor, async_op=True)
            del tensor
            gc.collect()
            assert storage() is not None
            dist.send(torch.ones(1), 1)
        else:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(tensor)
            assert tensor.unique().tolist() == [3]
            del tensor
        dist.barrier()
        dist.barrier(async_op=True).wait()
        assert storage() is None

    with_torch(body, 2)


def test_more_than_two_billion_elements_are_not_copied():
    def peak_bytes():
        with open("/proc/self/status") as status:
            return int(next(line for line in status if line.startswith("VmHWM:")).split()[1]) << 10

    def body(rank):
        tensor = torch.full((2**31 + 8,), rank + 1, dtype=torch.uint8)
        tensor[-1] = 10 * rank + 10
        before = peak_bytes()
        dist.all_reduce(tensor)
        assert peak_bytes() - before < tensor.nbytes / 8
        assert (tensor[:-1:4093].unique().tolist(), tensor[-3:].tolist()) == ([3], [3, 3, 30])

    with_torch(body, 2)


@pytest.mark.cuda
@pytest.mark.parametrize("async_op", [False, True])
def test_calls_follow_the_current_stream(async_op):
    def body(rank):
        for view in (lambda whole: whole), (lambda whole: whole[::2]):
            tensor = view(torch.zeros(1 << 20, device="cuda"))
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(300_000_000)
                tensor.fill_(rank + 1)
                work = dist.all_reduce(tensor, async_op=async_op)
                if not async_op:
                    assert tensor.unique().tolist() == [3]
            if async_op:
                assert work.get_future().wait()[0].unique().tolist() == [3]

    with_torch(body, 2)


def test_calls_on_a_view_take_effect_in_order_with_no_wait_between(device):
    def body(rank):
        for _ in range(20):
            view = noise(rank).to(device)[:, 1]
            works = [dist.all_reduce(view, async_op=True) for _ in range(3)]
            dist.barrier(async_op=True).wait()
            assert_close(view.cpu(), 4 * (noise(0) + noise(1))[:, 1])
            assert all(work.is_completed() for work in works)

    with_torch(body, 2)


@pytest.mark.parametrize("async_op", [False, True])
def test_lazily_negated_and_conjugated_outputs_get_the_result(async_op):
    def body(rank):
        def check(call, view, expected):
            whole = torch.tensor([1 + 2j, 3 + 4j]) * (rank + 1)
            if work := call(view(whole)):
                work.wait()
            assert view(whole).tolist() == expected

        for view in (lambda whole: whole.conj().imag), (lambda whole: torch._neg_view(whole.view(torch.float32)[:2])):
            first = view(torch.tensor([1 + 2j, 3 + 4j])).resolve_neg()
            check(lambda out: dist.all_reduce(out, async_op=async_op), view, (3 * first).tolist())
            check(lambda out: dist.broadcast(out, 0, async_op=async_op), view, first.tolist())
            check(lambda out: dist.all_gather_into_tensor(out, torch.ones(1) * rank, async_op=async_op), view, [0, 1])
            check(lambda out: dist.irecv(out, 0) if rank else dist.isend(out, 1), view, first.tolist())
        check(lambda out: dist.reduce_scatter(out, [out, out], async_op=async_op), torch.conj, [3 - 6j, 9 - 12j])

        # Gloo would ignore the sign if it got the view.
        dist.broadcast(
            result := torch._neg_view(torch.ones(2)) if rank == 0 else torch.ones(2),
            0,
            gloo := dist.new_group(backend="gloo"),
        )
        assert result.tolist() == [-1, -1]
        dist.destroy_process_group(gloo)

    with_torch(body, 2)
