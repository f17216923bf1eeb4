"""Real servers are killed and frozen while their standbys take over."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.clicks import click_job, results
from tests.cluster import await_checkpoint, freeze, kill, thaw
from tests.harness import accrual, lines_of, model_bytes, sets, summary, train

# The only checkpoints are the first and those after a takeover, so a rollback would show.
RARELY = "checkpoint.every_seconds=3600"


def start_all(job, workers=2):
    job.launch_all()
    started = [job.worker() for _ in range(workers)]
    for shard in range(len(job.shards)):
        job.standby(shard).expect("ready to take over")
    return started


def finish_all(job, workers):
    """Returns the servers' logs."""
    for worker in workers:
        worker.finish()
    return "".join(server.finish() for server in job.servers)


def files_of(out):
    return {
        path: path.read_bytes()
        for path in out.rglob("*")
        if path.is_file() and "terms" not in path.parts
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "tables"])
def test_any_server_may_be_killed_or_frozen(tmp_path, small_job, twins, kind):
    path = small_job if kind == "dense" else click_job(tmp_path / "clicks")
    settings = sets(f"training.epochs={60 if kind == 'dense' else 300}", RARELY)
    baseline = train(path, tmp_path / "baseline", *settings)

    job = twins(path, 2, *settings, "--lease", 4)
    workers = start_all(job)
    logs = ""
    for shard in (0, 1, 0):
        job.primary(0).expect(r"epoch \d+/")
        kill(job.primary(shard))
        old = job.await_takeover(shard)
        logs += job.servers[old].finish(-signal.SIGKILL)
        job.rejoin(old)
    for shard in (1, 0):
        freeze(job.primary(shard))
        old = job.await_takeover(shard)
        # It cannot have been the frozen one that ended their streams.
        job.primary(0).expect(r"epoch \d+/")
        thaw(job.servers[old])
        logs += job.servers[old].finish(64)
        job.rejoin(old)
    kill(job.standby(1))
    job.rejoin(job.standby_index(1))

    assert "resuming from the checkpoint" not in logs + finish_all(job, workers)
    assert model_bytes(job.out) == model_bytes(tmp_path / "baseline")
    if kind == "tables":
        assert results(job.out) == results(tmp_path / "baseline")
    for key in ("updates", "train_loss", "validation_loss", "best_update", "exact"):
        assert summary(job.out)[key] == baseline[key]
    epochs = [line["epoch"] for line in lines_of(job.out, "epoch")]
    assert epochs == list(range(1, baseline["epochs"] + 1))
    accrual("verify", job.out)


def test_under_asp_each_example_still_counts_once(small_job, twins):
    job = twins(small_job, 2, *sets("training.epochs=40", "training.consistency=asp", RARELY))
    workers = start_all(job)
    for shard in (0, 1):
        job.primary(0).expect(r"epoch \d+/")
        kill(job.primary(shard))
        job.rejoin(job.await_takeover(shard))
    assert "resuming from the checkpoint" not in finish_all(job, workers)
    assert summary(job.out)["examples"] == 40 * 1001


def test_a_server_that_wakes_after_the_job_changes_no_file(small_job, twins):
    job = twins(small_job, 1, *sets("training.epochs=20", "checkpoint.every_rounds=1"), "--lease=2")
    workers = start_all(job)
    freeze(job.primary(0))
    old = job.servers[job.await_takeover(0)]
    for process in [*workers, job.primary(0)]:
        process.finish()
    before = files_of(job.out)
    thaw(old)
    assert "started again, this one becomes its standby" in old.finish(64)
    assert files_of(job.out) == before


def test_a_frozen_standby_is_dropped_and_cannot_take_over(small_job, twins):
    job = twins(small_job, 1, *sets("training.epochs=100000", RARELY), "--lease=2")
    start_all(job)
    freeze(job.standby(0))
    job.primary(0).expect("the standby at .* was lost: it was silent")
    job.primary(0).expect(r"epoch \d+/")
    thaw(job.standby(0))
    job.standby(0).expect("the primary has gone on without this standby")
    job.standby(0).expect("ready to take over")
    status = json.loads(accrual("status", job.all_addresses[0], "--json").stdout)
    assert status["incarnation"] == 1
    assert status["standbys"] == [{"shard": 0, "address": job.all_addresses[1], "ready": True}]
    assert f"its primary is {job.addresses[0]}" in accrual("status", job.all_addresses[1]).stdout


@pytest.mark.slow
def test_without_both_servers_the_job_returns_to_a_checkpoint(tmp_path, small_job, twins):
    settings = sets("training.epochs=40", "checkpoint.every_rounds=20")
    train(small_job, tmp_path / "baseline", *settings)
    job = twins(small_job, 1, *settings, "--lease=1")
    workers = start_all(job)
    await_checkpoint(job.primary(0), job.out)
    for stop in (freeze, kill):
        for server in job.servers:
            stop(server)
    job.launch(1).expect("resuming from the checkpoint of update [1-9]")
    job.rejoin(0)
    finish_all(job, workers)
    assert model_bytes(job.out) == model_bytes(tmp_path / "baseline")


def test_a_standby_needs_only_its_primarys_address(tmp_path, small_job, start, serve):
    server, address = serve(*sets("training.epochs=30"), "--lease=1")
    workers = [start("worker", "--server", address, "--lanes=1")]
    standby = start("server", "--standby-for", address)
    second = standby.expect(r"listening on (\S+)")[1]
    standby.expect("ready to take over")
    # It is sent on to the primary.
    workers.append(start("worker", "--server", second, "--lanes=1"))
    workers[1].expect("joined job")
    kill(server)
    for process in [standby, *workers]:
        process.finish()
    train(small_job, tmp_path / "baseline", *sets("training.epochs=30"))
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "baseline")


