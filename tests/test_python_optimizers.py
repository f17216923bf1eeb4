"""A script's own optimizers and schedulers, beside PyTorch running the same."""

import itertools
import json

import pytest
import safetensors.torch
import timm.scheduler
import torch
import transformers
import yaml
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler as lrs

import accrual
from tests import harness
from tests.external import (
    assert_same_state,
    batches_of,
    external_job,
    fit,
    loader_of,
    network,
    regression,
)
from tests.harness import lines_of, summary

ROWS = regression(30)  # With 2 slots of 4, an epoch has 4 updates, and the last is short.


def halves(model, **second):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), **second}]


OPTIMIZERS = {
    "sgd": lambda m: [optim.SGD(halves(m, lr=0.02, momentum=0), 0.05, 0.9, weight_decay=0.01)],
    "nesterov": lambda m: [optim.SGD(m.parameters(), 0.05, 0.8, nesterov=True)],
    "adam": lambda m: [optim.Adam(halves(m, betas=(0.5, 0.9), weight_decay=0.1), 0.03)],
    "amsgrad": lambda m: [optim.AdamW(halves(m, amsgrad=False), 0.05, (0.9, 0.5), amsgrad=True)],
    "decoupled": lambda m: [
        optim.Adam(m.parameters(), 0.03, weight_decay=0.5, decoupled_weight_decay=True)
    ],
    "several": lambda m: [
        optim.Adagrad(m[0].parameters(), 0.1, lr_decay=0.1, initial_accumulator_value=0.3),
        optim.RMSprop([m[2].weight], 0.01, momentum=0.5, centered=True),
        optim.SGD([m[2].bias], torch.tensor(0.1), 0.5, 0.2),
    ],
    "a part": lambda m: [optim.AdamW(m[2].parameters(), 0.05)],
}

SCHEDULERS = {
    "one cycle": lambda o: lrs.OneCycleLR(o, [0.1, 0.02], total_steps=12),
    "warm-up": lambda o: transformers.get_linear_schedule_with_warmup(o, 3, 12),
    "sequential": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.1, total_iters=4), lrs.CosineAnnealingLR(o, 8)], [4]
    ),
    "by group": lambda o: lrs.LambdaLR(o, [lambda step: 0.8**step, lambda step: step % 2]),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 5),
}


def train_plainly(
    model, optimizers, after_update=lambda: None, after_epoch=lambda: None, clip=None
):
    """Returns each update's first rate."""
    rates = []
    for _ in range(3):
        for x, y in batches_of(ROWS, 8):
            model.zero_grad()
            mse_loss(model(x), y).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            rates.append(float(optimizers[0].param_groups[0]["lr"]))
            for optimizer in optimizers:
                optimizer.step()
            after_update()
        after_epoch()
    return rates


def train_alone(model, out, **options):
    """Returns the epoch, the update and the rate of each batch."""
    seen = []
    with accrual.join(model, loader_of(ROWS), slots=2, out=out, **{"epochs": 3} | options) as job:
        for x, y in job.batches():
            seen.append((job.epoch, job.update, job.lr))
            loss = mse_loss(model(x), y)
            loss.backward()
            job.step(loss)
    return seen


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_servers_run_the_scripts_optimizers(tmp_path, name):
    model, expected = network(), network()
    clip = None if name == "a part" else 1.0
    train_plainly(expected, OPTIMIZERS[name](expected), clip=clip)
    train_alone(model, tmp_path, optimizer=OPTIMIZERS[name](model), clip_norm=clip)
    assert_same_state(model, expected)


@pytest.mark.parametrize("settings", [{}, {"nesterov": True}, {"dampening": 0.3}])
def test_sgd_has_pytorchs_very_bits(tmp_path, settings):
    model, expected = network(), network()
    plain, own = (
        optim.SGD(each.parameters(), 0.05, 0.9, weight_decay=0.01, **settings)
        for each in (expected, model)
    )
    train_plainly(expected, [plain])
    fit(model, loader_of(ROWS, 8), optimizer=own, epochs=3, out=tmp_path)
    assert_same_state(model, expected, atol=0)


