"""Every pair of features works together, through a fault, or `accrual check` says why not.

COMBINATIONS_SEED picks other cases that hold the same pairs.
"""

import math
import os
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.certificates import Authority
from tests.cluster import caught_in, freeze, kill, thaw, trap
from tests.fake_cuda import machine, require_fake_cuda
from tests.harness import accrual, lines_of, model_bytes, save_job, summary, train
from tests.pairs import all_pairs, cover, pairs_in

pytestmark = pytest.mark.slow

CONSISTENCY = {
    "bsp": {},
    "no_accrual": {"accrue": False},
    "asp": {"consistency": "asp"},
    "bounded": {"consistency": "asp", "max_staleness": 1},
}
OPTIMIZERS = {
    "sgd": {"lr": 0.02, "momentum": 0.5},
    "adam": {"lr": 0.002},
    "adamw": {"lr": 0.002, "decay_biases_and_norms": False},
    "adagrad": {"lr": 0.005},
    "rmsprop": {"lr": 0.0003, "momentum": 0.3, "centered": True},
    "muon": {"lr": 0.01, "adamw_lr": 0.002, "ns_steps": 2},
}
FACTORS = {
    "consistency": list(CONSISTENCY),
    "push_every": ["1", "3", "epoch"],
    "push": ["gradients", "delta"],
    "reduction": ["mean", "sum"],
    "optimizer": list(OPTIMIZERS),
    "clipping": ["clipped", "unclipped"],
    "compression": ["none", "bf16", "int8", "topk"],
    "servers": [1, 2, 3],
    "transport": ["auto", "grpc"],
    "security": ["plain", "token", "tls"],
    # PyTorch cannot run on the fake.
    "worker": ["cpu", "cuda", "team", "python"],
    "fault": ["no_fault", "kill_worker", "freeze_workers", "kill_leader", "stop_last_shard"],
}
INEXACT = {("consistency", "asp"), ("consistency", "bounded"), ("compression", "topk")}
REFUSED = {(("compression", "topk"), ("worker", "python")): "topk needs native workers"}

# The slots have 17, 16 and 16 rows, so the first one's last minibatch has a round to itself.
ROWS, SLOTS, BATCH, EPOCHS, WIDTH = 49, 3, 4, 8, 96
# The weights must be too large for a pipe, and large enough for shared memory.
LAYERS = [
    {"linear": {"name": "first", "out_features": WIDTH}},
    "relu",
    {"dropout": {"p": 0.1}},
    {"linear": {"name": "second", "out_features": WIDTH}},
    {"reshape": {"shape": [6, 4, 4]}},
    {"batch_norm": {"name": "norm"}},
    "flatten",
    "relu",
    {"linear": {"name": "third", "out_features": WIDTH}},
    "tanh",
    {"linear": {"name": "answer", "out_features": 1}},
    {"linear": {"name": "zero", "out_features": 1, "bias": False, "inputs": ["input"]}},
    {"concat": {"inputs": ["answer", "zero"]}},
]
SCRIPT = f"""
import sys, numpy, torch, accrual
from torch import nn
def rows(split):
    arrays = (numpy.load(f"{{sys.argv[1]}}/{{split}}-{{part}}.npy") for part in "xy")
    return torch.utils.data.TensorDataset(*map(torch.from_numpy, arrays))
def loss_of(batch):
    return nn.functional.mse_loss(nn.functional.pad(model(batch[0]), (0, 1)), batch[1])
torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear({WIDTH}, {WIDTH}), nn.ReLU(), nn.Dropout(0.1), nn.Linear({WIDTH}, {WIDTH}),
    nn.Unflatten(1, (6, 4, 4)), nn.BatchNorm2d(6), nn.Flatten(), nn.ReLU(),
    nn.Linear({WIDTH}, {WIDTH}), nn.Tanh(), nn.Linear({WIDTH}, 1))
with accrual.join(model, rows("train"), validation=rows("validation"), validate=loss_of) as job:
    for batch in job.batches():
        loss = loss_of(batch)
        loss.backward()
        job.step(loss)
"""
# The second output stays 0, and its target marks each row with a loss of its own. A row that is
# lost, or replaces another, moves an epoch's mean by at least MARK / ROWS.
MARK = 20.0 * ROWS
MARKS = MARK * np.arange(1, ROWS + 1)


