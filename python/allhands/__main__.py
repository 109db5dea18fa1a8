"""The `allhands` command."""

import signal
import sys

from allhands import _native


def main() -> int:
    # Python's handler would only note Ctrl-C, for bytecode that does not run until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With -P, a folder named allhands in the working directory cannot take the package's place.
    return _native.run_program(sys.argv[1:], [sys.executable, "-P", "-m", "allhands"])


if __name__ == "__main__":
    sys.exit(main())
