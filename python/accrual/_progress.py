"""A progress bar for a terminal or a notebook."""

import re
import sys
from typing import Any

from tqdm.auto import tqdm

from accrual._messages import Lease
from accrual._settings import default_slots

_SERVERS_PROGRESS = re.compile(r"epoch \S+  \d+%")


class Progress:
    def __init__(self, wanted: bool | None) -> None:
        if wanted is None:  # `accrual train` has a bar of its own.
            seen = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
            wanted = seen and default_slots() is None
        self._wanted = wanted
        self._bar: Any = None

    def show(self, lease: Lease, loss: float | None) -> None:
        """After an assignment of that lease."""
        if not self._wanted:
            return
        if self._bar is None:
            self._bar = tqdm(total=lease.steps or None, initial=lease.step, unit="update")
        self._bar.set_description(f"epoch {lease.epoch + 1}", refresh=False)
        if loss is not None:
            self._bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        self._bar.update(lease.step + 1 - self._bar.n)

    def say(self, line: str) -> None:
        """A line of the script's own server, from any thread."""
        if not (self._wanted and _SERVERS_PROGRESS.match(line)):
            tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
