import contextlib
import fcntl
import os
import secrets
from pathlib import Path

import pytest
import torch

from tests.bucket import Bucket, Store, isolate
from tests.cluster import Cluster, Twins
from tests.harness import Process, conda_programs, example, fashion, last_line, sets, write_job

# Without a token, every process would make one in the real home folder.
os.environ["ACCRUAL_TOKEN"] = secrets.token_hex(32)
# No process may reach AWS, or look for a metadata service.
NO_STORE = isolate()


@pytest.fixture
def own_token(tmp_path, monkeypatch):
    """Gives processes no token and a new home folder. Returns the path of the user's own token."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ACCRUAL_TOKEN")
    return tmp_path / "home/.config/accrual/token"


@pytest.fixture(autouse=True)
def seed():
    """PyTorch starts from a random seed, and a test must not depend on that or on those before."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tools():
    """The folder of the programs of environment-cluster.yml."""
    return conda_programs("environment-cluster.yml")


@pytest.fixture(scope="session")
def package(tmp_path_factory, worker_id):
    """The archive of the program, which is built unless ACCRUAL_PACKAGE names it."""
    if given := os.environ.get("ACCRUAL_PACKAGE"):
        return Path(given)
    # Once for all of pytest's processes.
    own = tmp_path_factory.getbasetemp()
    with ((own if worker_id == "master" else own.parent) / "package").open("a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        note.seek(0)
        if not (path := note.read()):
            note.write(path := last_line("scripts/package.sh"))
    return Path(path)


@pytest.fixture(scope="session")
def store():
    with Store() as server:
        yield server


@pytest.fixture
def bucket(store, monkeypatch, tmp_path):
    """An empty bucket, which the processes of this test reach through its proxy."""
    monkeypatch.setenv("ACCRUAL_OBJECT_CACHE", str(tmp_path / "objects"))
    with Bucket(store) as new:
        for name, value in new.environment.items():
            monkeypatch.setenv(name, value)
        yield new


@pytest.fixture
def start():
    """Starts commands, and kills those that a failed test leaves running."""
    processes = []

    def start_process(*args, **options):
        processes.append(Process(*args, **options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.popen.kill()
        process.popen.wait()


@pytest.fixture
def cluster(start, tmp_path):
    """Makes a Cluster from a job, the number of shards, and arguments for every server."""
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(Cluster(start, tmp_path, *args)))


@pytest.fixture
def twins(start, tmp_path):
    """As `cluster`, with a standby for each shard."""
    with contextlib.ExitStack() as stack:
        yield lambda *args: stack.enter_context(contextlib.closing(Twins(start, tmp_path, *args)))


@pytest.fixture
def serving(cluster, monkeypatch):
    """Starts a job's servers, and makes them this process's ACCRUAL_SERVER."""

    def serve(job, shards=1, *args):
        servers = cluster(job, shards, *args)
        servers.serve_all()
        servers.leader.expect("listening on")
        monkeypatch.setenv("ACCRUAL_SERVER", servers.addresses[0])
        return servers

    return serve


@pytest.fixture
def serve(start, small_job, tmp_path):
    """Starts a server of the small job. Returns it and its address."""

    def start_server(*args, **options):
        place = ["--out", tmp_path / "out", "--listen", "127.0.0.1:0"]
        server = start("server", small_job, *place, *sets("training.slots=4"), *args, **options)
        return server, server.expect(r"listening on (\S+)")[1]

    return start_server


@pytest.fixture
def small_job(tmp_path):
    """LeNet-5 with dropout on 4 slots and 1,001 real images, which it also validates on."""
    job = example("bsp")
    job["model"]["layers"].insert(-1, {"dropout": {"p": 0.3}})
    job["training"].update(epochs=2, batch_size=16)
    images, labels = fashion("train")
    return write_job(tmp_path / "job", job, images[:1001], labels[:1001], validate=True)


@pytest.fixture
def wide_job(tmp_path):
    """The mlp example, whose weights fill several chunks, on 4 slots and 300 real images."""
    job = example("mlp")
    job["training"].update(epochs=2, batch_size=16, slots=4)
    job["optimizer"] = {"type": "sgd", "lr": 0.01, "momentum": 0.9}
    images, labels = fashion("train")
    return write_job(tmp_path / "wide", job, images[:300], labels[:300], validate=True)
