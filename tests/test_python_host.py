"""Scripts on one host, whose server shares no memory with them, and their agents."""

import os
import select
import signal
import sys
from pathlib import Path

import pytest

from tests.cluster import freeze, kill, pidfd_open, thaw
from tests.harness import TIMEOUT, accrual, lines_of, model_bytes, sets, summary

pytestmark = pytest.mark.slow

# Dropout, a frozen layer, weighted means and a stream. It waits at update 5 for the file `go`.
SCRIPT = """
import os, sys, time, torch, accrual
torch.manual_seed(0)
torch.set_num_threads(1)
frozen = torch.nn.Linear(8, 600).requires_grad_(False)
layers = torch.nn.Linear(600, 600), torch.nn.Dropout(), torch.nn.Linear(600, 600)
model = torch.nn.Sequential(frozen, *layers)
rows = torch.randn(9, 70, 8)
read = lambda shard, start: rows[shard, start : 40 + 3 * shard]
stream = accrual.Stream(range(9), read, shuffle=16)
optimizer = torch.optim.AdamW(model.parameters(), 0.001)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
options = dict(epochs=3, slots=4, batch_size=4, clip_norm=1, ema=0.9, out="runs/own")
with accrual.join(model, stream, optimizer=optimizer, scheduler=scheduler, **options) as job:
    for x in job.batches():
        print("update", job.update, file=sys.stderr, flush=True)
        while job.update == 5 and not os.path.exists("go"):
            time.sleep(0.01)
        if os.environ.get("FAIL_AT") == str(job.update):
            raise KeyError("my own")
        loss = model(x).square().mean()
        loss.backward()
        job.step(loss, weight=(x > 0).sum())
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    (folder / "go").touch()
    accrual("train", "--servers", 2, "--", sys.executable, "-c", SCRIPT, cwd=folder)
    return folder / "runs/own"


@pytest.fixture
def script(start, tmp_path):
    def start_script(**variables):
        return start("-c", SCRIPT, program=sys.executable, cwd=tmp_path, env=os.environ | variables)

    return start_script


def far_server(serving, workers):
    flags = ["--transport", "grpc", "--min-workers", workers, "--lease", 1, "--linger", 600]
    return serving(None, 1, *flags, *sets("checkpoint.every_rounds=4"))


def children(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    pids = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
    lines = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in pids}
    return {words[1]: pid for pid, words in lines.items() if words[1:]}


def test_a_hosts_scripts_pull_and_push_once(serving, script, tmp_path, expected):
    (tmp_path / "go").touch()
    servers = far_server(serving, 2)
    for process in [script(), script()]:
        assert "update 50" in process.finish()
    assert model_bytes(servers.out) == model_bytes(expected)
    assert lines_of(servers.out, "joined")[-1]["lanes"] == 2
    for key in "bytes_pushed", "bytes_pulled":
        assert summary(servers.out)[key] == summary(servers.out)["updates"] * 4 * 2 * (
            360_000 + 640
        )


@pytest.mark.parametrize("fault", ["first", "second", "agent", "frozen", "server", "error"])
def test_no_fault_on_a_host_changes_the_model(serving, script, tmp_path, expected, fault):
    servers = far_server(serving, 1)
    first = script()
    first.expect("update 5")
    second = script(FAIL_AT="9") if fault == "error" else script()
    servers.leader.expect("joined with 2 lane")
    second.expect("update 5")
    if fault in ("first", "second"):
        kill(first if fault == "first" else second)
    elif fault == "agent":
        os.kill(children(first)["agent"], signal.SIGKILL)
    elif fault == "frozen":
        freeze(second)
    elif fault == "server":
        kill(servers.leader)
        servers.serve(0)
    (tmp_path / "go").touch()
    if fault == "frozen":
        first.expect("update 20")
        thaw(second)
    for name, process in [("first", first), ("second", second)]:
        if name != fault:
            process.finish(1 if (name, fault) == ("second", "error") else 0)
    assert model_bytes(servers.out) == model_bytes(expected)


def test_a_script_alone_outlives_its_server_and_leaves_nothing_behind(script, tmp_path, expected):
    process = script()
    process.expect("update 5")
    os.kill(children(process)["server"], signal.SIGKILL)
    (tmp_path / "go").touch()
    process.expect("starting another")
    process.expect("update 20")
    freeze(process)
    ends = [pidfd_open(children(process)[name]) for name in ("server", "agent")]
    kill(process)
    for end in ends:
        assert select.select([end], [], [], TIMEOUT)[0]
    assert summary(tmp_path / "runs/own")["status"] == "interrupted"
    assert "update 10\n" not in script().finish()
    assert model_bytes(tmp_path / "runs/own") == model_bytes(expected)