@pytest.mark.parametrize("kind", ["sgd", "adam"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_each_groups_values_by_update(tmp_path, name, kind):
    model, expected = network(), network()
    make = OPTIMIZERS["adam"] if kind == "adam" else lambda m: [optim.SGD(halves(m), 0.05, 0.9)]
    (plain,), (own,) = make(expected), make(model)
    rates = train_plainly(expected, [plain], SCHEDULERS[name](plain).step)
    seen = train_alone(model, tmp_path, optimizer=own, scheduler=SCHEDULERS[name](own))
    assert_same_state(model, expected)
    assert [(epoch, update) for epoch, update, _ in seen[::2]] == [(i // 4, i) for i in range(12)]
    assert [lr for _, _, lr in seen[::2]] == pytest.approx(rates, rel=1e-12)


def test_schedulers_may_step_by_epoch_or_come_from_timm(tmp_path):
    model, expected = network(), network()
    plain, own = (optim.SGD(each.parameters(), 0.1) for each in (expected, model))
    train_plainly(expected, [plain], after_epoch=lrs.StepLR(plain, 1, 0.3).step)
    scheduler = lrs.StepLR(own, 1, 0.3)
    train_alone(model, tmp_path / "a", optimizer=own, scheduler=scheduler, scheduler_step="epoch")
    assert_same_state(model, expected)

    plain, own = (optim.SGD(each.parameters(), 0.1) for each in (expected, model))
    theirs, ours = (
        timm.scheduler.CosineLRScheduler(each, 12, warmup_t=2, t_in_epochs=False)
        for each in (plain, own)
    )
    updates = iter(range(1, 13))
    train_plainly(expected, [plain], lambda: theirs.step_update(next(updates)))
    train_alone(model, tmp_path / "b", optimizer=own, scheduler=ours)
    assert_same_state(model, expected)


def test_a_plateau_lowers_the_rate_by_the_validation(tmp_path):
    model, expected = network(), network()
    plain, own = (optim.SGD(each.parameters(), 0.05) for each in (expected, model))
    theirs, ours = (lrs.ReduceLROnPlateau(o, patience=0, threshold=0.99) for o in (plain, own))
    x, y = ROWS.tensors
    rates = train_plainly(
        expected, [plain], after_epoch=lambda: theirs.step(mse_loss(expected(x), y).item())
    )
    validation = {"validation": ROWS, "validate": lambda batch: mse_loss(model(batch[0]), batch[1])}
    seen = train_alone(model, tmp_path, optimizer=own, scheduler=ours, **validation)
    assert rates[-1] < rates[0]
    assert [lr for _, _, lr in seen[::2]] == pytest.approx(rates)
    assert_same_state(model, expected)


@pytest.mark.parametrize("shards", [1, 2])
def test_an_overflow_skips_the_round_as_under_gradscaler(serving, shards):
    def build():
        model = nn.Sequential(nn.BatchNorm1d(3), *network())
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=2)
        return model, optim.Adam(model.parameters(), 0.02), scaler

    def backward(model, scaler, x, y):
        with torch.autocast("cpu", torch.float16):
            loss = mse_loss(model(x).float(), y)
        scaler.scale(loss).backward()
        return loss

    expected, optimizer, scaler = build()
    scales = []
    for x, y in batches_of(ROWS, 10, epochs=6):
        optimizer.zero_grad()
        backward(expected, scaler, x, y)
        scales.append(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    assert scales[1] < scales[0]
    assert any(later > earlier for earlier, later in itertools.pairwise(scales))

    servers = serving(None, shards)
    model, optimizer, scaler = build()
    seen = []
    options = {"optimizer": optimizer, "scaler": scaler, "epochs": 6, "slots": 1}
    with accrual.join(model, loader_of(ROWS, 10), **options) as job:
        for x, y in job.batches():
            job.step(backward(model, scaler, x, y))
            seen.append(scaler.get_scale())
    assert seen == scales
    assert_same_state(model, expected, atol=1e-3)
    assert lines_of(servers.out, "progress")[-1]["loss_scale"] > 0


@pytest.mark.parametrize("shards", [1, 3])
def test_the_servers_keep_an_average(serving, shards):
    def build():
        return nn.Sequential(nn.BatchNorm1d(3), *network())

    model, expected = build(), build()
    average = timm.utils.ModelEmaV2(expected, 0.8)
    train_plainly(
        expected, [optim.SGD(expected.parameters(), 0.05)], lambda: average.update(expected)
    )
    servers = serving(None, shards)
    optimizer = optim.SGD(model.parameters(), 0.05)
    fit(model, loader_of(ROWS, 8), optimizer=optimizer, epochs=3, slots=1, ema=0.8)
    stored = safetensors.torch.load_file(servers.out / "ema.safetensors")
    assert stored.pop("0.num_batches_tracked") == 12
    for name, value in stored.items():
        torch.testing.assert_close(value, average.module.state_dict()[name], rtol=0, atol=1e-5)


def test_max_updates_ends_a_job_and_can_be_raised(tmp_path):
    def run(out, updates):
        model = network()
        validate = {"validation": ROWS, "validate": lambda b: mse_loss(model(b[0]), b[1])}
        optimizer = optim.Adam(model.parameters(), 0.01)
        seen = train_alone(
            model, out, optimizer=optimizer, epochs=None, max_updates=updates, **validate
        )
        assert summary(out)["updates"] == updates
        assert summary(out)["validation_loss"] == pytest.approx(
            mse_loss(model(ROWS.tensors[0]), ROWS.tensors[1]).item()
        )
        return seen

    assert len(run(tmp_path / "a", 6)) == 12
    assert run(tmp_path / "a", 6) == []
    assert run(tmp_path / "a", 9)[0][:2] == (1, 6)
    run(tmp_path / "b", 9)
    assert harness.model_bytes(tmp_path / "a") == harness.model_bytes(tmp_path / "b")


@pytest.mark.parametrize("place", ["loop", "validate"])
def test_stop_ends_the_job_after_the_round(tmp_path, place):
    model = network()

    def validate(batch):
        if place == "validate" and job.update == 8:
            job.stop()
        return mse_loss(model(batch[0]), batch[1])

    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "epochs": 9, "slots": 2}
    options |= {"validation": ROWS, "validate": validate, "out": tmp_path}
    batches = 0
    with accrual.join(model, loader_of(ROWS), **options) as job:
        for x, y in job.batches():
            (loss := mse_loss(model(x), y)).backward()
            job.step(loss)
            batches += 1
            if place == "loop" and batches == 11:
                job.stop()
    result = summary(tmp_path)
    updates = 6 if place == "loop" else 8
    assert (result["status"], result["stopped_early"]) == ("finished", True)
    assert (result["updates"], batches) == (updates, 2 * updates)
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)


def test_flags_win_over_the_script_and_say_so(serving, caplog):
    model, expected = network(), network()
    plain = optim.SGD(halves(expected), 0.02, 0.5)
    train_plainly(expected, [plain], lrs.ExponentialLR(plain, 0.9).step)
    servers = serving(
        None, 1, *harness.sets("optimizer={lr: 0.02, momentum: 0.5}", "training.epochs=3")
    )
    own = optim.SGD(halves(model), 0.5, 0.9)
    scheduler = lrs.ExponentialLR(own, 0.9)
    train_alone(model, "elsewhere", optimizer=own, scheduler=scheduler, epochs=7)
    assert_same_state(model, expected)
    assert "training.epochs 3, not 7; optimizer.lr 0.02, not 0.5" in caplog.text
    assert "wins over the script's" in servers.leader.finish()
    stored = yaml.safe_load((servers.out / "job.yaml").read_text())
    assert [group["lr"] for group in stored["script"]["groups"]] == [0.02, 0.02]


def test_a_job_files_optimizer_wins_over_the_scripts(serving, tmp_path, caplog):
    model, expected = network(), network()
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)])
    order = {"partition": "disjoint_round_robin", "shuffle": False}
    serving(external_job(tmp_path, {"epochs": 3}, data=order))
    own = optim.AdamW(halves(model), 0.5)
    train_alone(model, None, optimizer=own, scheduler=lrs.StepLR(own, 1))
    assert_same_state(model, expected)
    assert "its own `optimizer`" in caplog.text


