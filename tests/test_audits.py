"""A worker that computes wrong finite numbers is found, and its work undone."""

import sys

import numpy as np
import pytest

from tests.bit_flips import FlippingProxy
from tests.harness import accrual, lines_of, model_bytes, sets, summary, train, write_job


@pytest.fixture
def tiny_job(tmp_path):
    """Three slots, and 100 rounds an epoch."""
    job = {
        "model": {
            "input": [4],
            "layers": [{"linear": {"out_features": 8}}, "tanh", {"linear": {"out_features": 2}}],
        },
        "training": {"slots": 3, "batch_size": 2},
        "optimizer": {"type": "adam", "lr": 0.01},
    }
    x = np.random.default_rng(0).normal(size=(600, 4)).astype(np.float32)
    return write_job(tmp_path / "job", job, x, (x.sum(1) > 0).astype(np.int64), validate=True)


def run_with_a_faulty_worker(job, start):
    """Returns the server's log."""
    job.serve_all("--insecure", "--min-workers=3")
    job.leader.expect("listening on")
    with FlippingProxy(job.addresses[0], every=10) as proxy:
        flags = ["--insecure", "--transport=grpc", "--no-overlap", "--lanes=1"]
        faulty = start("worker", "--server", proxy.address, "--name=flaky", *flags)
        # Through a proxy too, or the faulty one would be too slow for any slot.
        with FlippingProxy(job.addresses[0], every=sys.maxsize) as sound:
            others = [start("worker", "--server", sound.address, *flags) for _ in range(2)]
            assert "an audit found that it computes wrong numbers" in faulty.finish(63)
            for worker in others:
                worker.finish()
    return job.leader.finish()


def test_a_worker_that_flips_bits_is_barred_and_leaves_no_trace(tmp_path, tiny_job, cluster, start):
    settings = sets("training.epochs=15", "training.audit=0.2", "checkpoint.every_rounds=10")
    baseline = train(tiny_job, tmp_path / "baseline", *settings, "--workers=3")
    assert baseline["audited_rounds"] > 0
    assert baseline["faulty_workers"] == []

    job = cluster(tiny_job, 1, *settings)
    assert "(flaky) computes wrong numbers" in run_with_a_faulty_worker(job, start)
    for name in ("model.safetensors", "best.safetensors"):
        assert (job.out / name).read_bytes() == (tmp_path / "baseline" / name).read_bytes()
    result = summary(job.out)
    assert result["exact"]
    assert result["train_loss"] == baseline["train_loss"]
    assert [name.split()[-1] for name in result["faulty_workers"]] == ["(flaky)"]
    assert [line["epoch"] for line in lines_of(job.out, "epoch")] == list(range(1, 16))
    accrual("verify", job.out)


def test_on_fault_continue_keeps_its_work_and_says_so(tiny_job, cluster, start):
    settings = sets("training.epochs=15", "training.audit=0.2", "training.on_fault=continue")
    job = cluster(tiny_job, 1, *settings)
    assert "with none undone" in run_with_a_faulty_worker(job, start)
    (reason,) = summary(job.out)["inexact_reasons"]
    assert "(flaky) was faulty, and its work was kept" in reason


SCRIPT = """
import os, sys, accrual, torch
torch.manual_seed(0)
x = torch.randn(60, 3)
data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
model[2].bias.requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
with accrual.join(model, loader, optimizer=optimizer, epochs=20, slots=3) as job:
    for x, y in job.batches():
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        if job.update == 3:  # A replay must begin with the value from before.
            with torch.no_grad():
                model[2].bias += 1
        if sys.argv[1] == "random":
            model[0].weight.grad[0, 0] += int.from_bytes(os.urandom(2)) / 1e6
        elif sys.argv[1] == os.environ["LOCAL_RANK"] and job.update > 5:
            model[0].weight.grad.view(torch.int32)[0, 0] ^= 1 << 22
        job.step(loss)
"""


@pytest.mark.slow
def test_scripts_are_audited_and_train_does_not_restart_a_faulty_one(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(fault, workers):
        flags = ["--out", tmp_path / fault, f"--workers={workers}", *sets("training.audit=0.5")]
        return accrual("train", *flags, "--", sys.executable, tmp_path / "train.py", fault).stderr

    run("none", 1)
    assert "a worker was barred, and is not started again" in run("2", 3)
    assert model_bytes(tmp_path / "2") == model_bytes(tmp_path / "none")
    assert len(summary(tmp_path / "2")["faulty_workers"]) == 1
    assert "nobody is barred" in run("random", 2)
    assert "not deterministic" in summary(tmp_path / "random")["inexact_reasons"][0]
