"""The Python client's interface and its errors, in this process, against real servers."""

import collections
import random
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import accrual
from accrual._data import to_device
from tests import harness
from tests.certificates import Authority
from tests.cluster import kill, reserve_port
from tests.external import external_job, fit, regression
from tests.harness import lines_of, model_bytes, summary

TOKEN = "the-token-of-the-job"


def linear(inputs=3):
    torch.manual_seed(0)
    return nn.Linear(inputs, 1)


def one_step(model, dataset=None, **options):
    """Leaves after the first batch."""
    with accrual.join(model, regression() if dataset is None else dataset, **options) as job:
        next(job.batches())


def test_validation_and_metrics_reach_the_reports(serving, tmp_path):
    model = nn.Sequential(linear(), nn.Dropout(), nn.Identity().eval())
    servers = serving(external_job(tmp_path, {"epochs": 2}))

    def validate(batch):
        assert not model[1].training
        assert not torch.is_grad_enabled()
        x, y = batch
        return {"loss": nn.functional.mse_loss(model(x), y), "accuracy": 0.25, "y": y.mean()}

    dataset, held_back = regression(15), regression(70)
    with accrual.join(model, dataset, validation=held_back, validate=validate) as job:
        for x, y in job.batches():
            assert [module.training for module in model] == [True, True, False]
            job.log(before=y.mean())
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            job.step(loss)
            job.log(after=np.float32(2), broken=float("nan"))

    result, (x, y) = summary(servers.out), held_back.tensors
    assert result["examples"] == 30
    mean = pytest.approx(dataset.tensors[1].mean().item())
    assert result["train_metrics"] == {"before": mean, "after": 2, "broken": None}
    assert result["train_accuracy"] is None
    assert result["validation_accuracy"] == 0.25
    assert result["validation_metrics"]["y"] == pytest.approx(y.mean().item(), abs=1e-6)
    final = nn.functional.mse_loss(model.eval()(x), y).item()
    assert result["validation_loss"] == pytest.approx(final)
    assert (servers.out / "best.safetensors").exists()
    assert re.search(r"epoch 2/2 .* after 2 .* accuracy 25\.00%  y ", servers.leader.finish())
    (events,) = (servers.out / "tensorboard").iterdir()
    assert b"train_metrics/after" in events.read_bytes()
    assert all("train_metrics" in line for line in lines_of(servers.out, "progress", "epoch"))


class Noisy:
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return row, random.random(), np.random.rand(), torch.rand(()).item()


def test_an_assignment_repeats_its_randomness_after_an_exception(serving, tmp_path):
    servers = serving(external_job(tmp_path, {"epochs": 2}))
    model, seen = linear(), []

    def loop(fail):
        with accrual.join(model, Noisy(), collate_fn=tuple) as job:
            for batch in job.batches():
                seen.append(batch)
                if fail:
                    raise KeyError("my own")
                model.weight.sum().backward()
                job.step(0)

    with pytest.raises(KeyError, match="my own") as caught:
        loop(fail=True)
    assert caught.traceback[-1].name == "loop"
    servers.leader.expect("it failed: KeyError: 'my own'")
    loop(fail=False)
    assert seen[0] == seen[1]
    assert len({value for batch in seen for row in batch for value in row[1:]}) == 3 * 16
    assert sorted(row[0] for batch in seen[1:] for row in batch) == sorted([*range(8)] * 2)


def test_batches_of_any_structure_go_to_the_device():
    pair = collections.namedtuple("pair", "x text")
    rows = [{"a": pair(torch.ones(2), "word"), "b": [torch.ones(1)]}] * 3
    meta = torch.device("meta")
    batch = to_device(torch.utils.data.default_collate(rows[:2]), meta)
    assert (batch["a"].x.device, batch["b"][0].device) == (meta, meta)
    assert list(batch["a"].text) == ["word", "word"]


def test_a_worker_that_differs_is_refused_with_the_difference(serving, tmp_path):
    servers = serving(external_job(tmp_path))
    one_step(linear())
    frozen = linear()
    frozen.bias.requires_grad_(False)
    for model, options, difference in [
        (linear(4), {}, r"weight is \[1, 4\] here and \[1, 3\] there"),
        (nn.Linear(3, 1, bias=False), {}, "bias is missing here"),
        (frozen, {}, r"bias is \[1\] frozen here"),
        (linear(), {"dataset": regression(17)}, "17 rows against 16"),
        (linear(), {"fingerprint": "other"}, "another fingerprint"),
        (linear(), {"validation": range(3), "validate": print}, "validation set differs"),
    ]:
        with pytest.raises(accrual.RefusedError, match=difference):
            one_step(model, **options)
    native = harness.accrual("worker", "--server", servers.addresses[0], code=2)
    assert "-- python train.py" in native.stderr
    fit(linear(), regression())
    assert summary(servers.out)["exact"]


def test_a_native_job_refuses_the_client(serving, small_job):
    serving(small_job)
    with pytest.raises(accrual.RefusedError, match="a model of its own"):
        one_step(linear())