def is_exact(case):
    return not INEXACT & case.items()


def is_allowed(case):
    return not pairs_in(case) & REFUSED.keys()


def make_cases(seed):
    """A pair that can be exact is in an exact case, where the bytes are compared."""
    exact = {name: [v for v in FACTORS[name] if (name, v) not in INEXACT] for name in FACTORS}
    rest = all_pairs(FACTORS) - all_pairs(exact) - REFUSED.keys()
    return cover(exact, all_pairs(exact), seed, is_allowed) + cover(FACTORS, rest, seed, is_allowed)


CASES = make_cases(int(os.environ.get("COMBINATIONS_SEED", 1)))


def rounds_of(case):
    """In an epoch, for each slot."""
    steps = ROWS if case["push_every"] == "epoch" else int(case["push_every"])
    return [math.ceil(len(rows) / BATCH / steps) for rows in np.array_split(range(ROWS), SLOTS)]


def write_case(folder, case):
    optimizer = {"type": case["optimizer"], **OPTIMIZERS[case["optimizer"]]}
    if case["clipping"] == "clipped":
        optimizer["clip_norm"] = 0.5
        if case["optimizer"] == "sgd":
            optimizer["lr"] *= 5  # Only its steps shrink with the gradient.
    training = {key: case[key] for key in ("push", "reduction", "compression")}
    training |= {"epochs": EPOCHS, "batch_size": BATCH, "slots": SLOTS}
    training["push_every"] = "epoch" if case["push_every"] == "epoch" else int(case["push_every"])
    job = {
        "model": "external",
        "training": training | CONSISTENCY[case["consistency"]],
        "optimizer": optimizer,
        # So that a server's loss undoes a round, where an epoch has several.
        "checkpoint": {"every_rounds": max(1, rounds_of(case)[0] - 1)},
    }
    if case["push"] == "delta":
        job["local_optimizer"] = optimizer
        if case["optimizer"] == "sgd":
            job["optimizer"] = optimizer | {"lr": 0.3}
    if case["worker"] != "python":
        start = {"init": "zero.safetensors", "init_except": ["!zero"], "frozen": ["zero"]}
        splits = ("train", "validation")
        job |= {
            "model": {"input": [WIDTH], "layers": LAYERS, **start},
            "loss": "mse",
            "data": {s: {"features": f"{s}-x.npy", "labels": f"{s}-y.npy"} for s in splits},
        }
    path = save_job(folder, job)
    save_file({"zero.weight": np.zeros((1, WIDTH), np.float32)}, folder / "zero.safetensors")
    signs = np.resize([1, -1], ROWS)
    x = (np.random.default_rng(0).standard_normal((ROWS, WIDTH)) + signs[:, None]) / 2
    for split, marks in [("train", MARKS), ("validation", 0 * MARKS)]:
        np.save(folder / f"{split}-x.npy", x.astype(np.float32))
        y = np.stack([signs, np.sqrt(2 * marks)], 1)
        np.save(folder / f"{split}-y.npy", y.astype(np.float32))
    return path


def secure(folder, monkeypatch):
    authority = Authority(folder, "authority")
    _, certificate, _, key = authority.issue("member")
    files = {"CA": authority.file, "CLIENT_CA": authority.file, "CERT": certificate, "KEY": key}
    for name, file in files.items():
        monkeypatch.setenv(f"ACCRUAL_TLS_{name}", str(file))
    monkeypatch.setenv("ACCRUAL_TOKEN", "a-token-of-the-combinations")


