"""Weighted means and each tensor's optimizer state, against one PyTorch process."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset

import accrual
from tests.external import (
    AS_ONE_PROCESS,
    assert_same_state,
    batches_of,
    external_job,
    fit,
    regression,
)
from tests.harness import model_bytes, summary

IGNORED = -100


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(12, 6), nn.Linear(6, 12))


def padded(rows, ignored=()):
    """Rows of 1 to 20 labels, and those in `ignored` of none."""
    generator = torch.Generator().manual_seed(rows)
    x, y = torch.randint(12, (2, rows, 20), generator=generator)
    y[torch.arange(20) >= torch.randint(1, 21, (rows, 1), generator=generator)] = IGNORED
    y[list(ignored)] = IGNORED
    return TensorDataset(x, y)


def token_loss(logits, y):
    return cross_entropy(logits.flatten(0, 1), y.flatten())


def token_means(model, x, y):
    logits, counted = model(x), y != IGNORED
    accuracy = (logits.argmax(-1) == y)[counted].float().mean()
    return {"loss": token_loss(logits, y), "accuracy": accuracy, "weight": counted.sum()}


def fit_tokens(model, dataset, **options):
    with accrual.join(model, dataset, **options) as job:
        for x, y in job.batches():
            means = token_means(model, x, y)
            job.log(right=means["accuracy"], first=(x[:, 0].float().mean(), len(x)))
            if means["weight"]:
                means["loss"].backward()
            job.step(means["loss"], weight=means["weight"])


@pytest.mark.parametrize(("slots", "shards"), [(1, 1), (3, 2), (12, 1)])
def test_a_padded_token_loss_equals_one_process(serving, tmp_path, slots, shards):
    # The second round has no label at all, and the last is short.
    dataset, held_back = padded(41, [2, 5, *range(12, 24)]), padded(150, range(24, 48))
    model, expected = tagger(), tagger()
    settings = {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-3}
    training = {"slots": slots, "batch_size": 12 // slots}
    optimizer = {"type": "adamw", "clip_norm": 0.3, **settings}
    job = external_job(tmp_path, training, data=AS_ONE_PROCESS, optimizer=optimizer)
    servers = serving(job, shards)
    fit_tokens(model, dataset, validation=held_back, validate=lambda b: token_means(model, *b))

    optimizer, seen = torch.optim.AdamW(expected.parameters(), **settings), []
    for x, y in batches_of(dataset, 12):
        if (means := token_means(expected, x, y))["weight"]:
            optimizer.zero_grad()
            means["loss"].backward()
            nn.utils.clip_grad_norm_(expected.parameters(), 0.3)
            optimizer.step()
            seen.append([means[key].item() for key in ("loss", "accuracy", "weight")])
    assert_same_state(model, expected)

    result, final = summary(servers.out), token_means(expected, *held_back.tensors)
    losses, accuracies, weights = torch.tensor(seen).T
    assert result["train_loss"] == pytest.approx((losses @ weights / weights.sum()).item())
    assert result["train_metrics"] == pytest.approx(
        {
            "right": (accuracies @ weights / weights.sum()).item(),
            "first": dataset.tensors[0][:, 0].float().mean().item(),
        }
    )
    assert result["validation_loss"] == pytest.approx(final["loss"].item(), rel=1e-5)
    assert result["validation_accuracy"] == pytest.approx(final["accuracy"].item())


def test_class_weights_equal_one_process_and_leave_buffers_their_shares(serving, tmp_path):
    class Watching(nn.Linear):
        def forward(self, x):
            self.centre.lerp_(x.mean(0), 0.5)
            return super().forward(x)

    model, weights = Watching(3, 2), torch.tensor([1, 20.5])
    model.register_buffer("centre", torch.zeros(3))
    expected, x = copy.deepcopy(model), regression(64).tensors[0]
    dataset = TensorDataset(x, (x[:, 0] > 1).long())
    serving(external_job(tmp_path, {"slots": 8, "batch_size": 2}, data=AS_ONE_PROCESS))
    with accrual.join(model, dataset) as job:
        for x, y in job.batches():
            loss = cross_entropy(model(x), y, weights)
            loss.backward()
            job.step(loss, weight=weights[y].sum())

    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for x, y in batches_of(dataset, 16):
        optimizer.zero_grad()
        cross_entropy(expected(x), y, weights).backward()
        optimizer.step()
    assert_same_state(model, expected)


def test_weights_that_equal_the_rows_change_no_byte(cluster, tmp_path):
    for name, weigh in [("plain", lambda _: None), ("weighted", len)]:
        servers = cluster(external_job(tmp_path, {"slots": 3}), 1)
        servers.serve(0, out=tmp_path / name)
        model = tagger()
        with accrual.join(model, padded(29), server=servers.addresses[0]) as job:
            for x, y in job.batches():
                loss = token_loss(model(x), y)
                loss.backward()
                job.step(loss, weight=weigh(x))
    assert model_bytes(tmp_path / "plain") == model_bytes(tmp_path / "weighted")


@pytest.mark.parametrize(
    ("training", "keys"),
    [
        ({}, {}),
        ({"consistency": "asp", "staleness_correction": False}, {}),
        ({"reduction": "sum"}, {}),
        ({"push_every": 2, "push": "delta"}, {"optimizer": {"lr": 1}}),
    ],
    ids=str,
)
def test_a_batch_with_no_label_adds_nothing(serving, tmp_path, training, keys):
    dataset, held_back = padded(12, [2, 3, 6, 7, 8]), padded(7, [2, 3])
    model, expected = tagger(), tagger()
    decaying = {"type": "sgd", "lr": 0.1, "weight_decay": 0.5}
    keys = keys | {"local_optimizer" if keys else "optimizer": decaying}
    training = training | {"slots": 1, "batch_size": 2}
    servers = serving(external_job(tmp_path, training, data=AS_ONE_PROCESS, **keys))
    fit(
        model,
        dataset,
        token_loss,
        validation=held_back,
        validate=lambda batch: token_loss(model(batch[0]), batch[1]).item(),
    )

    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1, weight_decay=0.5)
    for x, y in batches_of(dataset, 2):
        optimizer.zero_grad()
        if not (loss := token_loss(expected(x), y)).isnan():
            loss.backward()
            optimizer.step()
    assert_same_state(model, expected)
    first, _, third, last = (token_loss(expected(x), y).item() for x, y in batches_of(held_back, 2))
    result = summary(servers.out)
    assert result["validation_loss"] == pytest.approx((2 * first + 2 * third + last) / 5)
    assert math.isfinite(result["train_loss"])


def test_under_sum_a_minibatchs_own_mean_is_the_unit(serving, tmp_path):
    dataset, model, expected = padded(8), tagger(), tagger()
    serving(external_job(tmp_path, {"reduction": "sum"}, data=AS_ONE_PROCESS))
    fit_tokens(model, dataset)
    x, y = dataset.tensors
    sum(token_loss(expected(x[slot::2]), y[slot::2]) for slot in (0, 1)).backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()
    assert_same_state(model, expected)


def test_a_nan_with_another_cause_is_not_hidden(serving, tmp_path):
    def validate(batch):
        return token_loss(model(batch[0]) * math.nan, batch[1])

    model = tagger()
    serving(external_job(tmp_path))
    with pytest.raises(accrual.JobFailedError, match="diverged after round 1"):
        fit(model, padded(8), token_loss, validation=padded(8, range(4)), validate=validate)


def test_a_nan_loss_that_has_a_gradient_is_a_divergence(serving, tmp_path):
    serving(external_job(tmp_path))
    with pytest.raises(accrual.JobFailedError, match="diverged"):
        fit(tagger(), padded(8), lambda *pair: token_loss(*pair) + math.nan)


def test_a_weight_is_one_number_from_zero_up(serving, tmp_path):
    serving(external_job(tmp_path))
    with accrual.join(tagger(), padded(8)) as job:
        loop = job.batches()
        next(loop)
        for weight in [-1, math.nan, math.inf, torch.ones(2), torch.tensor(-1), "3"]:
            with pytest.raises(accrual.UsageError, match="one number from 0 up"):
                job.step(0, weight=weight)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        needed = x[:, :1] > 1.5
        return self.usual(x) + self.rare(x) * needed if needed.any() else self.usual(x)


@pytest.mark.parametrize(
    ("kind", "settings", "shards"),
    [
        (torch.optim.Adam, {}, 1),
        (torch.optim.AdamW, {"weight_decay": 0.1}, 3),
        (torch.optim.Adagrad, {"lr_decay": 0.5}, 1),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}, 2),
        (torch.optim.RMSprop, {"momentum": 0.5}, 1),
    ],
)
def test_a_rarely_used_head_counts_its_own_steps(serving, tmp_path, kind, settings, shards):
    model, dataset = Heads(), regression(80)
    dataset.tensors[0][:16, 0] = 0
    expected, settings = copy.deepcopy(model), settings | {"lr": 0.02}
    optimizer = settings | {"type": kind.__name__.lower()}
    serving(external_job(tmp_path, {"epochs": 2}, data=AS_ONE_PROCESS, optimizer=optimizer), shards)
    fit(model, dataset)

    optimizer, uses = kind(expected.parameters(), **settings), 0
    for x, y in batches_of(dataset, 8, epochs=2):
        optimizer.zero_grad()
        mse_loss(expected(x), y).backward()
        uses += expected.rare.weight.grad is not None
        optimizer.step()
    assert 4 <= uses <= 12
    assert_same_state(model, expected)
