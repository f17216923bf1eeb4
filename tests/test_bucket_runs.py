"""Runs whose output folder is in a bucket."""

import json
import os
import random
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

import accrual as client
from tests.bucket import KEY_ID, SECRET, Answer, Bucket, Request
from tests.clicks import click_job, results
from tests.harness import Process, accrual, lines_of, model_bytes, sets, summary, train

pytestmark = pytest.mark.xdist_group("store")

NOT_UPLOADED = 74
OFTEN = {"every_rounds": 3, "keep": 2}


@pytest.fixture(autouse=True)
def staging(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCRUAL_STAGING", str(tmp_path / "staging"))
    return tmp_path / "staging"


@pytest.fixture
def job(tmp_path):
    """It has tables, and often a new best version."""
    training = {"epochs": 2, "slots": 3, "batch_size": 16, "validate_every": 4}
    return click_job(tmp_path / "job", checkpoint=OFTEN, training=training)


def undisturbed(job: Path, *args: str) -> Path:
    train(job, job.parent.parent / "local", *args)
    return job.parent.parent / "local"


def fetch(bucket: Bucket, folder: Path, prefix: str = "run") -> Path:
    shutil.rmtree(folder / "fetched", ignore_errors=True)
    return bucket.download(prefix, folder / "fetched")


def scores(out: Path) -> list[tuple[int, float]]:
    return [(each["version"], each["validation_loss"]) for each in lines_of(out, "epoch")]


def begins(request: Request, pattern: str) -> bool:
    return request.query.startswith("uploads") and bool(re.search(pattern, request.key))


def completed(bucket: Bucket, pattern: str) -> list[str]:
    return [
        request.key
        for request in bucket.requests
        if request.method == "POST" and "uploadId" in request.query and request.status == 200
        if re.search(pattern, request.key)
    ]


def children(process: Process, command: str) -> list[int]:
    return [pid for pid, name in process.children().items() if name == command]


def test_every_command_takes_a_run_in_a_bucket(bucket, job, tmp_path, staging):
    local, url = undisturbed(job), bucket.url("run")
    done = accrual("train", job, "--out", url + "/", "--servers", 2)
    assert f"model: {url}/model.safetensors" in done.stdout
    out = fetch(bucket, tmp_path)
    assert results(out) == results(local)
    assert summary(out)["status"] == "finished"
    assert (out / "report.html").exists()
    assert len(list(out.glob("tensorboard/*"))) == 1
    assert len(list(out.glob("checkpoints/*.ckpt"))) == 4
    assert list(out.glob("checkpoints/best*")) == []
    assert (list(staging.iterdir()), bucket.open_uploads()) == ([], [])
    order = completed(bucket, "")
    assert order.index("run/tables/index.json") < order.index("run/model.safetensors")
    assert order.index("run/model.safetensors") < order.index("run/summary.json")
    for rows in completed(bucket, r"\.rows$"):
        assert order.index(rows) < order.index(rows.removesuffix(".rows"))

    for command, *args in (["eval"], ["eval", "--best"], ["predict", job.parent / "clicks.csv"]):
        assert accrual(command, url, *args).stdout == accrual(command, local, *args).stdout
    last = summary(out)["updates"]
    for args in ([], ["--checkpoint", last]):
        accrual("export", url, tmp_path / "a.safetensors", "--overwrite", *args)
        assert (tmp_path / "a.safetensors").read_bytes() == model_bytes(local)
    assert "must be local" in accrual("export", url, bucket.url("a.onnx"), code=2).stderr
    both = accrual("compare", url, local, "--json", "--html", tmp_path / "page.html").stdout
    assert sum(group["runs"] for group in json.loads(both)["groups"]) == 2
    assert "already finished" in accrual("train", job, "--out", url).stderr

    assert "no damage in 2 checkpoint(s) and 2 model(s)" in accrual("verify", url).stdout
    accrual("verify", f"{url}/best.safetensors")
    bucket.put("run/model.safetensors", model_bytes(local)[:-4] + b"flip")
    assert accrual("verify", url, code=1).stdout.startswith(f"{url}/model.safetensors is damaged")


@pytest.mark.slow
def test_a_run_is_extended_resumed_from_and_replaced(bucket, job, tmp_path):
    url, longer = bucket.url("run"), sets("training.epochs=3")
    accrual("train", job, "--out", url)
    short = results(fetch(bucket, tmp_path))
    accrual("train", job, "--out", bucket.url("next"), "--resume-from", url, *longer)
    accrual("train", job, "--out", url, "--servers", 2, *longer)
    out = fetch(bucket, tmp_path)
    assert results(out) == results(undisturbed(job, *longer))
    assert bucket.get("next/model.safetensors") == model_bytes(out)
    assert (out / "model-epoch-2.safetensors").read_bytes() == short[""]
    accrual("verify", url)
    same = accrual("train", job, "--out", url, "--resume-from", url + "/", "--overwrite", code=2)
    assert "the output folder itself" in same.stderr
    accrual("train", job, "--out", url, "--overwrite")
    assert results(fetch(bucket, tmp_path)) == short


@pytest.mark.parametrize("kind", ["job", "small_job"])
def test_a_job_loses_all_of_its_machines(bucket, start, request, tmp_path, staging, kind):
    job, often = request.getfixturevalue(kind), sets("checkpoint.every_rounds=3")
    local = undisturbed(job)
    data = bucket.upload(job.parent, "data")
    args = ["--out", bucket.url("run"), "--data-root", data, "--servers", 2, *often]
    second = r"\.1-of-2\.ckpt$"
    held = bucket.fail("hold", lambda each: begins(each, second) and completed(bucket, second))
    first = start("train", job, *args)
    bucket.wait_until(lambda: held.hits)
    os.killpg(first.pid, signal.SIGKILL)
    first.finish(-signal.SIGKILL)
    for folder in (staging, tmp_path / "objects"):
        shutil.rmtree(folder)
    bucket.heal()
    accrual("verify", bucket.url("run"))

    (tmp_path / "elsewhere").mkdir()
    elsewhere = shutil.copy(job, tmp_path / "elsewhere")
    shutil.rmtree(job.parent)
    log = accrual("train", elsewhere, *args).stderr
    assert "resuming from the checkpoint of update 3" in log
    assert "starts over" not in log
    out = fetch(bucket, tmp_path)
    assert (model_bytes(out), scores(out)) == (model_bytes(local), scores(local))
    assert (out / "best.safetensors").read_bytes() == (local / "best.safetensors").read_bytes()
    assert kind != "job" or results(out) == results(local)
    accrual("verify", bucket.url("run"))


def test_train_replaces_a_killed_server(bucket, start, job, tmp_path, staging):
    held = bucket.fail("hold", lambda each: begins(each, r"0001-.*\.1-of-2\.ckpt$"))
    run = start("train", job, "--out", bucket.url("run"), "--servers", 2)
    bucket.wait_until(lambda: held.hits)
    for server in children(run, "server"):
        os.kill(server, signal.SIGKILL)
    bucket.heal()
    assert "starting another" in run.finish()
    assert results(fetch(bucket, tmp_path)) == results(undisturbed(job))
    assert list(staging.iterdir()) == []


@pytest.mark.parametrize("fault", ["drop", pytest.param("hold", marks=pytest.mark.slow)])
def test_training_goes_on_while_the_store_is_down(bucket, start, job, tmp_path, fault):
    endless = sets("training.epochs=1000000", "optimizer.lr=0.001")
    run = start("train", job, "--out", bucket.url("run"), "--servers", 2, *endless)
    bucket.wait_until(lambda: len(completed(bucket, r"\.1-of-2\.ckpt$")) >= 2)
    with bucket.down(fault) as outage:
        bucket.wait_until(lambda: outage.hits)
        # The log may be behind, but the metrics in the bucket are not far ahead of it.
        stored = lines_of(fetch(bucket, tmp_path), "start", "epoch", "checkpoint")[-1]["updates"]
        run.expect(rf"epoch {stored // 16 + 40}/")
        accrual("verify", fetch(bucket, tmp_path))
    run.popen.send_signal(signal.SIGTERM)
    log = run.finish(75)
    assert "no checkpoint" not in log
    update = re.search(r"stopped with a checkpoint of update ([\d,]+)", log)[1].replace(",", "")
    assert len([key for key in bucket.keys("run") if re.search(rf"0{update}\..*ckpt$", key)]) == 2
    accrual("verify", bucket.url("run"))


def fail_from(bucket: Bucket, key: str) -> None:
    """Fails every request from the first whose key matches."""
    seen = []

    def match(request: Request) -> bool:
        seen.extend(re.findall(key, request.key))
        return bool(seen)

    bucket.fail("503", match)


@pytest.mark.parametrize("key", ["run/tables/", r"0-of-2\.ckpt$"], ids=["late", "early"])
def test_a_final_model_is_kept_until_the_same_command_uploads_it(
    bucket, job, tmp_path, staging, key
):
    local = undisturbed(job)
    command = ["train", job, "--out", bucket.url("run"), "--servers", 2, "--store-timeout", 1]
    fail_from(bucket, key)
    error = accrual(*command, code=NOT_UPLOADED).stderr
    kept = Path(re.search(r"kept in (\S+);", error)[1])
    assert "starting another" not in error
    assert model_bytes(kept) == model_bytes(local)
    assert "run/summary.json" not in bucket.keys("run")
    accrual("verify", kept / "model.safetensors")

    bucket.heal()
    assert "already finished" in accrual(*command).stderr
    assert results(fetch(bucket, tmp_path)) == results(local)
    assert list(staging.iterdir()) == []
    accrual("verify", bucket.url("run"))


def test_a_script_names_a_bucket(bucket, monkeypatch):
    def fit(epochs: int) -> torch.nn.Module:
        model = torch.nn.Linear(2, 1)
        rows = torch.utils.data.TensorDataset(torch.ones(4, 2), torch.ones(4, 1))
        loader = torch.utils.data.DataLoader(rows, batch_size=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        out = Path(bucket.url("run"))
        with client.join(model, loader, optimizer=optimizer, epochs=epochs, out=out) as job:
            for x, y in job.batches():
                loss = torch.nn.functional.mse_loss(model(x), y)
                loss.backward()
                job.step(loss)
        return model

    monkeypatch.setenv("ACCRUAL_STORE_TIMEOUT", "1")
    fail_from(bucket, r"model\.safetensors")
    with pytest.raises(client.JobFailedError, match="kept in"):
        fit(2)
    bucket.heal()
    for epochs in (2, 3):
        model = fit(epochs)
        assert load(bucket.get("run/model.safetensors"))["weight"].equal(model.weight)


@pytest.mark.slow
def test_random_faults_change_no_byte_and_show_no_secret(bucket, job, tmp_path):
    draw = random.Random(0)
    echo = f"<Error><Code>InternalError</Code><Message>{KEY_ID} {SECRET}</Message></Error>"
    rules = [
        bucket.fail(fault, lambda _: draw.random() < 0.04)
        for fault in ("503", "drop", "lose", "cut", 0.05, Answer(500, echo.encode()))
    ]
    url = bucket.url("run")
    logs = [
        accrual("train", job, "--out", url, "--servers", 2, *sets(f"training.epochs={n}")).stderr
        for n in (1, 2)
    ]
    accrual("verify", url)
    assert all(rule.hits for rule in rules)
    out = fetch(bucket, tmp_path)
    local = undisturbed(job)
    assert (results(out), scores(out)) == (results(local), scores(local))
    bucket.heal()
    with bucket.down(Answer(500, echo.encode())):
        logs.append(accrual("eval", url, "--store-timeout", 0, code=1).stderr)
    texts = [*logs, *(p.read_text("latin-1") for p in out.rglob("*") if p.is_file())]
    assert not [text for text in texts if SECRET in text or KEY_ID in text]


@pytest.mark.slow
def test_a_run_is_found_beyond_the_first_page(bucket, job, tmp_path):
    for number in range(1010):
        bucket.put(f"run/a/{number}", b"mine")
    url = bucket.url("run")
    accrual("train", job, "--out", url, *sets("training.epochs=1"))
    assert "resuming from the checkpoint of update 16" in accrual("train", job, "--out", url).stderr
    assert bucket.get("run/model.safetensors") == model_bytes(undisturbed(job))
    assert len(bucket.keys("run/a/")) == 1010


def test_a_store_that_fails_never_looks_like_a_missing_or_damaged_file(bucket, job, tmp_path):
    url, hasty = bucket.url("run"), ["--store-timeout", 0]
    accrual("train", job, "--out", url, *sets("training.epochs=1"))
    before = {key: bucket.get(key) for key in bucket.keys("run") if "/terms/" not in key}
    for name in (r"\?.*list-type", r"run/job\.yaml", r".*\.ckpt$", r".*\.rows$", "run/metrics"):
        bucket.fail("503", f"^GET {name}")
        for log in (
            accrual("train", job, "--out", url, *hasty, code=1).stderr,
            accrual("verify", url, *hasty, code=2).stderr,
        ):
            assert "HTTP 503" in log
            assert not re.search("damaged|missing|earlier checkpoint", log)
        bucket.heal()
    for key, content in before.items():
        assert "incarnation" in key or bucket.get(key) == content


def test_a_bad_bucket_is_named(bucket, job):
    for url, message in [
        (f"s3://{KEY_ID}:{SECRET}@{bucket.name}/run", "must not hold credentials"),
        (bucket.url("a/../run"), "write the whole key"),
    ]:
        for command in (["train", job, "--out", url], ["eval", url], ["verify", url]):
            error = accrual(*command, code=2).stderr
            assert message in error
            assert SECRET not in error
    # SeaweedFS would create it.
    with bucket.down(Answer(404, b"<Error><Code>NoSuchBucket</Code></Error>")):
        assert "no such bucket" in accrual("train", job, "--out", bucket.url("run"), code=2).stderr
    assert "name a run's output folder" in accrual("eval", bucket.url("none"), code=2).stderr
    error = accrual("train", job, "--out", bucket.url("run"), "--staging", job, code=2).stderr
    assert "--staging" in error
