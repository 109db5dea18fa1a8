"""Torchft's process group, configured anew in the middle of training as a change of quorum has it.

It knows nothing of allhands, unless that is named: it then uses the wrapper that `docs/frameworks.md` gives.
"""

import os
import re
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torchft

import regression

kind = torchft.ProcessGroupGloo
if sys.argv[1:] == ["allhands"]:
    manual = (Path(__file__).parents[3] / "docs/frameworks.md").read_text()
    exec(re.search(r"```python\n([^`]*class ProcessGroupAllhands[^`]*)```", manual)[1], recipe := {})
    kind = recipe["ProcessGroupAllhands"]

rank, store = int(os.environ["RANK"]), f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
group, model, losses = kind(timeout=timedelta(seconds=60)), regression.model(), []
agreement = torchft.process_group.create_store_client(f"{store}/agreement", timedelta(seconds=60))
optimizer = regression.optimizer(model)
for step, (inputs, targets) in enumerate(regression.own_batches(rank)):
    if step % 4 == 0:
        # Configuring aborts the old group. Torchft's manager first has all ranks agree that their step has ended.
        agreement.set(f"step{step}/{rank}", "")
        agreement.wait([f"step{step}/{1 - rank}"])
        # The ranks swap places each time.
        group.configure(f"{store}/quorum{step}", f"replica{rank}", (rank + step // 4) % 2, 2)
    optimizer.zero_grad()
    (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
    for parameter in model.parameters():
        group.allreduce([parameter.grad.div_(2)], torch.distributed.ReduceOp.SUM).get_future().wait()
    optimizer.step()
    losses.append(loss.item())
regression.report("torchft", losses, rank)
