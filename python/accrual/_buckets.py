"""Moves gradients into the shared buffer while the backward pass goes on."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from accrual._checksum import checksum
from accrual._flat import Flat, Layout, copy_all

# A GPU needs larger ones to make up for the calls.
_ELEMENTS = {"cpu": 1 << 18, "cuda": 1 << 22}
# A server takes chunks with only so many gaps between them.
_MAX_BUCKETS = 1024

Announce = Callable[[int, int], None]


@dataclass
class _Bucket:
    indices: list[int]
    range: slice
    missing: int = 0  # Gradients that the backward pass has yet to finish.
    mark: Tensor | None = None  # Of what has left, as a guess.
    copied: "torch.cuda.Event | None" = None


def _cut(layout: Layout, least: int) -> list[_Bucket]:
    runs: list[list[int]] = []
    for index in layout.trained:
        run = runs[-1] if runs else []
        if run[-1:] == [index - 1] and layout.offsets[index] - layout.offsets[run[0]] < least:
            run.append(index)
        else:
            runs.append([index])
    return [_Bucket(run, layout.range_of(run)) for run in runs]


class Buckets:
    """For an assignment of one minibatch: begin, then take or drop at the step, then finish.

    On a CPU a gradient becomes a view of the shared buffer. On a GPU it is copied to a buffer on
    the device, and from there on a stream of its own. A bucket that leaves before the step is a
    guess, since the script can still change it.
    """

    def __init__(self, layout: Layout, hooks: contextlib.ExitStack) -> None:
        self._layout = layout
        device = layout.device
        least = max(_ELEMENTS.get(device.type, 1 << 62), layout.offsets[-1] // _MAX_BUCKETS)
        self._buckets = _cut(layout, least)
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._open = False
        self._guesses = True  # Until the script has shown that it edits its gradients.
        self._announce: Announce | None = None
        self._differences: list[tuple[_Bucket, Tensor]] = []
        self.changed = False  # Whether a bucket differs from what was announced.
        tensors = layout.tensors(layout.trained)
        if 1 < len(self._buckets) <= 2 * _MAX_BUCKETS and all(t.device == device for t in tensors):
            for bucket in self._buckets:
                for tensor in layout.tensors(bucket.indices):
                    if tensor.requires_grad:
                        hook = functools.partial(self._on_gradient, bucket)
                        hooks.enter_context(tensor.register_post_accumulate_grad_hook(hook))

    def begin(self, stage: Flat, shared: Flat, announce: Announce | None) -> None:
        """`stage` is on the model's device, and may be `shared`."""
        self._stage, self._shared, self._announce = stage, shared, announce
        self._open, self.changed, self._differences = True, False, []
        for bucket in self._buckets:
            bucket.missing, bucket.mark, bucket.copied = len(bucket.indices), None, None

    def close(self) -> None:
        """Later backward passes are none of the assignment's."""
        self._open = False

    def take(self, private: Callable[[], Flat]) -> None:
        """Does not wait for a GPU. `private` is as Layout.shared gives it."""
        self.close()
        late = [bucket for bucket in self._buckets if bucket.mark is None]
        self._gather(self._layout.trained)
        self._differences = [
            (bucket, (checksum(self._stage.values[bucket.range]) != bucket.mark).any())
            for bucket in self._buckets
            if bucket.mark is not None
        ]
        self._copy_out(late)
        # The script may still read its gradients, or zero them.
        for index, tensor in zip(
            self._layout.trained, self._layout.tensors(self._layout.trained), strict=True
        ):
            if tensor.grad is self._stage.views[index]:
                tensor.grad = private().views[index]

    def announce_copies(self) -> None:
        """Each once it is on the host, while the GPU may still be in the backward pass."""
        for bucket, _ in reversed(self._differences):
            if self._announce and bucket.copied:
                bucket.copied.synchronize()
                self._announce(bucket.range.start, bucket.range.stop)

    def finish(self) -> None:
        """Returns once the shared buffer has the gradients that were taken."""
        if self._differences:
            differ = torch.stack([flag for _, flag in self._differences]).tolist()
            again = [bucket for (bucket, _), d in zip(self._differences, differ, strict=True) if d]
            self._copy_out(again)
            self.changed = bool(again)
            self._guesses &= not again
        if self._side:
            self._side.synchronize()

    def drop(self) -> None:
        """In place of `finish`: the shared buffer gets zeros."""
        self.close()
        if self._side:
            self._side.synchronize()
        for bucket in self._buckets:
            self._shared.values[bucket.range].zero_()
        self.changed = True

    def _on_gradient(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.missing -= 1
        if not self._open or bucket.missing or (self._side and not self._guesses):
            return
        self._gather(bucket.indices)
        if self._side is None:
            self._adopt(bucket.indices)
        if self._guesses and (self._side or self._announce):
            bucket.mark = checksum(self._stage.values[bucket.range])
            self._copy_out([bucket])
            if self._announce and self._side is None:
                self._announce(bucket.range.start, bucket.range.stop)

    @torch.no_grad()
    def _gather(self, indices: list[int]) -> None:
        views, gradients, unused = [], [], []
        for index, tensor in zip(indices, self._layout.tensors(indices), strict=True):
            view, gradient = self._stage.views[index], tensor.grad
            if gradient is None:
                unused.append(view)
            elif gradient is not view:
                views.append(view)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
        copy_all(views, gradients)
        if unused:
            torch._foreach_zero_(unused)

    def _adopt(self, indices: list[int]) -> None:
        """Frees the gradients' own memory."""
        for index, tensor in zip(indices, self._layout.tensors(indices), strict=True):
            view, gradient = self._stage.views[index], tensor.grad
            if gradient is None or gradient.requires_grad or gradient.is_sparse:
                continue
            if gradient.dtype == view.dtype and tensor.is_contiguous():
                tensor.grad = view

    def _copy_out(self, buckets: list[_Bucket]) -> None:
        if self._stage is self._shared:
            return
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream(self._layout.device))
        with torch.cuda.stream(self._side) if self._side else contextlib.nullcontext():
            for bucket in buckets:
                values = self._stage.values[bucket.range]
                self._shared.values[bucket.range].copy_(values, non_blocking=bool(self._side))
                bucket.copied = self._side.record_event() if self._side else None
