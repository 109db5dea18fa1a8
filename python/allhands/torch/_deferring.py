"""A communication hook for DDP on cores that computing keeps busy."""

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel


def defer_ddp_all_reduce(model: DistributedDataParallel) -> None:
    """Has `model` average its gradients after the backward pass, on torch's own threads, rather than beside it.

    That is faster where the ranks share one host and torch has all its cores, since nothing is then free to overlap
    with. It takes the model's one communication hook, and every rank must call it.
    """
    if model.skip_all_reduce_unused_params:
        raise ValueError("the allreduce cannot be deferred with skip_all_reduce_unused_params: no bucket need be last")
    held: list[tuple[Tensor, Future[Tensor]]] = []

    def average_after_last_bucket(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:
        # Buckets come in order, so any later ones are left from a pass that failed.
        held[bucket.index() :] = [(bucket.buffer(), Future())]
        if bucket.is_last():
            for gradients, future in held:
                dist.all_reduce(gradients, dist.ReduceOp.AVG, group)
                future.set_result(gradients)
        return held[-1][1]

    model.register_comm_hook(model.process_group, average_after_last_bucket)
