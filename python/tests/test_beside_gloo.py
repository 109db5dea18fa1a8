"""Every member of torch's `ProcessGroup`, `Backend` and `Work`, tried on Gloo and on allhands.

Wherever Gloo gives an answer, allhands must give the same, or the difference is listed here and in `docs/from-gloo.md`.
Where Gloo raises, allhands may do better. A member that a new torch adds fails the test until it is listed.
"""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

from allhands.torch import _bases
from ranks import eventually, with_gloo_replaced, with_torch

CPU, MINUTE = torch.device("cpu"), timedelta(seconds=60)


def own(count=4, start=0):
    return torch.arange(count) + 10.0 * dist.get_rank() + start


def empty(count=4):
    return torch.zeros(count)


def pair(make=empty):
    return [make(), make()]


def at_root(value):
    return value if dist.get_rank() == 1 else []


def options(kind, **fields):
    opts = getattr(c10d, f"{kind}Options")()
    for name, value in fields.items():
        setattr(opts, name, value)
    return opts


def collective_forms():
    """For each method, ways to call it: the arguments, of which a last dictionary has those given by name."""
    gather_single = [(empty(8), own(), options("Gather", rootRank=1))]
    all_gather_single = [(empty(8), own()), {"input": own(), "output": empty(8)}]
    reduce_scatter_single = [(empty(2), own()), (empty(2), own(), options("ReduceScatter", reduceOp=ReduceOp.MAX))]
    all_to_all = [(empty(), own(), [], []), (empty(), own(), [2, 2], [2, 2], MINUTE)]
    return {
        "allreduce": [
            *[([own()],), (own(),), ([own()], ReduceOp.MAX), (own(), ReduceOp.MIN, MINUTE)],
            *[{"tensor": own(), "op": ReduceOp.PRODUCT}, ([own()], {"opts": options("Allreduce")})],
            *[([own(), own(4, 1)], op) for op in (ReduceOp.SUM, ReduceOp.MAX, ReduceOp.PRODUCT)],
            *[([own().long(), own(4, 5).long()], op) for op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)],
            ([own().to_sparse(), own(4, 1).to_sparse()],),
            ([own()], options("Allreduce", asyncOp=False)),
        ],
        "allreduce_sparse": [([own().to_sparse()],)],
        "allreduce_coalesced": [([own(), own(2)],), ([own()], options("AllreduceCoalesced", reduceOp=ReduceOp.MAX))],
        "broadcast": [
            *[([own()],), (own(), 1), (own(), {"root": 1, "timeout": MINUTE})],
            ([own(), own(4, 1)], options("Broadcast", rootRank=1, rootTensor=1)),
        ],
        "reduce": [([own()], options("Reduce", rootRank=1)), (own(), 1), (own(), 1, ReduceOp.MAX)],
        "allgather": [([pair()], [own()]), (pair(), own()), ([pair() + pair(), pair() + pair()], [own(), own(4, 1)])],
        "allgather_coalesced": [([[empty(), empty(2)], [empty(), empty(2)]], [own(), own(2)])],
        "all_gather_single": all_gather_single,
        "_allgather_base": [(empty(8), own())],
        "all_gather_single_coalesced": [([empty(8), empty(4)], [own(), own(2)])],
        "allgather_into_tensor_coalesced": [([empty(8), empty(4)], [own(), own(2)])],
        "gather": [(at_root([pair()]), [own()], options("Gather", rootRank=1)), (at_root(pair()), own(), 1)],
        "gather_single": gather_single,
        "gather_into_tensor": [(empty(8), own(), options("Gather", rootRank=1))],
        "scatter": [
            ([empty()], at_root([pair(own)]), options("Scatter", rootRank=1)),
            (empty(), at_root(pair(own)), 1),
        ],
        "reduce_scatter": [([empty()], [pair(own)]), (empty(), pair(own)), (empty(), pair(own), ReduceOp.MAX)],
        "reduce_scatter_single": reduce_scatter_single,
        "_reduce_scatter_base": [(empty(2), own())],
        "reduce_scatter_single_coalesced": [([empty(2), empty(1)], [own(), own(2)])],
        "reduce_scatter_tensor_coalesced": [([empty(2), empty(1)], [own(), own(2)])],
        "all_to_all_single": all_to_all,
        "alltoall_base": [(empty(), own(), [], []), (empty(), own(), [2, 2], [2, 2], MINUTE)],
        "alltoall": [(pair(), [own(), own(4, 1)])],
        "barrier": [(), (options("Barrier"),), {"opts": options("Barrier")}, (MINUTE,), {"timeout": MINUTE}],
        "monitored_barrier": [(), (MINUTE,), (MINUTE, {"wait_all_ranks": True})],
    }


