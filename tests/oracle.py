"""A job, carried out by PyTorch in one process."""

import copy
import math
from collections import OrderedDict
from unittest import mock

import torch
from torch import nn

torch.set_num_threads(1)

LAYERS = {
    "conv2d": nn.LazyConv2d,
    "linear": nn.LazyLinear,
    "max_pool2d": nn.MaxPool2d,
    "avg_pool2d": nn.AvgPool2d,
    "relu": nn.ReLU,
    "dropout": nn.Dropout,
    "flatten": nn.Flatten,
}
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}
LOSSES = {
    "cross_entropy": lambda outputs, labels: nn.functional.cross_entropy(outputs, labels.long()),
    "mse": nn.functional.mse_loss,
    "bce_with_logits": nn.functional.binary_cross_entropy_with_logits,
}


def build_model(job):
    modules = OrderedDict()
    for index, layer in enumerate(job["model"]["layers"]):
        ((kind, arguments),) = ({layer: {}} if isinstance(layer, str) else layer).items()
        arguments = dict(arguments)
        name = arguments.pop("name", str(index))
        modules[name] = LAYERS[kind](**arguments)
    model = nn.Sequential(modules)
    model(torch.zeros(1, *job["model"]["input"]))
    return model


class Float32Muon(torch.optim.Muon):
    """PyTorch's Muon, without its rounding to bfloat16."""

    def step(self):
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            super().step()


class Optimizer:
    def __init__(self, model, settings):
        settings = dict(settings)
        self.parameters = list(model.parameters())
        self.clip_norm = settings.pop("clip_norm", None)
        groups = [{"params": self.parameters}]
        if not settings.pop("decay_biases_and_norms", True):
            groups = [
                {"params": [p for p in self.parameters if p.ndim > 1]},
                {"params": [p for p in self.parameters if p.ndim == 1], "weight_decay": 0},
            ]
        kind = settings.pop("type")
        if kind == "muon":
            others = {"lr": settings.pop("adamw_lr"), "weight_decay": settings["weight_decay"]}
            self.optimizers = [
                Float32Muon([p for p in self.parameters if p.ndim == 2], **settings),
                torch.optim.AdamW([p for p in self.parameters if p.ndim != 2], **others),
            ]
        else:
            self.optimizers = [OPTIMIZERS[kind](groups, **settings)]

    def step(self, gradients, factor):
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
            optimizer.step()


def lr_factor(job, start, end):
    """For a step from `start` to `end`, in epochs."""
    schedule = job.get("schedule", {})
    warmup = schedule.get("warmup_epochs", 0)
    factor = min(1, end / warmup) if warmup else 1
    if schedule.get("type") == "step":
        factor *= schedule["gamma"] ** (start // schedule["step_epochs"])
    if schedule.get("type") == "cosine" and start > warmup:
        progress = (start - warmup) / (job["training"]["epochs"] - warmup)
        factor *= (1 + math.cos(math.pi * progress)) / 2
    return factor


def local_pass(job, model, features, labels, start, end):
    """Returns the contribution of a pass that spans the epochs from `start` to `end`."""
    training = job["training"]
    local = copy.deepcopy(model)
    optimizer = Optimizer(local, job.get("local_optimizer", job["optimizer"]))
    total = [torch.zeros_like(p) for p in model.parameters()]
    for rows in torch.arange(len(labels)).split(training["batch_size"]):
        loss = LOSSES[job["loss"]](local(features[rows]), labels[rows])
        gradients = torch.autograd.grad(loss, list(local.parameters()))
        total = [t + g for t, g in zip(total, gradients, strict=True)]
        span = [start + (end - start) * int(row) / len(labels) for row in (rows[0], rows[-1] + 1)]
        optimizer.step(gradients, lr_factor(job, *span))
    if training.get("push") != "delta":
        return total
    pairs = zip(model.parameters(), local.parameters(), strict=True)
    return [(before - after).detach() for before, after in pairs]


def train(job, model, features, labels):
    """BSP on an unshuffled, contiguous or round-robin partition. Returns the number of updates."""
    training, count = job["training"], len(labels)
    slots = torch.arange(count).tensor_split(training["slots"])
    if job["data"]["partition"] == "disjoint_round_robin":
        slots = [torch.arange(slot, count, len(slots)) for slot in range(len(slots))]
    every = training.get("push_every", 1)
    pass_rows = count if every == "epoch" else every * training["batch_size"]
    optimizer = Optimizer(model, job["optimizer"])
    consumed = updates = 0
    for _ in range(training["epochs"]):
        for first in range(0, len(slots[0]), pass_rows):
            passes = [rows[first : first + pass_rows] for rows in slots if len(rows) > first]
            examples = sum(map(len, passes))
            span = consumed / count, (consumed + examples) / count
            steps = []
            for rows in passes:
                share = len(rows) / examples if training.get("reduction", "mean") == "mean" else 1
                contribution = local_pass(job, model, features[rows], labels[rows], *span)
                steps.append((len(rows), [share * tensor for tensor in contribution]))
            if training.get("accrue", True):
                parts = zip(*(step for _, step in steps), strict=True)
                steps = [(examples, [sum(tensors) for tensors in parts])]
            for size, gradients in steps:
                factor = lr_factor(job, consumed / count, (consumed + size) / count)
                optimizer.step(gradients, 1 if training.get("push") == "delta" else factor)
                consumed += size
                updates += 1
    return updates


@torch.no_grad()
def predict(model, images):
    model.eval()
    return torch.cat([model(batch / 255) for batch in torch.from_numpy(images).split(500)])
