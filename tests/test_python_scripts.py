"""What a script does works as in PyTorch, or is refused by name."""

import contextlib
import copy

import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch.nn.functional import mse_loss

import accrual
from tests.external import (
    AS_ONE_PROCESS,
    assert_same_state,
    batches_of,
    external_job,
    fit,
    regression,
)
from tests.harness import summary


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(3, 1)
        self.teacher = nn.Linear(3, 1).requires_grad_(False)
        self.dropout = nn.Dropout(0)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("centre", None)

    def forward(self, x):
        return self.student(x) + 0.1 * self.teacher(x)

    def follow(self):
        for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.2)


def backward(model, batch):
    loss = mse_loss(model(batch[0]), batch[1])
    loss.backward()
    return loss


def follows(model, batch, step):
    model.follow()
    step(backward(model, batch))


def replaces_the_teacher(model, batch, step):
    model.teacher.weight = nn.Parameter(model.student.weight * 2, requires_grad=False)
    step(backward(model, batch))


def perturbs_and_restores(model, batch, step):
    kept = model.student.weight.detach().clone()
    model.student.weight.data += 0.5
    loss = backward(model, batch)
    model.student.weight.data = kept
    step(loss)


def freezes(model, batch, step):
    model.student.bias.requires_grad_(False)
    step(backward(model, batch))


def edits_gradients_and_reads_them_later(model, batch, step):
    loss = backward(model, batch)
    model.student.weight.grad *= 0.5
    step(loss)
    assert model.student.weight.grad.norm() > 0
    model.zero_grad(set_to_none=False)
    model.count += 1


def is_in_training_mode_only_for_a_while(model, batch, step):
    loss = backward(model.train(), batch)
    model.eval()
    step(loss)


def trains_only_the_head(model, batch, step):
    model.eval().student.train()
    step(backward(model, batch))


def keeps_caches(model, batch, step):
    model.register_buffer("cache", batch[0], persistent=False)
    model.dropout = nn.Identity()
    step(backward(model, batch))


def optimizes_its_inputs(model, batch, step):
    noise = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([noise], lr=0.1)
    (noise - 1).square().sum().backward()
    optimizer.step()
    step(backward(model, (batch[0] + noise, batch[1])))


@pytest.mark.parametrize(
    ("body", "shards", "training"),
    [
        (follows, 1, {}),
        (follows, 3, {"slots": 4, "batch_size": 2}),
        (follows, 1, {"consistency": "asp", "slots": 1, "batch_size": 8}),
        (replaces_the_teacher, 1, {}),
        (perturbs_and_restores, 1, {}),
        (freezes, 1, {}),
        (edits_gradients_and_reads_them_later, 1, {}),
        (is_in_training_mode_only_for_a_while, 1, {}),
        (trains_only_the_head, 1, {}),
        (keeps_caches, 1, {}),
        (optimizes_its_inputs, 1, {}),
    ],
)
def test_it_works_as_in_pytorch(serving, tmp_path, body, shards, training):
    model, dataset = Pair(), regression(24)
    expected = copy.deepcopy(model)
    settings = {"lr": 0.1, "weight_decay": 0.1}
    job = external_job(tmp_path, training | {"epochs": 2}, data=AS_ONE_PROCESS, optimizer=settings)
    serving(job, shards)
    with accrual.join(model, dataset) as job:
        for batch in job.batches():
            body(model, batch, job.step)

    optimizer = torch.optim.SGD(expected.student.parameters(), **settings)
    for batch in batches_of(dataset, 8, epochs=2):
        optimizer.zero_grad()
        body(expected, batch, lambda _: optimizer.step())
    assert_same_state(model, expected)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_teacher_is_neither_weighted_nor_clipped(serving, tmp_path, shards):
    def loss_of(model, x, y):
        counted = x[:, 0] > 0
        return mse_loss(model(x[counted]), y[counted]), counted.sum()

    model, dataset = Pair(), regression(32)
    dataset.tensors[0][8:16, 0] = 0  # A round of weight 0.
    expected = copy.deepcopy(model)
    optimizer = {"lr": 0.1, "momentum": 0.5, "clip_norm": 0.5}
    serving(external_job(tmp_path, data=AS_ONE_PROCESS, optimizer=optimizer), shards)
    with accrual.join(model, dataset) as job:
        for batch in job.batches():
            model.follow()
            loss, weight = loss_of(model, *batch)
            loss.backward()
            job.step(loss, weight=weight)

    optimizer = torch.optim.SGD(expected.student.parameters(), lr=0.1, momentum=0.5)
    for batch in batches_of(dataset, 8):
        expected.follow()
        optimizer.zero_grad()
        loss, weight = loss_of(expected, *batch)
        if weight:
            loss.backward()
            nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
            optimizer.step()
    assert_same_state(model, expected)


