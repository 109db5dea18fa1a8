"""Gloo's variables, as our settings. Ours win wherever both are given."""

import contextlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from allhands.torch._errors import Error

_INTERFACE = "GLOO_SOCKET_IFNAME"
_TRANSPORT = "GLOO_DEVICE_TRANSPORT"
_TLS_FILES = _CERTIFICATE, _KEY, _AUTHORITY, _AUTHORITIES = [
    f"GLOO_DEVICE_TRANSPORT_TCP_TLS_{suffix}" for suffix in ("CERT", "PKEY", "CA_FILE", "CA_PATH")
]
_OUR_TLS = "ALLHANDS_TLS_CERTIFICATE", "ALLHANDS_TLS_KEY", "ALLHANDS_TLS_AUTHORITY"


def value(variable: str) -> str:
    """Empty if it is not set."""
    return os.environ.get(variable, "").strip()


def of_gloo() -> tuple[str, ...]:
    return tuple(map(value, [_INTERFACE, _TRANSPORT, *_TLS_FILES]))


@contextlib.contextmanager
def gloo_settings(has_tls_option: bool) -> Iterator[dict[str, object]]:
    """The settings that Gloo's variables give and ours do not. Their files last until the block ends."""
    settings: dict[str, object] = {}
    if value(_INTERFACE) and not value("ALLHANDS_INTERFACE"):
        settings["interface"] = value(_INTERFACE)
    # Gloo would encrypt within a host too, and shared memory is not encrypted.
    if _asks_for_tls() and not value("ALLHANDS_TRANSPORT"):
        settings["transport"] = "tcp"
    if not _asks_for_tls() or has_tls_option or any(map(value, _OUR_TLS)):
        yield settings
        return
    missing = [name for name in (_CERTIFICATE, _KEY) if not value(name)]
    missing += [] if value(_AUTHORITY) or value(_AUTHORITIES) else [f"{_AUTHORITY} or {_AUTHORITIES}"]
    if missing:
        raise Error(f"{_TRANSPORT} asks for TLS, which needs {' and '.join(missing)}", "settings")
    with _authority_file() as authority:
        yield settings | {"tls": (value(_CERTIFICATE), value(_KEY), authority)}


def warn_if_gloo_tls_is_ignored(has_tls_option: bool) -> None:
    """For a group that does not take Gloo's place."""
    names = [_TRANSPORT] if _asks_for_tls() else list(filter(value, _TLS_FILES))
    if names and not has_tls_option and not any(map(value, _OUR_TLS)):
        warnings.warn(
            f'the backend "allhands" ignores {", ".join(names)}, so this group is NOT encrypted; set '
            f'{", ".join(_OUR_TLS)}, or name the backend "gloo" and set ALLHANDS_REPLACE_GLOO=1',
            stacklevel=1,
        )


def _asks_for_tls() -> bool:
    return value(_TRANSPORT).upper() == "TCP_TLS"


@contextlib.contextmanager
def _authority_file() -> Iterator[str]:
    """The library reads one file of authorities, so those of a directory are put into one."""
    if not value(_AUTHORITIES):
        yield value(_AUTHORITY)
        return
    try:
        # OpenSSL trusts only the files there that are named by a hash.
        files = sorted(path for path in Path(value(_AUTHORITIES)).iterdir() if re.fullmatch(r"\w{8}\.\d+", path.name))
        files += [Path(value(_AUTHORITY))] if value(_AUTHORITY) else []
        text = b"\n".join(path.read_bytes() for path in files)
    except OSError as error:
        raise Error(f"cannot read Gloo's authorities: {error}", "settings") from None
    if not files:
        raise Error(
            f"{_AUTHORITIES} has no certificate that is named by its hash; run openssl rehash on it", "settings"
        )
    with tempfile.NamedTemporaryFile(prefix="allhands-authorities-", suffix=".pem") as file:
        file.write(text)
        file.flush()
        yield file.name
