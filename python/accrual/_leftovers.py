"""Notices parts of a plain PyTorch loop that would have no effect on the job."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from accrual._optimizers import is_ours
from accrual._teachers import Teachers
from accrual._tensors import Tensors
from accrual.errors import UsageError


def _alive(*kinds: type) -> list[Any]:
    """Unlike isinstance, this runs no code of proxy objects."""
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kinds)]


def _settings(thing: Optimizer | LRScheduler) -> object:
    if isinstance(thing, LRScheduler):
        return getattr(thing, "last_epoch", None)
    return [
        {key: value for key, value in group.items() if isinstance(value, int | float)}
        for group in thing.param_groups
    ]


def _has_scaled(scaler: GradScaler) -> bool:
    return getattr(scaler, "_scale", None) is not None


def _gradient_mark(tensor: Tensor) -> tuple[Tensor, int] | None:
    return None if tensor.grad is None else (tensor.grad, tensor.grad._version)


def _depends_on(loss: Tensor, leaf: Tensor) -> bool:
    pending, seen = [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
    return False


def _describe(tensor: Tensor) -> str:
    for module in _alive(nn.Module):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is tensor:
                return f"{type(module).__name__}.{name}"
    return f"a tensor of shape {list(tensor.shape)}"


def _optimized(optimizers: list[Any]) -> set[int]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", []))
    return {id(tensor) for group in groups for tensor in group["params"]}


def _owners(parameters: list[Tensor]) -> list[nn.Module]:
    """Of those that neither an optimizer of the script's own nor another job has changed."""
    things = _alive(nn.Module, Optimizer, Tensors)
    joined = (getattr(thing, "entries", []) for thing in things if isinstance(thing, Tensors))
    wanted = {id(tensor) for tensor in parameters if tensor.grad is None}
    wanted -= {id(entry.tensor) for entries in joined for entry in entries}
    wanted -= _optimized([thing for thing in things if isinstance(thing, Optimizer)])
    return [t for t in things if wanted & {*map(id, vars(t).get("_parameters", {}).values())}]


class Leftovers:
    """Nothing leads from a model to its optimizer, so the process's objects are searched once."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._schedules: list[tuple[Optimizer | LRScheduler, object]] = []
        self._outside: list[tuple[weakref.ref[Tensor], tuple[Tensor, int] | None]] = []
        self._unused_scalers: list[GradScaler] = []
        self.teachers = Teachers([], _owners)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._search()
        with self.teachers.hooks, register_optimizer_step_pre_hook(self._refuse_step):
            yield

    def _search(self) -> None:
        own = self._tensors.ids()
        things = _alive(Tensor, Optimizer, LRScheduler, GradScaler)
        others = [thing for thing in things if isinstance(thing, Optimizer | LRScheduler)]
        self._unused_scalers = [
            thing for thing in things if isinstance(thing, GradScaler) and not _has_scaled(thing)
        ]
        outside = [thing for thing in things if isinstance(thing, Tensor) and id(thing) not in own]
        self._schedules = [
            (thing, _settings(thing))
            for thing in others
            if self._trains_the_model(getattr(thing, "optimizer", thing))
        ]
        optimized = _optimized(others)
        # Any other tensor with a gradient is an input that the script differentiates by.
        self._outside = [
            (weakref.ref(tensor), _gradient_mark(tensor))
            for tensor in outside
            if tensor.requires_grad
            and tensor.is_leaf
            and (isinstance(tensor, nn.Parameter) or id(tensor) in optimized or tensor.numel() == 1)
        ]
        self.teachers = Teachers(outside, _owners)

    def check_schedules(self) -> None:
        if any(_settings(thing) != before for thing, before in self._schedules):
            raise UsageError(
                "scheduler.step(), or a change to optimizer.param_groups, cannot reach the "
                "servers' optimizer; remove it, and give accrual.join the `scheduler`, or the job "
                "a `schedule`"
            )

    def check_scalers(self) -> None:
        """For a step that has no scale."""
        if any(map(_has_scaled, self._unused_scalers)):
            raise UsageError("a GradScaler scales the loss; give it to accrual.join as scaler=")

    def check_gradients(self, loss: object) -> None:
        for index, (reference, before) in enumerate(self._outside):
            if (tensor := reference()) is None:
                continue
            now = _gradient_mark(tensor)
            self._outside[index] = reference, now
            if now is None or (before and now[0] is before[0] and now[1] == before[1]):
                continue
            # A model that learns from another loss is not checked.
            traced = isinstance(loss, Tensor) and loss.grad_fn is not None
            if not traced or _depends_on(loss, tensor):  # type: ignore[arg-type]
                raise UsageError(
                    f"{_describe(tensor)} gets a gradient, but is no parameter of the model, and "
                    "so would not train; make it one, as by joining an nn.ModuleList of both, or "
                    "call requires_grad_(False) on it"
                )

    def _trains_the_model(self, optimizer: object) -> bool:
        return not is_ours(optimizer) and bool(self._tensors.ids() & _optimized([optimizer]))

    def _refuse_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._trains_the_model(optimizer):
            raise UsageError(
                f"job.step(loss) stands in place of optimizer.step(); remove that call, and give "
                f"your {type(optimizer).__name__} to accrual.join, or its settings to the job, as "
                "`optimizer`"
            )
