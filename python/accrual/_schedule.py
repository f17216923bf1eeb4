"""Steps copies of a script's schedulers, and so tells each round's rates."""

import copy
import functools
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from accrual._messages import Lease, Rates
from accrual._messages import Optimizer as Settings
from accrual._optimizers import base_rate, mark_as_ours, plain
from accrual.errors import UsageError

# The steps by which two workers' schedulers are compared, beside their settings.
_COMPARED_STEPS = 1000

# For each group: its rate, and its momentum or first beta.
_Values = list[tuple[float, float | None]]


def _length(scheduler: Any) -> int | None:
    """The steps that it was made for, if it says so."""
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        last = _length(scheduler._schedulers[-1])
        return None if last is None else [0, *scheduler._milestones][-1] + last
    if isinstance(scheduler, lr_scheduler.LambdaLR):  # As transformers builds them.
        rule = scheduler.lr_lambdas[0]
        return (
            rule.keywords.get("num_training_steps") if isinstance(rule, functools.partial) else None
        )
    for kind, name in [
        (lr_scheduler.OneCycleLR, "total_steps"),
        (lr_scheduler.CosineAnnealingLR, "T_max"),
        (lr_scheduler.PolynomialLR, "total_iters"),
    ]:
        if isinstance(scheduler, kind):
            return int(getattr(scheduler, name))
    return None


def _simple(value: Any) -> Any:
    """The numbers and texts in it, which are the same in every process."""
    if isinstance(value, functools.partial):
        return _simple([value.args, value.keywords])
    if isinstance(value, lr_scheduler.LRScheduler):
        state = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        return [type(value).__name__, _simple(state), _simple(getattr(value, "_schedulers", []))]
    if isinstance(value, dict):
        return sorted([str(key), _simple(item)] for key, item in value.items())
    if isinstance(value, list | tuple):
        return [_simple(item) for item in value]
    if isinstance(value, float):
        return f"{value:.9g}"  # Hosts may round a cosine differently.
    return str(value) if isinstance(value, int | str) else ""


def _check_timm(scheduler: Any, by_epoch: bool) -> None:
    """Its schedulers ignore the steps of the other kind."""
    name = type(scheduler).__name__
    if name == "PlateauLRScheduler":
        raise UsageError(f"timm's {name} cannot be followed; use PyTorch's ReduceLROnPlateau")
    if getattr(scheduler, "t_in_epochs", by_epoch) != by_epoch:
        unit = "update" if by_epoch else "epoch"
        raise UsageError(f'the {name} counts {unit}s; give accrual.join scheduler_step="{unit}"')


def _fixed_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = [{k: plain(v) for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    return [g | {"lr": 0, "momentum": 0, "betas": g.get("betas", [0])[1:]} for g in groups]


class _Track:
    """The values of one optimizer's groups, step by step."""

    def __init__(self, optimizer: Optimizer, scheduler: Any) -> None:
        self._original = optimizer, scheduler
        self.name = type(scheduler).__name__
        self.plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        self.length = _length(scheduler)
        self._scores: list[float] = []
        self._restart()

    def at(self, step: int, by_epoch: bool) -> _Values:
        while self._scheduler is not None and len(self._values) <= step:
            if hasattr(self._scheduler, "step_update"):  # timm's are told where they are.
                advance = self._scheduler.step if by_epoch else self._scheduler.step_update
                self._advance(advance, len(self._values))
            else:
                self._advance(self._scheduler.step)
        return self._values[min(step, len(self._values) - 1)]

    def after(self, scores: Sequence[float]) -> _Values:
        if self._scores != scores[: len(self._scores)]:  # The job has returned to a checkpoint.
            self._restart()
        for score in scores[len(self._scores) :]:
            self._scores.append(score)
            self._advance(self._scheduler.step, score)
        return self._values[-1]

    def _restart(self) -> None:
        optimizer = self._original[0]
        shared = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        memo: dict[int, Any] = {id(thing): thing for thing in [*shared, optimizer.state]}
        self._optimizer, self._scheduler = copy.deepcopy(self._original, memo)
        mark_as_ours(self._optimizer)
        self._fixed = _fixed_settings(self._optimizer)
        self._scores, self._values = [], [self._read()]

    def _advance(self, step: Any, *arguments: float) -> None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That the optimizer has not stepped.
                step(*arguments)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self.name} cannot make step {len(self._values)} by itself ({error}); use a "
                "scheduler that is a function of the step, or ReduceLROnPlateau"
            ) from None
        if _fixed_settings(self._optimizer) != self._fixed:
            raise UsageError(
                f"{self.name} changes more than the rate and the momentum or first beta; drop that"
            )
        self._values.append(self._read())

    def _read(self) -> _Values:
        return [
            (float(group["lr"]), plain(group.get("betas", [group.get("momentum")])[0]))
            for group in self._optimizer.param_groups
        ]