def test_a_pushed_delta_carries_all_that_follows_a_step(serving, tmp_path):
    def body(model, batch, step):
        step(backward(model, batch))
        model.student.weight.data.clamp_(max=0.3)
        model.follow()

    model, dataset = Pair(), regression(24)
    expected = copy.deepcopy(model)
    training = {"slots": 1, "push_every": 3, "push": "delta"}
    rates = {"optimizer": {"lr": 1}, "local_optimizer": {"type": "sgd", "lr": 0.1}}
    serving(external_job(tmp_path, training, data=AS_ONE_PROCESS, **rates))
    with accrual.join(model, dataset) as job:
        for batch in job.batches():
            body(model, batch, job.step)

    optimizer = torch.optim.SGD(expected.student.parameters(), lr=0.1)
    for batch in batches_of(dataset, 4):
        optimizer.zero_grad()
        body(expected, batch, lambda _: optimizer.step())
    assert expected.student.weight.max() == 0.3
    assert_same_state(model, expected)


def test_other_models_and_optimizers_are_the_scripts_own(serving, tmp_path):
    model, other = Pair(), nn.Linear(3, 1)
    for_zeroing = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = torch.optim.SGD(other.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    servers = serving(external_job(tmp_path))
    with accrual.join(model, regression()) as job:
        for batch in job.batches():
            for_zeroing.zero_grad()
            backward(other, batch)
            optimizer.step()
            scheduler.step()
            job.step(backward(model, batch))
        for_zeroing.step()
    assert summary(servers.out)["status"] == "finished"


class Script:
    """What a loop may have at hand."""

    def __init__(self):
        self.model, self.head = Pair(), nn.Bilinear(1, 1, 1)
        self.temperature = torch.ones((), requires_grad=True)
        self.optimizer = torch.optim.AdamW(self.model.student.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)


BEFORE, AFTER = "before", "after"
MISTAKES = [
    (BEFORE, "model.student.weight.data.clamp_(-0.01, 0.01)", "wrote to student.weight"),
    (AFTER, "model.student.bias.data[0] = 0", "wrote to student.bias"),
    (AFTER, "model.student.reset_parameters()", "wrote to student.bias, student.weight, which"),
    (AFTER, "model.student.bias = nn.Parameter(torch.ones(1))", "wrote to student.bias"),
    (AFTER, "model.follow()", "teacher.weight after job.step.* top of the loop"),
    (BEFORE, "optimizer.step()", r"optimizer\.step\(\); remove .* AdamW"),
    (AFTER, "optimizer.step()", r"optimizer\.step\(\); remove"),
    (AFTER, "scheduler.step()", r"scheduler\.step\(\).* `schedule`"),
    (BEFORE, "optimizer.param_groups[0]['lr'] = 1", "param_groups"),
    (BEFORE, "model.student = copy.deepcopy(model.student)", "student.weight was added, rem"),
    (AFTER, "model.extra = nn.Linear(1, 1)", "extra.weight was added"),
    (AFTER, "model.student.bias = None", "student.bias was added, removed"),
    (AFTER, "model.teacher.bias = model.student.bias", "student.bias = teacher.bias was"),
    (BEFORE, "model.centre = torch.zeros(3)", "centre was added.* persistent=False"),
    (BEFORE, "model.register_buffer('seen', torch.zeros(3))", "seen was added"),
    (BEFORE, "model.count = torch.arange(3)", r"count .* from \[\] to \[3\].* run one through"),
    (AFTER, "model.count = model.count * 0.9", "count has changed its type"),
    (BEFORE, "loss = loss + head(y, y).mean(); head(y, y).mean().backward()", "Bilinear.*no para"),
    (BEFORE, "(temperature * 2).backward(); loss = loss.item()", r"shape \[\] gets a gradient"),
    (AFTER, "model(x).sum().backward()", "gradient of student.bias changed after job.step"),
    (AFTER, "nn.utils.clip_grad_norm_(model.parameters(), 0.1)", "before job.step"),
]


@pytest.mark.parametrize("when", [BEFORE, AFTER])
@pytest.mark.parametrize("push_every", [1, 2])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_mistakes_are_refused_by_name(serving, tmp_path, push_every, when):
    def loop(job, names, statement):
        for names["x"], names["y"] in job.batches():
            names["loss"] = backward(names["model"], (names["x"], names["y"]))
            exec(statement if when == BEFORE else "", globals(), names)
            job.step(names["loss"])
            exec(statement if when == AFTER else "", globals(), names)

    serving(external_job(tmp_path, {"push_every": push_every}))
    for statement, complaint in (rest for time, *rest in MISTAKES if time == when):
        names = vars(Script())
        # Caught inside the block, or the server would give up on the work.
        with (
            accrual.join(names["model"], regression()) as job,
            pytest.raises(accrual.UsageError, match=complaint),
        ):
            loop(job, names, statement)


def test_a_model_left_in_eval_mode_is_refused(serving, tmp_path):
    serving(external_job(tmp_path))
    with pytest.raises(accrual.UsageError, match=r"eval mode.* call model\.train\(\)"):
        fit(Pair().eval(), regression())


def test_a_loop_over_epochs_is_refused(serving, tmp_path):
    model = Pair()
    serving(external_job(tmp_path))
    with accrual.join(model, regression()) as job:
        for batch in job.batches():
            job.step(backward(model, batch))
        with pytest.raises(accrual.UsageError, match=r"set training\.epochs"):
            job.batches()


def test_a_model_that_changes_before_the_loop_is_refused():
    model = Pair()
    with accrual.join(model, regression(), server="127.0.0.1:1") as job:
        model.student = nn.Linear(3, 2)
        with pytest.raises(accrual.UsageError, match=r"student\.weight was"):
            next(job.batches())


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (Pair.follow, "teacher.bias, teacher.weight"),
        (lambda model: model.student.bias.data.zero_(), "student.bias"),
        (lambda model: model.count.add_(1), "count"),
    ],
)
def test_validate_may_not_write(serving, tmp_path, write, name):
    def validate(_):
        write(model)
        return 0

    model = Pair()
    serving(external_job(tmp_path))
    with pytest.raises(accrual.UsageError, match=f"validate wrote to {name}"):
        fit(model, regression(), validation=range(4), validate=validate)


