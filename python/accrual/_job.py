"""The user's side of a job."""

import contextlib
import json
import logging
import math
import traceback
import weakref
from collections.abc import Generator, Iterator
from types import TracebackType
from typing import Any

from accrual._flat import Layout
from accrual._messages import Answer, Join, Lease, Seated, ToAgent, Upload, Work
from accrual._own_server import OwnServer
from accrual._process import catching_sigterm, deterministic
from accrual._progress import Progress
from accrual._replica import Minibatch, Program, Replica, Task
from accrual._score import Mean, Number
from accrual._script_job import overridden
from accrual._session import Finished, Lost, Session
from accrual._settings import Settings
from accrual._tables import Tables, drop_stored_rows, initial_rows
from accrual.errors import RefusedError, UsageError

_log = logging.getLogger("accrual")
# A lease's version may carry a flag above these bits.
_VERSION_MASK = (1 << 62) - 1


class Job:
    """A worker's place in a job, for the length of a `with` block. `join` makes one."""

    def __init__(
        self,
        program: Program,
        join: Join,
        keys: dict[str, Any],
        settings: Settings,
        progress: Progress,
    ) -> None:
        self._program, self._join, self._settings = program, join, settings
        self._keys, self._progress = keys, progress
        self._cleanup: contextlib.ExitStack | None = None
        self._server: OwnServer | None = None
        self._session: Session | None = None
        self._tables: Tables | None = None  # Until the model has their rows.
        self._task: Task | None = None
        self._minibatch: Minibatch | None = None
        self._constant_names: frozenset[str] = frozenset()
        self._summary: dict[str, Any] | None = None
        self._described = False

    def __enter__(self) -> "Job":
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(catching_sigterm())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        """Hands back the work in progress. An exception propagates unchanged."""
        cleanup, self._cleanup = self._cleanup, None
        with cleanup or contextlib.nullcontext():
            failure = ""
            if isinstance(error, Exception):
                text = "".join(traceback.format_exception_only(error)).strip()
                failure = text[:500].encode(errors="replace").decode()
                if "use_deterministic_algorithms" in text:
                    _log.warning(
                        "accrual: to allow that operation, set training.deterministic to false"
                    )
            try:
                self._leave_tables(in_hand=self._minibatch is not None)
            finally:
                self._leave(failure)
                self._stop_server()

    def batches(self) -> Iterator[Any]:
        """Yields minibatches until the job has finished; the model then holds the final weights.

        Before each, the model is given the weights to compute on, and has no gradients.
        """
        if self._cleanup is None:
            raise UsageError("write `with accrual.join(model, dataset) as job:` around the loop")
        if self._summary is not None:
            raise UsageError(
                "job.batches() has gone through all of the job's epochs already; remove the loop "
                "around it, and give accrual.join epochs=, or set training.epochs"
            )
        batches = self._watched()
        # Weakly, so that a `break` still ends it at once.
        alive = weakref.ref(batches)
        self._cleanup.callback(lambda: (loop := alive()) and loop.close())
        return batches

    def step(self, loss: Number, *, weight: Number | None = None, scale: float = 1) -> None:
        """Takes the gradients of this minibatch's mean `loss`, in place of an optimizer's step.

        `weight` is the number of terms that the loss is a mean of, such as the tokens that count,
        and by default the minibatch's rows. With 0, the minibatch adds nothing.
        `scale` is what the loss was multiplied by for its backward pass, beside any `scaler`'s.
        """
        if not 0 < scale < math.inf:
            raise UsageError(f"scale is {scale}; give the positive factor on the loss")
        minibatch = self._current("step")
        if scaler := self._program.scaler:
            if scaler._per_optimizer_states:
                raise UsageError(
                    "job.step undoes the scaler's scale; remove scaler.unscale_, and give "
                    "accrual.join clip_norm= to clip"
                )
            scale *= self._in_hand("step").lease.loss_scale or scaler.get_scale()
        elif scale == 1:
            self._program.leftovers.check_scalers()
        minibatch.step(loss, weight, scale)

    def skip(self) -> None:
        """In place of `step`: this minibatch counts with no gradient, and a loss of 0."""
        self._current("skip").step(0, None, None)

    def log(self, /, **metrics: Mean) -> None:
        """Reports means over this minibatch, weighted as its loss is, or (mean, weight) pairs."""
        self._current("log")
        for name, value in metrics.items():
            self._in_hand("log").score.add_metric(name, value)

    def stop(self) -> None:
        """Ends the job well, after this round or this validation. Let the loop run to its end."""
        self._in_hand("stop()").answer.trailer.stop = True

    @property
    def epoch(self) -> int:
        """That of the batch at hand, from 0."""
        return self._in_hand("epoch").lease.epoch

    @property
    def update(self) -> int:
        """The number of updates that the weights of the batch at hand have had."""
        return self._in_hand("update").lease.version & _VERSION_MASK

    @property
    def lr(self) -> float:
        """The rate of the first parameter group, for the batch at hand."""
        return self._in_hand("lr").lr

    @property
    def summary(self) -> dict[str, Any]:
        """The run's summary.json, once the loop has ended."""
        if self._summary is None:
            raise UsageError("job.summary is there only once job.batches() has run to its end")
        return self._summary

    def _current(self, method: str) -> Minibatch:
        if self._minibatch is None:
            raise UsageError(f"call job.{method} inside `for batch in job.batches():`")
        return self._minibatch

    def _in_hand(self, name: str) -> Task:
        if self._task is None:
            raise UsageError(
                f"use job.{name} inside `for batch in job.batches():`, `validate` or `score`"
            )
        return self._task

    def _watched(self) -> Generator[Any, None, None]:
        """All that it starts ends with the loop, or with the `with` block if that is sooner."""
        program = self._program
        self._leave()
        program.tensors.check()
        drop_stored_rows(program.tables)
        if not self._described:
            program.constants.describe()
            self._described = True
        with contextlib.ExitStack() as stack:
            stack.enter_context(program.leftovers.watching())
            # Before any thread, since they fork.
            for source in filter(None, [program.train, program.validation]):
                stack.enter_context(source.running())
            stack.callback(self._progress.close)
            yield from self._batches()
        self._stop_server()

    def _batches(self) -> Iterator[Any]:
        variables = self._settings.variables
        if self._settings.alone:
            self._server = self._server or OwnServer(self._settings, self._progress.say)
            variables = variables | self._server.variables
        meanwhile = self._server.check if self._server else lambda: None
        session = self._session = Session(variables, self._introduce, meanwhile)
        try:
            while True:
                with contextlib.suppress(Lost):
                    yield from self._serve(session)
        except Finished as end:
            self._tables = None
            self._leave()
            self._program.tensors.load_file(b"".join(session.model_file), self._constant_names)
            self._summary = json.loads(str(end) or "{}")
        except RefusedError as error:
            raise (OwnServer.explain(str(error)) if self._server else error) from None
        except GeneratorExit:
            # A `break` and an exception look the same from here. __exit__ can tell.
            try:
                if self._session is session:
                    self._leave_tables(in_hand=True)
            finally:
                session.fall_silent()
            raise

    def _introduce(self) -> Join:
        del self._join.ready.tensors[:]
        self._join.ready.tensors.extend(entry.spec for entry in self._program.tensors.entries)
        return self._join

    def _serve(self, session: Session) -> Iterator[Any]:
        """Until the agent's session with the servers is lost."""
        self._program.constants.forget_pieces()
        with contextlib.ExitStack() as stack:
            for message in session.messages():
                if message.HasField("upload"):
                    self._upload(session, message.upload)
                elif message.HasField("constant"):
                    self._program.constants.receive(message.constant)
                elif message.HasField("session"):
                    replica = self._take_seat(session, message.session, stack)
                else:
                    yield from self._work(session, replica, message.work)

    def _upload(self, session: Session, upload: Upload) -> None:
        layout = Layout(self._program.tensors, upload.graph)
        layout.store(layout.shared(session.buffer(upload.buffer), pin=False))
        for piece in self._program.constants.upload(upload.graph):
            session.reply(ToAgent(constants=piece))
        for piece in initial_rows(self._program.tensors, upload.graph):
            session.reply(ToAgent(constants=piece))
        session.answer(Answer())

    def _take_seat(self, session: Session, seated: Seated, stack: contextlib.ExitStack) -> Replica:
        # From here on the model is not the initial one, and must start no other run.
        self._join.run = seated.run
        self._constant_names = frozenset(constant.name for constant in seated.graph.constants)
        if self._server:
            self._server.note_start()
        if self._program.constants.begin_session(seated.graph):
            session.send(ToAgent(ready=self._introduce().ready))
        if self._program.constants.disown_written():  # In work that the run does not include.
            session.start_again()
        keys, self._keys = self._keys, {}
        if differences := overridden(keys, seated.job):
            _log.warning(
                "accrual: the job's file or flags win over the script: it has %s",
                "; ".join(differences),
            )
        if keys and 0 < self._program.train.shards < seated.job.training.slots:
            _log.warning(
                "accrual: the stream has fewer shards than the job has slots, so some idle"
            )
        if seated.job.training.deterministic:
            stack.enter_context(deterministic())
        replica = Replica(self._program, session, seated, stack)
        self._tables = replica.tables
        return replica

    def _work(self, session: Session, replica: Replica, work: Work) -> Iterator[Any]:
        with session.watchdog.over(work.lease):
            task = self._task = replica.prepare(work)
            try:
                for minibatch in replica.serve(work, task):
                    self._minibatch = minibatch
                    yield minibatch.batch
                    if self._session is not session:
                        raise UsageError("this loop is over; take batches from one loop at a time")
                    self._minibatch = None
            finally:
                if self._task is task:
                    self._task = self._minibatch = None
        if work.lease.kind == Lease.TRAIN:
            weight = task.score.weight
            self._progress.show(work.lease, task.answer.trailer.loss / weight if weight else None)

    def _leave_tables(self, in_hand: bool) -> None:
        tables, self._tables = self._tables, None
        if tables is not None:
            tables.leave(in_hand)

    def _leave(self, failure: str = "") -> None:
        session, self._session, self._task, self._minibatch = self._session, None, None, None
        if session is not None:
            session.close(failure)

    def _stop_server(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()
