"""A rank that ends with its groups open neither loses what it sent nor holds back its own failure."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ranks import FORK, PYTHON, fork, run


def test_ranks_that_leave_through_the_interpreters_exit():
    jobs = int(os.environ.get("ALLHANDS_TEST_EXITS", 4))
    output = run(PYTHON, Path(__file__).with_name("exits.py"), jobs)
    assert output.count(": right\n") == jobs + 6, output


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_child_of_multiprocessing_that_raises_does_not_wait_for_its_calls(tmp_path, method):
    (program := tmp_path / "program.py").write_text(f"""if True:
        import multiprocessing, socket, time, allhands

        def be_a_rank(rank, address):
            world = allhands.connect(rank, 2, address, allhands.Options(timeout=100))
            if rank == 0:
                time.sleep(100)
            world.start.barrier()
            raise LookupError("the cause")

        if __name__ == "__main__":
            with socket.create_server(("127.0.0.1", 0)) as server:
                address = f"127.0.0.1:{{server.getsockname()[1]}}"
            start = multiprocessing.get_context("{method}").Process
            ranks = [start(target=be_a_rank, args=(rank, address), daemon=True) for rank in range(2)]
            for rank in ranks:
                rank.start()
            ranks[1].join(30)
            print("status", ranks[1].exitcode)
    """)
    output = run(PYTHON, program)
    assert "LookupError: the cause" in output and "status 1" in output


def test_the_parent_of_torchs_processes_is_shown_the_cause(tmp_path):
    def be_a_rank(rank):
        dist.init_process_group("allhands", f"file://{tmp_path}/store", rank=rank, world_size=2)
        everyone_is_in.wait()
        if rank == 0:
            time.sleep(1000)
        dist.all_reduce(torch.ones(4), async_op=True)
        raise LookupError("the cause")

    def parent(_):
        with pytest.raises(torch.multiprocessing.ProcessRaisedException, match="LookupError: the cause"):
            torch.multiprocessing.start_processes(be_a_rank, nprocs=2, start_method="fork")

    everyone_is_in = FORK.Barrier(2)
    fork(parent, 1)
