"""A script's tables, beside one PyTorch process with sparse gradients."""

import contextlib
import copy
import os
import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.nn.functional import mse_loss
from torch.utils.data import TensorDataset

import accrual
from tests.cluster import await_checkpoint, freeze, kill, thaw
from tests.external import assert_same_state, batches_of, external_job, loader_of
from tests.harness import Process, model_bytes, summary

IDS, DIM = 40, 4
# Keys all over the range of int64, which accrual.Embedding has in place of the ids.
KEYS = (torch.arange(IDS) - IDS // 2) * (2**63 // IDS * 2)
_generator = torch.Generator().manual_seed(0)
# With 3 slots of 4, an epoch has 3 updates, and the last is short.
ROWS = TensorDataset(
    torch.randint(IDS, (30, 5), generator=_generator), torch.randn(30, 1, generator=_generator)
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Clicks(nn.Module):
    """Looks its tables up in every way. With `own`, they are Accrual's, whose rows start at 0."""

    def __init__(self, own=False, zeros=False):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(5 * DIM, 8), nn.Tanh(), nn.Linear(8, 1))
        self.keys = KEYS if own else torch.arange(IDS)

        def table(kind, **options):
            if own:
                return getattr(accrual, kind)(DIM, init_range=0, **options)
            weight = torch.zeros(IDS, DIM) if zeros else torch.randn(IDS, DIM)
            return getattr(nn, kind)(IDS, DIM, sparse=True, _weight=weight, **options)

        padding = int(self.keys[3])
        self.tables = nn.ModuleDict(
            {
                "twice": table("Embedding"),
                "padded": table("Embedding", padding_idx=padding),
                "mean": table("EmbeddingBag"),
                "weighted": table("EmbeddingBag", mode="sum"),
                "ragged": table("EmbeddingBag", include_last_offset=True, padding_idx=padding),
            }
        )

    def forward(self, ids):
        keys, tables = self.keys[ids], self.tables
        first = tables.twice(keys[:, 0])
        first += tables.twice(keys[:, 1:3]).sum(1)
        # The first bag is empty, and the others are not all of one length.
        offsets = torch.tensor([0, *range(0, 5 * len(ids) - 5, 5), 5 * len(ids)])
        rows = [
            first,
            tables.padded(keys).sum(1),
            tables.mean(keys),
            tables.weighted(keys, per_sample_weights=(first[:, :1] + ids / IDS).tanh()),
            tables.ragged(keys.flatten(), offsets).roll(-1, 0),
        ]
        return self.head(torch.cat(rows, 1))


def small(table):
    torch.manual_seed(1)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(5 * DIM, 1))


def sparse(**options):
    torch.manual_seed(2)
    return nn.Embedding(IDS, DIM, sparse=True, **options)


def backward(model, x, y):
    loss = mse_loss(model(x), y)
    loss.backward()
    return loss


def train_plainly(model, optimizers, body=backward, clip=None, schedulers=(), epochs=2):
    """Slot by slot, since a model may mix the rows of a batch."""
    parameters = list(model.parameters())
    for x, y in batches_of(ROWS, 12, epochs):
        sums = [None] * len(parameters)
        for slot in range(3):
            model.zero_grad()
            body(model, x[slot::3], y[slot::3])
            for i, parameter in enumerate(parameters):
                if parameter.grad is not None:
                    sums[i] = (
                        parameter.grad / 3 if sums[i] is None else parameter.grad / 3 + sums[i]
                    )
        norm = sum(each.to_dense().square().sum() for each in sums if each is not None).sqrt()
        for parameter, gradient in zip(parameters, sums, strict=True):
            parameter.grad = gradient * min(1, clip / (norm + 1e-6)) if clip else gradient
        for each in [*optimizers, *schedulers]:
            each.step()


def train(model, out, body=backward, **options):
    options = {"epochs": 2, "slots": 3} | options
    with accrual.join(model, loader_of(ROWS), out=out, **options) as job:
        for x, y in job.batches():
            job.step(body(model, x, y))
    return job


def tables_of(job):
    """The names of those that the servers had."""
    return [s.message.name for s in job._program.tables if not s.entry or s.entry.on_servers]


