"""Work that hangs is named, given away and started again; work that is only held up is not."""

import os
import pty
import queue
import re
import shutil
import subprocess
import sys
import urllib.request

import numpy as np
import pytest
from PIL import Image

from accrual._messages import Lease
from accrual._watchdog import Watchdog
from tests.cluster import thaw
from tests.external import external_job
from tests.harness import BINARY, TIMEOUT, accrual, example, model_bytes, require, save_job, train

pytestmark = pytest.mark.slow

# Its arguments are a place, what to do the first time there, and a file that notes that.
SCRIPT = """
import ctypes, os, pathlib, signal, sys, threading, time, torch, accrual
place, action, note = sys.argv[1:]

def reach(here):
    if here == place and not os.path.exists(note):
        pathlib.Path(note).touch()
        exec(action)

class Rows:
    def __len__(self):
        return 32
    def __getitem__(self, row):
        reach("rows" if joined else "the sample")
        return torch.tensor([row / 32])

def validate(x):
    if place == "each validation":
        exec(action)
    return model(x).mean()

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
model(torch.ones(1)).backward()
reach("start")
joined = False
with accrual.join(model, Rows(), validation=Rows(), validate=validate) as job:
    joined = True
    for x in job.batches():
        reach("loop")
        loss = (model(x) - 1).square().mean()
        loss.backward()
        job.step(loss)
"""
BLOCK = "threading.Event().wait()"
AGAIN = "os.remove(note); "


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return external_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def baseline(job):
    train(
        job, job.parent / "baseline", "--workers", 1, "--", sys.executable, "-c", SCRIPT, "", "", ""
    )
    return model_bytes(job.parent / "baseline")


@pytest.fixture
def script(tmp_path):
    return lambda place, action: [sys.executable, "-c", SCRIPT, place, action, tmp_path / "note"]


@pytest.fixture
def run(job, script, tmp_path):
    """Returns the log of `accrual train`."""

    def run_script(place, action, *flags, workers=1, code=0):
        flags = ["--out", tmp_path / "out", "--workers", workers, *flags]
        return accrual("train", job, *flags, "--", *script(place, action), code=code).stderr

    return run_script


@pytest.mark.parametrize("place", ["loop", "rows"])
def test_a_lone_python_worker_that_blocks_is_named_and_replaced(run, baseline, tmp_path, place):
    log = run(place, BLOCK, "--hang-timeout", 1)
    assert re.search(r"worker 0 \(.*\) has stalled in round 1.*(\n    .*)*, in reach\n", log)
    assert re.search(r"worker 0 \(.*\) was dropped: it hung", log)
    assert log.count("a worker hung; starting another") == 1
    assert model_bytes(tmp_path / "out") == baseline


def test_a_worker_that_blocks_in_the_sample_of_its_rows_is_replaced(run, baseline, tmp_path):
    log = run("the sample", BLOCK, "--hang-timeout", 1)
    assert re.search(r"(?s)has stalled before it joined.* in reach\n", log)
    assert log.count("a worker hung; starting another") == 1
    assert model_bytes(tmp_path / "out") == baseline


def test_a_call_that_keeps_the_gil_is_named_and_ended(run, baseline, tmp_path):
    log = run("loop", "ctypes.PyDLL(None).pause()", "--hang-timeout", 1)
    assert re.search(r"(?s)no Python has run.* in reach\n.*has hung.* in reach\n", log)
    assert log.count("a worker hung; starting another") == 1
    assert model_bytes(tmp_path / "out") == baseline


def test_work_that_hangs_everywhere_fails_the_job(run):
    log = run("loop", AGAIN + BLOCK, "--hang-timeout", 0.6, code=1)
    assert "error: the work in round 1 hangs wherever it runs: 3 times" in log


@pytest.mark.parametrize(
    ("place", "action"),
    [
        (
            "loop",
            "torch.compile(lambda: torch.ones(1) + 1, backend=lambda g, _: time.sleep(3) or g)()",
        ),
        ("each validation", "time.sleep(0.4)"),
    ],
    ids=["compiles", "validates"],
)
def test_slow_work_survives(run, baseline, tmp_path, place, action):
    assert "hung for" not in run(place, action, "--hang-timeout", 2)
    assert model_bytes(tmp_path / "out") == baseline


def await_stall(servers, seconds):
    while servers.status()["workers"][0]["seconds_stalled"] < seconds:
        pass


@pytest.mark.parametrize(
    ("prefix", "action"),
    [([], "breakpoint()"), (["strace", "-o", os.devnull, "-e", "trace=none"], "input()")],
    ids=["pdb", "tracer"],
)
def test_a_debugged_worker_keeps_its_work(job, serving, start, script, baseline, prefix, action):
    require(*prefix[:1])
    servers = serving(job, 1, "--hang-timeout", 1, "--linger", 0)
    program, *arguments = script("loop", action)
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        worker = start(*arguments, program=program, prefix=prefix, stdin=stdin)
        servers.leader.expect("a debugger has it")
        await_stall(servers, 2)
        keys.write(b"continue\n")
        worker.finish()
    assert "dropped" not in servers.leader.finish()
    assert model_bytes(servers.out) == baseline


