"""A communication hook for DDP on cores that computing keeps busy."""

import weakref

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel


def defer_ddp_all_reduce(model: DistributedDataParallel) -> None:
    """Has `model` average its gradients after the backward pass, on torch's own threads, rather than beside it.

    That is faster where the ranks share one host and torch has all its cores, since nothing is then free to overlap
    with. It takes the model's one communication hook, and every rank must call it. Like torch's own hooks, it divides
    by the whole group's size, so it refuses `join(divide_by_initial_world_size=False)`.
    """
    if model.skip_all_reduce_unused_params:
        raise ValueError("the allreduce cannot be deferred with skip_all_reduce_unused_params: no bucket need be last")
    # The hook is held from C++, where a cycle would never be collected.
    ddp = weakref.proxy(model)
    held: list[tuple[Tensor, Future[Tensor]]] = []

    def average_after_last_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:
        if not getattr(ddp, "_divide_by_initial_world_size", True):
            raise ValueError("a deferred allreduce cannot go with join(divide_by_initial_world_size=False)")
        if bucket.index() == 0:
            held.clear()  # Of what a pass that failed has left.
        result: Future[Tensor] = Future()
        held.append((bucket.buffer(), result))
        # A static graph's first pass has its buckets at the end anyway, and does not say which is last.
        if bucket.is_last() or (ddp.static_graph and not ddp._has_rebuilt_buckets):
            for gradients, future in held:
                dist.all_reduce(gradients, dist.ReduceOp.AVG, group)
                future.set_result(gradients)
            held.clear()
        return result

    model.register_comm_hook(model.process_group, average_after_last_bucket)