@pytest.mark.parametrize("shards", [1, 2])
def test_it_outlives_every_server_and_a_latecomer_gets_the_model(serving, tmp_path, shards):
    job = external_job(tmp_path, {"epochs": 5}, checkpoint={"every_rounds": 2})
    servers = serving(job, shards, "--linger", 600)
    model = nn.Sequential(linear(), nn.Dropout(0.1))
    fit(model, regression())
    baseline = model_bytes(servers.out)
    late = nn.Sequential(linear(), nn.Dropout(0.1))
    fit(late, regression())
    assert late[0].weight.equal(model[0].weight)
    with pytest.raises(accrual.RefusedError, match="has finished, and its model has no"):
        fit(linear(), regression())

    for shard in servers.shards:
        kill(shard)
    servers.folders = [tmp_path / f"faulted{shard}" for shard in range(shards)]
    servers.serve_all()
    model = nn.Sequential(linear(), nn.Dropout(0.1))
    with accrual.join(model, regression()) as job:
        for count, (x, y) in enumerate(job.batches()):
            if count in (7, 16):
                kill(servers.shards[count % shards])
                servers.serve(count % shards)
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            job.step(loss)
    assert count >= 20
    assert model_bytes(servers.folders[0]) == baseline


def test_a_new_run_can_go_on_from_another_and_train_other_tensors(serving, tmp_path):
    job, model = external_job(tmp_path, optimizer={"lr": 0.1, "momentum": 0.5}), linear()
    model.bias.requires_grad_(False)
    servers = serving(job, 1, "--linger", 0)
    fit(model, regression())
    servers.leader.finish()
    servers.serve(0, "--resume-from", servers.out, "--set", "training.epochs=2", out=tmp_path / "b")
    with pytest.raises(accrual.RefusedError, match="weight is"):
        one_step(linear(4))
    second = linear()
    one_step(second)
    assert second.weight.equal(model.weight)
    fit(second, regression())
    assert second.bias != model.bias


@pytest.mark.parametrize("codec", ["none", "bf16", "int8"])
def test_a_gradient_that_is_not_finite_fails_the_job(serving, tmp_path, codec):
    model = linear()
    serving(external_job(tmp_path, {"compression": codec}))
    with pytest.raises(accrual.JobFailedError, match="diverged in round 1"):
        fit(model, regression(), lambda output, _: (output * 0).sqrt().sum())


def test_a_batch_that_is_skipped_has_no_gradient(serving, tmp_path):
    model = nn.Sequential(linear(), nn.BatchNorm1d(1))
    start = model[1].bias.item()
    serving(external_job(tmp_path, {"slots": 1}))
    with accrual.join(model, regression(9)) as job:
        for x, _ in job.batches():
            if len(x) == 1:
                model[1].bias.sum().backward()
                job.skip()
                continue
            model(x).mean().backward()
            job.step(0)
    assert model[1].bias.item() == pytest.approx(start - 0.2)


class Merging(nn.Linear):
    """As adapters that fold themselves into the weights for evaluation."""

    merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.merged = not mode
            self.bias.data += -100 if mode else 100
        return super().train(mode)


def test_validation_goes_through_the_modules_own_modes(serving, tmp_path):
    model = Merging(3, 1)
    servers = serving(external_job(tmp_path, {"epochs": 2}))
    fit(model, regression(), validation=range(100), validate=lambda _: model.bias)
    assert not model.merged
    assert summary(servers.out)["validation_loss"] == pytest.approx(model.bias.item() + 100)


@pytest.mark.parametrize(
    "wrap",
    [torch.jit.script, lambda model: torch.compile(model, backend="eager")],
    ids=["script", "compile"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_wrapped_model_keeps_its_names(serving, tmp_path, wrap):
    servers = serving(external_job(tmp_path))
    fit(wrap(linear()), regression())
    assert load_file(servers.out / "model.safetensors").keys() == {"weight", "bias"}


def test_an_operation_that_is_not_deterministic_needs_the_jobs_leave(serving, tmp_path, caplog):
    def loss_of(output, _):
        torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))
        return output.sum()

    servers = serving(external_job(tmp_path))
    with pytest.raises(RuntimeError, match="deterministic"):
        fit(linear(), regression(), loss_of)
    assert "training.deterministic" in caplog.text
    kill(servers.leader)
    servers.serve(0, "--overwrite", "--set", "training.deterministic=false")
    fit(linear(), regression(), loss_of)
    assert not torch.are_deterministic_algorithms_enabled()


def forgets_the_step(job, model):
    for _ in job.batches():
        pass


def forgets_the_backward_pass(job, model):
    for _ in job.batches():
        job.step(0)


def steps_twice(job, model):
    for x, _ in job.batches():
        model(x).sum().backward()
        job.step(0)
        job.step(0)


def gives_a_loss_for_each_row(job, model):
    for x, _ in job.batches():
        job.step(model(x))