OPTIMIZERS = {
    "sgd": lambda m: [optim.SGD(m.parameters(), 0.3)],
    "adagrad": lambda m: [
        optim.Adagrad(
            [{"params": m.head.parameters()}, {"params": m.tables.parameters(), "lr": 0.2}],
            0.05,
            lr_decay=0.1,
            initial_accumulator_value=0.01,
        )
    ],
    "sparse adam": lambda m: [
        optim.AdamW(m.head.parameters(), 0.02, eps=1e-4),
        optim.SparseAdam(m.tables.parameters(), 0.05, (0.8, 0.9), eps=1e-4),
    ],
}


@pytest.mark.parametrize("own", [False, True], ids=["torch", "accrual"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_tables_train_as_in_one_process(tmp_path, name, own):
    model, expected = Clicks(own), Clicks(zeros=own)
    plain, optimizers = OPTIMIZERS[name](expected), OPTIMIZERS[name](model)
    theirs, ours = (optim.lr_scheduler.ExponentialLR(o[-1], 0.8) for o in (plain, optimizers))
    train_plainly(expected, plain, clip=0.5, schedulers=[theirs])
    job = train(
        model,
        tmp_path,
        optimizer=optimizers,
        scheduler=ours,
        clip_norm=0.5,
        # Some lookups are announced, some in part, and some not.
        keys=lambda batch: {
            model.tables.mean: model.keys[batch[0]],
            model.tables.padded: model.keys[batch[0]],
            model.tables.twice: [model.keys[batch[0][:, :2]]],
        },
        validation=ROWS,
        validate=lambda batch: mse_loss(
            model.tables.mean(model.keys[batch[0]]), torch.ones(len(batch[0]), DIM)
        ),
    )
    assert len(tables_of(job)) == 5
    means = expected.tables.mean(ROWS.tensors[0])
    assert job.summary["validation_loss"] == pytest.approx(
        float((means.detach() - 1).square().mean()), 1e-5
    )
    assert_same_state(model.head, expected.head)
    if not own:
        assert_same_state(model, expected)
        return
    with pytest.raises(accrual.UsageError, match="load_tables"):
        model(ROWS.tensors[0])
    served = Clicks(own)
    served.load_state_dict(load_file(tmp_path / "model.safetensors"))
    accrual.load_tables(served, tmp_path)
    for name, table in pickle.loads(pickle.dumps(served)).tables.items():
        rows = table(KEYS[:, None]) if name != "ragged" else table(KEYS, torch.arange(IDS + 1))
        torch.testing.assert_close(rows.squeeze(), expected.tables[name].weight, rtol=0, atol=1e-5)
    assert not served.tables.twice(torch.tensor([12345])).any()


def test_a_scheduler_may_cycle_sparse_adams_first_beta(tmp_path):
    model, expected = (
        nn.Sequential(sparse(), nn.Flatten(), nn.AvgPool1d(5 * DIM)) for _ in range(2)
    )
    plain, own = (optim.SparseAdam(each.parameters(), eps=1e-4) for each in (expected, model))
    theirs, ours = (optim.lr_scheduler.OneCycleLR(each, 0.1, 6) for each in (plain, own))
    train_plainly(expected, [plain], schedulers=[theirs])
    train(model, tmp_path, optimizer=own, scheduler=ours)
    assert_same_state(model, expected)


def several_passes(model, x, y):
    """The first pass is dropped, and autograd.grad adds nothing."""
    backward(model, x.flip(1), y + 1)
    model.zero_grad()
    loss = mse_loss(model(x), y)
    loss.backward(retain_graph=True)
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward()
    return backward(model, x[:, [1, 0, 0, 2, 2]], y)


def sometimes_unused(model, x, y):
    """In some slots, and in all of each epoch's short round."""
    if len(x) == 4 and x[0, 0] > 10:
        return backward(model, x, y)
    with torch.no_grad():
        rows = model[0](x)
    return backward(model[1:], rows, y)


@pytest.mark.parametrize("own", [False, True], ids=["torch", "accrual"])
@pytest.mark.parametrize("body", [several_passes, sometimes_unused])
def test_a_step_takes_what_pytorchs_optimizer_would(tmp_path, body, own):
    expected = small(sparse(_weight=torch.zeros(IDS, DIM)))
    model = small(accrual.Embedding(DIM, init_range=0)) if own else copy.deepcopy(expected)
    plain, optimizers = (
        [optim.SparseAdam(m[0].parameters(), 0.1, eps=1e-4), optim.SGD(m[2].parameters(), 0.1)]
        for m in (expected, model)
    )
    train_plainly(expected, plain, body)
    train(model, tmp_path, body, optimizer=optimizers)
    if own:
        accrual.load_tables(model, tmp_path)
    torch.testing.assert_close(model[0](torch.arange(IDS)), expected[0].weight, rtol=0, atol=1e-5)


def test_a_script_may_read_the_whole_weight(tmp_path, caplog):
    def body(model, x, y):
        decay = model[0].weight[:7].square().mean() if x[0, 0] > 20 else 0
        loss = (
            mse_loss(model(x), y)
            + decay
            + copy.deepcopy(model)[0].weight.detach().mean() * model[2].bias.sum()
        )
        loss.backward()
        return loss

    model, expected = small(sparse()), small(sparse())
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)], body)
    job = train(
        model,
        tmp_path,
        body,
        optimizer=optim.SGD(model.parameters(), 0.1),
        validation=ROWS,
        validate=lambda _: (model[0].weight @ model[0].weight.T).mean(),
    )
    assert tables_of(job) == ["0"]
    assert_same_state(model, expected)
    weight = expected[0].weight.detach()
    assert job.summary["validation_loss"] == pytest.approx(float((weight @ weight.T).mean()), 1e-5)
    assert type(model[0].weight) is nn.Parameter
    assert caplog.text.count("other than by a lookup") == 1


