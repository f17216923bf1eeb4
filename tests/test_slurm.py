"""The scripts of deploy/slurm, under a real Slurm."""

import contextlib
import json
import os
import re
import shlex
import shutil
import stat
import sys
from pathlib import Path

import pytest
import yaml

from tests.external import TINY, TRANSFORMER, example_command, readme_script, short_text
from tests.harness import (
    BINARY,
    ROOT,
    accrual,
    example,
    fashion,
    model_bytes,
    require,
    summary,
    train,
    write_job,
)
from tests.slurm import PROGRAMS, Slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

# A worker that waits for the file "go" before it starts, and stops itself once the run has ended
# an epoch, unless there is a file "free". So a test finds the job half done.
HELD_WORKER = """#!/bin/bash
until [ -e go ]; do sleep 0.05; done
[ -e free ] && exec accrual worker
accrual worker &
out=${ACCRUAL_SERVER_FILE%/*/*}
until [ "$out/job.yaml" -nt go ] && grep -qs '"event":"epoch"' "$out/metrics.jsonl"; do
  sleep 0.01
done
kill -STOP $!
echo "task $SLURM_PROCID holds worker $!"
wait $!
"""
# Slurm's linuxproc cannot find, and so cannot end, a process with a space in its own name.
HELD = ["the scripts/held"]

# The same for a job with a standby, which has caught up before the first round.
TWINS_WORKER = """
[ -e free ] && exec accrual worker
log=slurm-$SLURM_JOB_ID.out
until [ $SLURM_PROCID = 0 ] || grep -q 'ready to take over' $log; do sleep 0.05; done
accrual worker &
until grep -q 'epoch 1/' $log; do sleep 0.01; done
kill -STOP $!
echo "task $SLURM_PROCID holds worker $!"
wait $!
"""

# Reports what a worker would be given, and does no work.
PROBE = """#!/bin/bash
[ "$CUDA_DEVICE_ORDER" = PCI_BUS_ID ] && echo "in Slurm's order"
echo "probe ${SLURM_RESTART_COUNT:-0}|$SLURMD_NODENAME/$CUDA_VISIBLE_DEVICES|$ACCRUAL_DEVICE|$*|"
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    require(*PROGRAMS, "openssl", root=True)
    with contextlib.closing(Slurm(tmp_path_factory.mktemp("slurm"))) as slurm:
        slurm.await_ready()
        yield slurm


@pytest.fixture(scope="module")
def job_file(slurm, tmp_path_factory):
    job = example("bsp")
    job["training"].update(epochs=12, batch_size=16)
    images, labels = fashion("train")
    folder = tmp_path_factory.mktemp("job") / "the job"
    return write_job(folder, job, images[:1001], labels[:1001], validate=True)


@pytest.fixture(scope="module")
def expected(job_file):
    """The folder of an undisturbed `accrual train`."""
    train(job_file, job_file.parent / "expected")
    return job_file.parent / "expected"


@pytest.fixture
def home(tmp_path):
    """Where jobs are submitted. Every path has a space in it."""
    home = tmp_path / "my home"
    shutil.copytree(ROOT / "deploy/slurm", home / "the scripts")
    (home / "bin").mkdir()
    (home / "bin/accrual").symlink_to(Path(BINARY).resolve())
    for name, text in {HELD[0]: HELD_WORKER, "probe": PROBE}.items():
        (home / name).write_text(text)
        (home / name).chmod(0o755)
    (home / "go").touch()
    return home


@pytest.fixture
def out(home):
    return home / "the run"


@pytest.fixture
def submit(slurm, job_file, home, out):
    def submit_script(*options, script="train", job=job_file, to=out.name, worker=(), **variables):
        path = f"{home}/bin:{os.environ['PATH']}"
        return slurm.submit(
            *("--ntasks=2", "--time=60", *options, f"the scripts/{script}.sbatch"),
            *((job, to, *worker) if job else (to, "--", *worker)),
            cwd=home,
            **{"PATH": path, "ACCRUAL_LANES": 1} | variables,
        )

    yield submit_script
    slurm.cancel_all()


def held_workers(job):
    return [job.expect(rf"task {task} holds worker (\d+)")[1] for task in range(2)]


def servers(slurm):
    """The node of each server by its process id, the first server's before the second's."""
    search = "grep -lz ^--address-file= /proc/[0-9]*/cmdline"
    pids = re.findall(r"\d+", slurm.run("bash", "-c", search, check=False).stdout)
    found = []
    for pid in pids:
        text = slurm.run("cat", f"/proc/{pid}/cmdline", f"/proc/{pid}/environ").stdout
        if text.startswith("accrual\0"):
            found.append(
                ("--standby-for" in text, pid, re.search(r"SLURMD_NODENAME=(\w+)", text)[1])
            )
    return {pid: node for _, pid, node in sorted(found)}


def kill_the_leader(slurm, submit, *options, **settings):
    """Returns a job whose standby has taken over, its held workers, and its servers' nodes."""
    settings |= {"ACCRUAL_STANDBYS": 1, "ACCRUAL_MIN_WORKERS": 2}
    job = submit(*options, worker=["bash", "-c", TWINS_WORKER], **settings)
    workers, nodes = held_workers(job), servers(slurm)
    slurm.run("bash", "-c", f"kill -KILL {next(iter(nodes))}")
    job.expect("a server exited with 137; starting another")
    job.expect("(?s)with none undone.*ready to take over")
    return job, workers, list(nodes.values())


