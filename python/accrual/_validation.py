"""Calls the user's `validate` and `score`, and reads what they return."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from accrual._outputs import Outputs, decode
from accrual._score import Number, Score, read_weight, scalar
from accrual.errors import UsageError

Validate = Callable[[Any], Number | Mapping[str, Any]]
ScoreAll = Callable[[Any], Mapping[str, Number]]


class _EmptyMeansAsZero(TorchFunctionMode):
    """A mean of no terms is NaN: that of an empty tensor, or a loss that ignores every label."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if not (args and isinstance(args[0], Tensor) and isinstance(result, Tensor)):
            return result
        empty = args[0].numel() == 0
        if func in (functional.cross_entropy, functional.nll_loss):
            empty = bool((args[1] == (kwargs or {}).get("ignore_index", -100)).all())
        return result.nan_to_num(0, math.inf, -math.inf) if empty and result.dim() == 0 else result


def _call(validate: Validate, batch: Any) -> tuple[float, dict[str, Any]]:
    result = validate(batch)
    rest = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in rest:
        raise UsageError("let validate return the loss, or a dict with a 'loss'")
    return float(scalar("the loss", rest.pop("loss"))), rest


def validate_batch(
    validate: Validate, batch: Any, examples: int, score: Score, outputs: Outputs | None
) -> None:
    loss, rest = _call(validate, batch)
    weight = read_weight(rest.pop("weight", examples))
    if ("outputs" in rest) != (outputs is not None):
        raise UsageError(
            'let validate return "outputs" for every batch, and give accrual.join a `score` that '
            "makes a dict of numbers of them; or do neither"
        )
    if outputs is not None:
        outputs.add(rest.pop("outputs"), examples)
    score.begin_minibatch(examples)
    for name, value in rest.items():
        score.add_metric(name, value)
    if weight and math.isnan(loss):
        # There is no gradient to tell an empty mean from a broken model, but a second try does.
        with _EmptyMeansAsZero():
            loss = _call(validate, batch)[0]
        weight = 0 if loss == 0 else weight
    score.set_loss(loss, weight)


def score_outputs(function: ScoreAll | None, leases: Sequence[bytes], score: Score) -> None:
    if function is None:
        raise UsageError("another worker has a `score`; run the same program on every worker")
    outputs, taken = decode(leases)
    with torch.no_grad():
        result = function(outputs)
    if not isinstance(result, Mapping):
        raise UsageError(
            f"score returned a {type(result).__name__}; let it return a dict of numbers, such as "
            '{"auc": 0.8}'
        )
    score.begin_minibatch(1)
    score.set_loss(0, 1)
    for name, value in result.items():
        if name in taken | {"loss"}:
            raise UsageError(f"both validate and score return {name!r}; rename one of them")
        score.add_metric(name, scalar(name, value))
