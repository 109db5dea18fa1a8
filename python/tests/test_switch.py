"""Programs that say "gloo", with allhands in Gloo's place."""

import contextlib
import gc
import importlib
import os
import shutil
import socket
import subprocess
import threading
import time
import unittest.mock
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroupGloo

import allhands
from allhands.torch import _bases, _meeting, group_of
from ranks import FORK, PYTHON, fork, missing, run, with_gloo_replaced, with_torch

CPU, MINUTE = torch.device("cpu"), timedelta(seconds=60)
CAN_MIX = _bases.Base is _bases.Backend
TLS = "GLOO_DEVICE_TRANSPORT_TCP_TLS"


def check_is_ours(group):
    """Returns our group."""
    ours = group_of(group)
    before = ours.stats().calls["all_reduce"].calls
    group.allreduce([total := torch.ones(1)]).wait()
    assert (total, ours.stats().calls["all_reduce"].calls) == (group.size(), before + 1)
    return ours


def check_is_real(group):
    assert type(group._get_backend(CPU)) is ProcessGroupGloo


def refusal(text):
    return pytest.raises(allhands.Error, match=text)


@pytest.mark.parametrize("backend", ["gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo", None])
def test_every_spelling_is_ours(backend):
    if backend is None and torch.cuda.is_available():
        pytest.skip("with a GPU, torch chooses NCCL")

    def body(rank):
        for group in dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo", timeout=timedelta(seconds=7)):
            ours = check_is_ours(group)
            assert isinstance(group._get_backend(CPU), ProcessGroupGloo)
            assert group._get_backend_name() == "gloo"
        assert ours.timeout == 7
        dist.monitored_barrier(group)

    with_gloo_replaced(body, backend=backend)


def test_ddp(device):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False, device=device))
        model(torch.full((2,), 2.0 * rank, device=device)).backward()
        assert (model.module.weight.grad.tolist(), dist.group.WORLD.name()) == ([[1, 1]], "gloo")
        # It could only have come from memory that is not Gloo's.
        assert "gloo_num_threads" not in model._get_ddp_logging_data()

    with_gloo_replaced(body)


def test_one_rank_may_spell_out_even_splits():
    def body(rank):
        splits = [[1, 1]] * 2 if rank else []
        dist.all_to_all_single(output := torch.zeros(2), torch.tensor([0.0, 1.0]) + 2 * rank, *splits)
        assert output.tolist() == [rank, rank + 2]

    with_gloo_replaced(body)


def test_a_device_for_the_hosts_own_name_is_taken_even_if_that_means_loopback():
    def body(rank):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname=socket.gethostname())]
        check_is_ours(ProcessGroupGloo(dist.distributed_c10d._get_default_store(), rank, 2, options))

    with_gloo_replaced(body)


def test_it_is_off_by_default():
    with_torch(lambda rank: check_is_real(dist.group.WORLD), 2, backend="gloo")


def test_the_variable_needs_no_import_and_is_announced_once(tmp_path):
    (program := tmp_path / "program.py").write_text("""if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
        print(type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__, total.item())
    """)
    output = run(PYTHON, "-m", "allhands", "run", "-n", 2, PYTHON, program, ALLHANDS_REPLACE_GLOO=" Yes")
    assert (output.count("allhands.torch._gloo 2.0"), output.count("has taken Gloo's place")) == (2, 1)
    assert "warning" not in output


def test_values_of_the_variable():
    def body(_):
        os.environ["ALLHANDS_REPLACE_GLOO"] = "maybe"
        with refusal("ALLHANDS_REPLACE_GLOO: .maybe. is not a switch"):
            allhands._registration.register()
        for value in "0", "", "off":
            os.environ["ALLHANDS_REPLACE_GLOO"] = value
            allhands._registration.register()
            assert type(ProcessGroupGloo(dist.HashStore(), 0, 1)) is ProcessGroupGloo
        allhands.replace_gloo()
        allhands.replace_gloo()
        assert os.environ["ALLHANDS_REPLACE_GLOO"] == "1"

    fork(body, 1)


