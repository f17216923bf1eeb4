"""Computes assignments on the user's model."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from accrual._constants import Constants
from accrual._contribution import Contribution
from accrual._data import Loaded, Source, seed_everything, to_device
from accrual._flat import Flat, Layout
from accrual._guard import Guard
from accrual._leftovers import Leftovers
from accrual._messages import Answer, Bucket, Job, Lease, Seated, ToAgent, Training, Work
from accrual._outputs import Outputs
from accrual._schedule import Schedule
from accrual._score import Number, Score, read_weight, scalar
from accrual._session import Session
from accrual._table_specs import TableSpec
from accrual._tables import Keys, Tables
from accrual._tensors import Tensors
from accrual._validation import ScoreAll, Validate, score_outputs, validate_batch
from accrual.errors import UsageError


@dataclass(frozen=True)
class Program:
    """The user's model, data and callbacks."""

    model: nn.Module
    tensors: Tensors
    constants: Constants
    leftovers: Leftovers
    train: Source
    validation: Source | None
    validate: Validate | None
    score: ScoreAll | None
    schedule: Schedule | None
    scaler: Any
    tables: list[TableSpec]
    keys: Keys | None


@dataclass
class Task:
    """The work in hand, and what the script has said about it so far."""

    lease: Lease
    lr: float
    began: float  # When the lease came.
    answer: Answer = field(default_factory=Answer)
    score: Score = field(default_factory=Score)


@dataclass
class Minibatch:
    """One turn of the user's loop, which must call `step` before it takes the next."""

    batch: Any
    accumulate: Callable[[Number, Number | None, float | None], None] | None

    def step(self, loss: Number, weight: Number | None, scale: float | None) -> None:
        """No scale drops the gradients."""
        if self.accumulate is None:
            raise UsageError("job.step came twice for one batch; add the losses, and call it once")
        self.accumulate(loss, weight, scale)
        self.accumulate = None


def _shares(job: Job, lease: Lease, weight: float) -> tuple[float, float]:
    """The factors on the gradient, and on the buffers' changes."""
    assignment = lease.assignments[0]
    rows = len(assignment.rows) or job.training.batch_size
    # A stream's slots that have ended do not count in the buffers' average.
    buffers = 1 / assignment.reading_slots if assignment.reading_slots else assignment.share
    return assignment.share * (weight / rows if assignment.weighted else 1), buffers


