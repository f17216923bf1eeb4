"""The script's side of its agent's sessions with the servers."""

import contextlib
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from accrual._child import Child
from accrual._link import Broken, Link
from accrual._memory import Region
from accrual._messages import Answer, End, Join, Span, Stall, ToAgent, ToScript
from accrual._watchdog import Watchdog
from accrual.errors import AccrualError, JobFailedError, NoServerError, RefusedError, UsageError

_BAD_INPUT = 2
# Of agents that ended before they had a session.
_MAX_FAILED_STARTS = 3
_ERRORS: dict[int, type[AccrualError]] = {
    End.REFUSED: RefusedError,
    End.JOB_FAILED: JobFailedError,
    End.NO_SERVER: NoServerError,
}


def _name_arguments(text: str, flags: str) -> str:
    """The agent's errors name its flags, which a script knows as the arguments of `join`."""
    return re.sub(f"--({flags})", lambda match: match[1].replace("-", "_"), text)


def _raise_if_bad_input(agent: Child) -> None:
    if agent.wait() == _BAD_INPUT:
        raise UsageError(_name_arguments(agent.error.partition("; see `")[0], "[a-z-]+"))


def check_settings(variables: dict[str, str]) -> None:
    """Has an agent check the server's address and the credentials, without dialling."""
    _raise_if_bad_input(Child(["agent", "--check"], variables, subprocess.DEVNULL, lambda *_: None))


class Lost(Exception):
    """The task is cancelled, and a new session may follow."""


class Finished(Exception):
    """The job has finished, and `Session.model_file` is whole. Its text is summary.json."""


@dataclass(frozen=True)
class Buffer:
    """A flat buffer in shared memory."""

    region: Region
    offset: int


class Session:
    """Any call that waits may raise Lost, Finished or an AccrualError."""

    def __init__(
        self, variables: dict[str, str], join: Callable[[], Join], meanwhile: Callable[[], None]
    ) -> None:
        """`meanwhile` is called now and then during a wait, and may raise."""
        self._variables, self._join, self._meanwhile = variables, join, meanwhile
        self._link: Link | None = None
        self._move_to = ""
        self._failed_starts = 0
        self._task = 0
        self._weights: Span | None = None
        self._over: Exception | None = None  # What `ask` has held back.
        self._asking = False  # It stays set if an interrupt cuts `ask` short.
        self._patience: float | None = None  # For each reply to `ask`, in seconds.
        self.watchdog = Watchdog(self._tell_stall)
        self.model_file: list[bytes] = []

    def messages(self) -> Iterator[ToScript]:
        """Those that ask something of the script."""
        while True:
            message = self._receive()
            if message.WhichOneof("kind") in ("upload", "constant", "session", "work"):
                self._task = message.task
                self._weights = message.weights if message.HasField("weights") else None
                yield message

    def buffer(self, span: Span) -> Buffer:
        assert self._link is not None
        return Buffer(self._link.regions[span.region], span.offset)

    def weights(self) -> Buffer:
        """Those of the latest work."""
        while self._weights is None:
            if (message := self._receive()).HasField("weights"):
                self._weights = message.weights
        return self.buffer(self._weights)

    def check(self) -> None:
        """Raises as a call that waits does, if the task is over. It counts as progress."""
        self.watchdog.progress()
        while self._weights is not None and self._link and self._link.readable():
            self._receive()

    def ask(self, request: ToAgent, kind: str) -> ToScript | None:
        """Returns the agent's message of that kind, or None if the task is over.

        It is called from within the script's own code, so what it would raise waits for
        `raise_if_over`.
        """
        if self._over is None:
            self._asking = True
            self.reply(request)
            try:
                while not (message := self._receive_reply()).HasField(kind):
                    pass
                self._asking = False
                return message
            except (Lost, Finished, AccrualError) as end:
                self._over, self._asking = end, False
        return None

    def begin_leaving(self, patience: float) -> bool:
        """Returns whether `ask` still works. From now on it gives up after so many seconds."""
        self._patience = patience
        return self._link is not None and self._over is None and not self._asking

    @property
    def task_is_over(self) -> bool:
        return self._over is not None

    def raise_if_over(self) -> None:
        end, self._over = self._over, None
        if end:
            raise end

    def send(self, message: ToAgent) -> None:
        if link := self._link:
            link.send(message)

    def reply(self, message: ToAgent) -> None:
        """About the task."""
        message.task = self._task
        self.send(message)

    def answer(self, answer: Answer) -> None:
        self.raise_if_over()
        self.reply(ToAgent(answer=answer))

    def start_again(self) -> None:
        self._hang_up()
        raise Lost

    def fall_silent(self) -> None:
        """Lets the task expire, in case the session is not closed soon."""
        self.watchdog.close()
        if self._link:
            self._link.fall_silent()

    def close(self, failure: str = "") -> None:
        """Hands all work back. A failure counts towards the job's giving up on that work."""
        self.watchdog.close()
        if failure:
            self.send(ToAgent(failure=failure))
        self._hang_up(5 if failure else 0)

    def _tell_stall(self, stall: Stall) -> None:
        self.send(ToAgent(stall=stall))

    def _hang_up(self, patience: float = 0) -> None:
        link, self._link = self._link, None
        if link:
            link.close(patience)

    def _open(self) -> Link:
        name, self._move_to = self._move_to, ""
        link = (Link.connect(name) if name else None) or Link.start_agent(self._variables)
        self._link, self.model_file = link, []
        link.send(ToAgent(join=self._join()))
        return link

    def _receive_reply(self) -> ToScript:
        if self._patience is not None and not (self._link and self._link.readable(self._patience)):
            raise Lost
        return self._receive()

    def _receive(self) -> ToScript:
        link = self._link or self._open()
        message = None
        with self.watchdog.waiting(), contextlib.suppress(Broken):
            message = link.receive(self._meanwhile)
        if message is None:
            self._hang_up()
            self._explain(link)
            raise Lost
        if message.HasField("session"):
            self._failed_starts = 0
        elif message.model_file:
            self.model_file.append(message.model_file)
        elif message.HasField("end"):
            self._hang_up()
            if message.end.kind == End.FINISHED:
                raise Finished(message.end.summary)
            text = _name_arguments(message.end.message, "connect-timeout|token-file")
            raise _ERRORS[message.end.kind](text, message.end.exit_code)
        elif message.move_to:
            self._move_to = message.move_to
            self._hang_up()
        if message.lost or message.move_to:
            raise Lost
        return message

    def _explain(self, link: Link) -> None:
        """Raises unless another agent may do better."""
        if link.agent is None:
            return
        code = link.agent.wait()
        _raise_if_bad_input(link.agent)
        self._failed_starts += 1
        if self._failed_starts == _MAX_FAILED_STARTS:
            cause = link.agent.error or f"the last ended with {code}"
            raise AccrualError(f"the script's agent, `accrual agent`, keeps failing: {cause}")
