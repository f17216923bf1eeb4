"""An assignment's loss and the user's metrics, as weighted sums."""

import math
import numbers
from dataclasses import dataclass

from torch import Tensor

from accrual._messages import Trailer
from accrual.errors import UsageError

Number = Tensor | float
# A mean, or a mean and the number of its terms.
Mean = Number | tuple[Number, Number]

_MAX_METRICS = 64
_MAX_NAME_BYTES = 100


def scalar(name: str, value: object) -> Number:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().clone()
    if isinstance(value, numbers.Real):
        return float(value)
    found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    raise UsageError(f"{name} must be one number, not {found}; take its mean over the minibatch")


def read_weight(value: object) -> float:
    one = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    if not one or not 0 <= (weight := float(scalar("weight", value))) < math.inf:
        raise UsageError(
            f"the weight is {value!r:.60}; give one number from 0 up: that of the terms in the "
            "mean, or the sum of their weights"
        )
    return weight


@dataclass
class _Minibatch:
    examples: int
    weight: float = 0
    loss: float = 0


class Score:
    """Metrics are read only at the end, since that makes the host wait for the GPU."""

    def __init__(self) -> None:
        self._minibatches: list[_Minibatch] = []
        # With a weight of its own, or else its minibatch's, which may not be known yet.
        self.metrics: dict[str, list[tuple[Number, float | None, _Minibatch]]] = {}

    def begin_minibatch(self, examples: int) -> None:
        self._minibatches.append(_Minibatch(examples))

    @property
    def weight(self) -> float:
        return sum(minibatch.weight for minibatch in self._minibatches)

    @property
    def examples(self) -> int:
        return sum(minibatch.examples for minibatch in self._minibatches)

    def set_loss(self, loss: float, weight: float) -> None:
        minibatch = self._minibatches[-1]
        minibatch.loss, minibatch.weight = loss if weight else 0, weight

    def add_metric(self, name: str, value: object) -> None:
        full = name not in self.metrics and len(self.metrics) == _MAX_METRICS
        if full or not isinstance(name, str) or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
            raise UsageError(
                f"cannot log {name!r}; use at most {_MAX_METRICS} metrics, with names of 1 to "
                f"{_MAX_NAME_BYTES} bytes"
            )
        weight = None
        if isinstance(value, tuple) and len(value) == 2:
            weight = read_weight(value[1])
            value = value[0]
        entry = scalar(name, value), weight, self._minibatches[-1]
        self.metrics.setdefault(name, []).append(entry)

    def write(self, trailer: Trailer) -> None:
        trailer.loss = sum(m.loss * m.weight for m in self._minibatches)
        trailer.non_finite = not math.isfinite(trailer.loss)
        trailer.weights.append(self.weight)
        for name, entries in self.metrics.items():
            means = [(value, m.weight if own is None else own) for value, own, m in entries]
            metric = trailer.metrics[name]
            metric.sum = sum(float(value) * weight for value, weight in means if weight)
            metric.examples = sum(m.examples for _, _, m in entries)
            metric.weight = sum(weight for _, weight in means)