@pytest.mark.parametrize(("own", "fullgraph"), [(False, False), (True, False), (False, True)])
def test_a_compiled_model_has_its_rows(tmp_path, caplog, own, fullgraph):
    torch.compiler.reset()
    expected = small(sparse(_weight=torch.zeros(IDS, DIM)))
    model = small(accrual.Embedding(DIM, init_range=0)) if own else copy.deepcopy(expected)
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)])
    compiled = torch.compile(model, backend="eager", dynamic=False, fullgraph=fullgraph)
    job = train(compiled, tmp_path, optimizer=optim.SGD(model.parameters(), 0.1))
    assert tables_of(job) == ([] if fullgraph else ["0"])
    assert_same_state(model[2], expected[2])
    assert "other than by a lookup" not in caplog.text


@pytest.mark.parametrize("way", ["in place", "forward", "beside"])
def test_any_whole_graph_keeps_a_weight_dense(tmp_path, caplog, way):
    torch.compiler.reset()
    model, expected = small(sparse()), small(sparse())
    options, fast = {"backend": "eager", "dynamic": False, "fullgraph": True}, model
    if way == "in place":
        model = fast = Wrapper(model)
        model.compile(**options)
    elif way == "forward":
        model = fast = Wrapper(model)
        model.forward = torch.compile(model.forward, **options)
    else:
        fast = torch.compile(model, **options)
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)])
    optimizer = optim.SGD(model.parameters(), 0.1)
    train(model, tmp_path, lambda _, x, y: backward(fast, x, y), optimizer=optimizer)
    assert "stays dense since it is compiled with fullgraph=True" in caplog.text
    assert_same_state(getattr(model, "inner", model), expected)


