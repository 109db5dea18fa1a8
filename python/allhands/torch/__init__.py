"""The torch.distributed backend. Programs need nothing from here but, perhaps, the exception."""

from allhands import _registration
from allhands.torch._errors import Error

__all__ = ["Error"]

_registration.register()
