#!/usr/bin/env python3
"""Run the CPU tests of PyTorch's own distributed suite against any backend.

    torch_suite.py BACKEND [--world 2] [--match REGEX] [--list FILE]

The suite (torch.testing._internal.distributed.distributed_test) comes from the
installed wheel and needs numpy and expecttest. Unless BACKEND is built into
torch, the module of that name is imported first and must register it.

The suite decides what to skip while it is imported, so it is imported as
"gloo" and then pointed at BACKEND. Each test gets freshly forked ranks, so
importing BACKEND must not start threads. Ranks leave through os._exit:
crashes at interpreter shutdown are not seen here.

Exit status: 0 if something passed and nothing failed, else 1. With --list, a
listed test that is skipped or does not exist has failed.
"""

import argparse
import contextlib
import faulthandler
import gc
import importlib
import mmap
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
EXIT_FAILED, EXIT_SKIPPED = 10, 11
GRACE = 1.0  # seconds the other ranks get once one has failed


def parse_args():
    p = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    p.add_argument("backend")
    p.add_argument("--world", type=int, default=2, help="ranks; 3 or more adds the subgroup tests")
    p.add_argument("--match", metavar="REGEX", default="", help="only tests whose name matches")
    p.add_argument("--list", metavar="FILE", help="only the tests named in FILE; all must pass")
    p.add_argument("--save", metavar="FILE", help="write the names that passed, in --list format")
    p.add_argument("--timeout", type=float, default=60, help="seconds per test")
    p.add_argument(
        "--like", default="gloo", choices=["gloo", "mpi"], help="whose tests to run; mpi adds the CPU all_to_all tests"
    )
    p.add_argument(
        "--no-profiler", action="store_true", help="do not demand gloo-style profiler events (BACKEND:all_reduce)"
    )
    p.add_argument("--ours", action="store_true", help="fail if the default group is not one of allhands")
    p.add_argument("-v", "--verbose", action="store_true", help="print the logs of failed tests")
    return p.parse_args()


