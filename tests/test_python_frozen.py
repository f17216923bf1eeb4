"""Frozen tensors stay with the workers, and are stored once."""

import shutil
import sys

import pytest
import safetensors.torch
import torch
import torchao.quantization
from torch import nn, optim
from torch.nn.functional import mse_loss

import accrual
from tests import harness
from tests.external import assert_same_state, batches_of, fit, loader_of, regression
from tests.harness import ROOT, summary

ROWS = regression(24, 300)


class Adapted(nn.Module):
    """A large frozen base in several types, with a small part that trains."""

    def __init__(self, seed=1):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Linear(300, 300).requires_grad_(False)
        self.rounded = nn.Parameter(torch.randn(300, 301).bfloat16() / 20, requires_grad=False)
        self.packed = nn.Parameter(torch.randint(-9, 9, (301, 301), dtype=torch.int8), False)
        self.register_buffer("table", torch.randint(0, 2, (301, 301)).bool())
        self.head = nn.Linear(301, 1)

    def forward(self, x):
        hidden = self.base(x).tanh() @ self.rounded.float()
        return self.head(hidden @ (self.packed * self.table).float() / 100)


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def train_plainly(model, epochs, before_batch=lambda: None):
    optimizer = optim.SGD(trainable(model), 0.01, 0.5)
    for x, y in batches_of(ROWS, 8, epochs):
        before_batch()
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()


def train(model, epochs, **options):
    optimizer = optim.SGD(trainable(model), 0.01, 0.5)
    fit(model, loader_of(ROWS), optimizer=optimizer, epochs=epochs, slots=2, **options)


def assert_stored(path, model):
    torch.testing.assert_close(
        safetensors.torch.load_file(path), model.state_dict(), rtol=0, atol=0
    )


def test_only_what_trains_travels_and_is_checkpointed(tmp_path):
    model, expected = Adapted(), Adapted()
    train_plainly(expected, 2)
    validation = {"validation": ROWS, "validate": lambda batch: -job_steps.pop()}
    job_steps = [1.0] * 6 + [0.0] * 6
    train(model, 2, out=tmp_path, **validation)
    assert_same_state(model, expected)
    result = summary(tmp_path)
    assert result["bytes_pushed"] == 6 * 4 * (320 + 64)
    assert result["bytes_pulled"] == 7 * 4 * (320 + 64)
    for name in "model", "best":
        assert_stored(tmp_path / f"{name}.safetensors", model)
    trained = safetensors.torch.load_file(tmp_path / "trained.safetensors")
    assert trained.keys() == {"head.weight", "head.bias"}
    assert max(file.stat().st_size for file in tmp_path.glob("checkpoints/*.ckpt")) < 6000
    frozen = sum(t.nbytes for name, t in model.state_dict().items() if name not in trained)
    assert (tmp_path / "checkpoints/constants.bin").stat().st_size == frozen

    harness.accrual("export", tmp_path, tmp_path / "copy.safetensors", "--checkpoint", 6)
    assert (tmp_path / "copy.safetensors").read_bytes() == harness.model_bytes(tmp_path)


def test_a_worker_with_other_frozen_values_gets_the_runs(tmp_path):
    expected = Adapted()
    train(expected, 2, out=tmp_path / "whole")
    train(Adapted(), 1, out=tmp_path / "parts")
    other, late = Adapted(seed=2), Adapted(seed=3)
    train(other, 2, out=tmp_path / "parts")
    train(late, 2, out=tmp_path / "parts")
    assert_same_state(other, expected, atol=0)
    assert_same_state(late, expected, atol=0)