class Wrapper(nn.Module):
    """PyTorch compiles none of its own modules in place."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def look_up(weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    return torch.embedding(weight, ids, sparse=True)


def with_view(model):
    view = model[0].weight.detach()[:IDS]
    return lambda x: model(x) + view.mean()


def with_scripted_function(model):
    scripted = torch.jit.script(look_up)
    return lambda x: model[1:](scripted(model[0].weight, x))


# Each returns a forward pass that reads the weight where __torch_function__ does not see it.
UNSEEN = {
    "script": torch.jit.script,
    "trace": lambda model: torch.jit.trace(model, ROWS.tensors[0]),
    "view": with_view,
    "function": with_scripted_function,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("early", [True, False], ids=["before join", "after join"])
@pytest.mark.parametrize("way", UNSEEN)
def test_torchscript_and_old_views_read_the_present_rows(tmp_path, way, early):
    model, expected = small(sparse()), small(sparse())
    plain = UNSEEN[way](expected)
    optimizer = optim.SGD(expected.parameters(), 0.1)
    train_plainly(expected, [optimizer], lambda _, x, y: backward(plain, x, y))
    forward = UNSEEN[way](model) if early else None
    with accrual.join(
        model,
        loader_of(ROWS),
        optimizer=optim.SGD(model.parameters(), 0.1),
        epochs=2,
        slots=3,
        out=tmp_path,
        validation=ROWS,
        validate=lambda batch: mse_loss(forward(batch[0]), batch[1]),
    ) as job:
        forward = forward or UNSEEN[way](model)
        for x, y in job.batches():
            job.step(backward(forward, x, y))
    assert tables_of(job) == ([] if early and way != "function" else ["0"])
    assert_same_state(model, expected)
    x, y = ROWS.tensors
    assert job.summary["validation_loss"] == pytest.approx(mse_loss(plain(x), y).item(), 1e-5)


def as_data(weight):
    other = torch.zeros(1)
    other.data = weight
    return other


def as_an_extension(weight):
    with torch._C.DisableTorchFunction():
        return weight * 2


# Each reads the weight where __torch_function__ does not see it.
BYPASSES = {
    "tensor": torch.tensor,
    "as_tensor": lambda weight: torch.as_tensor(weight, dtype=torch.float64),
    "asarray": lambda weight: torch.asarray(weight, copy=True, requires_grad=False),
    "new_tensor": lambda weight: torch.zeros(1).new_tensor(weight),
    "own new_tensor": lambda weight: weight.new_tensor(weight),
    "Tensor": torch.Tensor,
    "as_subclass": lambda weight: weight.as_subclass(torch.Tensor),
    "storage": lambda weight: torch.zeros(1).set_(weight.untyped_storage()),
    "vmap": torch.func.vmap(torch.sin),
    "grad": torch.func.grad(lambda weight: weight.square().sum()),
    "data": as_data,
    "extension": as_an_extension,
}


def assert_reads_the_present_rows(out, read):
    """The loss depends on what `read` returns, and passes a gradient through it if it can."""

    def body(model, x, y):
        loss = mse_loss(model(x), y + read(model[0].weight).square().mean().float())
        loss.backward()
        return loss

    model, expected = small(sparse()), small(sparse())
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)], body)
    job = train(model, out, body, optimizer=optim.SGD(model.parameters(), 0.1))
    assert tables_of(job) == ["0"]
    assert_same_state(model, expected)


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("way", BYPASSES)
def test_calls_that_pass_by_the_weights_class_read_the_present_rows(tmp_path, way):
    assert_reads_the_present_rows(tmp_path, BYPASSES[way])


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_pytorch_that_cannot_report_them_fetches_all_rows(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("accrual._weight_table.CAN_COVER", False)
    assert_reads_the_present_rows(tmp_path, torch.tensor)
    assert "upgrade PyTorch" in caplog.text


def test_lookups_alone_never_fetch_all_rows(tmp_path, caplog):
    """Although the script keeps each loss, and with it a graph."""
    model, losses = Clicks(), []

    def body(model, x, y):
        assert not torch.zeros_like(model.tables.twice.weight).any()
        losses.append(backward(model, x, y))
        return losses[-1]

    validate = torch.inference_mode()(lambda batch: model(batch[0]).mean())
    options = {"validation": ROWS, "validate": validate}
    job = train(model, tmp_path, body, optimizer=optim.SGD(model.parameters(), 0.1), **options)
    assert len(tables_of(job)) == 5
    assert "fetches all" not in caplog.text


def test_announced_keys_may_be_out_of_range(tmp_path):
    model, expected = small(sparse()), small(sparse())
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)])
    train(
        model,
        tmp_path,
        optimizer=optim.SGD(model.parameters(), 0.1),
        keys=lambda batch: {model[0]: [batch[0], batch[0] * 2 - 9, torch.tensor([-1])]},
    )
    assert_same_state(model, expected)


@pytest.mark.parametrize("way", ["break", "interrupt", "kept iterator", "lost server"])
def test_a_loop_that_ends_early_leaves_the_last_rounds_rows(serving, caplog, way):
    servers = serving(None)
    model, expected = small(sparse()), small(sparse())
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)], epochs=1)
    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "epochs": 2, "slots": 3}
    with (
        contextlib.suppress(KeyboardInterrupt),
        accrual.join(model, loader_of(ROWS), **options) as job,
    ):
        kept = job.batches() if way == "kept iterator" else None
        for x, y in kept or job.batches():
            if job.update == 3:
                if way == "interrupt":
                    raise KeyboardInterrupt
                if way == "lost server":
                    kill(servers.leader)
                    before = model[0].weight.untyped_storage().tolist()
                break
            job.step(backward(model, x, y))
    assert ("call job.stop()" in caplog.text) == (way == "lost server")
    if way == "lost server":
        assert model[0].weight.untyped_storage().tolist() == before
    else:
        assert_same_state(model, expected)


def test_weights_of_zero_skips_and_overflows_leave_the_rows(tmp_path):
    model, expected = small(sparse()), small(sparse())
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = optim.SGD(model.parameters(), 0.1)
    options = {"optimizer": optimizer, "scaler": scaler, "out": tmp_path, "slots": 1}
    with accrual.join(model, loader_of(ROWS, 6), **options) as job:
        for step, (x, y) in enumerate(job.batches()):
            rows = model[0](x)
            if step == 2:  # Only the table's gradient overflows.
                rows.register_hook(lambda gradient: gradient * torch.inf)
            loss = mse_loss(model[1:](rows), y)
            scaler.scale(loss).backward()
            job.skip() if step == 0 else job.step(loss, weight=0 if step == 1 else None)
    plain = optim.SGD(expected.parameters(), 0.1)
    for batch in batches_of(ROWS, 6)[3:]:
        plain.zero_grad()
        backward(expected, *batch)
        plain.step()
    assert tables_of(job) == ["0"]
    assert_same_state(model, expected)


def test_a_model_may_be_one_table_with_its_own_rule(tmp_path):
    model = accrual.EmbeddingBag(1, optimizer={"type": "sgd", "lr": 0.5}, init_range=0)
    expected = nn.EmbeddingBag(IDS, 1, sparse=True, _weight=torch.zeros(IDS, 1))
    train_plainly(expected, [optim.SGD(expected.parameters(), 0.5)])
    train(model, tmp_path)
    accrual.load_tables(model, tmp_path)
    torch.testing.assert_close(model(torch.arange(IDS)[:, None]), expected.weight.detach())


def test_a_model_may_have_only_buffers_beside_its_table(serving, tmp_path):
    """Compression would round them, if they were taken for weights."""
    servers = serving(None, 2)
    model = nn.Sequential(accrual.EmbeddingBag(1), nn.BatchNorm1d(1, affine=False))
    model[1].num_batches_tracked.fill_(12345)
    settings = {"training.compression": "bf16"}
    train(model, None, optimizer=optim.SGD(model.parameters(), 0.1), settings=settings)
    assert model[1].num_batches_tracked == 12345 + 6
    accrual.load_tables(model, servers.out)
    assert model[0](ROWS.tensors[0]).all()


def test_a_key_counts_once_for_each_occurrence(tmp_path):
    """However many backward passes it is in."""
    model = accrual.Embedding(1, optimizer={"type": "sgd"}, min_count=3, dtype=torch.bfloat16)

    def body(model, *_):
        loss = (
            model(torch.tensor([7, 7, 8], dtype=torch.int32)).sum()
            + model(torch.tensor([7, 8])).sum()
        )
        assert loss.dtype == torch.bfloat16
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    train(model, tmp_path, body, slots=1, max_updates=1)
    assert load_file(tmp_path / "tables/embedding/0000.safetensors")["keys"].tolist() == [7]


def test_the_tables_that_are_loaded_go_with_the_other_weights(tmp_path):
    model, seen = small(accrual.Embedding(DIM)), []

    def validate(_):
        seen.append(model[0](torch.arange(IDS)))
        return job.update  # So the first version is the best.

    options = {"validation": loader_of(ROWS[:1][0]), "validate": validate, "epochs": 2}
    optimizer, settings = optim.SGD(model.parameters(), 0.1), {"best.restore": True}
    with accrual.join(
        model, loader_of(ROWS), optimizer=optimizer, settings=settings, out=tmp_path, **options
    ) as job:
        for x, y in job.batches():
            job.step(backward(model, x, y))
    assert not seen[0].equal(seen[-1])
    for best, rows in [(None, seen[0]), (False, seen[-1])]:
        accrual.load_tables(model, tmp_path, best=best)
        assert model[0](torch.arange(IDS)).equal(rows)
    with pytest.raises(accrual.UsageError, match="best=True"):
        accrual.load_tables(small(accrual.Embedding(DIM)), tmp_path)
    with pytest.raises(accrual.UsageError, match="no table 0 with rows of 5, but 0 of 4"):
        accrual.load_tables(small(accrual.Embedding(DIM + 1)), tmp_path, best=False)
    file = tmp_path / "tables/0/0000.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + b"flip")
    with pytest.raises(accrual.UsageError, match=r"0000\.safetensors is damaged"):
        accrual.load_tables(model, tmp_path, best=False)
    file.unlink()
    with pytest.raises(accrual.UsageError, match="cannot be read"):
        accrual.load_tables(model, tmp_path, best=False)


def test_with_keys_the_lookups_need_no_server(serving, tmp_path):
    servers = serving(external_job(tmp_path, {"slots": 1}))
    model = nn.ModuleList([accrual.Embedding(DIM), sparse()])
    with accrual.join(model, ROWS, keys=lambda batch: dict.fromkeys(model, batch[0])) as job:
        for x, _ in job.batches():
            freeze(servers.leader)
            try:
                loss = sum(table(part).sum() for table in model for part in (x, x[:, 2], x[1:]))
                loss.backward()
                job.step(loss)
            finally:
                thaw(servers.leader)
    assert job.summary["updates"] == 8
    assert tables_of(job) == ["0", "1"]


def test_a_server_that_is_lost_during_a_lookup_changes_nothing(serving, tmp_path):
    servers = serving(None)
    model, expected, calls = small(sparse()), small(sparse()), []

    def body(model, x, y):
        calls.append(x)
        if len(calls) == 5:
            kill(servers.leader)
            servers.serve(0)
        return backward(model, x, y)

    train_plainly(expected, [optim.SGD(expected.parameters(), 0.1)])
    train(model, None, body, optimizer=optim.SGD(model.parameters(), 0.1))
    assert len(calls) > 18
    assert_same_state(model, expected)


def test_a_table_that_is_frozen_for_a_while_outlasts_a_lost_server(serving):
    servers = serving(None)
    expected = small(sparse(_weight=torch.zeros(IDS, DIM)))
    model, lost = small(accrual.Embedding(DIM, init_range=0)), False
    for trains in (False, True):
        expected[0].requires_grad_(trains)
        plain = optim.SGD(expected.parameters(), 0.1)
        train_plainly(expected, [plain], epochs=1)
    options = {"optimizer": optim.SGD(model.parameters(), 0.1), "epochs": 2, "slots": 3}
    with accrual.join(model, loader_of(ROWS), **options) as job:
        for x, y in job.batches():
            model[0].requires_grad_(job.update >= 3)
            if job.update == 1 and not lost:
                lost = True
                kill(servers.leader)
                servers.serve(0)
            job.step(backward(model, x, y))
    accrual.load_tables(model, servers.out)
    torch.testing.assert_close(model[0](torch.arange(IDS)), expected[0].weight, rtol=0, atol=1e-5)


def test_a_run_keeps_its_layout(tmp_path):
    """The first part has no sparse=True, and so is laid out as before there were tables."""
    expected = small(sparse())
    train_plainly(expected, [optim.Adagrad(expected.parameters(), 0.1, eps=1e-4)])
    for epochs in (1, 2):
        model = small(sparse())
        model[0].sparse = epochs == 2
        optimizer = optim.Adagrad(model.parameters(), 0.1, eps=1e-4)
        job = train(model, tmp_path / "dense", optimizer=optimizer, epochs=epochs)
    assert tables_of(job) == []
    assert_same_state(model, expected)


def test_a_table_can_be_frozen_in_a_later_run(tmp_path):
    model = small(sparse())
    train(model, tmp_path / "a", optimizer=optim.SGD(model.parameters(), 0.1), epochs=1)
    expected, later = copy.deepcopy(model), small(sparse().requires_grad_(False))
    train_plainly(expected, [optim.SGD(expected[2].parameters(), 0.1)], epochs=1)
    options = {"optimizer": optim.SGD(later.parameters(), 0.1), "resume_from": tmp_path / "a"}
    train(later, tmp_path / "b", **options)
    assert_same_state(later, expected)


@pytest.mark.parametrize("settings", [{}, {"tables.0.evict_after_rounds": 2}])
def test_a_frozen_table_keeps_its_rows_and_reads_other_keys_as_zeros(tmp_path, settings):
    model, later = (small(accrual.Embedding(DIM, evict_after_rounds=3)) for _ in range(2))
    train(model, tmp_path / "a", optimizer=optim.SGD(model.parameters(), 0.1))
    accrual.load_tables(model, tmp_path / "a")
    keys = torch.arange(2 * IDS)
    rows = model[0](keys)
    assert rows[:IDS].any()
    assert not rows[IDS:].any()

    def body(model, x, y):
        assert model[0](keys).equal(rows)
        return backward(model, x, y)

    later[0].requires_grad_(False)
    options = {"optimizer": optim.SGD(later.parameters(), 0.1), "resume_from": tmp_path / "a"}
    train(later, tmp_path / "b", body, epochs=5, settings=settings, **options)
    accrual.load_tables(later, tmp_path / "b")
    assert later[0](keys).equal(rows)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_write_to_a_frozen_tensor_keeps_the_tables(serving, shards):
    """The write comes in the third update, and the servers then lay out all state anew."""
    serving(None, shards)

    def body(model, x, y):
        if len(x) < 4:
            model[2].bias.data.fill_(1)
        return backward(model, x, y)

    model, expected = small(sparse()), small(sparse())
    for each in model, expected:
        each[2].bias.requires_grad_(False)
    train_plainly(expected, [optim.Adagrad(expected.parameters(), 0.1, eps=1e-4)], body)
    job = train(model, None, body, optimizer=optim.Adagrad(model.parameters(), 0.1, eps=1e-4))
    assert tables_of(job) == ["0"]
    assert_same_state(model, expected)


def test_the_log_says_why_a_weight_stays_dense(serving, caplog):
    servers = serving(None)
    model = small(sparse())
    model.tied = nn.Identity()
    model.tied.table = sparse()
    model.tied.also = model.tied.table.weight
    job = train(model, None, optimizer=optim.SGD(model.parameters(), 0.1, 0.5), epochs=1)
    assert tables_of(job) == []
    assert "stays dense since it is tied to tied.table.weight" in caplog.text
    servers.leader.expect("0.weight has sparse=True, and stays dense since its momentum")


def clip(model, x, y):
    loss = backward(model, x, y)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    return loss


def take_memory(model, x, y):
    return torch.to_dlpack(model[0].weight)


def unfetched(model, x, y):
    model[0].weight.grad = torch.ones(IDS, DIM).to_sparse(1)
    return backward(model, x, y)


def clamp(model, x, y):
    model[0].weight.data.clamp_(-1, 1)
    return backward(model, x, y)


@pytest.mark.parametrize(
    ("table", "body", "error", "text"),
    [
        (sparse, clamp, accrual.UsageError, "wrote to 0.weight"),
        (sparse, take_memory, RuntimeError, "Cannot access data pointer"),
        (sparse, unfetched, accrual.UsageError, "rows that were not fetched"),
        (sparse, lambda m, x, y: m(x * 0 + IDS), IndexError, "40 rows of 0.weight"),
        (lambda: accrual.Embedding(DIM), clip, accrual.UsageError, "clip_norm="),
        (lambda: accrual.Embedding(DIM), lambda m, x, y: m(x / 1), accrual.UsageError, "integers"),
    ],
)
def test_what_cannot_reach_a_table_is_refused(tmp_path, table, body, error, text):
    model = small(table())
    with pytest.raises(error, match=text):
        train(model, tmp_path, body, optimizer=optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("table", [sparse, lambda: accrual.Embedding(DIM)])
def test_a_late_backward_pass_is_refused(tmp_path, table):
    def fit(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        with accrual.join(model, loader_of(ROWS), optimizer=optimizer, out=tmp_path) as job:
            for x, _ in job.batches():
                model(x).sum().backward()
                job.step(0)
                model(x).sum().backward()

    with pytest.raises(accrual.UsageError, match=r"changed after job\.step"):
        fit(table())


def test_bad_arguments_are_refused(tmp_path):
    for options, text in [
        ({"optimizer": {"type": "adam"}}, "no optimizer 'adam'"),
        ({"optimizer": {"type": "sgd", "momentum": 0.9}}, "has no momentum"),
        ({"optimizer": {"lr": "fast"}}, "give numbers"),
        ({"min_count": 0}, "min_count is 0"),
        ({"mode": "max"}, "mode is 'max'"),
    ]:
        with pytest.raises(accrual.UsageError, match=text):
            accrual.EmbeddingBag(DIM, **options)
    model = small(accrual.Embedding(DIM))
    with pytest.raises(accrual.UsageError, match="in none of the optimizers"):
        accrual.join(model, ROWS, optimizer=optim.SGD(model[2].parameters(), 0.1))
    with pytest.raises(accrual.UsageError, match=r"SparseAdam needs a table, and 2\.weight"):
        accrual.join(model, ROWS, optimizer=optim.SparseAdam(model.parameters()))
    model = small(sparse())
    with pytest.raises(accrual.RefusedError, match="keeps an ema; SparseAdam needs a table"):
        train(model, tmp_path, optimizer=optim.SparseAdam(model[0].parameters()), ema=0.9)


def test_settings_reach_a_table_with_a_dotted_name(tmp_path, caplog):
    model = small(nn.Sequential(accrual.Embedding(DIM, min_count=2)))
    settings = {"tables": {"0.0": {"min_count": 1000}}}
    train(model, tmp_path, optimizer=optim.SGD(model.parameters(), 0.1), settings=settings)
    accrual.load_tables(model, tmp_path)
    assert not model[0](torch.arange(IDS)).any()
    assert "win over the script" not in caplog.text


def test_asp_learns_a_table(tmp_path):
    model = accrual.EmbeddingBag(1, mode="sum", optimizer={"type": "adagrad", "lr": 0.3})
    train(model, tmp_path, epochs=30, settings={"training.consistency": "asp"})
    accrual.load_tables(model, tmp_path)
    x, y = ROWS.tensors
    assert mse_loss(model(x), y) < 0.3 * y.square().mean()


SCRIPT = """
import sys, torch, accrual
from torch import nn
torch.manual_seed(0)
rule = {"type": "rowwise_adagrad", "lr": 0.1}
own = accrual.EmbeddingBag(4, optimizer=rule, min_count=3, evict_after_rounds=4)
model = nn.ModuleList([own, nn.Embedding(50, 4, sparse=True), nn.Dropout(), nn.Linear(4, 1)])
rows = torch.utils.data.TensorDataset(torch.randint(-100, 100, (60, 5)), torch.randn(60, 1))
with accrual.join(
    model,
    torch.utils.data.DataLoader(rows, 4, shuffle=True),
    optimizer=torch.optim.Adagrad(model.parameters(), 0.1),
    epochs=25,
    slots=3,
    clip_norm=1,
    keys=lambda batch: {own: batch[0]},
    settings={"checkpoint.every_rounds": 3},
    out=sys.argv[1],
) as job:
    for x, y in job.batches():
        loss = (model[3](model[2](own(x) + model[1](x % 50).sum(1))) - y).square().mean()
        loss.backward()
        job.step(loss)