def start_worker(case, servers, start):
    if case["worker"] == "python":
        env = os.environ | {"ACCRUAL_SERVER": servers.addresses[0], "OMP_NUM_THREADS": "1"}
        return start("-c", SCRIPT, servers.job.parent, program=sys.executable, env=env)
    if case["worker"] == "cpu":
        return servers.worker("--device", "cpu")
    devices = {"cuda": "cuda:1", "team": "cuda:0,1"}[case["worker"]]
    return servers.worker("--device", devices, lanes=None, env=machine(gpus=2))


def inject(fault, servers, workers):
    """Starts with frozen workers that hold the second epoch's first leases."""
    if fault == "kill_worker":
        kill(workers.pop())
    elif fault == "freeze_workers":
        for _ in workers:
            servers.leader.expect("was dropped: .*lease expired")
    elif fault == "kill_leader":
        while servers.status()["checkpoint"]["updates"] == 0:
            pass
        kill(servers.leader)
        servers.serve(0)
    elif fault == "stop_last_shard":
        servers.shards[-1].popen.terminate()
        servers.shards[-1].finish(75)
        servers.serve(len(servers.shards) - 1)
    for worker in workers:
        thaw(worker)
    if fault in ("kill_leader", "stop_last_shard"):
        servers.leader.expect("resuming from the checkpoint of update [1-9]")


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_a_combination_trains(case, tmp_path, cluster, start, monkeypatch):
    if case["worker"] in ("cuda", "team"):
        require_fake_cuda()
    job = write_case(tmp_path / "job", case)
    accrual("check", job)
    if is_exact(case):
        arguments, env = {
            "cpu": (["--device", "cpu"], None),
            "python": (["--", sys.executable, "-c", SCRIPT, job.parent], None),
        }.get(case["worker"], (["--device", "cuda"], machine()))
        train(job, tmp_path / "baseline", "--workers", 1, "--threads", 1, *arguments, env=env)

    if case["security"] == "tls":
        secure(tmp_path, monkeypatch)
    if case["security"] == "plain":
        monkeypatch.setenv("ACCRUAL_INSECURE", "true")
    lease = 1 if case["fault"] == "freeze_workers" else 600
    flags = ["--transport", case["transport"], "--min-workers", 2, "--linger", 600]
    servers = cluster(job, case["servers"], *flags, "--lease", lease)
    servers.out.mkdir()
    # It is written at the first epoch's end, and shard 0 waits for that.
    pipe = trap(servers.out / "best.safetensors") if case["fault"] != "no_fault" else None
    servers.serve_all()
    workers = [start_worker(case, servers, start) for _ in range(2)]
    if pipe:
        with caught_in(pipe):
            for worker in workers:
                freeze(worker)
        servers.leader.expect("epoch 1/")
        inject(case["fault"], servers, workers)
    for worker in workers:
        assert "fake CUDA:" not in worker.finish()
    servers.leader.popen.terminate()
    for shard in servers.shards:
        shard.finish()

    result = summary(servers.out)
    updates = max(rounds_of(case)) if case["consistency"] == "bsp" else sum(rounds_of(case))
    assert (result["examples"], result["updates"]) == (EPOCHS * ROWS, EPOCHS * updates)
    losses = [line["train_loss"] for line in lines_of(servers.out, "epoch")]
    assert losses == pytest.approx([MARKS.mean()] * EPOCHS, abs=MARK / ROWS / 4)
    assert result["validation_loss"] < 0.25, "an untrained model's is about 0.5"
    shares = (case["transport"], case["compression"]) == ("auto", "none")
    if not shares or case["servers"] == 1:
        assert (result["pushes_shared"] > 0) == shares
    assert result["exact"] == is_exact(case), result["inexact_reasons"]
    if result["exact"]:
        assert model_bytes(servers.out) == model_bytes(tmp_path / "baseline")


@pytest.mark.parametrize("pair", REFUSED, ids=REFUSED.values())
def test_check_refuses_the_rest(tmp_path, pair):
    job = write_case(tmp_path, CASES[0] | dict(pair))
    assert REFUSED[pair] in accrual("check", job, code=2).stderr


def test_the_cases_hold_every_pair():
    assert set().union(*map(pairs_in, CASES), REFUSED) == all_pairs(FACTORS)
