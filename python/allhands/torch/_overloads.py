"""The short forms of a group's methods, such as `allreduce(tensor, ReduceOp.MAX)`, and their arguments by name.

Torch's C++ offers them as overloads, which a method in Python hides. Ours take only the long form: the tensors, in
lists where torch has lists, and then the options.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

_Method = TypeVar("_Method", bound=Callable[..., Any])

_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def overloaded(options: type, depths: tuple[int, ...], short: tuple[str, ...] = ()) -> Callable[[_Method], _Method]:
    """Lets a method take torch's other forms.

    `depths` says, for each argument before the `options`, how many lists deep its tensors lie in the long form. `short`
    names the arguments that the short form has in place of the options, before its timeout.
    """
    count = len(depths)

    def decorate(method: Callable[..., Any]) -> Any:
        @functools.wraps(method)
        def any_form(self: object, *arguments: Any, **named: Any) -> Any:
            if len(arguments) > count and type(arguments[-1]) is options:
                return method(self, *arguments, **named)
            opts = _options(options, (*short, "timeout"), arguments[count:], named)
            # The names differ between classes and versions, but outputs always come first, and split sizes last.
            data = [*arguments[:count], *(named[name] for name in sorted(named, key=_position))]
            if len(data) != count:
                raise TypeError(f"{method.__name__} takes {count} arguments before its options, not {len(data)}")
            return method(self, *map(_nest, data, depths), opts)

        return any_form

    return decorate


def _options(options: type, names: tuple[str, ...], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Takes what it uses out of `named`."""
    if "opts" in named:
        return named.pop("opts")
    if len(arguments) == 1 and hasattr(arguments[0], "asyncOp"):
        return arguments[0]
    if len(arguments) > len(names):
        raise TypeError(f"too many arguments: after the tensors come only {', '.join(names)}")
    opts = options()
    given = dict(zip(names, arguments, strict=False)) | {name: named.pop(name) for name in names if name in named}
    for name, value in given.items():
        if value is not None:
            setattr(opts, _FIELDS[name], value)
    return opts


def _position(name: str) -> tuple[bool, bool]:
    if not name.startswith(("output", "input", "tensor")):
        raise TypeError(f"unexpected keyword argument {name!r}")
    return name.endswith("split_sizes"), not name.startswith("output")


def _nest(value: Any, depth: int) -> Any:
    """Puts `value` in lists until its tensors lie `depth` deep. An empty list stays as it is."""
    inner = value
    while depth and not isinstance(inner, Tensor):
        if not inner:
            return value
        inner, depth = inner[0], depth - 1
    for _ in range(depth):
        value = [value]
    return value