class Schedule:
    """The values of a round follow from its lease alone, so every worker sends the same."""

    def __init__(self, optimizers: list[Any], schedulers: list[Any], step: str) -> None:
        if step not in ("update", "epoch"):
            raise UsageError(f'scheduler_step is {step!r}; give "update" or "epoch"')
        self.by_epoch = step == "epoch"
        by_optimizer: dict[int, Any] = {}
        for scheduler in schedulers:
            owner = getattr(scheduler, "optimizer", None)
            if not any(owner is optimizer for optimizer in optimizers):
                raise UsageError(
                    f"the {type(scheduler).__name__} is no scheduler of the `optimizer` that "
                    "accrual.join was given; give both"
                )
            if by_optimizer.setdefault(id(owner), scheduler) is not scheduler:
                raise UsageError(
                    "two schedulers have one optimizer; join them in a SequentialLR or a "
                    "ChainedScheduler"
                )
        self._schedulers = schedulers
        for scheduler in schedulers:
            _check_timm(scheduler, self.by_epoch)
        self._tracks = [_Track(each, by_optimizer.get(id(each))) for each in optimizers]
        self._bases = [
            base_rate(group, id(each) in by_optimizer)
            for each in optimizers
            for group in each.param_groups
        ]
        self._momenta = [momentum for track in self._tracks for _, momentum in track.at(0, False)]
        self.lengths = [track.length for track in self._tracks if track.length is not None]
        self.plateau_modes = {
            s.mode for s in schedulers if isinstance(s, lr_scheduler.ReduceLROnPlateau)
        }

    def fingerprint(self) -> Any:
        """Also raises for what cannot be translated."""
        values = []
        for track in self._tracks:
            steps = 1 if track.plateau else min(track.length or _COMPARED_STEPS, _COMPARED_STEPS)
            values.append([track.at(step, self.by_epoch) for step in range(steps)])
        return _simple([self.by_epoch, self._schedulers, values])

    def rates(self, lease: Lease, groups: Sequence[Settings]) -> list[Rates]:
        """`groups` are the job's, which its flags may have changed."""
        step, scores = lease.epoch if self.by_epoch else lease.step, list(lease.plateau_scores)
        values = [
            value
            for track in self._tracks
            for value in (track.after(scores) if track.plateau else track.at(step, self.by_epoch))
        ]
        rates = []
        for (lr, momentum), base, first, group in zip(
            values, self._bases, self._momenta, groups, strict=True
        ):
            if lr and not base:
                raise UsageError("a scheduler raises a rate that was given as 0; give one above 0")
            cycles = momentum != first
            if cycles and first != (group.betas[0] if group.betas else group.momentum):
                raise UsageError(
                    "the scheduler sets the momentum, so the job's flags cannot; drop one"
                )
            rates.append(
                Rates(lr_factor=lr / base if base else 0, momentum=momentum if cycles else None)
            )
        return rates
