"""The job's local_optimizer, as PyTorch's own."""

from typing import Any

import torch
from torch import Tensor, optim

from accrual._messages import Optimizer
from accrual._optimizers import mark_as_ours
from accrual.errors import UsageError


def _groups(settings: Optimizer, parameters: list[Tensor]) -> list[dict[str, Any]]:
    # Biases and the scales of norms are the parameters with one dimension.
    spared = 0 if not settings.decay_biases_and_norms else settings.weight_decay
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": spared},
    ]
    return [group for group in groups if group["params"]]


def _build(settings: Optimizer, parameters: list[Tensor]) -> list[optim.Optimizer]:
    s, groups = settings, _groups(settings, parameters)
    if s.type == Optimizer.SGD:
        return [optim.SGD(groups, s.lr, s.momentum, s.dampening, nesterov=s.nesterov)]
    if s.type == Optimizer.ADAGRAD:
        start = s.initial_accumulator_value
        return [optim.Adagrad(groups, s.lr, s.lr_decay, initial_accumulator_value=start, eps=s.eps)]
    if s.type == Optimizer.RMSPROP:
        return [
            optim.RMSprop(groups, s.lr, s.alpha, s.eps, momentum=s.momentum, centered=s.centered)
        ]
    betas = (s.betas[0], s.betas[1])
    fused = all(p.device.type in ("cpu", "cuda") for p in parameters)
    if s.type != Optimizer.MUON:
        adam = optim.Adam if s.type == Optimizer.ADAM else optim.AdamW
        return [adam(groups, s.lr, betas, s.eps, fused=fused)]

    if not hasattr(optim, "Muon"):
        raise UsageError("a local muon needs PyTorch 2.9; upgrade, or set local_optimizer.type")
    optimizers: list[optim.Optimizer] = []
    if matrices := [p for p in parameters if p.dim() == 2]:
        a, b, c = s.ns_coefficients
        rule = Optimizer.AdjustLr.Name(s.adjust_lr_fn).lower()
        arguments = (s.lr, s.weight_decay, s.momentum, s.nesterov, (a, b, c), s.eps, s.ns_steps)
        optimizers.append(optim.Muon(matrices, *arguments, adjust_lr_fn=rule))
    if others := _groups(s, [p for p in parameters if p.dim() != 2]):
        optimizers.append(optim.AdamW(others, s.adamw_lr, betas, fused=fused))
    return optimizers


class LocalOptimizer:
    def __init__(self, settings: Optimizer, parameters: list[Tensor]) -> None:
        if any(parameter.dtype != torch.float32 for parameter in parameters):
            raise UsageError(
                "local steps would be lost in the rounding of 16-bit parameters; keep those that "
                "train in float32 and use torch.autocast, or set `push_every: 1`"
            )
        self._settings, self._parameters = settings, parameters
        self._optimizers = _build(settings, parameters)
        for optimizer in self._optimizers:
            mark_as_ours(optimizer)

    def step(self, lr_factor: float) -> None:
        if self._settings.HasField("clip_norm"):
            torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * lr_factor
            optimizer.step()
        torch.clear_autocast_cache()
