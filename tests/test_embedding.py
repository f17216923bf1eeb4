"""A native `embedding` layer, and the tables that the servers keep for it."""

import json
import re
import shutil
import urllib.request

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.clicks import COLUMNS, DIM, click_job, make_clicks, read_table, results, write_clicks
from tests.cluster import await_checkpoint, kill
from tests.fake_cuda import machine, require_fake_cuda
from tests.harness import ROOT, TIMEOUT, accrual, raw_outputs, sets, summary, train


class Model(nn.Module):
    """A run's model in PyTorch. A key without a row reads as zeros."""

    def __init__(self, out, weights="model.safetensors", folder="tables"):
        super().__init__()
        self.keys, values = zip(*(read_table(out, c, folder) for c in COLUMNS), strict=True)
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(rows, freeze=False, sparse=True) for rows in values
        )
        layers = [nn.Linear(2 * DIM + 1, 8), nn.Tanh(), nn.Linear(8, 1)]
        self.dense = nn.Sequential(nn.Identity(), *layers)
        self.dense.load_state_dict(load_file(out / weights))

    def forward(self, keys, numbers):
        parts = []
        for known, table, column in zip(self.keys, self.tables, torch.tensor(keys.T), strict=True):
            places = torch.searchsorted(known, column.contiguous()).clamp(max=len(known) - 1)
            parts.append(table(places) * (known[places] == column)[:, None])
        return self.dense(torch.cat([*parts, torch.tensor(numbers)], 1))[:, 0]


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            gradient = weight.grad.to_dense()
            total = self.state[weight].setdefault("sum", torch.zeros(len(weight), 1))
            total += gradient.square().mean(1, keepdim=True)
            weight -= group["lr"] * gradient / (total.sqrt() + 1e-10)


RULES = {
    "sgd": (torch.optim.SGD, {"lr": 2.0}),
    "adagrad": (
        torch.optim.Adagrad,
        {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 1e-3},
    ),
    "rowwise_adagrad": (RowwiseAdagrad, {"lr": 0.1}),
    "sparse_adam": (torch.optim.SparseAdam, {"lr": 0.02, "betas": [0.8, 0.9], "eps": 1e-5}),
}


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("rule", RULES)
def test_bsp_is_one_pytorch_process_with_sparse_gradients(tmp_path, rule, decay):
    kind, settings = RULES[rule]
    own = {"type": rule, "weight_decay": decay, **settings}
    job = click_job(
        tmp_path / "job",
        optimizer={"type": "sgd", "lr": 0.3, "clip_norm": 0.15},
        tables={"ids": {"optimizer": own}},
    )
    plain = sets("data.validation_split=null", "data.shuffle=false")
    plain += sets("data.partition=disjoint_round_robin")
    still = sets("optimizer.lr=0", "tables.ids.optimizer={type: sgd, lr: 0}")
    train(job, tmp_path / "start", *plain, *still)
    train(job, tmp_path / "out", *plain, "--workers", 2, "--servers", 2)

    model = Model(tmp_path / "start")
    optimizers = [
        kind(list(model.tables.parameters()), **settings),
        torch.optim.SGD(model.dense.parameters(), lr=0.3),
    ]
    keys, numbers, labels = make_clicks(960)
    clipped = 0
    for rows in 2 * np.split(np.arange(960), 20):
        model.zero_grad()
        logits = model(keys[rows], numbers[rows])
        nn.BCEWithLogitsLoss()(logits, torch.tensor(labels[rows]).float()).backward()
        for table in model.tables:
            table.weight.grad = table.weight.grad.coalesce()
        values = [p.grad._values() if p.grad.is_sparse else p.grad for p in model.parameters()]
        factor = min(1, 0.15 / (float(torch.cat([v.flatten() for v in values]).norm()) + 1e-6))
        clipped += factor < 1
        for gradient in values:
            gradient *= factor
        for weight in model.tables.parameters():
            weight.grad._values().add_(weight.detach()[weight.grad.indices()[0]], alpha=decay)
        for optimizer in optimizers:
            optimizer.step()
    assert 0 < clipped < 40
    start, actual = Model(tmp_path / "start").state_dict(), Model(tmp_path / "out").state_dict()
    for name, expected in model.state_dict().items():
        assert (expected - start[name]).abs().max() > 1e-2
        torch.testing.assert_close(actual[name], expected, rtol=0, atol=1e-5)