class Replica:
    """Serves one session."""

    def __init__(
        self, program: Program, session: Session, seated: Seated, hooks: contextlib.ExitStack
    ) -> None:
        self._program, self._session, self._job = program, session, seated.job
        self._tensors = program.tensors
        self._layout = Layout(self._tensors, seated.graph)
        self._contribution = Contribution(self._job, self._layout, hooks)
        self.tables = Tables(program.tables, program.keys, session, seated.graph, hooks)
        self._guard = Guard(self._tensors, self._layout, self._job.training.push == Training.DELTA)
        self._on_device = None if self._layout.device.type == "cpu" else self._layout.on_device()
        self._version = -1  # Of those.
        self._start: Flat | None = None  # The weights that the pass began with.
        self._unread: tuple[Number, Number] | None = None  # A loss and its weight.

    def prepare(self, work: Work) -> Task:
        lease = work.lease
        task = Task(lease, lease.lr, time.perf_counter() - work.start)
        if self._program.schedule and self._job.script.scheduled and lease.kind == Lease.TRAIN:
            task.answer.trailer.rates.extend(
                self._program.schedule.rates(lease, self._job.script.groups)
            )
            task.lr *= task.answer.trailer.rates[0].lr_factor
        if (scaler := self._program.scaler) and lease.loss_scale:
            scaler.load_state_dict(scaler.state_dict() | {"scale": lease.loss_scale})
        return task

    def serve(self, work: Work, task: Task) -> Iterator[Minibatch]:
        lease, answer = task.lease, task.answer
        if lease.kind == Lease.VALIDATE:
            self._validate(task)
        elif lease.kind == Lease.SCORE:
            seed_everything(0, self._tensors.device)
            score_outputs(self._program.score, lease.outputs, task.score)
        else:
            yield from self._train(work, task)
        self._program.leftovers.check_schedules()
        self._program.leftovers.teachers.after_lease()
        task.score.write(answer.trailer)
        answer.written_constants.extend(self._program.constants.written())
        self._start = None
        self._guard.forget()
        self._session.answer(answer)

    def _train(self, work: Work, task: Task) -> Iterator[Minibatch]:
        lease, source, score = task.lease, self._program.train, task.score
        assignment = lease.assignments[0]
        announce = self._announce if work.wants_buckets else None
        self._contribution.begin(self._session.buffer(work.gradient), announce)
        for index, loaded in enumerate(self._pass(source, task)):
            score.begin_minibatch(loaded.examples)
            self._program.leftovers.teachers.begin_minibatch()
            if assignment.lr_factors:
                task.lr = self._job.local_optimizer.lr * assignment.lr_factors[index]
            minibatch = Minibatch(loaded.batch, functools.partial(self._step, task, index, loaded))
            with self._guard.minibatch(loaded.last):
                with self.tables.minibatch(loaded.batch):
                    yield minibatch
                if minibatch.accumulate is not None:
                    raise UsageError("call job.step(loss), or else job.skip(), for each batch")
                if not self._contribution.end_minibatch():
                    raise UsageError(
                        "a gradient changed after job.step had taken it; clip, edit or zero "
                        "gradients before job.step"
                    )
            self._read_loss(score)
        assert self._start is not None
        shares = _shares(self._job, lease, score.weight)
        leads = assignment.slot == assignment.first_reading_slot
        self._contribution.finish(self._start, self._guard.written, leads, shares, task.answer)
        self.tables.finish(task.answer)
        if source.cursor is not None:
            task.answer.trailer.cursors.append(source.cursor)
            task.answer.trailer.rows = score.examples

    def _announce(self, begin: int, end: int) -> None:
        self._session.reply(ToAgent(bucket=Bucket(begin=begin, end=end)))

    def _step(
        self,
        task: Task,
        index: int,
        loaded: Loaded,
        loss: Number,
        weight: Number | None,
        scale: float | None,
    ) -> None:
        if self._session.task_is_over:
            return
        value = scalar("the loss", loss)
        self._tensors.check()
        gradients = self._tensors.gradients() + self.tables.take()
        weight = loaded.examples if weight is None else weight
        # To read a number now would make the host wait for the GPU.
        later = self._contribution.is_one_gradient and scale is not None and bool(gradients)
        if not (later and isinstance(weight, Tensor) and not weight.is_cpu and weight.numel() == 1):
            weight = read_weight(weight)
        counts = scale is not None and (isinstance(weight, Tensor) or weight > 0)
        if counts:
            self._program.leftovers.check_gradients(loss)
            self._program.leftovers.teachers.before_step()
            if not gradients:
                raise UsageError(
                    "no parameter has a gradient; call loss.backward() before job.step(loss)"
                )
            if not later and math.isnan(value) and not any(each.any() for each in gradients):
                counts, weight = False, 0  # A mean of no terms, as when every label is ignored.
        steps_locally = counts and self._contribution.steps_locally(loaded.last)
        self._guard.before_step(counts, steps_locally)
        self._unread = value, scalar("weight", weight)
        if counts and scale is not None:
            self._contribution.add(task.lease.assignments[0], index, loaded.last, scale)
        else:
            self.tables.discard()
        self._guard.after_step(steps_locally)

    def _read_loss(self, score: Score) -> None:
        assert self._unread is not None
        loss, weight = float(self._unread[0]), read_weight(self._unread[1])
        one = self._contribution.is_one_gradient
        empty = one and math.isnan(loss) and self._contribution.is_zero() and self.tables.is_zero()
        if empty or (one and weight == 0):
            self._contribution.discard()
            self.tables.discard()
            weight = 0
        score.set_loss(loss, weight)

    def _validate(self, task: Task) -> None:
        program = self._program
        # Or the server would have refused this worker.
        assert program.validate is not None
        assert program.validation is not None
        modes = [(module, module.training) for module in program.model.modules()]
        outputs = None if program.score is None else Outputs()
        self._load(task.lease)  # First, since eval() may derive something from the weights.
        try:
            with self.tables.open():
                program.model.eval()
            with torch.no_grad(), self._guard.validation():
                for loaded in self._pass(program.validation, task):
                    with self.tables.minibatch(loaded.batch):
                        validate_batch(
                            program.validate, loaded.batch, loaded.examples, task.score, outputs
                        )
        finally:
            for module, training in modes:  # Parents come first.
                if module.training != training:
                    module.train(training)
        if outputs is not None:
            task.answer.outputs = outputs.encode(list(task.score.metrics))

    def _pass(self, source: Source, task: Task) -> Iterator[Loaded]:
        """Seeds, loads and times the assignment's minibatches."""
        lease, device = task.lease, self._tensors.device
        began = since = time.perf_counter()
        timing = task.answer.trailer.timings.add(start=began - task.began)
        assignment = lease.assignments[0]
        # A validation has no seed of its own.
        seed_everything(
            assignment.seed if lease.kind == Lease.TRAIN else assignment.rows[0], device
        )
        for loaded in source.minibatches(self._job, lease):
            batch = to_device(loaded.batch, device)
            timing.data += time.perf_counter() - since
            if self._start is None:  # The weights were on their way meanwhile.
                since = time.perf_counter()
                self._load(lease)
                timing.pull = time.perf_counter() - since
            self._session.check()
            yield Loaded(batch, loaded.examples, loaded.last)
            since = time.perf_counter()
        if self._start is None:  # A slot whose stream has ended.
            self._load(lease)
        timing.pull += self.tables.seconds
        timing.compute = max(0, time.perf_counter() - began - timing.data - timing.pull)

    def _load(self, lease: Lease) -> None:
        shared = self._session.weights()
        start = self._layout.shared(shared)
        if self._on_device is not None:
            if lease.version != self._version:
                self._on_device.values.copy_(start.values, non_blocking=True)
            start, self._version = self._on_device, lease.version
        self._tensors.check()
        self._layout.load(start, shared if self._on_device is None else None)
        self._tensors.clear_gradients()
        self._guard.begin_pass(start)
        self.tables.begin_pass()
        self._start = start
