"""Python workers as processes: the example, `accrual train`, faults and installing."""

import os
import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.cluster import await_checkpoint, freeze, kill, thaw
from tests.external import (
    TINY,
    TRANSFORMER,
    example_command,
    external_job,
    language_model,
    short_text,
)
from tests.harness import ROOT, accrual, model_bytes, sets, summary, train

pytestmark = pytest.mark.slow

JOB = TRANSFORMER / "job.yaml"
# The loop's body and what follows it are the arguments.
SCRIPT = """
import sys, torch, accrual
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
with accrual.join(model, torch.ones(16, 1)) as job:
    for x in job.batches():
        exec(sys.argv[1])
        model(x).sum().backward()
        job.step(0)
exec(sys.argv[2])
"""


def script(inside="", after=""):
    return [sys.executable, "-c", SCRIPT, inside, after]


def test_the_transformer_matches_pytorch_after_20_updates(tmp_path):
    text = short_text(tmp_path, 640)
    in_order = sets(
        "training.epochs=1",
        "schedule=null",
        "data={partition: disjoint_contiguous, shuffle: false}",
    )
    result = train(JOB, tmp_path / "out", *in_order, "--", *example_command(text, "--dropout", 0))
    assert (result["updates"], result["workers"]) == (20, 2)

    torch.manual_seed(1)
    model = language_model["Transformer"](dropout=0)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    x, y = language_model["windows"](text.read_bytes())[:640]
    for rows in torch.arange(640).view(2, 20, 16).transpose(0, 1).flatten(1):
        optimizer.zero_grad()
        language_model["loss_of"](model(x[rows]), y[rows]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    expected = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    error = (torch.nn.utils.parameters_to_vector(model.parameters()) - expected).norm()
    print(
        f"error {error / expected.norm():.2g}, moved {(expected - start).norm() / start.norm():.2g}"
    )
    assert error < 1e-4 * expected.norm()
    assert error < 1e-3 * (expected - start).norm()


@pytest.mark.parametrize(
    ("shards", "settings"),
    [(1, []), (2, ["training.push_every=2", "training.compression=int8"])],
    ids=["plain", "shards, local passes and int8"],
)
def test_lost_workers_and_a_lost_server_change_no_byte(start, cluster, tmp_path, shards, settings):
    command = example_command(short_text(tmp_path, 50), *TINY)
    settings = sets(
        *settings,
        "training.epochs=40",
        "training.slots=3",
        "training.batch_size=4",
        "checkpoint.every_rounds=3",
    )
    train(JOB, tmp_path / "baseline", "--workers", 1, *settings, "--", *command)

    servers = cluster(JOB, shards, "--min-workers", 3, *settings)
    servers.serve_all()
    env = os.environ | {"ACCRUAL_SERVER": servers.addresses[0], "OMP_NUM_THREADS": "1"}
    killed, ended, survivor = (start(*command[1:], program=command[0], env=env) for _ in range(3))
    await_checkpoint(servers.leader, servers.out)
    # Keeps the job from ending too soon.
    freeze(survivor)
    kill(killed)
    ended.popen.terminate()
    assert "Traceback" not in ended.finish(75)
    kill(servers.leader)
    servers.serve(0)
    thaw(survivor)
    assert "resuming from the checkpoint" in servers.leader.finish()
    survivor.finish()
    assert summary(servers.out)["exact"]
    assert model_bytes(servers.out) == model_bytes(tmp_path / "baseline")


def test_train_lets_its_workers_go_on_after_the_job(tmp_path):
    job, out = external_job(tmp_path, {"consistency": "asp"}), tmp_path / "out"
    after = (
        "import os; rank = os.environ['LOCAL_RANK']; "
        "os.write(1, f'{rank} {torch.get_num_threads()} {model.weight.item()}\\n'.encode()); "
        "sys.exit(3 * int(rank))"
    )
    result = accrual("train", job, "--out", out, "--", *script(after=after), code=1)
    assert "has finished, but then a worker exited with code 3" in result.stderr
    weight = load_file(out / "model.safetensors")["weight"].item()
    assert {f"0 1 {weight}", f"1 1 {weight}"} <= set(result.stdout.splitlines())
    assert "already finished" in accrual("train", job, "--out", out, "--", "false").stderr
    assert "load_state_dict" in accrual("eval", out, code=2).stderr


def test_train_passes_the_command_on_as_it_is(tmp_path):
    words = ["[1,2]", "[]", "", "--", "--workers", "a b"]
    command = ["sh", "-c", 'printf "%s\\n" "$ACCRUAL_DATA_ROOT" "$@"', "sh", *words]
    flags = ["--out", tmp_path / "out", "--workers", 1, "--data-root", "rows", "--device", "cpu"]
    result = accrual("train", external_job(tmp_path), *flags, "--", *command, code=1)
    assert result.stdout.splitlines() == ["rows", *words]
    assert "--device, --lanes and the flags for GPUs are ignored" in result.stderr


def test_an_interruption_after_the_job_is_no_success(start, tmp_path):
    command = script(after="print('after', file=sys.stderr); import signal; signal.pause()")
    job = start(
        "train", external_job(tmp_path), "--out", tmp_path / "out", "--workers", 1, "--", *command
    )
    job.expect("^after")
    job.popen.terminate()
    assert "its workers were interrupted" in job.finish(75)


def test_an_exception_keeps_its_traceback_and_fails_the_job_in_the_end(tmp_path):
    command = ["--workers", 1, "--", *script("1 / 0")]
    log = accrual(
        "train", external_job(tmp_path), "--out", tmp_path / "out", *command, code=1
    ).stderr
    assert log.count("Traceback (most recent call last)") >= 2
    assert "fails wherever it runs: ZeroDivisionError: division by zero" in log


@pytest.mark.parametrize(
    ("arguments", "code", "complaint"),
    [
        ([], 2, "-- python train.py"),
        (["--", "no-such-program"], 2, "no-such-program: cannot run it"),
        (["--", "true"], 1, "ended before the job"),
        (["--workers", 1, "--", *script("sys.exit()")], 1, "ended before the job"),
        (
            ["--workers", 1, "--", "sh", "-c", "tail -f /dev/null --pid $PPID >&- 2>&- & exit 5"],
            1,
            "exited with code 5",
        ),
        (["--workers", 1, "--", *script("job.step(0)")], 2, "UsageError: no parameter has"),
    ],
    ids=["none", "missing", "no worker", "leaves early", "leaves a child", "usage error"],
)
def test_train_never_waits_for_a_command_that_will_not_work(tmp_path, arguments, code, complaint):
    result = accrual(
        "train", external_job(tmp_path), "--out", tmp_path / "out", *arguments, code=code
    )
    assert complaint in result.stderr


def test_the_manuals_script_runs(tmp_path):
    page = (ROOT / "docs/python.md").read_text()
    lines = re.search(r"```diff\n(.*?)```", page, re.DOTALL)[1].splitlines()
    (tmp_path / "train.py").write_text("\n".join(line[1:] for line in lines if line[:1] != "-"))
    accrual("train", "--", sys.executable, "train.py", cwd=tmp_path)
    assert summary(tmp_path / "runs/train")["train_loss"] < 0.01
