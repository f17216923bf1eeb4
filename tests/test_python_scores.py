"""Scores of the whole validation set, against scikit-learn."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as click_loss
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import accrual
from accrual._outputs import Outputs, decode
from tests.cluster import kill
from tests.external import external_job, fit, regression
from tests.harness import summary


def clicks(rows):
    """So rare that most batches have none."""
    x = torch.randn(rows, 3, generator=torch.Generator().manual_seed(rows))
    return TensorDataset(x, (x[:, :1] + x[:, 1:2].roll(1) > 2).float())


def scores(outputs):
    logits, y = outputs
    return {"auc": roc_auc_score(y, logits), "f1": f1_score(y, logits > logits.median())}


@pytest.mark.parametrize(
    ("shards", "training"), [(1, {}), (2, {"compression": "int8"}), (1, {"consistency": "asp"})]
)
def test_the_score_sees_every_row_once_and_in_order(serving, tmp_path, shards, training):
    model, held_back, seen = nn.Linear(3, 1), clicks(1001), []

    def validate(batch):
        logits = model(batch[0])
        return {"loss": click_loss(logits, batch[1]), "outputs": (logits, batch[1]), "one": 1}

    def score(outputs):
        seen.append(outputs[1])
        return scores(outputs)

    servers = serving(external_job(tmp_path, training | {"epochs": 3}), shards)
    fit(model, clicks(100), click_loss, validation=held_back, validate=validate, score=score)

    x, y = held_back.tensors
    assert len(seen) == 3
    assert all(labels.equal(y) for labels in seen)
    expected = scores((model(x).detach(), y)) | {"one": 1}
    assert summary(servers.out)["validation_metrics"] == pytest.approx(expected)


def test_the_score_picks_the_best_version_and_ends_the_job(serving, tmp_path):
    model, values, versions = nn.Linear(3, 1), iter([3, 1, 2, 1.5, 4, *[9] * 99]), []

    def validate(batch):
        return {"loss": 1, "outputs": model.weight.expand(len(batch), 3)}

    def score(weights):
        versions.append(weights[:1])
        return {"errors": next(values)}

    best = {"metric": "errors", "mode": "min", "patience": 3}
    servers = serving(external_job(tmp_path, {"validate_every": 2}, best=best))
    fit(model, regression(400), validation=range(5), validate=validate, score=score)
    assert len(versions) == 5
    assert load_file(servers.out / "best.safetensors")["weight"].equal(versions[1])
    assert summary(servers.out)["updates"] < 50


def test_large_outputs_survive_a_server_that_is_lost_while_they_are_scored(serving, tmp_path):
    model, sums = nn.Linear(3, 1), []

    def validate(rows):
        return {"loss": 1, "outputs": rows[:, None].expand(-1, 200_000)}

    def score(outputs):
        sums.append(outputs.sum(1))
        if len(sums) == 1:
            kill(servers.leader)
            servers.serve(0)
        return {"last": outputs[-1, -1]}

    servers = serving(external_job(tmp_path, checkpoint={"every_rounds": 1}))
    with accrual.join(
        model, regression(), validation=range(9), validate=validate, score=score
    ) as j:
        for x, y in j.batches():
            (loss := mse_loss(model(x), y)).backward()
            j.step(loss)
    assert [each.tolist() for each in sums] == [[200_000 * row for row in range(9)]] * 2
    assert summary(servers.out)["validation_metrics"] == {"last": 8}


def test_outputs_keep_their_structure_and_are_never_padded():
    def batch(first, rows, width):
        numbers = torch.arange(first, first + rows)
        return {
            "pair": (numbers.bfloat16(), [numbers.numpy()[::-1], numbers > 2]),
            "tokens": numbers[:, None].expand(rows, width),
            7: [f"text {number}" for number in numbers.tolist()],
        }

    leases = []
    for batches in [[(0, 2, 1), (2, 2, 1), (4, 1, 3)], [(5, 1, 2)]]:
        outputs = Outputs()
        for first, rows, width in batches:
            outputs.add(batch(first, rows, width), rows)
        leases.append(outputs.encode([]))
    whole, _ = decode(leases)
    halves, (array, flags) = whole["pair"]
    torch.testing.assert_close(halves, torch.arange(6).bfloat16())
    assert (type(array), array.tolist()) == (np.ndarray, [1, 0, 3, 2, 4, 5])
    assert flags.tolist() == [False] * 3 + [True] * 3
    assert [row.tolist() for row in whole["tokens"]] == [[0], [1], [2], [3], [4] * 3, [5] * 2]
    assert whole[7] == [f"text {number}" for number in range(6)]


def test_mistakes_with_outputs_and_scores(serving, tmp_path):
    def usual(rows):
        return {"outputs": rows}

    def one(_):
        return {"a": 1}

    def loop(job):
        for x, _ in job.batches():
            model(x).sum().backward()
            job.step(0)

    model = nn.Linear(3, 1)
    with pytest.raises(accrual.UsageError, match="score needs validation"):
        accrual.join(model, regression(), score=one)
    serving(external_job(tmp_path))
    for extra, score, complaint in [
        (usual, None, "give accrual.join a `score`"),
        (lambda _: {}, one, 'return "outputs" for every batch'),
        (lambda rows: {"outputs": {"a": rows[0]}}, one, r"outputs\['a'\] has shape \[\] for a"),
        (lambda rows: {"outputs": [rows, object()]}, one, r"outputs\[1\] is a object"),
        (lambda rows: {"outputs": {len(rows): rows}}, one, "built differently"),
        (lambda rows: usual(rows) | {"a": 1}, one, "both validate and score return 'a'"),
        (usual, lambda _: 0.5, "dict of numbers"),
        (usual, lambda rows: {"b": rows}, "b must be one number"),
    ]:
        options = {"validate": lambda rows, extra=extra: {"loss": 1} | extra(rows), "score": score}
        # Caught inside the block, or the server would give up on the work.
        with (
            accrual.join(model, regression(), validation=range(6), **options) as job,
            pytest.raises(accrual.UsageError, match=complaint),
        ):
            loop(job)


@pytest.mark.parametrize(("codec", "shards"), [("bf16", 1), ("int8", 2)])
def test_validation_under_compression_scores_the_written_model(serving, tmp_path, codec, shards):
    def validate(batch):
        return mse_loss(model(batch[0]), batch[1])

    model, held_back = nn.Linear(3, 1), regression(50)
    servers = serving(external_job(tmp_path, {"epochs": 12, "compression": codec}), shards)
    fit(model, regression(), validation=held_back, validate=validate)
    written = validate(held_back.tensors).item()
    assert summary(servers.out)["validation_loss"] == pytest.approx(written, rel=1e-4)
    model = copy.deepcopy(model).bfloat16().float()
    assert validate(held_back.tensors).item() != pytest.approx(written, rel=1e-3)
