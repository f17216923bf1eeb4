"""The server of a script that was started alone."""

import secrets
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from accrual._child import Child
from accrual._link import close_in_forks
from accrual._settings import CREDENTIALS, Settings
from accrual.errors import JobFailedError, RefusedError

_MAX_RESTARTS = 3
_BAD_INPUT = 2
_NOT_UPLOADED = 74


class OwnServer:
    """It listens on loopback, and is started again if it is killed."""

    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self._say, self._restarts = say, 0
        self._told = False  # Of its end.
        self._folder = tempfile.TemporaryDirectory(prefix="accrual-")
        self._address = Path(self._folder.name, "address")
        # For the agent too.
        self.variables = dict.fromkeys(CREDENTIALS, "") | {
            "ACCRUAL_TOKEN": secrets.token_hex(32),
            "ACCRUAL_SERVER_FILE": str(self._address),
        }
        self._first_start = settings.first_start
        self._start()

    @staticmethod
    def explain(refusal: str) -> RefusedError:
        """The server's errors name its flags."""
        flags = (
            ". For a script that runs alone, --out, --overwrite and --resume-from are the "
            "arguments out=, overwrite=True and resume_from= of accrual.join"
        )
        return RefusedError(refusal + flags * ("--overwrite" in refusal or "--out" in refusal))

    def note_start(self) -> None:
        """The run is in its folder, where any later server is to find it."""
        self._first_start = {"ACCRUAL_OVERWRITE": "", "ACCRUAL_RESUME_FROM": ""}

    def check(self) -> None:
        """Raises if it has ended with an error."""
        if (code := self._server.wait(0)) is None:
            return
        if code == _BAD_INPUT:
            raise self.explain(self._server.error)
        if code >= 0 or self._restarts == _MAX_RESTARTS:
            self._told = True
            cause = self._server.error or f"it ended with {code}"
            raise JobFailedError(f"the script's server has stopped: {cause}")
        self._restarts += 1
        self._say("warning: the server was killed; starting another")
        self._lifeline.close()
        self._start()

    def close(self) -> None:
        """Waits for it, since it writes a checkpoint if the job has not finished."""
        self._lifeline.close()
        code = self._server.wait()
        self._folder.cleanup()
        if code == _NOT_UPLOADED and not self._told:
            raise JobFailedError(self._server.error)

    def _start(self) -> None:
        self._address.unlink(missing_ok=True)
        self._lifeline, theirs = socket.socketpair()
        close_in_forks(self._lifeline)
        arguments = ["server", "--until-eof", "--linger=1e9", "--listen=127.0.0.1:0"]
        arguments += [f"--address-file={self._address}", "--min-workers=1"]
        with theirs:
            self._server = Child(
                arguments, self.variables | self._first_start, theirs.fileno(), self._tell
            )

    def _tell(self, level: str, text: str) -> None:
        self._say(text if level == "info" else f"{level}: {text}")
