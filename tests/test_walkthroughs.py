"""The jobs of docs/walkthroughs.md and docs/tables.md, run as they stand there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.harness import BINARY, ROOT, TIMEOUT, fashion, summary

pytestmark = pytest.mark.slow


def walk(folder, title):
    """Returns the lines of the output."""
    sections = (ROOT / "docs/walkthroughs.md").read_text().split("\n## ")
    (section,) = [text for text in sections if text.startswith(title)]
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL))
    (folder / "prepare.py").write_text(blocks["python"])
    (folder / "job.yaml").write_text(blocks["yaml"])
    return run(folder, blocks["sh"])


def run(folder, script):
    path = f"{Path(BINARY).parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONPATH": f"{ROOT}:{ROOT}/python"}
    result = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert result.returncode == 0, result.stderr
    assert "warning:" not in result.stderr
    return result.stdout.splitlines()


def test_a_table(tmp_path):
    lines = walk(tmp_path, "A table")
    assert summary(tmp_path / "runs/wine")["validation_accuracy"] > 0.9
    grapes = [line.split(",")[-1] for line in (tmp_path / "wine.csv").read_text().split()[1:]]
    assert np.mean(np.array(lines[-178:]) == grapes) > 0.95


def test_an_image_folder(tmp_path):
    """PyTorch trains the network a little on five classes, and the job tunes it on three others."""
    images, labels = fashion("t10k")
    torch.manual_seed(0)
    model = torchvision.models.resnet18()
    optimizer = torch.optim.Adam(model.parameters())
    for rows in np.array_split(np.flatnonzero(labels < 5)[:800], 25):
        pixels = torch.from_numpy(images[rows]).expand(-1, 3, -1, -1) / 58 - 2
        outputs = model(torch.nn.functional.interpolate(pixels, 64, mode="bilinear"))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(outputs, torch.from_numpy(labels[rows]).long()).backward()
        optimizer.step()
    save_file(model.state_dict(), tmp_path / "resnet18.safetensors")
    classes = {"bag": 8, "shirt": 6, "sneaker": 7}
    for name, label in classes.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index, image in enumerate(images[labels == label][:100, 0]):
            Image.fromarray(image).resize((64, 64)).save(tmp_path / f"photos/{name}/{index}.jpg")

    lines = walk(tmp_path, "An image folder")
    assert summary(tmp_path / "runs/photos")["validation_accuracy"] > 0.75
    tuned, start = load_file(tmp_path / "runs/photos/model.safetensors"), model.state_dict()
    for name, values in tuned.items():
        assert values.equal(start[name]) != name.startswith(("layer4", "fc")), name
    answers = dict(line.split(",") for line in lines[-300:])
    photos = [np.array(Image.open(tmp_path / path).convert("RGB"), "f4") for path in answers]
    session = onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
    (outputs,) = session.run(None, {"input": np.stack(photos).transpose(0, 3, 1, 2)})
    assert [list(classes)[index] for index in outputs.argmax(1)] == list(answers.values())


def test_sparse_logistic_regression(tmp_path):
    lines = walk(tmp_path, "Sparse")
    assert summary(tmp_path / "runs/lines")["validation_accuracy"] > 0.9
    labels = [line.split()[0] for line in (tmp_path / "lines.svm").read_text().splitlines()]
    assert np.mean(np.array(lines[-len(labels) :]) == labels) > 0.95


def test_movielens(tmp_path):
    blocks = dict(
        re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.DOTALL)
    )
    for name in ("prepare.py", "job.yaml", "train.py"):
        shutil.copy(ROOT / "examples/movielens" / name, tmp_path)
    run(tmp_path, blocks["sh"])
    for name in ("movielens-native", "movielens"):
        assert summary(tmp_path / "runs" / name)["validation_auc"] > 0.775
    (tmp_path / "serve.py").write_text(blocks["python"])
    assert len(re.findall(r"\d\.\d+", "".join(run(tmp_path, "python serve.py")))) == 16
