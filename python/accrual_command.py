"""The command `accrual`. It stands outside the package, whose import of PyTorch takes seconds."""

import os
import signal
import sys


def main() -> None:
    program = os.path.join(os.path.dirname(__file__), "accrual", "bin", "accrual")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which a program inherits.
    os.execv(program, [program, *sys.argv[1:]])