def test_a_suspended_worker_loses_its_work_but_lives(job, serving, start, script, baseline):
    servers = serving(job, 1, "--hang-timeout", 1, "--linger", 0)
    program, *arguments = script("loop", "os.kill(os.getpid(), signal.SIGSTOP)")
    worker = start(*arguments, program=program)
    servers.leader.expect("was dropped")
    thaw(worker)
    worker.finish()
    assert model_bytes(servers.out) == baseline


def test_waiting_for_a_server_is_no_stall():
    told = queue.SimpleQueue()
    watchdog = Watchdog(told.put)
    with watchdog.over(Lease(id=7, warn_seconds=0.01)):
        with watchdog.waiting():
            assert [told.get(timeout=TIMEOUT).stack for _ in range(3)] == [""] * 3
        while not (stall := told.get(timeout=TIMEOUT)).stack:
            pass
    watchdog.close()
    assert stall.lease == 7
    assert "in test_waiting_for_a_server_is_no_stall" in stall.stack


def test_a_native_worker_whose_read_never_returns_is_named_and_ended(cluster, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 4, 4), np.uint8)
    for index, image in enumerate(pixels):
        (folder := tmp_path / f"job/images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{index}.png")
    model = {"input": [1, 4, 4], "layers": [{"flatten": {}}, {"linear": {"out_features": 2}}]}
    keys = {"data": {"train": {"path": "images"}}, "optimizer": {"type": "sgd", "lr": 0.01}}
    training = {"slots": 2, "batch_size": 2}
    job = save_job(tmp_path / "job", {"model": model, "training": training, **keys})
    train(job, tmp_path / "baseline")
    shutil.copytree(job.parent, tmp_path / "copy")

    servers = cluster(job, 1, "--min-workers", 2, "--hang-timeout", 3, "--monitor", "127.0.0.1:0")
    monitor = servers.serve(0).expect(r"monitor on (http://[^/\s]+)")[1]
    stuck = servers.worker("--data-root", tmp_path / "copy")
    servers.leader.expect("joined")
    for image in tmp_path.glob("copy/images/*/*.png"):
        image.unlink()
        os.mkfifo(image)
    healthy = servers.worker()
    servers.leader.expect(rf":{stuck.pid}\) has stalled in round 1")
    servers.leader.expect("^    accrual::Dataset::Gather")
    assert urllib.request.urlopen(f"{monitor}/healthz").read() == b"stalled\n"
    assert "has hung" in stuck.finish(62)
    healthy.finish()
    assert "was dropped: it hung" in servers.leader.finish()
    assert model_bytes(servers.out) == model_bytes(tmp_path / "baseline")


def test_a_native_workers_long_local_pass_survives(tmp_path):
    job = example("bsp")
    job["training"].update(epochs=1, slots=1, push_every=1000)
    flags = ["--out", tmp_path / "out", "--workers", 1, "--hang-timeout", 1]
    assert "dropped" not in accrual("train", save_job(tmp_path, job), *flags).stderr


def test_a_script_that_fails_before_it_joins_ends_train_with_its_exception(run):
    log = run("start", AGAIN + "open('/no/data.csv')", code=1)
    assert log.count("Traceback") == 1
    assert log.endswith("FileNotFoundError: [Errno 2] No such file or directory: '/no/data.csv'\n")


def test_it_does_so_too_when_the_job_resumes(run, job, tmp_path):
    run("", "")
    command = ["--", sys.executable, "-c", "import no_such_module"]
    flags = ["--out", tmp_path / "out", "--set", "training.epochs=2"]
    log = accrual("train", job, *flags, *command, code=1).stderr
    assert "starting another" not in log
    assert log.endswith("ModuleNotFoundError: No module named 'no_such_module'\n")


@pytest.mark.parametrize(
    ("place", "action"), [("start", "os.kill(os.getpid(), signal.SIGKILL)"), ("loop", "1 / 0")]
)
def test_a_script_that_is_killed_or_fails_at_its_work_is_started_again(
    run, baseline, tmp_path, place, action
):
    assert run(place, action).count("starting another") == 1
    assert model_bytes(tmp_path / "out") == baseline


def test_a_script_keeps_a_terminal_as_its_standard_error(job, tmp_path):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", "import os; raise ValueError(os.isatty(2))"]
    with open(screen, "rb", buffering=0) as output, open(terminal, "wb") as stderr:
        arguments = [BINARY, "train", job, "--out", tmp_path / "out", "--workers", "1", "--"]
        subprocess.run([*arguments, *command], stderr=stderr, timeout=TIMEOUT, check=False)
        stderr.write(b"the end")
        stderr.flush()
        text = b""
        while not text.endswith(b"the end"):
            text += output.read(4096)
    assert text.endswith(b"before it had any work: ValueError: True\r\nthe end")