def resume(job, home, out, expected):
    """Checks that the job was requeued with a checkpoint of its last update, and resumes it."""
    job.await_requeue()
    interrupted = summary(out)
    assert interrupted["status"] == "interrupted"
    assert 0 < interrupted["updates"] < summary(expected)["updates"]
    (home / "free").touch()
    job.update("TimeLimit=60")
    job.release()
    log = job.finish()
    assert f"resuming from the checkpoint of update {interrupted['updates']}\n" in log
    assert model_bytes(out) == model_bytes(expected)
    assert not any(path.is_dir() for path in out.glob(".slurm-*"))
    return log


def test_python_workers_run_to_their_own_end(submit, home, out):
    worker = example_command(short_text(home, 64), *TINY)
    variables = {"ACCRUAL_MIN_WORKERS": 2, "PYTHONPATH": ROOT / "python", "OMP_NUM_THREADS": 1}
    variables["ACCRUAL_BINARY"] = home / "bin/accrual"
    log = submit(job=TRANSFORMER / "job.yaml", worker=worker, **variables).finish()
    assert "with TLS" in log
    assert log.count("'The ") == 1
    assert summary(out)["examples"] == 4 * 64


def test_a_script_needs_no_job_file_and_may_start_after_the_end(submit, home, out):
    script = readme_script() + "print('ends with', model.weight.tolist(), flush=True)\n"
    (home / "train.py").write_text(script)
    late = 'until [ $SLURM_PROCID = 0 -o -e late ]; do sleep 0.05; done; exec "$0" train.py'
    variables = {"PYTHONPATH": ROOT / "python", "ACCRUAL_BINARY": home / "bin/accrual"}
    # A server that went by this would be gone before the late task starts.
    variables["ACCRUAL_LINGER"] = 0
    job = submit(job=None, worker=["bash", "-c", late, sys.executable], **variables)
    weights = job.expect(r"ends with \[.*\]")[0]
    (home / "late").touch()
    assert job.finish().count(weights) == 2
    assert summary(out)["train_loss"] < 0.01


@pytest.mark.parametrize(
    ("setting", "state", "code"),
    [("training.epochs=1", "COMPLETED", 0), ("optimizer.lr=1e30", "FAILED", 1)],
)
def test_a_task_that_never_leaves_does_not_hold_the_allocation(submit, setting, state, code):
    worker = ["bash", "-c", "accrual worker; exec sleep infinity"]
    submit(worker=worker, ACCRUAL_SET=setting).finish(state, code)


def test_a_job_is_secured_and_outlives_a_worker(slurm, submit, out, expected):
    job = submit(worker=HELD)
    first, second = held_workers(job)

    private = out / f".slurm-{job.id}"
    for path in [private, private / "token"]:
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    token = (private / "token").read_text()
    watch = shlex.split(job.expect("to watch: (.*)")[1])
    assert "training" in slurm.run(*watch, PATH=f"{out.parent}/bin:{os.environ['PATH']}").stdout
    status = [BINARY, "status", watch[-1], "--connect-timeout", 1]
    assert "token is wrong" in slurm.run(*status, check=False, ACCRUAL_TOKEN="x" * 16).stderr
    plain = ["--token-file", private / "token", "--insecure"]
    assert "only TLS" in slurm.run(*status, *plain, check=False).stderr

    slurm.run("bash", "-c", f"kill -KILL {first}")
    job.expect("task 0: Exited with exit code 137")
    slurm.run("bash", "-c", f"kill -CONT {second}")
    assert token not in job.finish()
    assert model_bytes(out) == model_bytes(expected)
    assert not private.exists()