def test_a_standby_that_could_not_take_over_is_refused(tmp_path, small_job, serve):
    _, address = serve()
    for arguments, reason in [
        (["--out", tmp_path / "other"], "needs the same --out"),
        ([small_job, *sets("training.slots=4", "optimizer.lr=0.5")], "optimizer.lr"),
        (["--overwrite"], "excludes"),
    ]:
        assert reason in accrual("server", "--standby-for", address, *arguments, code=2).stderr
    assert "add --listen" in accrual("server", "--standby-for", "other:7070", code=2).stderr
    replacing = ["--out", tmp_path / "out", "--overwrite", "--listen=127.0.0.1:0"]
    assert "another server is using" in accrual("server", small_job, *replacing, code=2).stderr


@pytest.mark.slow
@pytest.mark.xdist_group("store")
def test_a_bucket_settles_who_leads(tmp_path, small_job, twins, bucket):
    # With a best model on its way to the bucket, the job would return to a checkpoint.
    settings = sets("training.epochs=80", "data.validation=null", RARELY)
    train(small_job, tmp_path / "baseline", *settings)
    job = twins(small_job, 2, *settings, "--lease=4", "--staging", tmp_path / "staging")
    job.folders = [bucket.url("run")] * 2
    workers = start_all(job)
    kill(job.primary(1))
    job.rejoin(job.await_takeover(1))
    freeze(job.primary(0))
    old = job.servers.pop(job.await_takeover(0))
    assert "resuming from the checkpoint" not in finish_all(job, workers)

    before = files_of(bucket.download("run", tmp_path / "out"))
    thaw(old)
    old.finish(64)
    shutil.rmtree(tmp_path / "out")
    assert files_of(bucket.download("run", tmp_path / "out")) == before
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "baseline")
    accrual("verify", bucket.url("run"), "--staging", tmp_path / "staging")


@pytest.mark.slow
@pytest.mark.xdist_group("store")
def test_a_best_model_that_was_not_uploaded_is_made_again(tmp_path, small_job, twins, bucket):
    settings, baseline = sets("training.epochs=80", RARELY), tmp_path / "baseline"
    train(small_job, baseline, *settings)
    job = twins(small_job, 1, *settings, "--staging", tmp_path / "staging")
    job.folders = [bucket.url("run")]
    held = bucket.fail("hold", lambda each: each.method != "GET" and "best" in each.key)
    workers = start_all(job)
    bucket.wait_until(lambda: held.hits)
    job.primary(0).expect(r"epoch 3/")  # The standby's record names a best model by now.
    kill(job.servers.pop(0))
    bucket.heal()
    assert "the best model had not reached the store" in finish_all(job, workers)

    out = bucket.download("run", tmp_path / "out")
    assert model_bytes(out) == model_bytes(baseline)
    assert (out / "best.safetensors").read_bytes() == (baseline / "best.safetensors").read_bytes()
    accrual("verify", bucket.url("run"), "--staging", tmp_path / "staging")


def first_server(launcher):
    for pid, command in launcher.children().items():
        arguments = Path(f"/proc/{pid}/cmdline").read_text()
        if command == "server" and "--shard=0" in arguments and "--standby-for" not in arguments:
            return pid
    raise AssertionError("shard 0 has no server")


@pytest.mark.slow
def test_train_restarts_either_server_and_stops_with_a_checkpoint(tmp_path, small_job, start):
    settings = sets("training.epochs=60", RARELY)
    train(small_job, tmp_path / "baseline", *settings)
    command = ["train", small_job, "--out", tmp_path / "out", "--servers=2", "--standbys=1"]
    launcher = start(*command, *settings)
    for number in (signal.SIGKILL, signal.SIGTERM):
        launcher.expect("ready to take over")
        os.kill(first_server(launcher), number)
        launcher.expect("with none undone" if number == signal.SIGKILL else "starting another")
    launcher.expect(r"epoch \d+/")
    launcher.popen.terminate()
    stopped_at = re.search(r"stopped with a checkpoint of update (\S+)", launcher.finish(75))[1]
    assert f"from the checkpoint of update {stopped_at}" in accrual(*command, *settings).stderr
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "baseline")


SCRIPT = """
import accrual, torch
torch.manual_seed(0)
x = torch.randn(64, 3)
data = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
model[0].bias.requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
with accrual.join(model, loader, optimizer=optimizer, epochs=150, slots=2) as job:
    for x, y in job.batches():
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        job.step(loss)
"""


@pytest.mark.slow
def test_a_script_finds_the_standby_too(tmp_path, start):
    (tmp_path / "train.py").write_text(SCRIPT)
    script = ["--workers=1", "--", sys.executable, tmp_path / "train.py"]
    accrual("train", "--out", tmp_path / "baseline", *script)
    launcher = start("train", "--out", tmp_path / "out", "--standbys=1", *script)
    launcher.expect("ready to take over")
    launcher.expect(r"epoch \d+/")
    os.kill(first_server(launcher), signal.SIGKILL)
    assert "with none undone" in launcher.finish()
    assert model_bytes(tmp_path / "out") == model_bytes(tmp_path / "baseline")
