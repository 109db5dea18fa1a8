"""exits.py JOBS: runs jobs whose ranks leave through the interpreter's own exit, with their groups still open.

They are forked, so that torch is imported once. Nothing here imports allhands: torch must find it by itself.
"""

import os
import shutil
import sys
import tempfile

import torch
import torch._dynamo  # DDP would import it in every rank.
import torch.distributed as dist


def be_a_rank(job, rank, store):
    dist.init_process_group("allhands", f"file://{store}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4), process_group=dist.new_group())
    model(torch.ones(4)).sum().backward()
    match job % 4:
        case 1:
            dist.broadcast(torch.ones(4), 0)
        case 2:
            dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future().then(lambda done: done.value()[0].sum())
        case 3:
            dist.irecv(torch.ones(4, 4).t(), 1 - rank)
    return model


directory = tempfile.mkdtemp()
for job in range(int(sys.argv[1])):
    children = []
    for rank in range(2):
        if (child := os.fork()) == 0:
            model = be_a_rank(job, rank, f"{directory}/{job}")
            sys.exit()
        children.append(child)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    assert statuses == [0, 0], f"job {job} gave statuses {statuses}"
shutil.rmtree(directory)
print("all gave status 0")