def test_max_norm_is_refused_for_a_table_that_trains(serving, tmp_path):
    serving(external_job(tmp_path))
    with pytest.raises(accrual.UsageError, match=r"max_norm writes to 0\.weight"):
        fit(nn.Sequential(nn.EmbeddingBag(9, 3, max_norm=0.5)), regression())


def test_max_norm_works_on_a_frozen_table(serving, tmp_path):
    model = nn.Sequential(nn.Embedding(9, 3, max_norm=0.5).requires_grad_(False), nn.Linear(3, 1))
    expected = copy.deepcopy(model)
    rows, held_back = torch.arange(16) % 8, torch.tensor([8])
    dataset = torch.utils.data.TensorDataset(rows, rows[:, None] / 8)
    servers = serving(external_job(tmp_path, {"slots": 1}, data=AS_ONE_PROCESS))
    fit(model, dataset, validation=held_back, validate=lambda batch: model(batch).mean())
    optimizer = torch.optim.SGD(expected[1].parameters(), lr=0.1)
    for batch in batches_of(dataset, 4):
        optimizer.zero_grad()
        backward(expected, batch)
        optimizer.step()
    assert_same_state(model, expected)
    assert summary(servers.out)["validation_loss"] == pytest.approx(expected(held_back).item())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_observers_are_named_and_train_once_they_have_their_size(cluster, tmp_path):
    def prepared():
        torch.manual_seed(0)
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 2), nn.Linear(2, 1))
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    def server(name):
        servers = cluster(external_job(tmp_path, {"slots": 1}, data=AS_ONE_PROCESS), 1)
        servers.serve(0, out=tmp_path / name)
        return servers.addresses[0]

    def validate(batch):
        model.apply(quantization.disable_observer)
        loss = mse_loss(model(batch[0]), batch[1])
        model.apply(quantization.enable_observer)
        return loss

    dataset = regression()
    with pytest.raises(accrual.UsageError, match=r"weight_fake_quant.* run one through the model"):
        fit(prepared(), dataset, server=server("unsized"))

    model, expected = prepared(), prepared()
    for each in (model, expected):
        each(dataset.tensors[0])
    fit(model, dataset, server=server("sized"), validation=regression(5), validate=validate)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for batch in batches_of(dataset, 4):
        optimizer.zero_grad()
        backward(expected, batch)
        optimizer.step()
    assert_same_state(model, expected)