def collective(target, name, form):
    form = (form,) if isinstance(form, dict) else form
    arguments, named = (form[:-1], form[-1]) if form and isinstance(form[-1], dict) else (form, {})
    if work := getattr(target, name)(*arguments, **named):
        work.wait()
    # Gloo leaves partial sums on the other ranks.
    return None if name == "reduce" and dist.get_rank() != 1 else [*arguments, *named.values()]


def exchange(target, receive):
    sent = target.send([own()], dstRank=1 - target.rank(), tag=3)
    received = receive(result := empty())
    return received.wait(), sent.wait(), received._source_rank(), result


def calls_counted(target):
    before = target._get_sequence_number_for_group()
    target.allreduce([own()]).wait()
    exchange(target, lambda result: target.recv([result], 1 - target.rank(), 3))
    return target._get_sequence_number_for_group() - before


def timeout_set_by(name):
    def probe(target):
        getattr(target, name)(timedelta(seconds=77))
        return dist.group.WORLD._get_backend(CPU).options._timeout

    return probe


def on_the_cpu(ranks):
    return dist.new_group(ranks, backend=f"cpu:{dist.get_backend()}")


def split(target):
    # Earlier versions change the options of the group that is split, and can hang if Gloo serves it two devices.
    child = on_the_cpu([0, 1]).split_group([1, 0], timeout=MINUTE, group_name="reversed", group_desc="both")
    child.broadcast([result := own()]).wait()
    return child.rank(), child.group_name, child.group_desc, result


def renamed(field):
    def probe(target):
        before = getattr(target, field)
        getattr(target, f"_set_{field}")("other")
        after = getattr(target, field)
        getattr(target, f"_set_{field}")(before)
        return after

    return probe


def backend_options(target):
    return target.options._timeout, target.options.group_name, target.options.global_ranks_in_group


# Members that need arguments, or whose results do not compare as they are.
PROBES = {
    "send": lambda target: exchange(target, lambda result: target.recv([result], 1 - target.rank(), 3)),
    "recv": lambda target: exchange(target, lambda result: target.recv([result], srcRank=1 - target.rank(), tag=3)),
    "recv_anysource": lambda target: exchange(target, lambda result: target.recv_anysource([result], 3)),
    "_get_sequence_number_for_group": calls_counted,
    "set_timeout": timeout_set_by("set_timeout"),
    "_set_default_timeout": timeout_set_by("_set_default_timeout"),
    "_add_ephemeral_timeout": lambda target: target._add_ephemeral_timeout(MINUTE),
    "options": backend_options,
    "split_group": split,
    "get_group_store": lambda target: target.get_group_store().add(f"count{target.rank()}", 2),
    "_set_group_name": renamed("group_name"),
    "_set_group_desc": renamed("group_desc"),
    "_device_types": lambda target: CPU in target._device_types,
    "_get_backend": lambda target: target._get_backend(CPU).rank(),
    "get_backend": lambda target: target.get_backend(CPU).rank(),
    "_id": lambda target: target._id() > 0,
    "boxed": lambda target: type(target).unbox(target.boxed()) is target,
    "eager_connect_single_device": lambda target: target.eager_connect_single_device(CPU),
    "supports_tensor_alloc": lambda target: target.supports_tensor_alloc(CPU),
    "allocate_tensor": lambda target: target.allocate_tensor(4, dtype=torch.uint8, device=CPU).shape,
    "_start_coalescing": lambda target: target._start_coalescing(*[CPU] * isinstance(target, dist.ProcessGroup)),
    "_end_coalescing": lambda target: target._end_coalescing(*[CPU] * isinstance(target, dist.ProcessGroup)),
    "_register_on_completion_hook": lambda target: target._register_on_completion_hook(print),
    "new_window": lambda target: target.new_window() and None,
    "merge_remote_group": lambda target: merged(target),
    "get_future": lambda work: work.get_future().wait(),
    "get_future_result": lambda work: work.get_future_result().wait(),
    "_get_sequence_number": lambda work: (
        dist.group.WORLD._get_sequence_number_for_group() - work._get_sequence_number()
    ),
}


def merged(target):
    """Each rank is a group of one, and the two become one group."""
    alone = [on_the_cpu([rank]) for rank in range(2)][target.rank()]
    both = alone.merge_remote_group(dist.PrefixStore("merge", target.get_group_store()), 2, MINUTE, "merged")
    both.allreduce([result := own()]).wait()
    return both.size(), result


