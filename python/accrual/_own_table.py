"""Gives an accrual.Embedding its rows, and collects their gradients."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from accrual._embedding import TableModule
from accrual._row_exchange import Gradient, RowExchange, uncompiled
from accrual.errors import UsageError


@dataclass
class _Use:
    """One lookup."""

    keys: Tensor
    gradient: Tensor | None = None


class _CopyRows(torch.autograd.Function):
    """Hangs the rows on the module's handle, and passes their gradient to `note`."""

    @staticmethod
    def forward(context: Any, handle: Tensor, rows: Tensor, note: Any) -> Tensor:
        context.note, context.nothing = note, torch.empty_like(handle)
        return rows.to(handle, copy=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        context.note(gradient.detach())
        return context.nothing, None, None


class OwnTable:
    """The rows' gradients count when the handle's does, so `zero_grad` drops them, and
    `torch.autograd.grad` adds nothing to them."""

    def __init__(
        self,
        name: str,
        index: int,
        module: TableModule,
        trains: bool,
        exchange: RowExchange,
        hooks: contextlib.ExitStack,
    ) -> None:
        self.name, self.index, self._module, self._exchange = name, index, module, exchange
        self._live_rows = uncompiled(self._look_up)
        self._uses: list[_Use] = []
        # Of a backward pass: those so far, and all once it has reached the handle.
        self._coming: list[tuple[_Use, Tensor]] = []
        self._come: list[tuple[_Use, Tensor]] = []
        self._mark: tuple[Tensor, int] | None = None  # The handle's gradient, as it was left.
        self._taken = self._late = False
        self._trains = trains
        if trains:
            # The script may have frozen it for a while, and such a tensor takes no hooks.
            now, module.handle.requires_grad = module.handle.requires_grad, True
            hooks.enter_context(module.handle.register_hook(self._on_gradient))
            hooks.enter_context(module.handle.register_post_accumulate_grad_hook(self._on_added))
            module.handle.requires_grad = now
        hooks.callback(self._release)

    def begin_minibatch(self) -> None:
        self._module.live_rows, self._module.handle.grad = self._live_rows, None
        self._uses, self._coming, self._come, self._mark = [], [], [], None
        self._taken = self._late = False

    def end_minibatch(self) -> None:
        self._release()
        if self._late:
            raise UsageError(
                f"the gradient of the table {self.name} changed after job.step had taken it; call "
                "backward before job.step"
            )

    def wanted(self, keys: Tensor) -> Tensor:
        padding = self._module.padding_idx
        return keys if padding is None else keys[keys != padding]

    def take(self) -> list[Gradient]:
        self._taken = True
        if self._module.handle.grad is not None and not self._trains:
            raise UsageError(
                f"the table {self.name} was frozen at accrual.join, and has a gradient now; to "
                "train it, start a new run with --resume-from"
            )
        self._follow_handle()
        return [(use.keys, use.gradient) for use in self._uses if use.gradient is not None]

    def _release(self) -> None:
        if self._module.live_rows is self._live_rows:
            self._module.live_rows = self._module.handle.grad = None
        self._uses = []

    def _look_up(self, keys: Tensor) -> Tensor:
        use = _Use(keys)
        with self._exchange.lock:
            self._uses.append(use)
            rows: Tensor = _CopyRows.apply(  # type: ignore[no-untyped-call]
                self._module.handle,
                self._exchange.rows(self.index, keys),
                lambda gradient: self._coming.append((use, gradient)),
            )
        return rows

    def _on_gradient(self, _: Tensor) -> None:
        self._come, self._coming = self._coming, []
        if self._module.live_rows is self._live_rows and not self._taken:
            self._follow_handle()

    def _on_added(self, handle: Tensor) -> None:
        for use, gradient in self._come:
            use.gradient = gradient if use.gradient is None else use.gradient + gradient
            self._late |= self._taken and bool(gradient.any())
        assert handle.grad is not None
        self._come, self._mark = [], (handle.grad, handle.grad._version)

    def _follow_handle(self) -> None:
        now = self._module.handle.grad
        if now is None:
            for use in self._uses:
                use.gradient = None
        elif self._mark is None or now is not self._mark[0] or now._version != self._mark[1]:
            raise UsageError(
                f"the script clips, sets or edits the gradient of {self.name}.handle, which does "
                "not reach the table's rows; give accrual.join clip_norm=, leave that parameter "
                "out, or drop gradients with zero_grad(set_to_none=True)"
            )
