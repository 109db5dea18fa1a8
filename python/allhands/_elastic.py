"""Jobs whose ranks come and go."""

from collections.abc import Callable
from typing import Self, TypeVar

from allhands import _exit, _native
from allhands._errors import Error
from allhands._native import Group
from allhands._options import Options, settings_of

T = TypeVar("T")


class Elastic:
    """One process's place in a job that ranks leave and join. `docs/elastic.md` is the manual.

    Make one with `from_env`, `connect` or `join`. Each change gives a new `group`, in which the ranks that stay keep
    their order and newcomers come last. Nothing changes except in `admit`, `recover` and `rejoin`.
    """

    __module__ = "allhands"

    _job: _native.Job
    _group: Group
    _epoch: int
    _newcomers: list[int]

    @classmethod
    def from_env(cls, options: Options | None = None) -> Self:
        """Forms the job that a launcher started this process in. With `ALLHANDS_JOIN=1` it joins a running one."""
        return cls._of(_native.Job(None, None, settings_of(options), Error))

    @classmethod
    def connect(cls, rank: int, size: int, address: str, options: Options | None = None) -> Self:
        """Forms a job of `size` ranks, which meet at `address`: the "host:port" where rank 0 listens."""
        return cls._of(_native.Job((rank, size, address), None, settings_of(options), Error))

    @classmethod
    def join(cls, address: str, options: Options | None = None) -> Self:
        """Waits to be admitted to a running job. `address` has the job's port, and the host of any of its ranks."""
        return cls._of(_native.Job(None, address, settings_of(options), Error))

    @property
    def group(self) -> Group:
        """The present members. A change closes it."""
        return self._group

    @property
    def epoch(self) -> int:
        """The number of the present group. It starts at 0, rises with each change, and is the same on all ranks."""
        return self._epoch

    @property
    def newcomers(self) -> list[int]:
        """The ranks that may lack the program's state: at the last change, they had not yet called `admit`."""
        return list(self._newcomers)

    def waiting(self) -> int:
        """How many processes wait to join. Every rank calls this."""
        return self._job.waiting()

    def admit(self) -> bool:
        """Takes in those that wait and lets go of those that leave, and says whether the group is a new one.

        Every rank calls this. With nothing to do it costs one small allreduce.
        """
        return self._change(self._job.admit)

    def leave(self) -> None:
        """Leaves the job, with no error on the other ranks. Call it where they call `admit`."""
        self._job.leave()

    def has_failed(self) -> bool:
        """Whether `recover` can help: in the group or any subgroup, a rank or a link has gone, hung or given up.

        It tells those errors from the program's own, also where torch has turned them into a plain `RuntimeError`.
        """
        return self._job.has_failed()

    def recover(self) -> None:
        """After an error, forms a new group of the ranks that also call this, and of the processes that wait.

        It raises an error of the kind "replaced" if the others have gone on without this rank, and "minority" if too
        few remain.
        """
        self._change(self._job.recover)

    def rejoin(self) -> None:
        """Gives up this rank's place, if it still has one, and waits to be admitted as a newcomer."""
        self._change(self._job.rejoin)

    @classmethod
    def _of(cls, job: _native.Job) -> Self:
        _exit.cover_forked_child()
        elastic = cls()
        elastic._job = job
        elastic._take_state()
        return elastic

    def _change(self, change: Callable[[], T]) -> T:
        try:
            return change()
        finally:
            # A signal handler's exception may follow a change that has succeeded.
            self._take_state()

    def _take_state(self) -> None:
        if state := self._job.take_state():
            self._group, self._epoch, self._newcomers = state
