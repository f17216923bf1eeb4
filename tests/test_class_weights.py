"""A round under class weights, against one PyTorch process on the whole batch."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.harness import accrual, model_bytes, sets, train, write_job

ROWS, BATCH, EPOCHS = 403, 64, 5


@pytest.fixture
def rare():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(ROWS, 4)).astype("f4")
    return features, (features[:, 0] + 0.7 * rng.normal(size=ROWS) > 2).astype("i8")


def write(folder, rare, layers, slots, **keys):
    job = {
        "model": {"input": [4], "layers": layers},
        "class_weights": [1, 20],
        "data": {"partition": "disjoint_round_robin", "shuffle": False},
        "training": {"epochs": EPOCHS, "slots": slots, "batch_size": BATCH // slots},
        "optimizer": {"lr": 0.1, "momentum": 0.5, "clip_norm": 0.5},
        **keys,
    }
    return write_job(folder, job, *rare, validate=True)


@pytest.mark.parametrize(("slots", "scale"), [(1, 1), (8, 1), (16, 1e-28), (64, 1e28)])
def test_any_slots_train_and_score_as_one_process(tmp_path, rare, slots, scale):
    model = nn.Sequential(nn.Linear(4, 2))
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    keys = {"class_weights": [scale, 20 * scale], "label_smoothing": 0.1}
    job = write(tmp_path, rare, [{"linear": {"out_features": 2}}], slots, **keys)
    result = train(job, tmp_path / "out", "--workers", 1, *sets("model.init=start.safetensors"))

    features, labels = map(torch.from_numpy, rare)
    weights = torch.tensor([1.0, 20.0])
    loss_of = nn.CrossEntropyLoss(weights, label_smoothing=0.1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    for _ in range(EPOCHS):
        total = 0
        for x, y in zip(features.split(BATCH), labels.split(BATCH), strict=True):
            optimizer.zero_grad()
            loss = loss_of(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            total += loss.item() * weights[y].sum().item()

    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), model.state_dict())
    assert result["train_loss"] == pytest.approx(total / weights[labels].sum().item(), rel=1e-5)
    expected = pytest.approx(loss_of(model(features), labels).item(), rel=1e-5)
    assert result["validation_loss"] == expected
    assert json.loads(accrual("eval", tmp_path / "out", "--json").stdout)["loss"] == expected


def test_the_bytes_depend_on_no_layout_and_statistics_on_no_weight(tmp_path, rare):
    """A first layer's running statistics depend on the rows alone."""
    hidden = [{"linear": {"out_features": 9000}}, "tanh"]
    job = write(tmp_path, rare, ["batch_norm", *hidden, {"linear": {"out_features": 2}}], 4)
    layouts = [("--workers", 1), ("--workers", 3, "--servers", 3), ("--workers", 1, "--lanes", 2)]
    for index, layout in enumerate(layouts):
        assert train(job, tmp_path / str(index), *layout)["exact"]
    assert len({model_bytes(tmp_path / str(index)) for index in range(3)}) == 1

    train(job, tmp_path / "equal", *sets("class_weights=[4, 4]"))
    train(job, tmp_path / "none", *sets("class_weights=null"))
    assert model_bytes(tmp_path / "equal") == model_bytes(tmp_path / "none")
    weighted, plain = (load_file(tmp_path / run / "model.safetensors") for run in ("0", "none"))
    for name, values in plain.items():
        assert values.equal(weighted[name]) == ("running" in name), name