def test_the_bytes_do_not_depend_on_workers_servers_or_resharding(tmp_path):
    job = click_job(tmp_path / "job")
    epochs = sets("training.epochs=6")
    train(job, tmp_path / "one", *epochs, "--workers", 1)
    expected = results(tmp_path / "one")
    keys, _ = read_table(tmp_path / "one", "user")
    assert 5 < len(keys) < len(set(make_clicks(960)[0][:, 0])) / 2, "most are not admitted or gone"

    train(job, tmp_path / "three", *epochs, "--workers", 3, "--servers", 3, "--transport", "grpc")
    assert results(tmp_path / "three") == expected

    out = tmp_path / "resharded"
    for epoch, servers in [(1, 3), (2, 2), (3, 2), (4, 1), (6, 3)]:
        changes = sets(f"training.epochs={epoch}", "checkpoint.every_rounds=2")
        train(job, out, *changes, "--workers", 2, "--servers", servers)
    assert results(out) == expected
    assert (out / "model-epoch-4-tables/index.json").exists()
    assert len(list(out.glob("checkpoints/*.rows"))) < 30, "the old layouts' files are pruned"


def test_lost_servers_and_workers_change_nothing(tmp_path, cluster):
    path = click_job(tmp_path / "job")
    settings = sets("training.epochs=150", "checkpoint.every_rounds=7")
    train(path, tmp_path / "baseline", *settings)
    job = cluster(path, 3, *settings)
    job.serve_all()
    workers = [job.worker(), job.worker()]
    for index in (2, 0, 1):
        await_checkpoint(job.leader, job.out, 2)
        kill(job.shards[index])
        job.serve(index)
        job.leader.expect("resuming from the checkpoint of update [1-9]")
        kill(workers.pop(0))
        workers.append(job.worker())
    job.leader.finish()
    assert results(job.out) == results(tmp_path / "baseline")


