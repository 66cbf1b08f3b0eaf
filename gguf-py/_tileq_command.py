"""Starts the program, for command.sh. It stands outside the package, which is slow to import."""

import os
import signal
import sys


def main() -> None:
    # The program lies inside the package, from where it can reach the libraries that come with it.
    program = os.path.join(os.path.dirname(__file__), "tileq", "bin", "tileq")
    if not os.environ.get("TILEQ_PYTHON"):
        os.environ["TILEQ_PYTHON"] = sys.executable
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, ["tileq", *sys.argv[1:]])
