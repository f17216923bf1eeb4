"""The examples that fine-tune pretrained models, which are fetched from Hugging Face."""

import os
import runpy
import sys

import pytest
import safetensors.torch
from PIL import Image

import accrual
from tests.cluster import kill
from tests.harness import EXAMPLES, fashion, lines_of, model_bytes, sets, summary
from tests.plain_job import PlainJob, recording, share_of_distance

pytestmark = pytest.mark.slow

RUNS = {"minilm": "runs/minilm", "lora": "runs/lora/run", "resnet": "runs/resnet"}
WEIGH = {
    "minilm": lambda batch: len(batch["labels"]),
    "lora": lambda batch: (batch["labels"] != -100).sum().item(),
    "resnet": lambda batch: len(batch[1]),
}


def command(name, folder):
    """For 20 updates."""
    if name != "resnet":
        return [str(EXAMPLES / name / "train.py"), "--updates=20"]
    images, labels = fashion("train")
    for index in range(330):
        (place := folder / f"images/{labels[index]}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index, 0]).save(place / f"{index}.png")
    return [str(EXAMPLES / "resnet/train.py"), str(folder / "images"), "--epochs=2", "--size=64"]


@pytest.mark.parametrize("name", RUNS)
def test_an_example_equals_one_plain_process(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [*command(name, tmp_path), "--dropout=0"])
    updates = recording(monkeypatch)
    runpy.run_path(sys.argv[0], run_name="__main__")
    out = tmp_path / RUNS[name]
    assert [len(batches) for batches in updates.values()] == [2] * 20
    if name == "lora":
        assert len({WEIGH[name](batch) for batch in updates[0] + updates[1]}) > 1
        saved = safetensors.torch.load_file(out.parent / "adapter_model.safetensors")
        adapter = sum(tensor.nbytes for tensor in saved.values())
        moved = [summary(out)[key] / 20 / adapter for key in ("bytes_pushed", "bytes_pulled")]
        stored = max(file.stat().st_size for file in out.glob("checkpoints/*.ckpt")) / adapter
        print(f"in adapters: pushed and pulled {moved}, checkpoint {stored}")
        assert max(moved) <= 1.1
        assert stored <= 4

    plain = PlainJob(updates, WEIGH[name])
    monkeypatch.setattr(accrual, "join", plain.join)
    runpy.run_path(sys.argv[0], run_name="__main__")
    expected = {"model": plain.model.state_dict()} | (
        {"ema": plain.average} if name == "resnet" else {}
    )
    parameters = [key for key, _ in plain.model.named_parameters()]
    for file, state in expected.items():
        found = safetensors.torch.load_file(out / f"{file}.safetensors")
        for part in state, {key: state[key] for key in parameters}:
            share = share_of_distance(found, part, plain.initial)
            print(f"{name} {file}: {share:.2g} of the distance")
            assert share < 1e-3


@pytest.mark.parametrize("name", RUNS)
def test_an_example_writes_the_same_bytes_through_faults(cluster, start, tmp_path, name):
    script = command(name, tmp_path)
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    options = {"program": sys.executable, "cwd": tmp_path}
    start(*script, env=environment, **options).finish()

    servers = cluster(None, 1, "--linger", 600, *sets("checkpoint.every_rounds=3"))
    servers.serve(0)
    environment["ACCRUAL_SERVER"] = servers.addresses[0]

    def worker():
        return start(*script, env=environment, **options)

    def await_update(update):
        while servers.status()["updates"] < update:
            pass

    first, second = worker(), worker()
    servers.leader.expect("training on")
    await_update(3)
    kill(first)
    await_update(8)
    kill(servers.leader)
    third = worker()
    servers.serve(0).expect("resuming from")
    await_update(12)
    kill(second)
    third.finish()
    baseline = tmp_path / RUNS[name]
    assert lines_of(servers.out, "resume")
    assert summary(servers.out)["exact"]
    assert model_bytes(servers.out) == model_bytes(baseline)
    if name == "resnet":
        assert (servers.out / "ema.safetensors").read_bytes() == (
            baseline / "ema.safetensors"
        ).read_bytes()