def test_a_damaged_file_of_rows_costs_only_its_checkpoint(tmp_path):
    job = click_job(tmp_path / "job")
    train(job, tmp_path / "baseline", *sets("training.epochs=3"))
    out = tmp_path / "out"
    train(job, out, *sets("checkpoint.every_rounds=4"))
    newest = max(out.glob("checkpoints/*.rows"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    log = accrual("train", job, "--out", out, *sets("training.epochs=3")).stderr
    assert f"{newest.name} is damaged" in log
    assert results(out) == results(tmp_path / "baseline")


def test_asp_learns(tmp_path):
    job = click_job(tmp_path / "job", rows=6000, tables={"ids": {"min_count": 2}})
    bsp = train(job, tmp_path / "bsp")
    flags = [*sets("training.consistency=asp"), "--workers", 3, "--servers", 2]
    asp = train(job, tmp_path / "asp", *flags)
    frozen = train(job, tmp_path / "frozen", *sets("tables.ids.optimizer.lr=0"))
    assert asp["validation_auc"] > bsp["validation_auc"] - 0.02 > frozen["validation_auc"]
    best = json.loads(accrual("eval", tmp_path / "asp", "--best", "--json").stdout)
    assert best["loss"] == pytest.approx(asp["best_validation_loss"], rel=1e-5)


def test_a_gpu_worker_trains_the_same_model(tmp_path):
    require_fake_cuda()
    job = click_job(tmp_path / "job", optimizer={"type": "sgd", "lr": 0.5})
    train(job, tmp_path / "cpu")
    train(job, tmp_path / "one", "--workers", 1, "--device", "cuda", env=machine())
    expected, actual = Model(tmp_path / "cpu").state_dict(), Model(tmp_path / "one").state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    train(job, tmp_path / "team", "--workers", 1, "--device", "cuda:0,1", env=machine(gpus=2))
    assert results(tmp_path / "team") == results(tmp_path / "one")
    flags = ["--device", "cuda", *sets("training.precision=bf16")]
    narrow = train(job, tmp_path / "bf16", *flags, env=machine())
    assert narrow["train_loss"] == pytest.approx(summary(tmp_path / "cpu")["train_loss"], rel=0.02)


def test_a_stored_model_predicts_as_pytorch_does_from_its_files(tmp_path):
    out = tmp_path / "out"
    report = train(click_job(tmp_path / "job"), out, *sets("training.epochs=8"), "--servers", 2)
    assert report["best_update"] < report["updates"]
    keys, numbers, labels = make_clicks(50, seed=1)
    keys[0] = [12345, 6789]
    new = write_clicks(tmp_path / "new.csv", keys, numbers, labels)
    last = Model(out)(keys, numbers).detach()
    best = Model(out, "best.safetensors", "best-tables")(keys, numbers).detach()
    np.testing.assert_allclose(raw_outputs(out, new)[:, 0], last, atol=1e-5)
    np.testing.assert_allclose(raw_outputs(out, new, "--best")[:, 0], best, atol=1e-5)
    for flags, key in [([], "validation_loss"), (["--best"], "best_validation_loss")]:
        loss = json.loads(accrual("eval", out, *flags, "--json").stdout)["loss"]
        assert loss == pytest.approx(report[key], rel=1e-5)

    for name, flags in [("copy", []), ("stored", ["--checkpoint", report["updates"]])]:
        accrual("export", out, tmp_path / f"{name}.safetensors", *flags)
        exported = Model(tmp_path, f"{name}.safetensors", f"{name}-tables")
        assert exported(keys, numbers).equal(last)

    shutil.rmtree(out / "best-tables")
    refusal = accrual("eval", out, "--best", code=2).stderr
    assert "best-tables/index.json is missing or damaged, and the weights need their" in refusal
    accrual("export", out, tmp_path / "best.safetensors", "--best", code=2)
    shutil.copytree(out / "tables", out / "best-tables")
    assert "belongs to other weights" in accrual("eval", out, "--best", code=2).stderr
    accrual("export", out, tmp_path / "best.safetensors", "--best", code=2)
    (out / "tables/ids/user.0000.safetensors").write_bytes(b"")
    assert "user.0000.safetensors is damaged" in accrual("eval", out, code=2).stderr
    (out / "model.safetensors").unlink()  # As if the run had not finished.
    np.testing.assert_allclose(raw_outputs(out, new)[:, 0], last, atol=1e-5)


@pytest.mark.parametrize("servers", [1, 2])
def test_a_job_stops_with_a_checkpoint_when_its_tables_outgrow_their_memory(tmp_path, servers):
    job = click_job(tmp_path / "job", tables={"ids": {}})
    wide = [*sets("model.layers.0.embedding.dim=4096"), "--servers", servers]
    train(job, tmp_path / "baseline", *wide)
    out = tmp_path / "out"
    for _ in range(2):
        log = accrual("train", job, "--out", out, *wide, "--table-memory", "2M", code=1).stderr
        assert re.search(
            r"--table-memory of 2,097,152 bytes; the largest is ids.*more servers", log
        )
    assert 0 < summary(out)["updates"] < 16
    stopped = summary(out)["updates"]
    log = accrual("train", job, "--out", out, *wide).stderr
    assert f"resuming from the checkpoint of update {stopped}\n" in log
    assert results(out) == results(tmp_path / "baseline")


def test_a_follower_that_cannot_load_its_rows_ends_the_job(tmp_path, cluster):
    path = click_job(tmp_path / "job")
    job = cluster(path, 2, *sets("training.epochs=3"))
    train(path, job.out)
    job.serve(0)
    job.serve(1, "--table-memory", "1K")
    assert "--table-memory of 1,024 bytes" in job.leader.finish(1)


def test_a_new_run_starts_from_another_ones_rows(tmp_path):
    job = click_job(tmp_path / "job")
    first = tmp_path / "first"
    train(job, first, "--servers", 2)
    longer = sets("training.epochs=3")
    train(job, tmp_path / "baseline", *longer)
    train(job, tmp_path / "same", *longer, "--resume-from", first, "--servers", 3)
    assert (tmp_path / "same/tables/ids/user.0000.safetensors").read_bytes() == (
        tmp_path / "baseline/tables/ids/user.0000.safetensors"
    ).read_bytes()

    still = sets("tables.ids={optimizer: {type: sparse_adam, lr: 0}, min_count: 1000}")
    train(job, tmp_path / "other", *longer, *still, "--resume-from", first)
    train(job, tmp_path / "init", *still, *sets(f"model.init={first}/model.safetensors"))
    own = sets(f"model.init={tmp_path}/init/model.safetensors")
    train(job, tmp_path / "init", *still, *own, "--overwrite")
    for out in (tmp_path / "other", tmp_path / "init"):
        for column in COLUMNS:
            torch.testing.assert_close(read_table(out, column), read_table(first, column))

    flags = [
        *longer,
        *sets("data.categorical=[user]", "data.ignore=[item]"),
        "--resume-from",
        first,
    ]
    accrual("train", job, "--out", tmp_path / "fewer", *flags, code=2)


def test_model_init_needs_its_tables(tmp_path):
    job = click_job(tmp_path / "job")
    train(job, tmp_path / "first")
    shutil.rmtree(tmp_path / "first/tables")
    init = sets(f"model.init={tmp_path}/first/model.safetensors")
    for command in (["check"], ["train", "--out", tmp_path / "out"]):
        assert "name ids in model.init_except" in accrual(*command, job, *init, code=2).stderr
    train(job, tmp_path / "out", *init, *sets("model.init_except=[ids]"))


def test_overwriting_removes_only_the_runs_own_tables(tmp_path):
    job = click_job(tmp_path / "job")
    out = tmp_path / "out"
    train(job, out)
    (out / "tables/notes.txt").write_text("mine")
    train(job, out, "--overwrite", *sets("model.layers.0.embedding.name=../a/b", "tables=null"))
    assert sorted(path.name for path in (out / "tables").iterdir()) == [
        "%2E.%2Fa%2Fb",
        "index.json",
        "notes.txt",
    ]


def test_the_status_and_the_metrics_count_the_rows(tmp_path, cluster):
    job = cluster(
        click_job(tmp_path / "job", tables={"ids": {}}), 2, *sets("training.epochs=99999")
    )
    job.serve(0, "--monitor", "127.0.0.1:0")
    job.serve(1)
    monitor = job.leader.expect(r"monitor on (\S+)")[1]
    job.worker()
    job.leader.expect("epoch 1/")
    while (table := job.status()["tables"][0])["hits"] <= 4 * table["misses"]:
        job.leader.expect(r"epoch \d+/")
    seen = sum(len(set(column)) for column in make_clicks(960)[0].T)
    assert table["name"] == "ids"
    assert 0.7 * seen < table["rows"] <= seen
    assert table["bytes"] > table["rows"] * 2 * DIM * 4
    with urllib.request.urlopen(f"{monitor}/metrics", timeout=TIMEOUT) as answer:
        assert f'accrual_table_rows{{table="ids"}} {table["rows"]}' in answer.read().decode()
    assert f"table ids: {table['rows']} rows" in accrual("status", job.addresses[0]).stdout


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tables.idz={min_count: 2}", "the model has no such table; did you mean 'ids'"),
        ("tables=[ids]", "must be 'name: {key: value}' pairs"),
        ("tables.ids.optimizer.type=adam", "unknown value 'adam'"),
        ("tables.ids.optimizer={type: sparse_adam, betas: 0.9}", "needs two values"),
        ("training.push_every=4", "takes no local steps"),
        ("ema.decay=0.9", "no average of a table"),
    ],
)
def test_what_tables_cannot_do_is_refused(tmp_path, setting, message):
    assert message in accrual("check", click_job(tmp_path), *sets(setting), code=2).stderr


@pytest.mark.parametrize("servers", [1, 2])
def test_stored_tables_resume(tmp_path, servers):
    folder = shutil.copytree(ROOT / "tests/fixtures/format-4", tmp_path / "copy")
    assert len(list(folder.glob("run/checkpoints/*.0-of-2.ckpt.rows"))) > 1, "a base and a delta"
    accrual("eval", folder / "run", "--best", "--data-root", folder)
    train(folder / "job.yaml", folder / "run", "--servers", servers)
    for column in COLUMNS:
        expected = read_table(folder, column, "expected-tables")
        torch.testing.assert_close(read_table(folder / "run", column), expected, rtol=0, atol=1e-5)