def test_a_server_without_a_job_waits_for_a_script_that_fits(serving):
    servers = serving(None)
    assert servers.status()["state"] == "waiting for workers"
    model = network()

    def options(length):
        optimizer = optim.SGD(model.parameters(), 0.1)
        return {"optimizer": optimizer, "scheduler": lrs.OneCycleLR(optimizer, 0.1, length)}

    with pytest.raises(accrual.RefusedError, match=r"give accrual\.join an `optimizer`"):
        fit(model, loader_of(ROWS), slots=2)
    with pytest.raises(accrual.RefusedError, match="slots="):
        fit(model, loader_of(ROWS), **options(4))
    with pytest.raises(accrual.RefusedError, match=r"made for 8 updates.* has 4 .*accrual.updates"):
        fit(model, loader_of(ROWS), slots=2, **options(len(loader_of(ROWS))))
    length = accrual.updates(loader_of(ROWS), slots=2)
    with accrual.join(model, loader_of(ROWS), slots=2, **options(length)) as job:
        next(job.batches())
    other = options(length)
    other["optimizer"].param_groups[0]["weight_decay"] = 0.1
    with pytest.raises(accrual.RefusedError, match="optimizer or its scheduler differs"):
        fit(model, loader_of(ROWS), slots=2, **other)
    fit(model, loader_of(ROWS), slots=2, **options(length))
    assert summary(servers.out)["updates"] == length