@pytest.mark.parametrize("in_the_loss", [True, False])
def test_a_teacher_outside_the_model_is_refused_if_the_loss_needs_it(
    serving, tmp_path, in_the_loss
):
    model = nn.Linear(3, 1)
    teacher = copy.deepcopy(model)
    serving(external_job(tmp_path, {"epochs": 4}))
    refused = pytest.raises(accrual.UsageError, match="changes a Linear outside the model")
    outcome = refused if in_the_loss else contextlib.nullcontext()
    with outcome, accrual.join(model, regression(24)) as job:
        for x, y in job.batches():
            teacher.weight.data.lerp_(model.weight.data, 0.5)
            job.step(backward(model, (x, y + teacher(x).detach() if in_the_loss else y)))
            teacher(x)
    assert not teacher._forward_pre_hooks


def test_a_loss_may_differentiate_by_inputs_of_the_scripts_own(serving, tmp_path):
    def loss_of(model, batch):
        (slopes,) = torch.autograd.grad(model(grid).sum(), grid, create_graph=True)
        return mse_loss(model(batch[0]), batch[1]) + slopes.square().mean()

    grid = torch.rand(16, 3, requires_grad=True)
    model, dataset = nn.Sequential(nn.Linear(3, 1), nn.Tanh()), regression(24)
    expected = copy.deepcopy(model)
    serving(external_job(tmp_path, {"epochs": 1}, data=AS_ONE_PROCESS, optimizer={"lr": 0.1}))
    with accrual.join(model, dataset) as job:
        for batch in job.batches():
            (loss := loss_of(model, batch)).backward()
            job.step(loss)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for batch in batches_of(dataset, 8, epochs=1):
        optimizer.zero_grad()
        loss_of(expected, batch).backward()
        optimizer.step()
    assert_same_state(model, expected)


def test_a_local_pass_that_diverges_is_not_taken_for_a_write(serving, tmp_path):
    training = {"push_every": "epoch", "batch_size": 1}
    serving(external_job(tmp_path, training, local_optimizer={"lr": 1e9}))
    with pytest.raises(accrual.JobFailedError, match="diverged"):
        fit(nn.Linear(3, 1), regression(48))
