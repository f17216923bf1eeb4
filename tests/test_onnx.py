"""Models from PyTorch's exporters, trained as PyTorch trains them, and run by ONNX Runtime."""

import copy
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

from tests import oracle
from tests.branched import BRANCHED
from tests.harness import accrual, model_bytes, raw_outputs, sets, train, write_job

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporters have many.

LR = 0.1
SLOTS = 2


def export(model, shape, path, exporter="dynamo", dynamic=False, **options):
    if exporter == "dynamo":
        options = {"optimize": False, "verbose": False, **options}
        if dynamic:
            options["dynamic_shapes"] = ({0: torch.export.Dim("batch")},)
    else:
        options = {
            "dynamo": False,
            "training": torch.onnx.TrainingMode.TRAINING,
            "do_constant_folding": False,
            "input_names": ["x"],
            "dynamic_axes": {"x": {0: "batch"}} if dynamic else None,
            **options,
        }
    # The older exporter runs the model, which moves the running statistics, in the file too.
    torch.onnx.export(model, (torch.randn(2, *shape),), path, **options)


def one_update(folder, features, labels, **model):
    job = {
        "model": {"onnx": "model.onnx", **model},
        "data": {"partition": "disjoint_contiguous", "shuffle": False},
        "training": {"slots": SLOTS, "batch_size": len(labels) // SLOTS},
        "optimizer": {"lr": LR},
    }
    return write_job(folder, job, features.numpy(), labels.numpy())


def pytorch_update(model, features, labels):
    """The state after one step in which each slot normalises its own rows."""
    states = []
    for x, y in zip(features.chunk(SLOTS), labels.chunk(SLOTS), strict=True):
        replica = copy.deepcopy(model).train()
        nn.functional.cross_entropy(replica(x), y).backward()
        torch.optim.SGD(replica.parameters(), LR).step()
        states.append(replica.state_dict())
    return {name: sum(state[name] for state in states) / SLOTS for name in states[0]}


def errors(model, expected, out):
    """The L2 error over the distance moved: of the weights, and of the running statistics."""
    start, actual = model.state_dict(), load_file(out / "model.safetensors")
    assert actual.keys() == {name for name in start if "num_batches" not in name}

    def distance(state, running):
        names = [name for name in actual if ("running" in name) == running]
        return (
            sum(float((state[name].double() - expected[name]).square().sum()) for name in names)
            ** 0.5
        )

    return [distance(actual, running) / distance(start, running) for running in (False, True)]


def check_export(out, features):
    """ONNX Runtime gives Accrual's outputs, from unscaled examples."""
    np.save(out / "input.npy", features)
    accrual("export", out, out / "model.onnx")
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(out / "model.onnx")
    (theirs,) = session.run(None, {session.get_inputs()[0].name: features})
    ours = raw_outputs(out, out / "input.npy")
    assert np.ptp(ours, axis=0).max() > 1e-3 * np.abs(ours).max(), "the input matters"
    np.testing.assert_allclose(theirs, ours, atol=2e-5 * np.abs(ours).max(), rtol=0)


@pytest.mark.parametrize(("name", "exporter"), [("resnet18", "dynamo"), ("mobilenet_v2", "older")])
@pytest.mark.slow
def test_one_update_matches_pytorch(tmp_path, name, exporter):
    """The norms get random scales and positive shifts. With their initial ones, rounding flips
    so many of MobileNetV2's ReLUs that PyTorch in float32 is 1e-2 away from itself in float64."""

    def build(seed):
        torch.manual_seed(seed)
        options = {"dropout": 0} if name == "mobilenet_v2" else {}
        model = torchvision.models.get_model(name, num_classes=10, **options)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 0.9  # So that one update makes the statistics usable.
                nn.init.uniform_(module.weight, 0.3, 0.7)
                nn.init.uniform_(module.bias, 0.75, 1.5)
        return model

    shape = (3, 40, 40)
    results = []
    for seed in range(5):
        model = build(seed)
        if seed == 0:
            export(model, shape, tmp_path / "model.onnx", exporter)
        features, labels = torch.randn(8, *shape), torch.randint(10, (8,))
        save_file(model.state_dict(), tmp_path / "start.safetensors")
        job = one_update(
            tmp_path, features, labels, **({"init": "start.safetensors"} if seed else {})
        )
        train(job, tmp_path / "out", "--overwrite")
        results.append(errors(model, pytorch_update(model, features, labels), tmp_path / "out"))
    assert np.median(results, axis=0).max() < 1e-3, results
    # In evaluation, the input counts only once the statistics have caught up with the weights.
    train(job, tmp_path / "out", "--overwrite", *sets("optimizer.lr=1e-6", "training.epochs=8"))
    check_export(tmp_path / "out", features[:3].numpy())


class Mixed(nn.Module):
    """Written as people write models."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.SiLU()
        )
        self.wide = nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2)
        self.gate = nn.Linear(8, 8)
        self.val_norm = nn.LayerNorm(144)
        self.head = nn.Linear(144, 5)

    def forward(self, x):
        x = self.stem((x - 0.5) / 0.25)
        gate = self.gate(x.mean((2, 3))).sigmoid()
        y = nn.functional.gelu(self.wide(x)) * gate.view(x.size(0), -1, 1, 1)
        x = nn.functional.avg_pool2d(torch.cat([x + y, y.tanh()], 1), 2)
        return self.head(self.val_norm(x.reshape(x.size(0), -1)))


@pytest.fixture
def mixed(tmp_path):
    """The model, exported, and a job of one update on it."""
    torch.manual_seed(0)
    model = Mixed()
    export(model, (3, 12, 12), tmp_path / "model.onnx", "older")
    return model, one_update(tmp_path, torch.rand(10, 3, 12, 12), torch.randint(5, (10,)))


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("exporter", ["dynamo", "older"])
def test_either_exporter_and_any_batch_size(tmp_path, exporter, dynamic):
    torch.manual_seed(0)
    model = Mixed()
    export(model, (3, 12, 12), tmp_path / "model.onnx", exporter, dynamic)
    assert (tmp_path / "model.onnx.data").exists() == (exporter == "dynamo")
    features, labels = torch.rand(10, 3, 12, 12), torch.randint(5, (10,))
    job = one_update(tmp_path, features, labels)
    assert "warning" not in accrual("train", job, "--out", tmp_path / "out", "--servers", 2).stderr
    assert max(errors(model, pytorch_update(model, features, labels), tmp_path / "out")) < 1e-4
    (tmp_path / "model.onnx").unlink()
    check_export(tmp_path / "out", features.numpy())


@pytest.mark.parametrize("exporter", ["dynamo", "older"])
def test_a_folded_batch_norm_is_refused(tmp_path, mixed, exporter):
    model, job = mixed
    options = {"dynamo": exporter == "dynamo", "verbose": False}
    torch.onnx.export(model.eval(), (torch.rand(1, 3, 12, 12),), tmp_path / "model.onnx", **options)
    assert "folded batch norm" in accrual("check", job, code=2).stderr


def test_every_unsupported_node_is_listed(tmp_path, mixed):
    layers = [
        nn.Conv2d(3, 3, 1),
        nn.ELU(),
        nn.Softplus(),
        nn.ELU(),
        nn.Flatten(),
        nn.Linear(432, 5),
    ]
    export(nn.Sequential(*layers), (3, 12, 12), tmp_path / "model.onnx", "older")
    error = accrual("check", mixed[1], code=2).stderr
    assert "Elu (nodes /1/Elu, /3/Elu); Softplus (node /2/Softplus)" in error


def test_external_weights_must_lie_beside_the_model(tmp_path, mixed):
    export(mixed[0], (3, 12, 12), tmp_path / "model.onnx")
    (tmp_path / "model.onnx.data").unlink()
    assert "model.onnx.data" in accrual("check", mixed[1], code=2).stderr


def test_the_file_may_move_but_not_change(tmp_path, mixed):
    model, job = mixed
    train(job, tmp_path / "whole", *sets("training.epochs=3"))
    train(job, tmp_path / "out")
    shutil.copy(tmp_path / "model.onnx", tmp_path / "moved.onnx")
    export(Mixed(), (3, 12, 12), tmp_path / "other.onnx", "older")
    model.stem[2] = nn.Tanh()
    export(model, (3, 12, 12), tmp_path / "model.onnx", "older")
    more = ["train", job, "--out", tmp_path / "out", *sets("training.epochs=3")]
    assert "has other content" in accrual(*more, code=2).stderr
    assert "has other content" in accrual(*more, *sets("model.onnx=other.onnx"), code=2).stderr
    accrual(*more, *sets("model.onnx=moved.onnx"))
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "whole")


def test_a_damaged_model_info_is_noticed_and_can_be_done_without(tmp_path, mixed):
    out = tmp_path / "out"
    train(mixed[1], out)
    before = raw_outputs(out, tmp_path / "x.npy")
    info = out / "model-info.json"
    info.write_text(info.read_text().replace('"silu"', '"tanh"'))
    assert "damaged or was edited" in accrual("predict", out, tmp_path / "x.npy", code=2).stderr
    info.unlink()
    np.testing.assert_array_equal(raw_outputs(out, tmp_path / "x.npy"), before)


def test_export_keeps_a_file_that_is_not_its_own(tmp_path, mixed):
    train(mixed[1], tmp_path / "out")
    original = (tmp_path / "model.onnx").read_bytes()
    command = ["export", tmp_path / "out", tmp_path / "model.onnx"]
    assert "--overwrite" in accrual(*command, code=2).stderr
    assert (tmp_path / "model.onnx").read_bytes() == original
    accrual(*command, "--overwrite")
    assert (tmp_path / "model.onnx").read_bytes() != original
    for _ in range(2):
        accrual("export", tmp_path / "out", tmp_path / "new.onnx")


def test_a_model_of_layers_is_exported_with_its_scaling(tmp_path):
    layers = [*BRANCHED[:12], "relu6", "dropout", *BRANCHED[12:]]
    layers[14:14] = [{"relu": {"name": "last"}}]
    layers[17] = {"concat": {"inputs": ["last", "shares"]}}
    job = {
        "model": {"input": [3, 28, 28], "layers": layers},
        "data": {"scale": 1 / 255, "mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]},
        "training": {"slots": 2, "batch_size": 8, "epochs": 5},
        "optimizer": {"lr": 0.05},
    }
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(32, 3, 28, 28), dtype=np.uint8)
    train(write_job(tmp_path, job, images, rng.integers(10, size=32)), tmp_path / "out")
    check_export(tmp_path / "out", images.astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fine_tuning_leaves_a_new_head_untouched(tmp_path, dtype):
    job = {
        "model": {"input": [1, 28, 28], "layers": BRANCHED},
        "training": {"slots": 1},
        "optimizer": {"lr": 0},
    }
    state = {name: value.to(dtype) for name, value in oracle.build_model(job).state_dict().items()}
    state["head.weight"], state["head.bias"] = torch.ones(7, 16), torch.ones(7)
    save_file(state, tmp_path / "old.safetensors")
    path = write_job(tmp_path, job, np.ones((4, 1, 28, 28), "f4"), np.arange(4))
    init = sets("model.init=old.safetensors", "model.init_except=[head]")
    train(path, tmp_path / "drawn")
    train(path, tmp_path / "tuned", *init)
    drawn, tuned = (load_file(tmp_path / run / "model.safetensors") for run in ("drawn", "tuned"))
    for name in (name for name in tuned if "running" not in name):
        assert tuned[name].equal((drawn if "head" in name else state)[name].float()), name

    state["spare"] = state.pop("b.bias")
    save_file(state, tmp_path / "old.safetensors")
    error = accrual("check", path, *init[:2], code=2).stderr
    for words in ("spare", "b.bias", "head.weight", "[7, 16]", "model.init_except"):
        assert words in error