def test_a_restarted_server_waits_for_a_script_that_fits_its_run(serving):
    servers = serving(None)

    def options(model, lr):
        return {"optimizer": optim.SGD(model.parameters(), lr), "epochs": 2}

    with accrual.join(model := network(), loader_of(ROWS), slots=2, **options(model, 0.1)) as job:
        for _ in job.batches():
            if job.update == 3:
                break
            job.skip()
    servers.leader.popen.terminate()
    servers.leader.finish(75)
    servers.serve(0)
    with pytest.raises(accrual.RefusedError, match="holds a run of a different job"):
        fit(model := network(), loader_of(ROWS), **options(model, 0.2))
    fit(model := network(), loader_of(ROWS), **options(model, 0.1))
    assert summary(servers.out)["updates"] == 8


def test_a_scaler_that_was_not_given_is_noticed(tmp_path):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    with pytest.raises(accrual.UsageError, match="scaler="):
        fit(
            model,
            loader_of(ROWS),
            lambda *pair: scaler.scale(mse_loss(*pair)),
            optimizer=optim.SGD(model.parameters()),
            out=tmp_path,
        )


@pytest.mark.parametrize("rule", [{"consistency": "asp"}, {"accrue": False}])
def test_a_schedule_lasts_where_a_round_makes_several_updates(tmp_path, rule):
    model = network()
    options = scheduled(model, lambda optimizer: lrs.OneCycleLR(optimizer, 0.1, 5))
    options |= {"slots": 4, "max_updates": 20, "settings": {"training": rule}, "out": tmp_path}
    fit(model, loader_of(regression(17)), **options)
    assert 20 <= summary(tmp_path)["updates"] < 24


class Decaying(lrs.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["weight_decay"] = self.last_epoch / 100
        return self.base_lrs


def stepped(model):
    optimizer = optim.Adam(model.parameters())
    model(torch.ones(3)).backward()
    optimizer.step()
    return {"optimizer": optimizer}


def scheduled(model, make):
    optimizer = optim.SGD(model.parameters(), 0.1)
    return {"optimizer": optimizer, "scheduler": make(optimizer)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda m: {"optimizer": optim.NAdam(m.parameters())}, "NAdam"),
        (lambda m: {"optimizer": type("Mine", (optim.SGD,), {})(m.parameters())}, "Mine"),
        (lambda m: {"optimizer": optim.SGD(m.parameters(), maximize=True)}, "maximize"),
        (lambda m: {"optimizer": [optim.SGD(m.parameters()) for _ in "ab"]}, "two optimizers"),
        (lambda m: {"optimizer": optim.SGD(network().parameters())}, "not the model's"),
        (stepped, "has state already"),
        (lambda m: {"scheduler": lrs.StepLR(optim.SGD(m.parameters()), 1)}, "give both"),
        (lambda m: scheduled(m, Decaying), "Decaying changes more"),
        (lambda m: scheduled(m, lambda o: [lrs.StepLR(o, 1), lrs.StepLR(o, 2)]), "Chained"),
        (lambda m: scheduled(m, lambda o: timm.scheduler.CosineLRScheduler(o, 9)), '="epoch"'),
        (lambda m: {"clip_norm": float("nan")}, "finite"),
    ],
)
def test_what_cannot_be_translated_is_refused_by_name(options, message):
    model = network()
    with pytest.raises(accrual.UsageError, match=message):
        accrual.join(model, ROWS, **options(model))


def test_a_script_that_runs_alone_keeps_its_folder(tmp_path, capfd):
    def run(lr, **options):
        model = network()
        train_alone(model, tmp_path, optimizer=optim.SGD(model.parameters(), lr), **options)
        return harness.model_bytes(tmp_path)

    first = run(0.1, progress=True)
    assert "12/12" in capfd.readouterr().err
    with pytest.raises(accrual.RefusedError, match=r"lr: 0.1 -> 0.2.*overwrite=True"):
        run(0.2)
    assert harness.model_bytes(tmp_path) == first
    assert run(0.2, overwrite=True) != first
    assert json.loads((tmp_path / "summary.json").read_text())["exact"]
