"""Three replicas train under torchft's manager and lighthouse. One is killed, and the others heal its successor.

It knows nothing of allhands. The state reaches the new replica through the process group too.
"""

import multiprocessing
import os
import signal
import time
from datetime import timedelta

import torch
import torchft
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

import regression

STEPS, KILL_STEP, MUSTER_STEP = 32, 8, 20
TIMEOUT = timedelta(seconds=20)
LIGHTHOUSE = "127.0.0.1:29510"
FORK = multiprocessing.get_context("fork")


def serve_lighthouse():
    _server = LighthouseServer(LIGHTHOUSE, 2, join_timeout_ms=1000, quorum_tick_ms=10, heartbeat_timeout_ms=1000)
    signal.pause()


def train(name, kill_step=None):
    """Every replica takes the same batches, so their mean is the gradient of one process, however many there are."""
    model, batches = regression.model().double(), list(regression.batches())
    inner = regression.optimizer(model)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout=TIMEOUT)
    manager = torchft.Manager(
        group,
        lambda state: (model.load_state_dict(state[0]), inner.load_state_dict(state[1])),
        lambda: (model.state_dict(), inner.state_dict()),
        min_replica_size=2,
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=name,
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, inner)
    while manager.current_step() < STEPS:
        optimizer.zero_grad()
        step = manager.current_step()
        if step in (0, MUSTER_STEP) and manager.num_participants() < 3:
            time.sleep(0.05)
            continue
        if step == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        loss(model, batches[step]).backward()
        # Torchft 0.2's own DDP fails an assertion when an allreduce fails, on Gloo too.
        for parameter in model.parameters():
            manager.allreduce(parameter.grad).wait()
        optimizer.step()

    alone = regression.model().double()
    plain = regression.optimizer(alone)
    for batch in batches[:STEPS]:
        plain.zero_grad()
        loss(alone, batch).backward()
        plain.step()
    print(f"\n{name}: loss {loss(model, batches[0]):.6f}, undisturbed {loss(alone, batches[0]):.6f}", flush=True)
    # The others may still be asking this replica's manager.
    time.sleep(1)


def loss(model, batch):
    return torch.nn.functional.mse_loss(model(batch[0].double()), batch[1].double())


def start(target, *arguments):
    (process := FORK.Process(target=target, args=arguments, daemon=True)).start()
    return process


start(serve_lighthouse)
time.sleep(1)
victim, replicas = start(train, "a", KILL_STEP), [start(train, "b"), start(train, "c")]
victim.join()
time.sleep(3)
for replica in [*replicas, start(train, "d")]:
    replica.join()
