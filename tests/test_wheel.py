"""Installs the package into a new virtual environment, and runs the README's script there."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tests.external import readme_script
from tests.harness import ROOT, last_line, model_bytes, require, summary

pytestmark = pytest.mark.slow


def run(*command, **options):
    # Without a time limit, since a build may have to compile everything.
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def wheel(_):
    path = Path(last_line("scripts/wheel.sh"))
    assert path.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert path.stat().st_size < 100e6
    assert not [name for name in zipfile.ZipFile(path).namelist() if "torch" in name]
    return path


def git_url(folder):
    """Of a repository with the checkout's present files."""
    require("git")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in (name for name in names.split("\0") if (ROOT / name).is_file()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test", cwd=folder)
    return f"git+file://{folder}#subdirectory=python"


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_one_pip_install_trains_alone_and_on_two_workers(tmp_path, monkeypatch, origin):
    source = origin(tmp_path / "source")
    for name in "PYTHONPATH", "ACCRUAL_BINARY", "ACCRUAL_TOKEN":
        monkeypatch.delenv(name)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    # PyTorch alone is lent to it, since its wheels are gigabytes.
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    for pattern in ("torch", "torchgen", "torch-*-info"):
        (path,) = Path(torch.__file__).parents[1].glob(pattern)
        (site / path.name).symlink_to(path)
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source)
    assert (site / "accrual/py.typed").exists()
    assert not list(site.glob("grpc*"))
    libraries = run("ldd", site / "accrual/bin/accrual")
    assert "not found" not in libraries
    assert ".cache" not in libraries

    user = {
        "PATH": f"{tmp_path}/venv/bin:{os.defpath}",
        "HOME": str(tmp_path),
        "OMP_NUM_THREADS": "1",
    }
    launchers = {"alone": [], "two": ["accrual", "train", "--workers", "2", "--"]}
    for name, launcher in launchers.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(readme_script())
        run(*launcher, "python", "train.py", cwd=tmp_path / name, env=user)
    alone, two = (tmp_path / name / "runs/train" for name in launchers)
    assert (summary(alone)["workers"], summary(two)["workers"]) == (1, 2)
    assert summary(alone)["train_loss"] < 0.01
    assert model_bytes(alone) == model_bytes(two)
