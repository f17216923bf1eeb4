"""A step of the GPU check: the Python client beside plain PyTorch, on the best device there is.

It needs only the package, and covers what the client does differently on a GPU.
"""

import os
import sys
import tempfile

import torch
from torch import nn

import accrual

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 2080 if DEVICE == "cuda" else 520  # A layer fills a bucket.
CASES = ["plain", "clipped", "edited once", "weighted", "float16", "teacher", "over gRPC"]


def build():
    torch.manual_seed(0)
    frozen = nn.Linear(32, WIDTH).requires_grad_(False)
    first = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
    wide = [layer for _ in range(3) for layer in (nn.Tanh(), nn.Linear(WIDTH, WIDTH))]
    model = nn.Sequential(first, nn.Flatten(), frozen, nn.BatchNorm1d(WIDTH), *wide).to(DEVICE)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    x = torch.randn(64, 2, 4, 4)
    loader = torch.utils.data.DataLoader(x, 8, pin_memory=DEVICE == "cuda")
    return model, loader, torch.optim.SGD(trained, 0.1, 0.5)


def backward(case, model, x, update, scaler):
    """Returns the loss and its weight."""
    if case == "teacher" and update >= 3:
        model[2].weight.data.mul_(0.9)
    with torch.autocast(DEVICE, torch.float16, enabled=case == "float16"):
        loss = (model(x).float() - 1).square().mean()
    scaler.scale(loss).backward()
    if case == "clipped":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    if case in ("edited once", "over gRPC") and update == 5:
        model[-1].weight.grad.data.neg_()
    return loss, (x > -9).sum() * (update != 2) if case == "weighted" else None


def scaler_for(case):
    return torch.amp.GradScaler(DEVICE, init_scale=2.0**30, enabled=case == "float16")


def plainly(case):
    (model, loader, optimizer), scaler = build(), scaler_for(case)
    for update, x in enumerate([*loader] * 3):
        optimizer.zero_grad()
        _, weight = backward(case, model, x.to(DEVICE), update, scaler)
        if weight is None or weight > 0:
            scaler.step(optimizer)
        scaler.update()
    return model.state_dict()


def through_accrual(case):
    (model, loader, optimizer), scaler = build(), scaler_for(case)
    os.environ["ACCRUAL_TRANSPORT"] = "grpc" if case == "over gRPC" else "auto"
    options = {"optimizer": optimizer, "scaler": scaler, "epochs": 3}
    options |= {"validation": loader, "validate": lambda x: model(x).square().mean()}
    with (
        tempfile.TemporaryDirectory() as out,
        accrual.join(model, loader, out=out, **options) as job,
    ):
        for x in job.batches():
            loss, weight = backward(case, model, x, job.update, scaler)
            job.step(loss, weight=weight)
    return model.state_dict()


def share_of_distance(case):
    initial, expected = build()[0].state_dict(), plainly(case)
    found = through_accrual(case)

    def distance(other):
        return sum((other[name] - expected[name]).double().square().sum() for name in expected)

    assert found["3.num_batches_tracked"] == 24
    return (distance(found) / distance(initial)).sqrt().item()


if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    shares = {case: share_of_distance(case) for case in CASES}
    for case, share in shares.items():
        print(f"result: {case}: {share:.1e} of the distance from PyTorch's, on {DEVICE}")
    sys.exit(0 if all(share < 1e-3 for share in shares.values()) else 1)
