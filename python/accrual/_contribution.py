"""Turns the gradients of an assignment's minibatches into its contribution."""

import contextlib

import torch
from torch import Tensor

from accrual._buckets import Announce, Buckets
from accrual._flat import Flat, Layout
from accrual._local_optimizer import LocalOptimizer
from accrual._messages import Answer, Assignment, Job, Training
from accrual._session import Buffer


class Contribution:
    """For each assignment: begin, add for each minibatch that counts, and finish."""

    def __init__(self, job: Job, layout: Layout, hooks: contextlib.ExitStack) -> None:
        self._job, self._layout = job, layout
        self._delta = job.training.push == Training.DELTA
        self._optimizer: LocalOptimizer | None = None
        self._on_device = None if layout.device.type == "cpu" else layout.on_device()
        # Without local steps, a contribution is one minibatch's gradient.
        self._buckets = None if job.HasField("local_optimizer") else Buckets(layout, hooks)
        self._used: set[int] = set()
        self._scale = 1.0
        self._version = 0

    @property
    def is_one_gradient(self) -> bool:
        return self._buckets is not None

    def begin(self, buffer: Buffer, announce: Announce | None) -> None:
        self._buffer, self._shared = buffer, self._layout.shared(buffer)
        self._stage = self._on_device or self._shared
        self._used, self._scale = set(), 1
        buffer.region.revert()
        if self._buckets:
            self._buckets.begin(self._stage, self._shared, announce)
        if not self._job.local_optimizer.keep_state:
            self._optimizer = None

    def steps_locally(self, last: bool) -> bool:
        return self._delta or not last

    @torch.no_grad()
    def add(self, assignment: Assignment, minibatch: int, last: bool, scale: float) -> None:
        """Takes the parameters' gradients, which are `scale` times too large."""
        trained = self._layout.tensors(self._layout.trained)
        pairs = zip(self._layout.trained, trained, strict=True)
        gradients = {index: tensor.grad for index, tensor in pairs if tensor.grad is not None}
        if self._buckets:
            self._scale = scale
            self._buckets.take(lambda: self._layout.shared(self._buffer, private=True))
        else:
            self._accumulate(gradients, scale)
        self._used.update(gradients)
        self._version = self._stage.values._version
        if self.steps_locally(last):
            self._optimizer = self._optimizer or LocalOptimizer(self._job.local_optimizer, trained)
            self._optimizer.step(assignment.lr_factors[minibatch])

    def end_minibatch(self) -> bool:
        """Returns whether what was added is untouched. A script may have kept a view of it."""
        if self._buckets:
            self._buckets.close()
            self._buckets.announce_copies()
        return not (self._buckets and self._used) or self._version == self._stage.values._version

    def is_zero(self) -> bool:
        return not any(self._stage.views[index].any() for index in self._used)

    def discard(self) -> None:
        """Forgets the one gradient that was added."""
        self._used = set()

    @torch.no_grad()
    def finish(
        self,
        start: Flat,
        written: set[int],
        leads: bool,
        shares: tuple[float, float],
        answer: Answer,
    ) -> None:
        """`start` has the weights that the pass began with, and the script wrote to `written`.

        The first of `shares` is for the tensors that train, and the second for the others.
        The buffers that cannot be averaged follow the slot that `leads`.
        """
        layout, stage, moved = self._layout, self._stage, self._used | written
        unused = [index for index in layout.trained if index not in moved]
        averaged = layout.averaged + [index for index in layout.frozen if index in moved]
        idle = [index for index in layout.frozen if index not in moved]
        idle += [] if self._buckets else unused
        if idle:
            torch._foreach_zero_([stage.views[index] for index in idle])
        if self._delta:
            layout.write_falls([index for index in layout.trained if index in moved], start, stage)
        layout.write_falls(averaged, start, stage)
        if averaged:
            torch._foreach_mul_([stage.views[index] for index in averaged], shares[1])
        layout.write_word_falls(start, stage, moves=leads)
        if self._job.local_optimizer.keep_state and not stage.values.isfinite().all():
            self._optimizer = None
        self._deliver(answer)
        answer.trailer.factor = shares[0] / self._scale
        answer.trailer.unused.extend(unused)
        answer.trailer.written.extend(averaged[len(layout.averaged) :])

    def _accumulate(self, gradients: dict[int, Tensor], scale: float) -> None:
        for index, gradient in gradients.items():
            view = self._stage.views[index]
            if scale != 1:
                gradient.div_(scale)
            if not self._delta and index in self._used:
                view.add_(gradient.to(view.device))
            elif not self._delta:
                view.copy_(gradient)

    def _deliver(self, answer: Answer) -> None:
        """Returns once all of it is in the shared buffer."""
        layout, stage, shared = self._layout, self._stage.values, self._shared.values
        if self._buckets is None:
            parts = [slice(None)]
        else:
            self._buckets.finish() if self._used else self._buckets.drop()
            answer.buckets_changed = self._buckets.changed
            # Buffers come first.
            first = min(layout.trained[:1] + layout.frozen[:1], default=len(layout.entries))
            parts = [slice(layout.offsets[first]), *(layout.range_of([i]) for i in layout.frozen)]
        if self._stage is not self._shared:
            for part in parts:
                shared[part].copy_(stage[part], non_blocking=stage.is_cuda)
            if stage.is_cuda:
                torch.cuda.current_stream(layout.device).synchronize()