NOT_WALKED = {
    # They end the group, and `test_failures.py` and `test_groups.py` have them.
    *("abort", "shutdown"),
    # Torch calls them for `split_group`, `merge_remote_group` and `boxed`, or to put a group together.
    *("split", "merge", "unbox", "_register_backend", "_set_default_backend", "_backend_id", "_set_group_uid"),
    *("create_device", "create_default_device", "setUsePgForSymmMemRendezvous"),
    # The group keeps these hooks itself, whatever its backend.
    *("register_pre_hook", "unregister_pre_hook", "register_post_hook", "unregister_post_hook"),
    # They depend on a `supports_` property, which is walked.
    *("reconfigure", "get_reconfigure_handle", "shrink", "register_abort_hook", "unregister_abort_hook"),
}

DIFFERENCES = {"supports_reconfigure", "supports_shrinking"}
DIFFERENCES_UNDER_OUR_NAME = {"name", "_get_backend_name"}
if _bases.Base is _bases.ProcessGroup:
    DIFFERENCES |= {"supports_splitting"}


def plain(value):
    match value:
        case torch.Tensor():
            return value.to_dense().tolist()
        case list() | tuple():
            return [plain(item) for item in value]
        case _:
            return type(value).__name__ if " at 0x" in repr(value) else repr(value)


class Raised(str):
    pass


def outcome(probe, *arguments):
    try:
        return plain(probe(*arguments))
    except Exception as error:
        return Raised(f"{type(error).__name__}: {str(error)[:200]}")


def members(*classes):
    names = {name: value for kind in classes for name, value in vars(kind).items()}
    is_constant = lambda value: isinstance(value, type | dist.ProcessGroup.BackendType)  # noqa: E731
    is_ours = lambda name: name.startswith(("__", "_pybind", "_allhands"))  # noqa: E731
    return sorted(
        name for name, value in names.items() if not (is_ours(name) or is_constant(value) or name in NOT_WALKED)
    )


def ask(target, name):
    if name in PROBES:
        return PROBES[name](target)
    member = getattr(target, name)
    return member() if callable(member) else member


def walk(rank):
    warnings.simplefilter("ignore")
    group, outcomes = dist.group.WORLD, {}
    for kind, target, names in [
        ("ProcessGroup", group, members(c10d.ProcessGroup)),
        ("Backend", group._get_backend(CPU), members(c10d.Backend, c10d.ProcessGroupGloo)),
    ]:
        for name in names:
            forms = collective_forms().get(name)
            for index, form in enumerate(forms or []):
                outcomes[kind, name, index] = outcome(collective, target, name, form)
            if forms is None:
                outcomes[kind, name, 0] = outcome(ask, target, name)

    def receive():
        sent, received = group.send([own()], 1 - rank, 0), group.recv_anysource([empty()], 0)
        sent.wait()
        return received

    for kind, start in ("Work of all_reduce", lambda: group.allreduce([own()])), ("Work of recv", receive):
        for name in members(c10d.Work):
            work = start()
            # On Gloo, a second wait for a message never ends.
            if name != "wait":
                work.wait()
            outcomes[kind, name, 0] = outcome(ask, work, name)
    eventually(group.barrier().is_completed)
    return outcomes


@pytest.fixture(scope="module")
def gloo():
    return with_torch(walk, 2, backend="gloo")


def test_every_member_is_really_called(gloo):
    """A member that needs arguments and has no probe would raise alike on both, and so be left out."""
    has_forms = {name for _, name, index in gloo[0] if index}
    refused = {name for (_, name, _), answer in gloo[0].items() if "incompatible function arguments" in answer}
    assert refused <= has_forms


@pytest.mark.parametrize("name", ["allhands", "gloo"])
def test_answers_are_those_of_gloo(gloo, name):
    differences = DIFFERENCES | (DIFFERENCES_UNDER_OUR_NAME if name == "allhands" else set())
    ours = with_torch(walk, 2) if name == "allhands" else with_gloo_replaced(walk)
    wrong = [
        f"rank {rank}, {key}: Gloo gives {expected}, and allhands {ours[rank][key]}"
        for rank in range(2)
        for key, expected in gloo[rank].items()
        if "RecursionError" in ours[rank][key]
        or not (isinstance(expected, Raised) or key[1] in differences or ours[rank][key] == expected)
    ]
    assert not wrong, "\n".join(wrong)
