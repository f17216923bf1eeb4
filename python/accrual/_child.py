"""Runs the program `accrual` as a child of the script, and reads its log."""

import json
import os
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from accrual.errors import UsageError


def find_program() -> Path:
    """The package's own, unless ACCRUAL_BINARY names another build of this release."""
    path = Path(os.environ.get("ACCRUAL_BINARY") or Path(__file__).parent / "bin/accrual")
    if not os.access(path, os.X_OK):
        raise UsageError(
            f"cannot run {path}; install the package with pip, or name the program in "
            "ACCRUAL_BINARY"
        )
    return path


class Child:
    """It ends when its standard input does, and so with the script, even if that is killed."""

    def __init__(
        self,
        arguments: list[str],
        variables: Mapping[str, str],
        stdin: int,
        on_line: Callable[[str, str], None],
    ) -> None:
        """`on_line` takes the level and the text of all but the last error, on another thread."""
        self._process = subprocess.Popen(
            [find_program(), *arguments, "--log-format=json"],
            env=os.environ | variables,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,  # So that Ctrl-C reaches only the script.
            restore_signals=False,  # SIGPIPE stays ignored, so that it can outlive its reader.
        )
        self.error = ""
        self._reader = threading.Thread(
            target=self._read, args=(on_line,), name=f"accrual {arguments[0]}", daemon=True
        )
        self._reader.start()

    def wait(self, seconds: float | None = None) -> int | None:
        """Its exit code, or minus its signal. None if it still runs."""
        self._reader.join(seconds)
        return None if self._reader.is_alive() else self._process.returncode

    def _read(self, on_line: Callable[[str, str], None]) -> None:
        with self._process as process:
            for line in process.stdout or []:
                try:
                    entry = json.loads(line)
                    level, text = entry["level"], entry["message"]
                except (ValueError, TypeError, KeyError):
                    level, text = "info", line.rstrip("\n")
                if level == "error":
                    self.error = text
                else:
                    on_line(level, text)
