"""What PyTorch's exporters leave out of a file, and what they say about its tensors."""

import copy
import shutil

import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.harness import ROOT, accrual, model_bytes, raw_outputs, sets, train, write_job

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporters have many.

TRAINING = torch.onnx.TrainingMode.TRAINING
CALLS = {
    "default": {},
    "unoptimized": {"optimize": False},
    "older default": {"dynamo": False},
    "older unfolded": {"dynamo": False, "do_constant_folding": False},
    "older training": {"dynamo": False, "training": TRAINING, "do_constant_folding": False},
}
LR = 0.1


class Net(nn.Module):
    """`forward` takes the model and the input. A plain tensor becomes a buffer."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            (nn.Module.register_buffer if type(part) is torch.Tensor else setattr)(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linear(**options):
    return nn.Linear(4, 4, **options)


def zero_bias(layer):
    nn.init.zeros_(layer.bias)
    return layer


def on_images(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *layers, nn.Flatten())


def rows():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(8, 4, generator=generator), torch.randint(4, (8,), generator=generator)


def job_of(folder, model, call):
    """One update of one slot, on the model as this call exports it."""
    x, y = rows()
    torch.onnx.export(model, (x,), folder / "model.onnx", verbose=False, **CALLS[call])
    job = {
        "model": {"onnx": "model.onnx"},
        "training": {"slots": 1, "batch_size": len(y)},
        "optimizer": {"lr": LR},
    }
    return write_job(folder, job, x.numpy(), y.numpy())


def check_update(model, job, *args, absent=()):
    """Accrual writes the tensors that PyTorch has after the update. Returns the log."""
    out = job.parent / "out"
    log = accrual("train", job, "--out", out, "--workers", 1, "--overwrite", *args).stderr
    expected = copy.deepcopy(model)
    x, y = rows()
    nn.functional.cross_entropy(expected(x), y).backward()
    torch.optim.SGD(expected.parameters(), LR).step()
    state = {
        name: tensor
        for name, tensor in expected.state_dict().items()
        if "num_batches" not in name and not name.startswith(absent)
    }
    torch.testing.assert_close(load_file(out / "model.safetensors"), state)
    return log


LOSSES = {
    "zero biases": (
        "default",
        lambda: on_images(zero_bias(nn.Conv2d(1, 1, 1))).append(zero_bias(linear())),
        "dropped or merged 1.bias, 3.bias",
    ),
    "equal norms": (
        "default",
        lambda: nn.Sequential(nn.LayerNorm(4), linear(), nn.LayerNorm(4)),
        "dropped or merged 2.bias, 2.weight",
    ),
    "equal layers": (
        "default",
        lambda: nn.Sequential(first := linear(), copy.deepcopy(first)),
        "dropped or merged 1.bias, 1.weight",
    ),
    "fresh statistics": (
        "default",
        lambda: nn.Sequential(nn.BatchNorm1d(4), linear()),
        "0.running_mean, 0.running_var",
    ),
    "a norm without weights": (
        "default",
        lambda: nn.Sequential(nn.LayerNorm(4), linear(), nn.LayerNorm(4, elementwise_affine=False)),
        "shares 0.weight",
    ),
    "norm after linear": (
        "default",
        lambda: nn.Sequential(linear(), nn.BatchNorm1d(4, affine=False)),
        "folded batch norm",
    ),
    "norm after convolution": (
        "default",
        lambda: on_images(nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4)),
        "folded batch norm",
    ),
    "older norm after convolution": (
        "older default",
        lambda: Net(
            lambda m, x: m.norm(m.conv(x.view(-1, 1, 2, 2))).flatten(1),
            conv=nn.Conv2d(1, 4, 2),
            norm=nn.BatchNorm2d(4),
        ),
        "folded batch norm",
    ),
    "a weight's name": ("older default", lambda: linear(bias=False), "onnx::MatMul"),
    "a transposed weight": (
        "default",
        lambda: Net(lambda m, x: x @ m.w.T, w=nn.Parameter(torch.randn(4, 4))),
        "dropped or merged w",
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_refused_and_the_remedy_works(tmp_path, loss):
    call, build, words = LOSSES[loss]
    model = build()
    job = job_of(tmp_path, model, call)
    error = accrual("train", job, "--out", tmp_path / "out", code=2).stderr
    assert words in error
    assert "optimize=False" in error
    remedy = "older training" if "older" in call else "unoptimized"
    assert "warning" not in check_update(model, job_of(tmp_path, model, remedy))


def test_a_folded_norm_is_noticed_without_the_exporters_notes(tmp_path):
    job = job_of(tmp_path, nn.Sequential(linear(), nn.BatchNorm1d(4), linear()), "default")
    file = onnx.load(tmp_path / "model.onnx")
    for part in (file.graph, *file.graph.node):
        part.ClearField("metadata_props")
    onnx.save(file, tmp_path / "model.onnx")
    assert "folded batch norm" in accrual("check", job, code=2).stderr


@pytest.mark.parametrize("call", ["default", "unoptimized", "older training"])
def test_a_file_that_lost_nothing_trains(tmp_path, call):
    """A layer without a bias, one that is not used, and a norm without weights are no losses."""
    model = Net(
        lambda m, x: m.head(m.norm(m.plain(x * 2 - 1)).relu()),
        plain=linear(bias=False),
        norm=nn.LayerNorm(4, elementwise_affine=False),
        head=linear(),
        unused=linear(),
    )
    assert "warning" not in check_update(model, job_of(tmp_path, model, call), absent="unused")


def test_equal_tensors_that_keep_their_names_train_apart(tmp_path):
    model = nn.Sequential(
        zero_bias(linear()), nn.LayerNorm(4), zero_bias(linear()), nn.LayerNorm(4)
    )
    assert "warning" not in check_update(model, job_of(tmp_path, model, "older default"))


@pytest.mark.parametrize("call", ["unoptimized", "older training"])
def test_a_shared_norm_is_not_trained_as_two(tmp_path, call):
    model = Net(lambda m, x: m.norm(m.fc(m.norm(x))), norm=nn.LayerNorm(4), fc=linear())
    assert "shares norm.weight" in accrual("check", job_of(tmp_path, model, call), code=2).stderr


@pytest.mark.parametrize("call", ["unoptimized", "older unfolded"])
def test_dropout_that_evaluation_mode_left_out(tmp_path, call):
    def check(*layers, code=0):
        model = Net(lambda m, x: m.body(x), body=nn.Sequential(*layers, linear())).eval()
        return accrual("check", job_of(tmp_path, model, call), code=code).stderr

    assert "nothing of module body.1" in check(nn.BatchNorm1d(4), nn.Dropout(), code=2)
    # These files cannot be told from ones that lost nothing.
    assert "nothing of module body.0; if that is dropout" in check(nn.Dropout())
    assert "leaves any dropout out" in check(nn.BatchNorm1d(4))


class FixedNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize("call", ["unoptimized", "older training"])
def test_a_norm_that_evaluates_while_others_train_keeps_its_statistics(tmp_path, call):
    model = nn.Sequential(linear(), FixedNorm(4), nn.Identity(), nn.Tanh(), nn.BatchNorm1d(4))
    assert "warning" not in check_update(model, job_of(tmp_path, model.train(), call))


def test_buffers_are_not_trained(tmp_path):
    model = Net(
        lambda m, x: m.head(nn.functional.linear(x - m.mean, m.basis).tanh()),
        mean=torch.randn(4),
        basis=torch.randn(4, 4),
        head=linear(),
    )
    log = check_update(model, job_of(tmp_path, model, "unoptimized"), absent="mean")
    assert "warning" not in log


def test_a_parameter_outside_any_layer_must_be_frozen(tmp_path):
    model = Net(lambda m, x: m.fc(x) / m.heat, fc=linear(), heat=nn.Parameter(torch.tensor(1.0)))
    error = accrual("check", job_of(tmp_path, model, "default"), code=2).stderr
    assert "dropped or merged heat" in error
    # The older exporter's file cannot tell it from a buffer.
    log = accrual("check", job_of(tmp_path, model, "older training")).stderr
    assert "heat belongs to no layer" in log
    job = job_of(tmp_path, model, "unoptimized")
    assert "cannot train heat" in accrual("check", job, code=2).stderr
    check_update(model, job, *sets("model.frozen=[heat]"), absent="heat")


def test_what_lies_before_a_detach_must_be_frozen(tmp_path):
    model = Net(lambda m, x: m.head(m.body(x).tanh().detach()), body=linear(), head=linear())
    assert "detach()" in accrual("check", job_of(tmp_path, model, "default"), code=2).stderr
    job = job_of(tmp_path, model, "unoptimized")
    assert "cannot train body.bias, body.weight" in accrual("check", job, code=2).stderr
    check_update(model, job, *sets("model.frozen=[body]"))


@pytest.mark.parametrize(("outputs", "code"), [(4, 2), (5, 0)])
def test_a_weight_does_not_come_back_transposed_unnoticed(tmp_path, outputs, code):
    model = Net(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(4, outputs)))
    job = job_of(tmp_path, model, "older training")
    assert "w is [in, out]" in accrual("check", job, code=code).stderr


def test_a_stored_run_keeps_the_model_that_it_began_with(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/lossy-onnx", tmp_path / "copy")
    job, out = folder / "job.yaml", folder / "run"
    assert "lost part" in accrual("train", job, "--out", folder / "new", code=2).stderr
    train(job, folder / "other", "--resume-from", out)
    (folder / "model.onnx").rename(folder / "moved.onnx")
    log = accrual("train", job, "--out", out, *sets("model.onnx=moved.onnx")).stderr
    assert "a new run would be refused" in log
    assert model_bytes(folder / "other") == model_bytes(out)
    expected = np.load(folder / "outputs.npy")
    np.testing.assert_allclose(raw_outputs(out, folder / "x.npy"), expected, atol=1e-4)
