"""Bad input ends with 2 before training, and says once where, what and how to mend it."""

import contextlib
import ctypes
import gzip
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.harness import EXAMPLES, FASHION_MNIST, accrual, model_bytes, sets, summary, train


def refusal(job, out, *args, **options):
    """Returns the error, which `check` and `train` must agree on."""
    errors = []
    for command in (["check"], ["train", "--out", out]):
        result = accrual(*command, job, *args, code=2, **options)
        assert result.stdout == ""
        (error,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
        assert result.stderr.count(error.removeprefix("error: ")) == 1
        errors.append(error)
    assert errors[0] == errors[1]
    assert not (out / "metrics.jsonl").exists()
    return errors[0]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("batch_size", "batchsize", "training.batchsize: unknown key; did you mean 'batch_size'?"),
        (
            "16, kernel_size: 5",
            "16, kernel_size: 15",
            "[15, 15] does not fit its input [6, 14, 14]",
        ),
        ("    - flatten\n    - linear", "    - linear", "add `- flatten` before it"),
        ("  epochs", "\tepochs", "not valid YAML"),
    ],
)
def test_a_fault_in_the_job_names_its_line(tmp_path, old, new, expected):
    text = (EXAMPLES / "quickstart.yaml").read_text()
    line = text[: text.index(old)].count("\n") + 1
    job = tmp_path / "job.yaml"
    job.write_text(text.replace(old, new))
    error = refusal(job, tmp_path / "out")
    assert f"{job}:{line}: " in error
    assert expected in error


def test_a_label_out_of_range(tmp_path, small_job):
    labels = np.load(small_job.parent / "y.npy")
    labels[700] = 10
    np.save(small_job.parent / "y.npy", labels)
    assert "y.npy: row 700 (counting from 0) holds 10" in refusal(small_job, tmp_path / "out")


def test_row_counts_that_differ(tmp_path, small_job):
    np.save(small_job.parent / "y.npy", np.zeros(1000))
    assert "x.npy has 1,001 rows, but" in refusal(small_job, tmp_path / "out")


@pytest.mark.parametrize("unpack", [lambda data: data, gzip.decompress], ids=["gzip", "plain"])
def test_a_truncated_file(tmp_path, unpack):
    cut = tmp_path / "cut"
    cut.write_bytes(unpack((FASHION_MNIST / "t10k-images-idx3-ubyte.gz").read_bytes())[:-100])
    arguments = sets(f"data.validation.features={cut}")
    error = refusal(EXAMPLES / "quickstart.yaml", tmp_path / "out", *arguments)
    assert f"data.validation: {cut}: is truncated" in error


def test_text_stays_text(tmp_path):
    error = refusal(tmp_path / "a\x1b[2J\nerror: {}%s.yaml", tmp_path / "out")
    assert "a\\x1b[2J\\x0aerror: {}%s.yaml: cannot read it" in error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "name a command"),
        (["trian"], "did you mean 'train'?"),
        (["train"], "give a job file, or a script"),
        (["check"], "JOB is required"),
        (["train", "job", "--workers", "0"], "--workers"),
        (["worker"], "give either --server"),
        (["worker", "--server", "localhost"], "write HOST:PORT"),
        (["worker", "--server", "127.0.0.1:1", "--device", "gpu"], "write auto, cpu, cuda"),
        (["worker", "--server", "127.0.0.1:1", "--device-memory", "6 gigs"], "is not a size"),
        (["eval", "."], "name a run's output folder"),
    ],
)
def test_bad_usage(tmp_path, arguments, expected):
    assert expected in accrual(*arguments, code=2, cwd=tmp_path).stderr


def test_cuda_without_a_driver(tmp_path, small_job):
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("there is a driver")
    result = accrual("train", small_job, "--device", "cuda", code=2, cwd=tmp_path)
    assert "error: --device cuda: there is no NVIDIA driver" in result.stderr
    assert "unavailable: there is no NVIDIA driver" in accrual("devices").stdout


def test_a_server_needs_slots(tmp_path, small_job):
    result = accrual("server", small_job, *sets("training.slots=null"), code=2, cwd=tmp_path)
    assert "training.slots: is missing" in result.stderr


@pytest.mark.parametrize("mode", ["consistency=bsp", "consistency=asp", "push_every=4"])
def test_divergence_stops_the_job_and_writes_no_nan(tmp_path, small_job, mode):
    settings = sets("optimizer.lr=1e12", f"training.{mode}")
    result = accrual("train", small_job, "--out", tmp_path / "out", *settings, code=1)
    (error,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert "diverged" in error
    assert " round " in error
    assert "lower optimizer.lr" in error
    assert summary(tmp_path / "out")["status"] == "failed"
    assert not (tmp_path / "out/model.safetensors").exists()
    for path in (tmp_path / "out").glob("*.safetensors"):
        assert all(np.isfinite(tensor).all() for tensor in load_file(path).values())


def test_a_folder_keeps_its_model_from_other_jobs(tmp_path, small_job):
    out = tmp_path / "out"
    without_slots = sets("training.slots=null")
    train(small_job, out, "--workers", 3, *without_slots)
    assert "slots: 3" in (out / "job.yaml").read_text()
    before = (out / "model.safetensors").stat().st_mtime_ns, model_bytes(out)

    assert "already finished" in accrual("train", small_job, "--out", out, *without_slots).stderr
    assert "already finished" in accrual("train", out / "job.yaml", "--out", out).stderr
    result = accrual("train", small_job, "--out", out, *sets("optimizer.lr=0.01"), code=2)
    assert "optimizer.lr: 0.05 -> 0.01; training.slots: 3 -> 4" in result.stderr
    assert "--overwrite" in result.stderr
    accrual("train", small_job, "--out", out, "--overwrite", *sets("data.train.labels=no"), code=2)
    assert ((out / "model.safetensors").stat().st_mtime_ns, model_bytes(out)) == before

    train(small_job, out, "--overwrite")
    assert model_bytes(out) != before[1]


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl"])
def test_a_run_never_replaces_the_users_own_reports(tmp_path, small_job, name):
    (tmp_path / name).write_text("mine")
    assert "is your own file" in accrual("train", small_job, "--out", tmp_path, code=2).stderr
    assert (tmp_path / name).read_text() == "mine"


def test_a_run_never_replaces_the_users_own_job_file(tmp_path, small_job):
    shutil.copy(small_job, tmp_path / "copy")
    result = accrual("train", small_job, "--out", small_job.parent, "--overwrite", code=2)
    assert "is your own file" in result.stderr
    assert small_job.read_bytes() == (tmp_path / "copy").read_bytes()