def test_a_worker_that_hung_is_started_again(submit, out, expected):
    once = "mkdir hung$SLURM_PROCID 2>/dev/null && exit 62; exec accrual worker"
    assert submit(worker=["bash", "-c", once]).finish().count("hung; starting another") == 2
    assert model_bytes(out) == model_bytes(expected)


def test_a_barred_worker_is_not_started_again(submit, out):
    barred = "[ $SLURM_PROCID = 0 ] && exec accrual worker; echo started >>barred; exit 63"
    log = submit(worker=["bash", "-c", barred], ACCRUAL_SET="training.epochs=1").finish()
    assert "task 1: Exited with exit code 63" in log
    assert (out.parent / "barred").read_text() == "started\n"


def test_a_server_that_dies_is_started_again_and_overwrites_once(slurm, submit, out, expected):
    job = submit(worker=HELD, ACCRUAL_OVERWRITE="true")
    workers = held_workers(job)
    (server,) = servers(slurm)
    slurm.run("bash", "-c", f"kill -KILL {server}; kill -CONT {' '.join(workers)}")
    assert "resuming from the checkpoint" in job.finish()
    assert model_bytes(out) == model_bytes(expected)


def test_a_standby_on_another_node_outlives_the_leader(slurm, submit, out, expected):
    options = ["--partition=gpu", "--nodes=2", "--ntasks-per-node=1", "--gpus-per-task=1"]
    job, workers, nodes = kill_the_leader(slurm, submit, *options, ACCRUAL_DEVICE="cpu")
    assert nodes == ["gpu1", "gpu2"]
    slurm.run("bash", "-c", f"kill -CONT {' '.join(workers)}")
    log = job.finish()
    assert "resuming from the checkpoint" not in log
    assert log.count("starting another") == 1
    assert model_bytes(out) == model_bytes(expected)


def test_a_standby_that_leads_writes_the_checkpoint_of_a_requeue(
    slurm, submit, home, out, expected
):
    job, _, _ = kill_the_leader(slurm, submit, "--partition=gpu", "--nodes=2", ACCRUAL_LEASE=4)
    slurm.run("scontrol", "requeue", job.id)
    resume(job, home, out, expected)


def test_a_run_in_a_bucket_is_requeued_with_both_servers(slurm, submit, home, bucket, expected):
    settings = bucket.environment | {"ACCRUAL_STAGING": home / "staging", "ACCRUAL_OVERWRITE": "y"}
    with slurm.expose(int(bucket.endpoint.rpartition(":")[2])):
        job, _, nodes = kill_the_leader(slurm, submit, to=bucket.url("run"), **settings)
        assert nodes == ["node", "node"]
        slurm.run("scancel", "--batch", "--signal=USR1", job.id)
        job.await_requeue()
        updates = json.loads(bucket.get("run/summary.json"))["updates"]
        assert 0 < updates < summary(expected)["updates"]
        (home / "free").touch()
        job.release()
        assert f"resuming from the checkpoint of update {updates}\n" in job.finish()
    assert bucket.get("run/model.safetensors") == model_bytes(expected)
    assert not any(path.is_dir() for path in [*home.glob(".slurm-*"), *home.glob("s3:")])


def test_a_worker_that_always_hangs_is_given_up(submit):
    job = submit(worker=["bash", "-c", "exit 62"], ACCRUAL_MAX_RESTARTS=2)
    assert job.finish("FAILED", 1).count("hung; starting another") == 2 * 2


def test_the_defaults_train_the_same_model(submit, out, expected):
    log = submit(ACCRUAL_LANES="", ACCRUAL_MIN_WORKERS=2).finish()
    assert re.search(r"listening on \S+ with TLS", log)
    assert "error" not in log
    assert model_bytes(out) == model_bytes(expected)


