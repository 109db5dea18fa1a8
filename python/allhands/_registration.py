"""Tells torch about the backend. This runs on every `import torch`, so the backend itself is loaded on first use."""

from typing import Any

NAME = "allhands"


def register() -> None:
    """Makes "allhands" a backend of torch.distributed. Calling it again does no harm."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def _create(request: Any, pg_options: object) -> Any:
    from allhands.torch._joining import create

    return create(request, pg_options)
