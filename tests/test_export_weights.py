"""`accrual export DIR FILE.safetensors`: the weights of any checkpoint, of any model."""

import copy
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.external import external_job, fit, regression
from tests.harness import ROOT, accrual, model_bytes, raw_outputs, train


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(3, 300), nn.Linear(3, 300)
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(300)
        self.register_buffer("calls", torch.tensor(2**53 + 1))

    def forward(self, x):
        self.calls += 1
        return self.norm(self.first(x) + self.tied(x).tanh()).mean(1, keepdim=True)


def exported(out, file, *args):
    accrual("export", out, file, "--overwrite", *args)
    return file


@pytest.mark.parametrize("shards", [1, 2])
def test_any_checkpoint_of_an_external_model(serving, tmp_path, shards):
    model, data, file = Tied(), regression(8), tmp_path / "weights.safetensors"
    expected = copy.deepcopy(model)
    training = {"slots": 1, "batch_size": 8, "epochs": 3}
    job = external_job(tmp_path, training, checkpoint={"every_rounds": 1, "keep": 10})
    servers = serving(job, shards)
    fit(model, data)
    for server in servers.shards:
        server.finish()
    out = servers.out
    final = model_bytes(out)
    assert exported(out, file).read_bytes() == final
    assert "FILE.safetensors" in accrual("export", out, tmp_path / "model.onnx", code=2).stderr

    (out / "model.safetensors").unlink()
    for folder in servers.folders[1:]:
        for args in ([], ["--checkpoint", 3]):
            error = accrual("export", out, file, "--overwrite", *args, code=2).stderr
            assert "copy" in error
        shutil.copytree(folder / "checkpoints", out / "checkpoints", dirs_exist_ok=True)
    assert exported(out, file).read_bytes() == final

    # One that falls due while another is being written is put off, so not every update has one.
    updates = {int(path.name[5:15]) for path in out.glob(f"checkpoints/*.0-of-{shards}.ckpt")}
    assert len(updates) > 1
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for update in range(4):
        if update in updates:
            loaded = Tied()
            loaded.load_state_dict(load_file(exported(out, file, "--checkpoint", update)))
            torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
            assert loaded.calls.item() == 2**53 + 1 + update
        optimizer.zero_grad()
        nn.functional.mse_loss(expected(data[:][0]), data[:][1]).backward()
        optimizer.step()


@pytest.fixture
def stored(tmp_path):
    """An unfinished native run of two shards, in checkpoints of format 1."""
    return shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy") / "run"


def test_an_unfinished_native_run(stored, tmp_path):
    file = tmp_path / "weights.safetensors"
    assert "update 11" in accrual("export", stored, file).stderr
    weights = file.read_bytes()
    layers = {"hidden": nn.Linear(4, 8), "relu": nn.ReLU(), "output": nn.Linear(8, 2)}
    model = nn.ModuleDict(layers)
    model.load_state_dict(load_file(file))
    x = torch.from_numpy(np.load(stored.parent / "x.npy"))
    theirs = nn.Sequential(*layers.values())(x).detach()
    np.testing.assert_allclose(raw_outputs(stored, stored.parent / "x.npy"), theirs, atol=1e-5)

    best = (stored / "best.safetensors").read_bytes()
    assert exported(stored, file, "--best").read_bytes() == best
    alone = shutil.copytree(stored / "checkpoints", tmp_path / "alone/checkpoints").parent
    assert exported(alone, file).read_bytes() == weights
    accrual("export", stored, tmp_path / "then.onnx")
    train(stored.parent / "job.yaml", stored)
    assert exported(stored, file, "--checkpoint", 11).read_bytes() == weights
    later = exported(stored, tmp_path / "later.onnx", "--checkpoint", 11)
    assert later.read_bytes() == (tmp_path / "then.onnx").read_bytes()


def test_nothing_is_replaced_or_taken_in_its_place(stored, tmp_path):
    def error(*args):
        return accrual("export", *args, code=2).stderr

    file = tmp_path / "mine.safetensors"
    file.write_text("mine")
    assert "--overwrite" in error(stored, file)
    assert "another name" in error(stored, stored / "model.safetensors", "--overwrite")
    assert "name a run's output folder" in error(tmp_path, file, "--overwrite")
    assert "choose one of 0, 11" in error(stored, file, "--overwrite", "--checkpoint", 5)
    (damaged,) = stored.glob("checkpoints/*.1-of-2.ckpt")
    damaged.write_bytes(damaged.read_bytes()[:-1])
    assert "damaged" in error(stored, file, "--overwrite", "--checkpoint", 11)
    assert file.read_text() == "mine"