def test_the_users_own_credentials_serve_for_mutual_tls(slurm, submit, home, out):
    request = "openssl req -x509 -nodes -newkey rsa:2048 -keyout key.pem -out cert.pem -subj /CN=a"
    slurm.run(*request.split(), "-addext", "subjectAltName=DNS:node", cwd=home)
    job = submit(
        worker=["bash", "-c", '[ -z "$ACCRUAL_TOKEN_FILE" ] && exec accrual worker'],
        ACCRUAL_TOKEN="a-token-of-the-user",
        ACCRUAL_TLS_KEY="key.pem",
        ACCRUAL_SET="training.epochs=1",
        **{f"ACCRUAL_TLS_{use}": "cert.pem" for use in ["CERT", "CA", "CLIENT_CA"]},
    )
    assert "a-token-of-the-user" not in job.finish()
    assert summary(out)["status"] == "finished"


def test_a_job_needs_no_openssl_and_is_plain_only_if_told(submit, home, out):
    programs = "bash env grep mkdir nsenter od rm sbatch sleep srun touch tr"
    for program in programs.split():
        (home / "bin" / program).symlink_to(shutil.which(program))
    settings = {"PATH": home / "bin", "ACCRUAL_SET": "training.epochs=1"}
    assert "with TLS" in submit(**settings).finish()
    plain = {"ACCRUAL_INSECURE": "true", "ACCRUAL_OVERWRITE": "true"}
    assert "with TLS" not in submit(**settings, **plain).finish()
    assert summary(out)["status"] == "finished"


@pytest.mark.parametrize(
    ("variables", "code", "message"),
    [
        ({"ACCRUAL_SET": "training.epoch=1"}, 2, "training.epoch"),
        ({"ACCRUAL_SET": "optimizer.lr=1e30"}, 1, "NaN"),
        ({"ACCRUAL_DATA_ROOT": "/nowhere"}, 1, "no worker is left"),
        ({"ACCRUAL_TLS_CERT": "cert.pem"}, 2, "set ACCRUAL_TLS_CA"),
        ({"ACCRUAL_STANDBYS": 2}, 2, "must be 0 or 1"),
    ],
    ids=["bad job", "diverges", "no data", "no issuer", "two standbys"],
)
def test_a_failure_ends_the_job_with_its_code(submit, out, variables, code, message):
    job = submit(**variables)
    assert message in job.finish("FAILED", code)
    assert not list(out.glob(".slurm-*"))


def test_a_cancelled_job_writes_a_checkpoint_and_stays_cancelled(slurm, submit, out):
    job = submit(worker=HELD)
    held_workers(job)
    slurm.run("scancel", job.id)
    job.finish("CANCELLED", 75)
    assert summary(out)["status"] == "interrupted"
    assert list(out.glob(f"checkpoints/*-{summary(out)['updates']:010}.*.ckpt"))


def test_a_job_whose_time_is_too_short_is_not_requeued_for_ever(slurm, submit, home):
    (home / "go").unlink()
    job = submit(worker=HELD)
    job.expect("to watch")
    slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    assert "raise --time" in job.finish("FAILED", 75)


@pytest.mark.parametrize("partition", ["normal", "graceful"])
def test_a_preempted_job_resumes(slurm, submit, home, out, expected, partition):
    job = submit(f"--partition={partition}", worker=HELD)
    held_workers(job)
    urgent = slurm.submit("--partition=urgent", "--ntasks=8", "--wrap=true", cwd=home)
    resume(job, home, out, expected)
    urgent.finish()


@pytest.mark.parametrize("script_ran", [True, False])
def test_a_requeue_before_the_old_run_is_replaced_still_replaces_it(
    slurm, submit, home, out, expected, script_ran
):
    shutil.copytree(expected, out)
    (home / "go").unlink()
    job = submit(worker=HELD, ACCRUAL_OVERWRITE="true", ACCRUAL_SET="training.epochs=1")
    job.expect("to watch")
    slurm.run("scontrol", "requeue", job.id)
    job.await_requeue()
    if not script_ran:
        (out / f".slurm-{job.id}.started").unlink()
    (home / "free").touch()
    (home / "go").touch()
    job.release()
    job.finish()
    assert summary(out)["epochs"] == 1


def test_the_time_limit_brings_a_checkpoint_and_a_requeue(submit, home, out, expected):
    shutil.copytree(expected, out)
    job = submit(worker=HELD, ACCRUAL_OVERWRITE="yes")
    held_workers(job)
    # The signal is now due. Slurm looks for that every 30 s.
    job.update("EndTime=now+110")
    assert "ACCRUAL_OVERWRITE no longer applies" in resume(job, home, out, expected)