def thaws_a_parameter(job, model):
    model.bias.requires_grad_(True)
    steps_twice(job, model)


@pytest.mark.parametrize(
    ("loop", "remedy"),
    [
        (forgets_the_step, "for each batch"),
        (forgets_the_backward_pass, r"call loss\.backward"),
        (steps_twice, "call it once"),
        (gives_a_loss_for_each_row, "take its mean"),
        (thaws_a_parameter, "--resume-from"),
        (lambda job, _: job.log(a=1), "inside `for"),
        (lambda job, _: [job.log(**{"a" * 101: 1}) for _ in job.batches()], "100 bytes"),
    ],
)
def test_mistakes_in_the_loop(serving, tmp_path, loop, remedy):
    model = linear()
    model.bias.requires_grad_(False)
    serving(external_job(tmp_path))
    with pytest.raises(accrual.UsageError, match=remedy), accrual.join(model, regression()) as job:
        loop(job, model)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"server": "http://host:1"}, "HOST:PORT"),
        ({"model": nn.ReLU()}, "nothing to train"),
        ({"model": nn.LazyLinear(1)}, "run a batch"),
        ({"model": nn.Linear(1, 1).double()}, r"model\.float\(\)"),
        ({"dataset": iter(range(3))}, "or an accrual.Stream"),
        ({"dataset": torch.utils.data.DataLoader(range(3)), "batch_size": 2}, "only there"),
        ({"dataset": []}, "0 rows"),
        ({"validation": range(3)}, "together"),
        ({"token": "short"}, "16 to 1024"),
        ({"token_file": TOKEN}, "token_file: cannot find its file"),
        ({"tls_ca": __file__}, "PEM"),
        ({"tls_server_name": "name"}, "needs tls_ca"),
        ({"connect_timeout": -1}, "CONNECT_TIMEOUT.* not in range"),
    ],
)
def test_mistakes_in_the_arguments(arguments, remedy):
    usual = {"model": linear(), "dataset": regression(), "server": "127.0.0.1:1"}
    with pytest.raises(accrual.UsageError, match=remedy) as caught:
        accrual.join(**usual | arguments)
    assert TOKEN not in str(caught.value)


def test_it_gives_up_without_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCRUAL_NO_SERVER_CODE", "4")
    port, address = reserve_port()
    for place in [{"server": address}, {"server_file": tmp_path / "missing"}]:
        with pytest.raises(accrual.NoServerError, match="connect_timeout") as caught:
            one_step(linear(), connect_timeout=0, **place)
        assert caught.value.exit_code == 4
    port.close()


@pytest.mark.usefixtures("own_token")
def test_credentials(serving, cluster, tmp_path):
    ours, foreign = Authority(tmp_path, "ours"), Authority(tmp_path, "foreign")
    (tmp_path / "token").write_text("\ufeff" + TOKEN + "\r\n")
    guard = ["--token-file", tmp_path / "token", *ours.issue("server"), "--tls-ca", ours.file]
    job = external_job(tmp_path)
    servers = serving(job, 2, *guard, "--tls-client-ca", ours.file)

    def identity(authority, name):
        return dict(zip(["tls_cert", "tls_key"], authority.issue(name)[1::2], strict=True))

    trust = {"token_file": tmp_path / "token", "tls_ca": ours.file}
    good = trust | identity(ours, "worker")
    for options, cause in [
        (good | {"token_file": None}, "token"),
        (good | {"token": TOKEN + "!"}, "token"),
        ({"token": TOKEN}, "certificate of its own"),
        ({"token": TOKEN, "insecure": True}, "speaks only TLS"),
        (good | {"tls_ca": foreign.file}, "certificate is refused"),
        (good | {"tls_server_name": "other"}, "mismatch"),
        (trust, "client certificate"),
        (trust | identity(foreign, "stranger"), "client certificate"),
    ]:
        with pytest.raises(accrual.RefusedError, match=cause):
            one_step(linear(), **options)
    fit(linear(), regression(), tls_server_name="server", **good)
    assert summary(servers.out)["status"] == "finished"

    plain = cluster(job, 1)
    plain.serve(0, "--insecure", out=tmp_path / "plain").expect("listening")
    with pytest.raises(accrual.RefusedError, match="does not speak TLS"):
        one_step(linear(), server=plain.addresses[0], **good)


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("loss=mse", "loss: is up to your program"),
        ("data.train.path=a.csv", "data.train.path: is up to your program"),
        ("model={external: true, init: a}", "model.init: is up to your program"),
        ("training.precision=bf16", "training.precision: is up to your program"),
        ("training.compression=topk", "use bf16 or int8"),
    ],
)
def test_keys_that_an_external_job_cannot_have(tmp_path, setting, complaint):
    job = external_job(tmp_path)
    assert "an external model" in harness.accrual("check", job).stdout
    assert complaint in harness.accrual("check", job, "--set", setting, code=2).stderr


def test_the_client_has_the_programs_release():
    assert harness.accrual("--version").stdout == f"accrual {accrual.__version__}\n"