def load_suite(args):
    """Import torch's suite as if for args.like, then point it at args.backend."""
    os.environ.update(
        BACKEND=args.like,
        WORLD_SIZE=str(args.world),
        INIT_METHOD="file://",
        MASTER_ADDR="127.0.0.1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for name in ("SANDCASTLE", "TW_JOB_USER"):  # these turn skips into passes
        os.environ.pop(name, None)
    del sys.argv[1:]

    import torch.distributed as dist

    if args.backend not in ("gloo", "mpi", "ucc"):
        importlib.import_module(args.backend)
    from torch.testing._internal import common_distributed as common

    # Upstream wants 8 ranks for tests that only use ranks 0 to 2.
    common.skip_if_small_worldsize = unittest.skipIf(args.world < 3, "needs --world 3")
    from torch.testing._internal.distributed import distributed_test as suite

    class Name(str):
        """BACKEND, but equal to args.like too: a few tests check inside their body."""

        __hash__ = str.__hash__

        def __eq__(self, other):
            return other in (args.backend, args.like)

        def __ne__(self, other):
            return not self == other

    suite.BACKEND = Name(args.backend)
    os.environ["BACKEND"] = args.backend
    for table in (common.DistTestCases.backend_feature, common.DistTestCases.skip_collective):
        for names in table.values():
            if args.like in names:
                names.add(args.backend)
    for names in (suite.PROFILING_SUPPORTED_BACKENDS, suite.SEND_RECV_PROFILING_SUPPORTED_BACKENDS):
        names[:] = [] if args.no_profiler else [args.backend]

    # torch itself must only ever see the plain name.
    real_init = dist.init_process_group

    def init_process_group(backend=None, *rest, **kwargs):
        return real_init(args.backend if isinstance(backend, Name) else backend, *rest, **kwargs)

    dist.init_process_group = init_process_group

    # Pay once for what every rank would import lazily.
    for module in (
        "allhands.torch._gloo",
        "torch._dynamo",
        "torch._inductor.config",
        "torch.distributed.tensor",
        "torch.profiler._memory_profiler",
        "torch.fx.experimental.symbolic_shapes",
    ):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    return suite, Case


def shared_barrier(arrivals, rank):
    """Stands in for the suite's barrier, which polls files every 10 ms."""

    def sync(wait_for=None, timeout=10):
        arrivals[rank] += 1
        deadline = time.monotonic() + timeout
        while sum(n >= arrivals[rank] for n in arrivals) < (wait_for or len(arrivals)):
            if time.monotonic() > deadline:
                raise RuntimeError("test harness barrier: a rank did not arrive")
            time.sleep(0.0005)

    return sync


def run_rank(args, suite, case_class, name, rank, tmp, arrivals):
    """The body of one forked rank. Returns its exit code."""
    import torch.distributed as dist
    from torch.testing._internal.common_utils import set_rng_seed

    log = os.open(tmp / f"log{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.register(signal.SIGTERM, chain=True)  # show where a hung rank was
    os.environ["TEMP_DIR"] = str(tmp)
    os.environ["INIT_METHOD"] = suite.INIT_METHOD = f"file://{tmp}/reinit"
    suite.Barrier.sync = staticmethod(shared_barrier(arrivals, rank))
    skips = {skip.exit_code: skip.message for skip in suite.TEST_SKIPS.values()}

    def leave(code, why):
        (tmp / f"why{rank}").write_text(why)
        return code

    try:
        case = case_class(name)
        case.rank, case.file_name = rank, str(tmp / "store")
        seconds = suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout)
        dist.init_process_group(
            args.backend,
            init_method=case.init_method,
            rank=rank,
            world_size=args.world,
            timeout=timedelta(seconds=seconds),
        )
        if args.ours:
            importlib.import_module("allhands.torch").group_of()
        case._barrier()
        set_rng_seed(1234)
        getattr(case, name)()
        case._barrier(timeout=args.timeout)
        dist.destroy_process_group()
        return leave(0, "")
    except unittest.SkipTest as e:
        return leave(EXIT_SKIPPED, str(e))
    except BaseException as e:
        if isinstance(e, SystemExit) and e.code in skips:
            return leave(EXIT_SKIPPED, skips[e.code])
        traceback.print_exc()
        lines = [f.lineno for f in traceback.extract_tb(e.__traceback__) if f.filename == suite.__file__]
        where = f" (distributed_test.py:{lines[-1]})" if lines else ""
        return leave(EXIT_FAILED, f"{type(e).__name__}: {' '.join(str(e).split())[:200]}{where}")


def reap(pids, timeout):
    """Wait for the ranks. Returns {rank: exit code} in order of exit, less those we had to kill."""
    codes, left = {}, dict(enumerate(pids))
    deadline = time.monotonic() + timeout
    try:
        while left and time.monotonic() < deadline:
            time.sleep(0.002)
            for rank, pid in list(left.items()):
                done, status = os.waitpid(pid, os.WNOHANG)
                if done:
                    del left[rank]
                    codes[rank] = os.waitstatus_to_exitcode(status)
                    if codes[rank]:
                        deadline = min(deadline, time.monotonic() + GRACE)
    finally:
        for sig in (signal.SIGTERM, signal.SIGKILL) if left else ():
            for pid in left.values():
                os.kill(pid, sig)
            time.sleep(0.1)
        for pid in left.values():
            os.waitpid(pid, 0)
    return codes


def run_test(args, suite, case_class, name):
    """Returns (outcome, reason)."""
    test = getattr(case_class, name, None)
    if test is None:
        return FAILED, "no such test in this torch"
    if getattr(test, "__unittest_skip__", False):
        return SKIPPED, test.__unittest_skip_why__
    if getattr(test, "_skipped_reason", None):
        return SKIPPED, test._skipped_reason

    with tempfile.TemporaryDirectory(prefix="torch_suite_") as directory:
        tmp = Path(directory)
        (tmp / "test_dir").mkdir()
        arrivals = memoryview(mmap.mmap(-1, 8 * args.world)).cast("q")
        sys.stdout.flush()
        pids = []
        for rank in range(args.world):
            pid = os.fork()
            if pid == 0:
                code = EXIT_FAILED
                try:
                    code = run_rank(args, suite, case_class, name, rank, tmp, arrivals)
                    sys.stdout.flush()
                    sys.stderr.flush()
                finally:
                    os._exit(code)
            pids.append(pid)
        codes = reap(pids, args.timeout)

        def why(rank):
            file = tmp / f"why{rank}"
            return file.read_text() if file.exists() else None

        bad = [r for r, c in codes.items() if c not in (0, EXIT_SKIPPED) or why(r) is None]
        skipped = [r for r, c in codes.items() if c == EXIT_SKIPPED]
        if bad:
            reason = f"rank {bad[0]}: {why(bad[0]) or f'exit code {codes[bad[0]]}'}"
        elif skipped:
            return SKIPPED, why(skipped[0])
        elif len(codes) < args.world:
            reason = f"timed out after {args.timeout:g} s"
        else:
            return PASSED, ""
        if args.verbose:
            for log in sorted(tmp.glob("log*")):
                reason += f"\n--- rank {log.name[3:]}\n{log.read_text(errors='replace')}"
        return FAILED, reason


def main():
    args = parse_args()
    start = time.monotonic()
    listed = Path(args.list).read_text().splitlines() if args.list else None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that reap() ends the ranks
    suite, case_class = load_suite(args)
    if listed is None:
        names = unittest.defaultTestLoader.getTestCaseNames(case_class)
    else:
        names = [name for line in listed if (name := line.split("#")[0].strip())]
    gc.collect()
    gc.freeze()  # keeps the ranks' collector off the pages they share with us

    results = {PASSED: [], FAILED: [], SKIPPED: []}
    for name in filter(re.compile(args.match).search, names):
        began = time.monotonic()
        outcome, reason = run_test(args, suite, case_class, name)
        if outcome == SKIPPED and listed is not None:
            outcome, reason = FAILED, f"listed but skipped: {reason}"
        results[outcome].append(name)
        print(f"{outcome:7} {name} {time.monotonic() - began:.2f}s {reason}".rstrip(), flush=True)

    gc.unfreeze()
    counts = ", ".join(f"{len(names)} {outcome}" for outcome, names in results.items())
    version = sys.modules["torch"].__version__
    summary = f"{counts} in {time.monotonic() - start:.1f} s ({args.backend}, world {args.world}, torch {version})"
    if args.save:
        Path(args.save).write_text("\n".join([f"# {summary}", *results[PASSED], ""]))
    print(summary)
    return 0 if results[PASSED] and not results[FAILED] else 1


if __name__ == "__main__":
    sys.exit(main())