"""


def start_script(start, out="", **variables):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return start("-c", SCRIPT, out, program=sys.executable, env=env)


def result_of(out):
    return model_bytes(out), (out / "tables/0/0000.safetensors").read_bytes()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The result on one worker and one server."""
    out = tmp_path_factory.mktemp("alone")
    start_script(Process, out).finish()
    assert 0 < len(load_file(out / "tables/0/0000.safetensors")["keys"]) < 120  # Of some 155.
    return result_of(out)


@pytest.mark.slow
@pytest.mark.xdist_group("tables alone")
def test_scripts_that_share_an_agent_change_no_byte(start, serving, alone):
    servers = serving(None, 1, "--transport", "grpc", "--min-workers", 2)
    for process in [start_script(start), start_script(start), servers.leader]:
        process.finish()
    assert "with 2 lane(s)" in servers.leader.log
    assert result_of(servers.out) == alone


@pytest.mark.slow
@pytest.mark.xdist_group("tables alone")
def test_workers_servers_and_their_loss_change_no_byte(start, serving, alone):
    servers = serving(None, 3, "--min-workers", 3)
    killed, *survivors = (start_script(start) for _ in range(3))
    for victim in (1, 0):
        await_checkpoint(servers.leader, servers.out)
        for worker in survivors:  # Keeps the job from ending too soon.
            freeze(worker)
        kill(killed)
        kill(servers.shards[victim])
        servers.serve(victim)
        for worker in survivors:
            thaw(worker)
        servers.leader.expect("resuming from the checkpoint")
    for process in [*survivors, servers.leader]:
        process.finish()
    assert summary(servers.out)["exact"]
    assert result_of(servers.out) == alone
