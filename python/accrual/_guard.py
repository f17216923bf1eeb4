"""Notices what a script does to its model that the next weights would undo."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from accrual._checksum import BANDED_BYTES, checksum
from accrual._flat import Flat, Layout, is_large_and_plain
from accrual._tensors import Entry, Tensors, changed
from accrual.errors import UsageError


def _renormalizes(entry: Entry) -> bool:
    return (
        isinstance(entry.owner, nn.Embedding | nn.EmbeddingBag)
        and entry.owner.max_norm is not None
        and entry.attribute == "weight"
    )


def _mark(tensor: Tensor) -> Tensor | None:
    """Spares a large tensor on the host the comparison with the servers' memory."""
    if not is_large_and_plain(tensor) or tensor.storage_offset() % 2:
        return None
    values = tensor.detach().view(-1)
    summed = tensor.nbytes // BANDED_BYTES * BANDED_BYTES // 4
    return torch.cat([checksum(values[:summed]), values[summed:].view(torch.int32)])


class Guard:
    """Compares values, since a write through `.data` leaves no other trace.

    Under `push: delta` the script sees every step, and what it writes is part of the delta.
    """

    def __init__(self, tensors: Tensors, layout: Layout, delta: bool) -> None:
        self._tensors, self._entries, self._delta = tensors, layout.entries, delta
        self._known: list[tuple[Entry, Tensor]] = []  # What each tensor held when last looked at.
        self._marks: dict[int, Tensor | None] = {}  # Of the same, where they are trained.
        self._frozen, self._trained = layout.frozen, layout.trained
        self._gradients: list[tuple[Entry, Tensor | None, int]] = []  # As job.step left them.
        self._was_training = False
        self.written: set[int] = set()  # The parameters that the script wrote to in this pass.
        for entry in tensors.entries:
            if entry.trained and _renormalizes(entry) and not delta:
                raise UsageError(
                    f"max_norm writes to {entry.spec.name}, which only the servers' optimizer may "
                    "change; drop it, and limit the rows that are looked up, as with "
                    "`rows / (rows.norm(dim=-1, keepdim=True) / max_norm).clamp(min=1)`"
                )

    def begin_pass(self, start: Flat) -> None:
        """The model holds `start`."""
        self._known, self.written = list(zip(self._entries, start.views, strict=True)), set()
        self._marks = {i: _mark(self._entries[i].tensor) for i in self._trained}

    def forget(self) -> None:
        """Lets go of the weights."""
        self._known, self._marks = [], {}

    @contextlib.contextmanager
    def minibatch(self, last: bool) -> Iterator[None]:
        """Around the loop's body. Leaves the parameters without gradients."""
        self._was_training = False
        with contextlib.ExitStack() as hooks:
            self._note_mode()
            if not self._was_training:  # The script may be in training mode only for a while.
                for entry, _ in self._known:
                    if entry.trained and entry.tensor.requires_grad:
                        hooks.enter_context(entry.tensor.register_hook(self._note_mode))
            yield
        self._tensors.check()
        self._check_gradients()
        if self._delta:
            if last:
                self.written.update(changed(self._known, self._frozen + self._trained))
            return
        if late := changed(self._known, self._frozen):
            raise UsageError(
                f"the script wrote to {self._name(late)} after job.step, when the model does not "
                "hold the updated weights yet; move that to the top of the loop, where it does"
            )
        if last:
            self._check_trained()

    def before_step(self, computed: bool, steps_locally: bool) -> None:
        self._note_mode()
        if computed and not self._was_training:
            raise UsageError(
                "the whole model is in eval mode, as from_pretrained returns it; call "
                "model.train() before the loop, and then eval() on any parts that are to stay so"
            )
        if self._delta:
            return
        written = changed(self._known, self._frozen)
        self.written.update(written)
        self._accept(written)
        if steps_locally:
            self._check_trained()

    def after_step(self, stepped_locally: bool) -> None:
        if stepped_locally and not self._delta:
            self._accept(self._trained)
        gradients = [(entry, entry.tensor.grad) for entry, _ in self._known if entry.trained]
        self._gradients = [(e, g, 0 if g is None else g._version) for e, g in gradients]

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        """Once the model is in eval mode, which may have derived something from the weights."""
        # Each lookup limits its rows again, so nothing is lost with them.
        watched = [i for i, entry in enumerate(self._entries) if not _renormalizes(entry)]
        self._accept(self._changed(watched))
        yield
        self._tensors.check()
        if written := self._changed(watched):
            raise UsageError(
                f"validate wrote to {self._name(written)}, and a validation cannot change the "
                "model; write only `if self.training`, or put the values back with copy_. Switch "
                "quantization's observers off for as long as validate runs"
            )

    def _changed(self, indices: list[int]) -> list[int]:
        def is_same(index: int) -> bool:
            before = self._marks.get(index)
            now = None if before is None else _mark(self._entries[index].tensor)
            return before is not None and now is not None and now.equal(before)

        return changed(self._known, [index for index in indices if not is_same(index)])

    def _note_mode(self, _: object = None) -> None:
        self._was_training |= any(module.training for module in self._tensors.model.modules())

    def _check_trained(self) -> None:
        if written := self._changed(self._trained):
            raise UsageError(
                f"the script wrote to {self._name(written)}, which only the servers' optimizer may "
                "change; remove any update of your own, clamp or mask a copy in the forward pass, "
                "or put the values back with copy_. If it is an average of other tensors, call "
                "requires_grad_(False) on it before accrual.join"
            )

    def _check_gradients(self) -> None:
        gradients, self._gradients = self._gradients, []
        for entry, before, version in gradients:
            now, entry.tensor.grad = entry.tensor.grad, None
            if now is not None and (now is not before or now._version != version) and now.any():
                raise UsageError(
                    f"the gradient of {entry.spec.name} changed after job.step had taken it; call "
                    "backward, and clip or edit gradients, before job.step"
                )

    def _accept(self, indices: list[int]) -> None:
        for index in indices:
            entry = self._known[index][0]
            self._marks.pop(index, None)
            self._known[index] = entry, entry.values.to(self._tensors.device, copy=True)

    def _name(self, indices: list[int]) -> str:
        more = f" and {len(indices) - 3} more" if indices[3:] else ""
        return ", ".join(self._known[index][0].spec.name for index in indices[:3]) + more
