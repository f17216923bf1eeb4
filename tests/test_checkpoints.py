"""A run goes on from its folder, and never from anything else in silence."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cluster import await_checkpoint, caught_in, kill, trap
from tests.harness import ROOT, accrual, model_bytes, sets, summary, train

LONG = sets("training.epochs=30", "checkpoint.every_rounds=10")
CONSTANT = sets("schedule=null")


def checkpoints(out):
    return sorted((out / "checkpoints").glob("*.ckpt"))


def update_of(path):
    return int(re.search(r"-(\d+)\.", path.name)[1])


def resumed_from(log):
    return int(re.search(r"resuming from the checkpoint of update (\S+)", log)[1].replace(",", ""))


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture
def interrupted(tmp_path, small_job, start):
    """The folder of a job on two servers after Ctrl-C."""
    out = tmp_path / "out"
    job = start("train", small_job, "--out", out, "--servers", 2, *LONG)
    job.expect("epoch 3/")
    await_checkpoint(job, out, 3)
    os.killpg(job.pid, signal.SIGINT)
    assert "resumes the job" in job.finish(75)
    return out


def test_ctrl_c_loses_no_update(tmp_path, small_job, interrupted):
    train(small_job, tmp_path / "baseline", *LONG)
    updates = summary(interrupted)["updates"]
    first, *kept = checkpoints(interrupted)
    assert update_of(first) == 0, "it is kept for audits"
    assert len(kept) == 2 * 3
    # Paths and checkpoint settings may change, and so may the numbers of processes.
    moved = shutil.move(small_job.parent, tmp_path / "moved")
    (moved / "x.npy").rename(moved / "images.npy")
    changes = [f"data.{split}.features=images.npy" for split in ("train", "validation")]
    changes = sets(*changes, "checkpoint={keep: 1}")
    result = accrual("train", moved / "job.yaml", "--out", interrupted, *LONG, *changes)
    assert resumed_from(result.stderr) == updates
    assert model_bytes(interrupted) == model_bytes(tmp_path / "baseline")
    assert len(checkpoints(interrupted)) == 1


def test_a_second_signal_does_not_wait_for_a_disk_that_hangs(small_job, cluster):
    job = cluster(small_job, 1, "--min-workers", 2, *LONG)
    job.serve(0)
    job.worker()
    job.leader.expect("joined with")
    pipe = trap(job.out / "checkpoints/0001-0000000010.0-of-1.ckpt")
    job.worker()
    with caught_in(pipe):
        while job.leader.popen.poll() is None:
            job.leader.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.leader.popen.wait(0.5)
    job.leader.finish(75)


def test_eval_and_predict_use_an_unfinished_runs_checkpoint(small_job, interrupted):
    result = accrual("eval", interrupted, "--json")
    assert f"checkpoint of update {summary(interrupted)['updates']}" in result.stderr
    predicted = accrual("predict", interrupted, small_job.parent / "x.npy").stdout.split()
    accuracy = np.mean(np.array(predicted, int) == np.load(small_job.parent / "y.npy"))
    assert json.loads(result.stdout)["accuracy"] == accuracy > 0.3


@pytest.mark.parametrize("shard", [0, 1])
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, small_job, interrupted, shard):
    train(small_job, tmp_path / "baseline", *LONG)
    files = checkpoints(interrupted)[shard::2]
    damage(files[-1])
    log = accrual("train", small_job, "--out", interrupted, "--servers", 2, *LONG).stderr
    assert f"{files[-1]} is damaged" in log
    assert resumed_from(log) == update_of(files[-2])
    assert model_bytes(interrupted) == model_bytes(tmp_path / "baseline")


def test_without_a_good_checkpoint_it_refuses(small_job, interrupted):
    for path in checkpoints(interrupted)[::2]:
        damage(path)
    before = {path: path.read_bytes() for path in checkpoints(interrupted)}
    command = ["train", small_job, "--out", interrupted, *LONG]
    assert "no checkpoint that is whole and good" in accrual(*command, code=2).stderr
    assert {path: path.read_bytes() for path in checkpoints(interrupted)} == before
    shutil.rmtree(interrupted / "checkpoints")
    (interrupted / "best.safetensors").unlink()
    assert "no checkpoint that is whole and good" in accrual(*command, code=2).stderr


def test_a_changed_job_or_changed_data_is_refused(small_job, interrupted):
    command = ["train", small_job, "--out", interrupted, *LONG]
    log = accrual(*command, *sets("optimizer.lr=0.01", "training.epochs=29"), code=2).stderr
    assert "optimizer.lr: 0.05 -> 0.01; training.epochs: 30 -> 29" in log
    assert f"--resume-from {interrupted}" in log
    assert "--overwrite" in log
    labels = small_job.parent / "y.npy"
    np.save(labels, np.load(labels)[::-1])
    assert "data.train differs" in accrual(*command, code=2).stderr


def test_raising_the_epochs_continues_a_finished_job(tmp_path, small_job):
    longer = sets("training.epochs=4")
    train(small_job, tmp_path / "straight", *CONSTANT, *longer)
    out = tmp_path / "out"
    train(small_job, out, *CONSTANT)
    short = model_bytes(out)

    wrong = sets("data.train.labels=none.npy")
    accrual("train", small_job, "--out", out, *CONSTANT, *longer, *wrong, code=2)
    assert "already finished" in accrual("train", small_job, "--out", out, *CONSTANT).stderr

    job = out / "job.yaml"
    job.write_text(job.read_text().replace("  epochs: 2", "  epochs: 4"))
    assert "rises from 2 to 4" in accrual("train", job, "--out", out).stderr
    assert model_bytes(out) == model_bytes(tmp_path / "straight")
    assert (out / "model-epoch-2.safetensors").read_bytes() == short
    assert summary(out)["exact"]


def test_raising_the_epochs_says_what_it_does_to_a_cosine(tmp_path, small_job):
    settings = sets("schedule={type: cosine}")
    train(small_job, tmp_path, *settings)
    log = accrual(
        "train", small_job, "--out", tmp_path, *settings, *sets("training.epochs=4")
    ).stderr
    assert "the rate jumps from 0 to 0.025" in log
    assert not summary(tmp_path)["exact"]


def test_resume_from_carries_over_what_still_fits(tmp_path, small_job, interrupted):
    def go_on(name, *settings, code=0):
        arguments = ["--out", tmp_path / name, "--resume-from", interrupted]
        return accrual("train", small_job, *arguments, *LONG, *sets(*settings), code=code).stderr

    train(small_job, tmp_path / "baseline", *LONG)
    go_on("same")
    assert model_bytes(tmp_path / "same") == model_bytes(tmp_path / "baseline")
    assert "already finished" in go_on("same")

    log = go_on("other", "optimizer={type: adam}", "training.slots=3", "training.epochs=25")
    assert "starts over" in log
    assert "starts afresh" in log
    assert summary(tmp_path / "other")["examples"] == 25 * 1001
    assert "epoch 1/" not in log

    assert "raise training.epochs" in go_on("none", "training.epochs=2", code=2)
    wider = "model.layers.0.conv2d.out_channels=7"
    assert "other parameters" in go_on("none", wider, code=2)


def test_the_initial_weights_may_move_but_not_change(tmp_path, small_job):
    train(small_job, tmp_path / "a")
    train(small_job, tmp_path / "b", *sets("seed=2"))
    moved = shutil.copy(tmp_path / "a/model.safetensors", tmp_path / "moved.safetensors")
    command = ["train", small_job, "--out", tmp_path / "out", "--set"]
    accrual(*command, f"model.init={tmp_path}/a/model.safetensors")
    assert "already finished" in accrual(*command, f"model.init={moved}").stderr
    other = accrual(*command, f"model.init={tmp_path}/b/model.safetensors", code=2)
    assert "model.init: " in other.stderr


def test_a_job_that_failed_at_once_can_be_mended(tmp_path, small_job):
    accrual("train", small_job, "--out", tmp_path, *sets("optimizer={lr: 1e38}"), code=1)
    assert train(small_job, tmp_path)["status"] == "finished"


def test_files_that_cannot_be_written_keep_the_older_checkpoints(tmp_path, small_job, cluster):
    job = cluster(small_job, 1, *sets("training.epochs=1000000", "checkpoint.every_rounds=10"))
    job.serve(0)
    job.worker()
    await_checkpoint(job.leader, job.out, 3)
    unlimited = resource.prlimit(job.leader.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(job.leader.pid, resource.RLIMIT_FSIZE, (100_000, unlimited[1]))
    kept = job.leader.expect(r"no checkpoint of .*File too large; the one of update (\d+) is")[1]
    job.leader.expect("no checkpoint of")
    first, _, _, newest = map(update_of, checkpoints(job.out))
    assert (first, newest) == (0, int(kept))
    assert "File too large" in job.status()["checkpoint_error"]
    resource.prlimit(job.leader.pid, resource.RLIMIT_FSIZE, unlimited)
    job.leader.expect("checkpoints are being written again")


def test_workers_do_not_follow_a_server_that_has_lost_its_state(tmp_path, small_job, cluster):
    job = cluster(small_job, 1, *sets("training.epochs=1000000"))
    job.serve(0)
    worker = job.worker()
    job.leader.expect("epoch 1/")
    kill(job.leader)
    job.serve(0, out=tmp_path / "empty")
    assert "the server has lost its state" in worker.finish(1)
    job.leader.expect("was refused: .* lost its state")


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").iterdir()), ids=lambda p: p.name
)
@pytest.mark.parametrize("servers", [1, 2])
def test_every_stored_format_resumes(tmp_path, fixture, servers):
    folder = shutil.copytree(fixture, tmp_path / "copy")
    out = folder / "run"
    newest = update_of(checkpoints(out)[-1])
    log = accrual("train", folder / "job.yaml", "--out", out, "--servers", servers).stderr
    assert resumed_from(log) == newest > 0
    assert summary(out)["examples"] == 6 * 50
    # The last bits depend on the processor.
    resumed = load_file(out / "model.safetensors")
    for name, expected in load_file(folder / "expected.safetensors").items():
        np.testing.assert_allclose(resumed[name], expected, atol=1e-5)