def test_groups_built_by_hand(tmp_path):
    """The class was imported before the switch."""

    def body(rank):
        allhands.replace_gloo()
        store = dist.FileStore(str(tmp_path / "store"), 2)
        options = ProcessGroupGloo._Options()
        options._timeout, options._threads = timedelta(seconds=44), 3
        options._devices = [
            ProcessGroupGloo.create_device(hostname="127.0.0.1"),
            ProcessGroupGloo.create_default_device(),
        ]
        for seconds, group in [
            (1800, ProcessGroupGloo(store, rank, 2)),
            (60, ProcessGroupGloo(store, rank, 2, MINUTE)),
            (60, ProcessGroupGloo(store=store, rank=rank, size=2, timeout=MINUTE)),
            (44, ProcessGroupGloo(store, rank, 2, options=options)),
            (44, ProcessGroupGloo(store, rank, 2, options)),
        ]:
            assert isinstance(group, ProcessGroupGloo)
            assert check_is_ours(group).timeout == group.options._timeout.total_seconds() == seconds
        assert (group.options._threads, group.origin.options.advertise) == (3, "127.0.0.1")
        options._devices = [ProcessGroupGloo.create_device(interface="lo")]
        assert ProcessGroupGloo(store, rank, 2, options).origin.options.interface == "lo"

    fork(body, 2)


def test_torchs_rpc(tmp_path):
    """It builds a Gloo group by hand."""

    def body(rank):
        allhands.replace_gloo()
        os.environ["TP_SOCKET_IFNAME"] = "lo"
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{tmp_path}/store", _transports=["uv"])
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
        assert rpc.rpc_sync(1 - rank, torch.add, (torch.ones(1), 2)) == 3
        rpc.shutdown()

    rpc = pytest.importorskip("torch.distributed.rpc")
    fork(body, 2)


def test_torchs_debugging_wrapper():
    def prepare():
        allhands.replace_gloo()
        dist.set_debug_level(dist.DebugLevel.DETAIL)

    def body(rank):
        gc.collect()
        check_is_ours(dist.group.WORLD)
        for thread in os.listdir("/proc/self/task"):
            # A thread that helped to form the group may end meanwhile.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                assert "gloo" not in Path(f"/proc/self/task/{thread}/comm").read_text()

    with_gloo_replaced(body, prepare=prepare)


def test_where_it_cannot_take_over_it_raises():
    def body(_):
        store = dist.HashStore()
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        with refusal("a real Gloo group already exists"):
            allhands.replace_gloo()
        dist.destroy_process_group()

        dist.distributed_c10d.new_comm = lambda backend: backend
        allhands.replace_gloo()
        assert dist.distributed_c10d.new_comm("nccl") == "nccl"
        with refusal("torchcomms"):
            dist.distributed_c10d.new_comm("gloo")
        with refusal("in Mine, which is a subclass"):
            type("Mine", (ProcessGroupGloo,), {})(store, 0, 1)

    fork(body, 1)


def test_another_backend_of_the_group_is_never_displaced():
    """One that does nothing stands in for NCCL."""

    def body(_):
        allhands.replace_gloo()
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
        for backend in "cpu:gloo,cuda:fake", "cuda:fake,cpu:gloo":
            with contextlib.nullcontext() if CAN_MIX else refusal("beside fake .* needs torch 2.14"):
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
                check_is_ours(dist.group.WORLD)
                assert type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__ == "FakeProcessGroup"
                dist.destroy_process_group()

    fork(body, 1)


@pytest.mark.cuda
def test_nccl_is_never_displaced():
    def body(_):
        allhands.replace_gloo()
        for backend in "nccl", None, "cpu:gloo,cuda:nccl":
            is_refused = backend == "cpu:gloo,cuda:nccl" and not CAN_MIX
            with refusal("beside nccl") if is_refused else contextlib.nullcontext():
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
                assert type(dist.group.WORLD._get_backend(torch.device("cuda"))) is dist.ProcessGroupNCCL
                dist.all_reduce(torch.ones(1, device="cuda"))
                check_is_ours(dist.new_group(backend="gloo"))
                dist.destroy_process_group()

    fork(body, 1)


def test_ranks_with_the_switch_name_those_without(tmp_path):
    def body(rank):
        def initialise():
            dist.init_process_group("gloo", f"file://{tmp_path}/store", MINUTE, 3, rank)

        if rank == 1:
            threading.Thread(target=initialise, daemon=True).start()
        else:
            allhands.replace_gloo()
            with refusal("rank 1 uses the real Gloo") as raised:
                initialise()
            assert (raised.value.kind, raised.value.ranks) == ("settings", (1,))
        all_are_done.wait(60)

    all_are_done = FORK.Barrier(3)
    fork(body, 3)


