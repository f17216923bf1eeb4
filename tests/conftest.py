import contextlib

import pytest

from tests.cluster import Cluster
from tests.harness import Process, example, fashion, write_job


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
def small_job(tmp_path):
    """LeNet-5 with dropout on 4 slots and 1,001 real images, which it also validates on."""
    job = example("bsp")
    job["model"]["layers"].insert(-1, {"dropout": {"p": 0.3}})
    job["training"].update(epochs=2, batch_size=16)
    images, labels = fashion("train")
    return write_job(tmp_path / "job", job, images[:1001], labels[:1001], validate=True)
