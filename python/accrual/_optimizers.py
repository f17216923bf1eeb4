"""Translates a script's optimizers into the servers' parameter groups."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import Tensor, optim

from accrual.errors import UsageError

# For each class: the job's `type`, and the settings that carry over under their own names.
_RULES: dict[type, tuple[str, list[str]]] = {
    optim.SGD: ("sgd", ["momentum", "dampening", "nesterov"]),
    optim.Adam: ("adam", ["betas", "eps", "amsgrad"]),
    optim.AdamW: ("adamw", ["betas", "eps", "amsgrad"]),
    # It has only tables, whose nearest rule to Adam it is.
    optim.SparseAdam: ("adam", ["betas", "eps"]),
    optim.Adagrad: ("adagrad", ["lr_decay", "eps"]),
    optim.RMSprop: ("rmsprop", ["alpha", "eps", "momentum", "centered"]),
}


def mark_as_ours(optimizer: optim.Optimizer) -> None:
    optimizer.defaults["accrual"] = True


def is_ours(optimizer: object) -> bool:
    """Whether the package has made it, and not the script."""
    return "accrual" in getattr(optimizer, "defaults", ())


def listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def plain(value: Any) -> Any:
    """Without tensors or NumPy's numbers."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.item() if hasattr(value, "item") else value


def base_rate(group: dict[str, Any], scheduled: bool) -> float:
    """What a schedule is a factor on. A scheduler has already changed `lr` itself."""
    return float((scheduled and (group.get("max_lr") or group.get("initial_lr"))) or group["lr"])


def _translate(
    optimizer: optim.Optimizer, group: dict[str, Any], scheduled: bool
) -> dict[str, Any]:
    kind, names = _RULES[type(optimizer)]
    for name in ("maximize", "differentiable"):
        if group.get(name):
            raise UsageError(
                f"the servers' {type(optimizer).__name__} has no {name}=True; remove it"
            )
    settings = {name: plain(group.get(name, 0)) for name in ["weight_decay", *names]}
    if kind == "adagrad":  # PyTorch ignores a group's own.
        settings["initial_accumulator_value"] = optimizer.defaults["initial_accumulator_value"]
    kind = "adamw" if group.get("decoupled_weight_decay") else kind
    return {"type": kind, "lr": base_rate(group, scheduled), **settings}


def _has_stepped(optimizer: optim.Optimizer) -> bool:
    return any(state and state.get("step", 1) for state in optimizer.state.values())


class Groups:
    """The parameter groups of all optimizers, in order."""

    def __init__(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self.settings: list[dict[str, Any]] = []
        self.parameters: list[Tensor] = []
        self.by_parameter: dict[int, int] = {}  # From its id.
        self.sparse: list[int] = []  # Those of a SparseAdam.
        for optimizer in optimizers:
            name = type(optimizer).__name__
            if type(optimizer) not in _RULES:
                raise UsageError(
                    f"the servers cannot run {type(optimizer).__module__}.{name}; use "
                    "torch.optim's SGD, Adam, AdamW, SparseAdam, Adagrad or RMSprop, or the job's "
                    "`optimizer`"
                )
            if _has_stepped(optimizer):
                raise UsageError(
                    f"the {name} has state already, which the servers would not get; give a new "
                    "one. A job resumes from its own checkpoints"
                )
            scheduled = any(getattr(each, "optimizer", None) is optimizer for each in schedulers)
            if not scheduled and "initial_lr" in optimizer.param_groups[0]:
                logging.getLogger("accrual").warning(
                    "accrual: the %s has had a scheduler, but accrual.join was given none for it, "
                    "so its rate stays as it is now",
                    name,
                )
            for group in optimizer.param_groups:
                if type(optimizer) is optim.SparseAdam:
                    self.sparse.append(len(self.settings))
                self._add(group["params"], _translate(optimizer, group, scheduled))

    def _add(self, parameters: list[Tensor], settings: dict[str, Any]) -> None:
        number = len(self.settings)
        self.settings.append(settings)
        self.parameters += parameters
        for parameter in parameters:
            if self.by_parameter.setdefault(id(parameter), number) != number:
                raise UsageError(
                    f"a parameter of shape {list(parameter.shape)} is in two optimizers; leave it "
                    "in one"
                )