def test_the_keys_of_an_earlier_gloo_group_are_no_alarm(tmp_path):
    def body(rank):
        store = dist.FileStore(str(tmp_path / "store"), 2)
        ProcessGroupGloo(store, rank, 2).barrier().wait()
        allhands.replace_gloo()
        time.sleep(1.5 * rank)
        check_is_ours(ProcessGroupGloo(store, rank, 2))

    fork(body, 2)


def test_silence_is_borne_for_the_groups_timeout_unless_a_limit_is_set(monkeypatch):
    def body(_):
        def limit(*arguments, **variables):
            with unittest.mock.patch.dict(os.environ, variables):
                ProcessGroupGloo(dist.HashStore(), 0, 1, *arguments)
            return join.call_args.args[1].get("silence_timeout")

        allhands.replace_gloo()
        assert [limit(), limit(MINUTE), limit(MINUTE / 60), limit(ALLHANDS_TIMEOUT="2h")] == [1800, 60, 2, 7200]
        assert limit(ALLHANDS_TIMEOUT="never") > 1e9
        assert limit(ALLHANDS_SILENCE_TIMEOUT="9") is None

    monkeypatch.setattr(_meeting, "join", join := unittest.mock.Mock(wraps=_meeting.join))
    fork(body, 1)


def test_gloos_interface_counts_unless_ours_is_set(monkeypatch):
    def body(_):
        allhands.replace_gloo()
        with refusal("nowhere0"):
            ProcessGroupGloo(dist.HashStore(), 0, 1)
        allhands.torch.process_group(dist.HashStore(), 0, 1)
        os.environ["ALLHANDS_INTERFACE"] = "lo"
        ProcessGroupGloo(dist.HashStore(), 0, 1)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nowhere0")
    fork(body, 1)


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Two directories, each with an authority and a certificate of its issuing."""
    if not shutil.which("openssl"):
        missing("openssl")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    directories = [tmp_path_factory.mktemp("tls") for _ in range(2)]
    for directory in directories:
        (directory / "trusted").mkdir()
        for command in [
            f"{new} -subj /CN=cluster -keyout authority.key -out trusted/authority.pem",
            f"{new} -subj /CN=rank -keyout rank.key -out rank.pem -CA trusted/authority.pem -CAkey authority.key"
            " -addext basicConstraints=CA:FALSE",
            "openssl rehash trusted",
        ]:
            subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directories


def ask_gloo_for_tls(directory, authority="CA_FILE"):
    os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
    os.environ[f"{TLS}_CERT"], os.environ[f"{TLS}_PKEY"] = f"{directory}/rank.pem", f"{directory}/rank.key"
    os.environ[f"{TLS}_{authority}"] = f"{directory}/trusted" + ("/authority.pem" if authority == "CA_FILE" else "")


@pytest.mark.parametrize(("authority", "is_trusted"), [("CA_FILE", True), ("CA_PATH", True), ("CA_FILE", False)])
def test_gloos_tls_is_used_even_within_a_host_and_beside_a_group_in_the_clear(certificates, authority, is_trusted):
    def body(rank):
        allhands.replace_gloo()
        ask_gloo_for_tls(certificates[0 if is_trusted else rank], authority)
        with contextlib.nullcontext() if is_trusted else refusal("(?i)certificate|TLS"):
            check_is_ours(dist.new_group(backend="gloo", timeout=timedelta(seconds=20)))

    with_torch(body, 2)


def test_our_tls_variables_win_and_half_of_gloos_are_refused(certificates, tmp_path):
    def body(rank):
        allhands.replace_gloo()
        store = dist.FileStore(str(tmp_path / "store"), 2)
        os.environ["GLOO_DEVICE_TRANSPORT"] = "TCP_TLS"
        with refusal(f"needs {TLS}_CERT and {TLS}_PKEY and {TLS}_CA_FILE or"):
            ProcessGroupGloo(store, rank, 2)
        ask_gloo_for_tls(certificates[rank])
        for name, file in ("CERTIFICATE", "rank.pem"), ("KEY", "rank.key"), ("AUTHORITY", "trusted/authority.pem"):
            os.environ[f"ALLHANDS_TLS_{name}"] = str(certificates[0] / file)
        check_is_ours(ProcessGroupGloo(store, rank, 2))

    fork(body, 2)


def test_our_own_name_warns_that_it_ignores_gloos_tls(certificates):
    def body(_):
        ask_gloo_for_tls(certificates[0])
        with pytest.warns(UserWarning, match="ignores GLOO_DEVICE_TRANSPORT, so this group is NOT encrypted"):
            dist.init_process_group("allhands", store=dist.HashStore(), rank=0, world_size=1)

    fork(body, 1)