def test_a_later_job_may_train_other_tensors(tmp_path):
    def second(model):
        model.head.requires_grad_(False)
        model.base.requires_grad_(True)
        return model

    expected = Adapted()
    train_plainly(expected, 1)
    train_plainly(second(expected), 2)
    train(Adapted(), 1, out=tmp_path / "first")
    model = second(Adapted())
    train(model, 3, out=tmp_path / "second", resume_from=tmp_path / "first")
    assert_same_state(model, expected)
    assert_stored(tmp_path / "second/model.safetensors", model)
    trained = safetensors.torch.load_file(tmp_path / "second/trained.safetensors")
    assert trained.keys() == {"base.weight", "base.bias"}


@pytest.mark.parametrize("shards", [1, 2])
def test_a_constant_that_is_written_to_travels_from_then_on(serving, shards):
    def write(model, update):
        if update == 2:
            model.base.weight.data.neg_()
        if update == 3:
            model.rounded.data.copy_(model.rounded.roll(128, 0))
        if update >= 4:
            model.packed.data[300, 300] += 1

    model, expected = Adapted(), Adapted()
    updates = iter(range(9))
    train_plainly(expected, 3, lambda: write(expected, next(updates)))
    servers = serving(None, shards)
    optimizer = optim.SGD(trainable(model), 0.01, 0.5)
    with accrual.join(model, loader_of(ROWS), optimizer=optimizer, epochs=3, slots=2, ema=0) as job:
        for x, y in job.batches():
            write(model, job.update)
            (loss := mse_loss(model(x), y)).backward()
            job.step(loss)
    assert_same_state(model, expected)
    trained = safetensors.torch.load_file(servers.out / "trained.safetensors")
    assert trained.keys() == {"head.weight", "head.bias", "base.weight", "packed", "rounded"}
    average = safetensors.torch.load_file(servers.out / "ema.safetensors")
    torch.testing.assert_close(average, model.state_dict(), check_dtype=False)
    assert "the script writes to base.weight" in servers.leader.finish()


def test_a_quantised_subclass_is_stored_as_its_parts(tmp_path):
    def build(seed):
        model = Adapted(seed)
        torchao.quantization.quantize_(model.base, torchao.quantization.Int8WeightOnlyConfig())
        return model

    model, expected, other = build(1), build(1), build(2)
    train_plainly(expected, 2)
    train(model, 1, out=tmp_path)
    train(other, 2, out=tmp_path)
    torch.testing.assert_close(other(ROWS.tensors[0]), expected(ROWS.tensors[0]))
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert torch.int8 in {t.dtype for name, t in stored.items() if name.startswith("base.weight.")}


def test_damaged_constants_are_refused(tmp_path):
    train(Adapted(), 1, out=tmp_path)
    file = tmp_path / "checkpoints/constants.bin"
    file.write_bytes(bytes(4) + file.read_bytes()[4:])
    with pytest.raises(accrual.RefusedError, match=r"constants.bin is damaged"):
        train(Adapted(), 2, out=tmp_path)
    export = harness.accrual(
        "export", tmp_path, tmp_path / "x.safetensors", "--checkpoint", 3, code=2
    )
    assert "is damaged" in export.stderr


@pytest.mark.parametrize(
    "fixture", sorted(ROOT.glob("tests/fixtures/*/script")), ids=lambda path: path.parent.name
)
@pytest.mark.parametrize("servers", [1, 2])
def test_a_scripts_stored_run_goes_on(tmp_path, fixture, servers):
    """Each has had one epoch of two. In format 2, the frozen tensors are in the flat buffer."""
    folder = shutil.copytree(fixture, tmp_path / "copy")
    job = [folder / "job.yaml"] if (folder / "job.yaml").exists() else []
    flags = ["--out", folder / "run", "--servers", servers, "--set", "training.epochs=2"]
    log = harness.accrual("train", *job, *flags, "--", sys.executable, folder / "train.py").stderr
    assert "resuming from the checkpoint of update 3" in log
    for file in folder.glob("expected-*.safetensors"):
        found = safetensors.torch.load_file(folder / "run" / file.name.removeprefix("expected-"))
        torch.testing.assert_close(found, safetensors.torch.load_file(file))
    assert (folder / "expected-model.safetensors").exists()
