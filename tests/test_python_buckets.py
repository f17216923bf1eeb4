"""Gradients that leave during the backward pass, whatever the script then does to them."""

import sys

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import mse_loss

import accrual
from tests.external import assert_same_state, batches_of, loader_of, regression
from tests.harness import ROOT, summary

ROWS = regression(16, 520)


def wide():
    """Each of its three large layers fills a bucket."""
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (nn.Linear(520, 520), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(520, 1))


def twice(model, backward):
    backward()
    backward()


def again(model, backward):
    backward()
    model.zero_grad()
    backward()


def after_backward(edit):
    return lambda model, backward: (backward(), edit(model))


EDITS = {
    "none": after_backward(lambda model: None),
    "clip": after_backward(lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)),
    "negate": after_backward(lambda model: model[2].weight.grad.data.neg_()),
    "replace": after_backward(lambda model: setattr(model[4].weight, "grad", model[4].weight / 9)),
    "drop": after_backward(lambda model: setattr(model[4].weight, "grad", None)),
    "twice": twice,
    "again": again,
}


def turn(model, batch, edit):
    edit(model, lambda: mse_loss(model(batch[0]), batch[1]).backward())


@pytest.mark.parametrize(("transport", "shards"), [("auto", 1), ("grpc", 1), ("grpc", 3)])
@pytest.mark.parametrize("name", EDITS)
def test_the_step_takes_the_gradients_as_they_are_then(serving, name, transport, shards):
    model, expected = wide(), wide()
    plain = optim.SGD(expected.parameters(), 0.001, 0.5)
    for update, batch in enumerate(batches_of(ROWS, 4, epochs=2)):
        plain.zero_grad()
        if update != 1:
            turn(expected, batch, EDITS[name if update in (3, 5) else "none"])
        plain.step()

    servers = serving(None, shards, "--transport", transport)
    own = optim.SGD(model.parameters(), 0.001, 0.5)
    with accrual.join(model, loader_of(ROWS), optimizer=own, epochs=2, slots=1) as job:
        for batch in job.batches():
            turn(model, batch, EDITS[name if job.update in (3, 5) else "none"])
            before = model[0].weight.grad.clone()
            job.skip() if job.update == 1 else job.step(0)
            assert model[0].weight.grad.equal(before)
            if job.update != 1:
                model.zero_grad(set_to_none=False)
    assert_same_state(model, expected, atol=0)
    assert (summary(servers.out)["pushes_shared"] > 0) == (transport == "auto")


def test_the_servers_apply_a_factor_that_comes_after_the_buckets(serving):
    model, expected = wide(), wide()
    plain = optim.SGD(expected.parameters(), 0.001)
    for x, y in batches_of(ROWS, 4):
        plain.zero_grad()
        mse_loss(expected(x), y).backward()
        plain.step()
    serving(None, 2, "--transport", "grpc")
    own = optim.SGD(model.parameters(), 0.001)
    with accrual.join(model, loader_of(ROWS), optimizer=own, slots=1) as job:
        for x, y in job.batches():
            (1024 * (loss := mse_loss(model(x), y))).backward()
            job.step(loss, scale=1024)
    assert_same_state(model, expected, atol=0)


def test_a_view_that_the_script_has_kept_cannot_change_a_gradient(tmp_path):
    model = wide()

    def loop(job):
        for x, y in job.batches():
            mse_loss(model(x), y).backward()
            kept = model[0].weight.grad
            job.step(0)
            kept.zero_()

    own = optim.SGD(model.parameters(), 0.001)
    with (
        pytest.raises(accrual.UsageError, match=r"changed after job\.step"),
        accrual.join(model, loader_of(ROWS), optimizer=own, out=tmp_path) as job,
    ):
        loop(job)


def test_the_gpu_checks_script_passes_on_a_cpu(start):
    start(ROOT / "tests/client_check.py", program=sys.executable).finish()
