"""`accrual verify` names what is damaged or missing, and nothing else."""

import shutil
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.clicks import click_job
from tests.cluster import await_checkpoint, kill
from tests.harness import ROOT, accrual, sets, train

OLD_RUNS = sorted(path.parent for path in ROOT.glob("tests/*/**/run/job.yaml"))


def flip(path: Path, place: int = -3) -> None:
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def damage(out: Path) -> list[str]:
    return accrual("verify", out, code=1).stdout.splitlines()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """An extended run of two shards, with tables and a best version."""
    folder = tmp_path_factory.mktemp("verify")
    job = click_job(folder, checkpoint={"every_rounds": 4, "keep": 2})
    train(job, folder / "out", "--servers", 2)
    train(job, folder / "out", "--servers", 2, *sets("training.epochs=3"))
    return folder / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def hashed_files(out: Path) -> list[Path]:
    patterns = ["**/*.safetensors", "checkpoints/*.ckpt*", "model-info.json"]
    return [path for pattern in patterns for path in sorted(out.glob(pattern))]


def test_a_flipped_bit_in_any_file_is_named(out):
    assert accrual("verify", out).stdout == "no damage in 2 checkpoint(s) and 3 model(s)\n"
    files = hashed_files(out)
    assert len(files) >= 16
    for path in files:
        place = path.read_bytes().index(b"user") if path.suffix == ".json" else -3
        flip(path, place)
        lines = damage(out)
        assert "is damaged" in lines[0]
        assert all(line.startswith(f"{path} ") for line in lines)
        flip(path, place)
    for path in files[:3]:
        flip(path)
    assert {line.split()[0] for line in damage(out)} == set(map(str, files[:3]))


def test_any_missing_file_is_named(out, tmp_path):
    # Nothing else records the first, and a checkpoint stands in for the second.
    spare = ["model-epoch-2.safetensors", "model-info.json"]
    for path in [*hashed_files(out), *out.glob("*tables/index.json")]:
        if path.name not in spare:
            path.rename(tmp_path / "aside")
            assert damage(out) == [f"{path} is missing"]
            (tmp_path / "aside").rename(path)
    newest = sorted(out.glob("checkpoints/*.ckpt"))[-2:]
    for path in newest:
        path.unlink()
    assert damage(out)[:2] == [f"{path} is missing" for path in newest]


def test_tables_of_other_weights_are_named(out):
    shutil.rmtree(out / "tables")
    shutil.copytree(out / "model-epoch-2-tables", out / "tables")
    (line,) = damage(out)
    assert "belongs to other weights" in line
    assert "belongs to other" in accrual("export", out, out / "a.safetensors", code=2).stderr


def test_a_damaged_model_is_not_used(finished, out, tmp_path):
    copy = tmp_path / "copy.safetensors"
    accrual("export", out, copy)
    assert "1 model(s)" in accrual("verify", copy).stdout
    flip(tmp_path / "copy-tables/ids/user.0000.safetensors")
    assert "user.0000.safetensors is damaged" in damage(copy)[0]
    assert "user.0000.safetensors is damaged" in damage(tmp_path / "copy-tables")[0]

    model = out / "model.safetensors"
    flip(model)
    check = ["check", finished.parent / "job.yaml", *sets(f"model.init={model}")]
    for command in (["eval", out], ["export", out, tmp_path / "other.safetensors"], check):
        assert "does not match its hash" in accrual(*command, code=2).stderr

    with safe_open(model, "pt") as file:
        metadata = file.metadata()
    save_file({name: tensor + 1 for name, tensor in load_file(model).items()}, model, metadata)
    accrual(*check)
    assert "has no hash" in accrual("verify", model).stdout


@pytest.mark.parametrize("run", OLD_RUNS, ids=lambda path: str(path.relative_to(ROOT / "tests")))
def test_runs_of_earlier_releases_are_sound(run):
    *notes, last = accrual("verify", run).stdout.splitlines()
    assert last.startswith("no damage")
    assert all("has no hash" in note for note in notes)
    assert {note.split()[0] for note in notes} == set(map(str, run.glob("*.safetensors")))


def test_damage_to_an_earlier_release_shows_where_it_has_hashes(tmp_path):
    for run, name in [
        ("format-1/run", "best.safetensors"),
        ("format-3/script/run", "checkpoints/constants.bin"),
    ]:
        out = shutil.copytree(ROOT / "tests/fixtures" / run, tmp_path / run)
        flip(out / name)
        assert damage(out)[0].startswith(f"{out / name} is ")


def test_an_average_is_checked_too(small_job, tmp_path):
    out = tmp_path / "out"
    train(small_job, out, *sets("ema.decay=0.9", "training.epochs=1"))
    flip(out / "ema.safetensors")
    assert damage(out)[0].startswith(f"{out}/ema.safetensors is damaged")
    (out / "ema.safetensors").unlink()
    assert damage(out) == [f"{out}/ema.safetensors is missing"]


def test_what_is_no_run_is_bad_input(finished, tmp_path):
    for folder in (tmp_path, tmp_path / "none", finished.parent):
        assert "holds no run" in accrual("verify", folder, code=2).stderr
    assert "does not exist" in accrual("verify", tmp_path / "a.safetensors", code=2).stderr


@pytest.mark.parametrize("shared", [True, False], ids=["one folder", "two folders"])
def test_a_running_or_killed_job_is_sound(cluster, tmp_path, shared):
    training = {"epochs": 10**6, "slots": 3, "batch_size": 16, "validate_every": 1}
    optimizer = {"type": "sgd", "lr": 1e-3}
    changes = {"checkpoint": {"every_rounds": 1, "keep": 1}, "tables": {}}
    job = cluster(click_job(tmp_path, training=training, optimizer=optimizer, **changes), 2)
    if shared:
        job.folders[1] = job.out
    job.worker()
    for _ in range(2):
        job.serve_all()
        await_checkpoint(job.leader, job.out)
        for _ in range(15):
            accrual("verify", job.out)
        for server in job.shards:
            kill(server)
        for folder in job.folders:
            assert ("other folders" in accrual("verify", folder).stdout) != shared
