"""A job, carried out by PyTorch in one process."""

import copy
import math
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
    "layer_norm": nn.LayerNorm,
    "global_avg_pool2d": lambda: nn.AdaptiveAvgPool2d(1),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "relu6": nn.ReLU6,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "softmax": lambda dim=1: nn.Softmax(dim),
    "add": lambda: lambda *inputs: sum(inputs),
    "multiply": lambda: lambda *inputs: math.prod(inputs),
    "concat": lambda dim=1: lambda *inputs: torch.cat(inputs, dim),
    "reshape": lambda shape: lambda x: x.reshape(x.shape[0], *shape),
}
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}
LOSSES = {
    "cross_entropy": lambda outputs, labels, **options: nn.functional.cross_entropy(
        outputs, labels.long(), **options
    ),
    "mse": nn.functional.mse_loss,
    "bce_with_logits": nn.functional.binary_cross_entropy_with_logits,
}


class Model(nn.Module):
    """A job's layers, under its names."""

    def __init__(self, settings):
        super().__init__()
        self.steps = []
        self.frozen = settings.get("frozen", [])
        for index, layer in enumerate(settings["layers"]):
            ((kind, arguments),) = ({layer: {}} if isinstance(layer, str) else layer).items()
            arguments = dict(arguments)
            name, inputs = arguments.pop("name", str(index)), arguments.pop("inputs", [None])
            if kind == "batch_norm":
                shape = self.eval()(torch.zeros(1, *settings["input"])).shape
                step = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(
                    shape[1], **arguments
                )
            else:
                step = LAYERS[kind](**arguments)
            if isinstance(step, nn.Module):
                self._modules[name] = step  # add_module refuses a name with dots.
            self.steps.append((name, step, [inputs] if isinstance(inputs, str) else inputs))
        self.eval()(torch.zeros(1, *settings["input"]))
        for name in self.frozen:
            self.get_submodule(name).requires_grad_(False)
        self.train()

    def train(self, mode=True):
        for name, module in self.named_children():
            module.train(mode and name not in self.frozen)
        self.training = mode
        return self

    def forward(self, x):
        values = {"input": x, None: x}
        for name, step, inputs in self.steps:
            values[name] = values[None] = step(*(values[source] for source in inputs))
        return values[None]


def build_model(job):
    return Model(job["model"])


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def statistics(model):
    return [buffer for name, buffer in model.named_buffers() if "running" in name]


def loss_of(job, outputs, labels):
    options = {"label_smoothing": job["label_smoothing"]} if "label_smoothing" in job else {}
    if "class_weights" in job:
        options["weight"] = torch.tensor(job["class_weights"], dtype=torch.float32)
    return LOSSES[job["loss"]](outputs, labels, **options)


class Float32Muon(torch.optim.Muon):
    """PyTorch's Muon, without its rounding to bfloat16."""

    def step(self):
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            super().step()


class Optimizer:
    def __init__(self, model, settings):
        settings = dict(settings)
        self.parameters = trained(model)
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


def as_sent(tensor, codec):
    if codec == "bf16":
        return tensor.bfloat16().float()
    if codec == "int8":
        blocks = nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % 64)).view(-1, 64)
        scales = blocks.abs().amax(1).clamp(min=1e-30) / 127
        zeros = torch.zeros(len(scales), dtype=torch.int32)
        blocks = torch.fake_quantize_per_channel_affine(blocks, scales, zeros, 0, -127, 127)
        return blocks.flatten()[: tensor.numel()].view_as(tensor)
    return tensor


class Worker:
    def __init__(self, job, model):
        self.job, self.model = job, copy.deepcopy(model)
        self.settings = dict(job.get("local_optimizer", job["optimizer"]))
        self.keep_state = self.settings.pop("keep_state", False)
        self.optimizer = None

    def pull(self, model):
        """Returns the weights that it then has."""
        codec = "bf16" if "compression" in self.job["training"] else None
        self.model.load_state_dict({k: as_sent(v, codec) for k, v in model.state_dict().items()})
        if not (self.keep_state and self.optimizer):
            self.optimizer = Optimizer(self.model, self.settings)
        return [parameter.detach().clone() for parameter in trained(self.model)]


def local_pass(job, worker, model, features, labels, start, end):
    """Returns the contribution of a pass that spans the epochs from `start` to `end`."""
    training = job["training"]
    pulled = worker.pull(model)
    local, optimizer = worker.model, worker.optimizer
    total = [torch.zeros_like(p) for p in trained(model)]
    for rows in torch.arange(len(labels)).split(training["batch_size"]):
        loss = loss_of(job, local(features[rows]), labels[rows])
        gradients = torch.autograd.grad(loss, trained(local))
        total = [t + g for t, g in zip(total, gradients, strict=True)]
        span = [start + (end - start) * int(row) / len(labels) for row in (rows[0], rows[-1] + 1)]
        optimizer.step(gradients, lr_factor(job, *span))
    if training.get("push") != "delta":
        return total
    pairs = zip(pulled, trained(local), strict=True)
    return [(before - after).detach() for before, after in pairs]


def weight_share(job, labels, rows, passes):
    """These rows' part of the round's class weights, if the round is one weighted mean."""
    modes = {"reduction": "mean", "accrue": True, "push_every": 1, "push": "gradients"}
    if "class_weights" not in job or any(job["training"].get(k, v) != v for k, v in modes.items()):
        return None
    weights = torch.tensor(job["class_weights"], dtype=torch.float64)[labels.long()]
    return float(weights[rows].sum() / weights[torch.cat(passes)].sum())


def train(job, model, features, labels):
    """BSP on an unshuffled, contiguous or round-robin partition. Returns the number of updates."""
    training, count = job["training"], len(labels)
    slots = torch.arange(count).tensor_split(training["slots"])
    if job["data"]["partition"] == "disjoint_round_robin":
        slots = [torch.arange(slot, count, len(slots)) for slot in range(len(slots))]
    every = training.get("push_every", 1)
    pass_rows = count if every == "epoch" else every * training["batch_size"]
    optimizer = Optimizer(model, job["optimizer"])
    worker = Worker(job, model)
    codec = training.get("compression")
    consumed = updates = 0
    for _ in range(training["epochs"]):
        for first in range(0, len(slots[0]), pass_rows):
            passes = [rows[first : first + pass_rows] for rows in slots if len(rows) > first]
            examples = sum(map(len, passes))
            span = consumed / count, (consumed + examples) / count
            steps = []
            averages = [torch.zeros_like(buffer) for buffer in statistics(model)]
            for rows in passes:
                share = len(rows) / examples if training.get("reduction", "mean") == "mean" else 1
                contribution = local_pass(job, worker, model, features[rows], labels[rows], *span)
                weight = weight_share(job, labels, rows, passes) or share
                steps.append((len(rows), [as_sent(weight * t, codec) for t in contribution]))
                for average, buffer in zip(averages, statistics(worker.model), strict=True):
                    average += buffer * (1 / len(passes) if share == 1 else share)
            for average, buffer in zip(averages, statistics(model), strict=True):
                buffer.copy_(average)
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
