"""The torch.distributed backend. Programs need nothing from here to use it."""

from allhands import _registration
from allhands.torch._errors import Error
from allhands.torch._inspection import group_of

__all__ = ["Error", "group_of"]

_registration.register()
