"""How a rank joins its job."""

from allhands import _exit, _native
from allhands._errors import Error
from allhands._native import Group
from allhands._options import Options, settings_of


def from_env(options: Options | None = None) -> Group:
    """Joins the job that `allhands run`, torchrun, mpirun, srun or Kubernetes started this process in."""
    return join(None, settings_of(options), Error)


def connect(rank: int, size: int, address: str, options: Options | None = None) -> Group:
    """Joins a group of `size` ranks, which meet at `address`: the "host:port" where rank 0 listens."""
    return join((rank, size, address), settings_of(options), Error)


def join(
    rendezvous: "tuple[int, int, str | _native._Store] | None",
    settings: dict[str, object],
    errors: "_native._MakeError",
    *,
    uses_openmp: bool = False,
) -> Group:
    """Forms a group that will be closed at exit. With `uses_openmp`, its large calls borrow torch's threads."""
    _exit.cover_forked_child()
    return _native.connect(rendezvous, settings, errors, uses_openmp)