def test_a_study_compares_the_rules_over_seeds(slurm, submit, job_file, home, out):
    settings = {"ACCRUAL_SET": "training.epochs=8\nseed=99", "ACCRUAL_MONITOR": "127.0.0.1:9090"}
    settings["ACCRUAL_TRACE"] = str(home / "trace.json")
    study = submit("--array=0-3", "--ntasks=1", script="study", worker=HELD, **settings)
    tasks = [study.task(index) for index in range(4)]
    workers = [task.expect(r"holds worker (\d+)")[1] for task in tasks]
    ports = [re.findall(r"(?:listening|monitor) on \S+:(\d+)", task.log()) for task in tasks]
    assert len({port for pair in ports for port in pair}) == 8

    # The last task has the array's own number, and must requeue only itself.
    assert tasks[3]["JobId"] == study.id
    slurm.run("scancel", "--batch", "--signal=USR1", tasks[3].id)
    tasks[3].await_requeue()
    (home / "free").touch()
    tasks[3].release()
    slurm.run("bash", "-c", f"kill -CONT {' '.join(workers[:3])}")
    for task in tasks:
        task.finish()
    assert [task["Restarts"] for task in tasks] == ["0", "0", "0", "1"]

    for rule in ["bsp", "asp"]:
        for seed in [1, 2]:
            job = yaml.safe_load((out / f"{rule}-seed{seed}/job.yaml").read_text())
            assert (job["training"]["consistency"], job["seed"]) == (rule, seed)
            assert (home / f"trace-{rule}-seed{seed}.json").exists()
    train(job_file, home / "alone", "--set", "training.epochs=8", "--set", "seed=2")
    assert model_bytes(out / "bsp-seed2") == model_bytes(home / "alone")
    groups = json.loads(accrual("compare", "--json", *out.iterdir()).stdout)["groups"]
    assert {group["label"]: group["runs"] for group in groups} == {"bsp": 2, "asp": 2}
    accrual("compare", "--html", home / "study.html", *out.iterdir())
    assert "asp" in (home / "study.html").read_text()


@pytest.fixture
def probe(submit):
    """Runs a job on the nodes with GPUs, and returns its log."""

    def run_probe(options, *arguments, **settings):
        job = submit("--partition=gpu", *options.split(), worker=["probe", *arguments], **settings)
        return job.finish("FAILED", 1)

    return run_probe


def probed(log, start=0):
    """Of each worker: its node and visible GPUs, its ACCRUAL_DEVICE, and its arguments."""
    return sorted(re.findall(rf"probe {start}\|(.*)\|(.*)\|(.*)\|", log))


def gpus_of_workers(log, start=0):
    return " ".join(gpus for gpus, _, _ in probed(log, start))


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ("--ntasks=4 -N1 --gres=gpu:4", "gpu1/0 gpu1/1 gpu1/2 gpu1/3"),
        ("--ntasks=3 -N1 --gres=gpu:2", "gpu1/0 gpu1/0 gpu1/1"),
        ("--ntasks=3 -N2 --gpus-per-node=4", "gpu1/0,1 gpu1/2,3 gpu2/0,1,2,3"),
        ("--ntasks=4 --ntasks-per-node=2 --gpus=7", "gpu1/0,1 gpu1/2,3 gpu2/0 gpu2/1,2"),
        ("--ntasks=3 --gpus-per-task=2", "gpu1/0,1 gpu1/2,3 gpu2/0,1"),
        ("--ntasks=2 -N1 --gres=gpu:4 --gpu-bind=none", "gpu1/0,1 gpu1/2,3"),
        ("--ntasks=2 -N1 --gres=gpu:4 --gpu-bind=single:2", "gpu1/0,1 gpu1/2,3"),
        ("--ntasks=4 -N1 --ntasks-per-gpu=1", "gpu1/0 gpu1/1 gpu1/2 gpu1/3"),
        ("--ntasks=2 -N1 --gres=gpu:4 --gpu-bind=mask_gpu:0x5,0xA", "gpu1/0,2 gpu1/1,3"),
    ],
)
def test_workers_use_every_gpu_of_the_job(probe, options, gpus):
    log = probe(options)
    assert gpus_of_workers(log) == gpus
    assert "in Slurm's order" in log
    for visible, device, _ in probed(log):
        assert device == {1: "", 2: "cuda:0,1", 4: "cuda:0,1,2,3"}[len(visible.split(","))]


def test_a_device_that_names_no_gpu_becomes_the_team(probe):
    arguments = ["--device", "cuda", "--device=auto", "--name", "cuda", "a  $b --device cuda c"]
    log = probe("--ntasks=1 --gres=gpu:2", *arguments, ACCRUAL_DEVICE="cuda")
    expected = "--device cuda:0,1 --device=cuda:0,1 --name cuda a  $b --device cuda:0,1 c"
    assert probed(log) == [("gpu1/0,1", "cuda:0,1", expected)]


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [(["--device", "cuda:1"], {}), ([], {"ACCRUAL_DEVICE": "cuda:1"}), ([], {"ASSIGN_GPUS": "no"})],
)
def test_workers_that_choose_their_gpus_see_all(probe, arguments, variables):
    log = probe("-N1 --gres=gpu:2", *arguments, **variables)
    worker = ("gpu1/0,1", variables.get("ACCRUAL_DEVICE", ""), " ".join(arguments))
    assert probed(log) == [worker] * 2


def test_a_python_program_runs_once_on_each_gpu(submit):
    # A task ends only after all of its programs, and fails if one of them does.
    script = './probe "$@"; [ $CUDA_VISIBLE_DEVICES != 1 ] || exit 7'
    worker = ["sh", "-c", script, "sh", "--device", "cuda:0"]
    options = ["--partition=gpu", "--nodes=1", "--gres=gpu:3"]
    log = submit(*options, job=TRANSFORMER / "job.yaml", worker=worker).finish("FAILED", 1)
    assert probed(log) == [(f"gpu1/{gpu}", "", "--device cuda:0") for gpu in range(3)]
    assert "task 1: Exited with exit code 7" in log


def test_a_task_waits_for_the_programs_on_its_gpus_after_sigterm(slurm, submit):
    worker = ["sh", "-c", "trap 'exit 75' TERM; ./probe; sleep infinity & wait"]
    options = ["--partition=gpu", "--ntasks=1", "--gres=gpu:2"]
    job = submit(*options, job=TRANSFORMER / "job.yaml", worker=worker)
    job.expect("(?s)probe 0.*probe 0")
    slurm.run("scancel", "--signal=TERM", f"{job.id}.0")
    assert "task 0: Exited with exit code 75" in job.finish("FAILED", 1)


@pytest.mark.parametrize(
    ("visible", "workers"),
    [("1,0,3,2", ["1,0", "3,2"]), ("MIG-a,MIG-b,MIG-c", ["MIG-a", "MIG-b", "MIG-c"])],
)
def test_gpus_keep_the_names_that_the_task_has_for_them(probe, home, visible, workers):
    # Slurm numbers them anew within a device cgroup, and gives MIG instances by their UUIDs.
    (home / "prolog").write_text(f"#!/bin/sh\necho export CUDA_VISIBLE_DEVICES={visible}\n")
    (home / "prolog").chmod(0o755)
    log = probe("-N1 --gres=gpu:4", SLURM_TASK_PROLOG=home / "prolog")
    assert gpus_of_workers(log).split() == [f"gpu1/{gpus}" for gpus in workers]


def test_a_study_assigns_the_gpus_of_each_task_and_of_each_start(slurm, submit):
    options = ["--partition=gpu", "--nodelist=gpu1", "--nodes=1", "--gres=gpu:2", "--array=0-1"]
    study = submit(*options, script="study", worker=["sh", "-c", "./probe; exec sleep infinity"])
    first, second = study.task(0), study.task(1)

    def gpus(task, start):
        task.expect(rf"(?s)probe {start}.*probe {start}")
        return gpus_of_workers(task.log(), start)

    assert (gpus(first, 0), gpus(second, 0)) == ("gpu1/0 gpu1/1", "gpu1/2 gpu1/3")
    slurm.run("scontrol", "requeuehold", second.id)
    second.await_requeue()
    slurm.run("scancel", first.id)
    first.finish("CANCELLED", 75)
    second.release()
    slurm.run("scontrol", "release", second.id)
    assert gpus(second, 1) == "gpu1/0 gpu1/1"
