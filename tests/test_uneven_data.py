"""Every row is trained on once an epoch, read off the weights of a real run."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.harness import train, write_job

EPOCHS, BATCH, LR = 3, 64, 1e-4
MODES = {
    "bsp": {},
    "no accrual": {"accrue": False},
    "asp": {"consistency": "asp"},
    "classic asp": {"consistency": "asp", "staleness_correction": False},
    "bounded": {"consistency": "asp", "max_staleness": 0},
    "local passes": {"push_every": 2},
    "asp passes": {"consistency": "asp", "push_every": "epoch"},
    "delta": {"push_every": "epoch", "push": "delta"},
}
SIZES = [(129, 2), (10, 4), (3, 4)]


def count_uses(folder, rows, slots, training, data):
    """Returns the run's summary, and for each row the sum of 1 / batch size over its uses.

    Row i touches only weight i, and its gradient there is as good as constant.
    """
    job = {
        "model": {
            "input": [rows],
            "layers": [{"linear": {"out_features": 1, "bias": False}}],
            "init": "zero.safetensors",
        },
        "loss": "mse",
        "data": data,
        "training": {"epochs": EPOCHS, "batch_size": BATCH, "slots": slots, "reduction": "sum"},
        "optimizer": {"type": "sgd", "lr": 1 if training.get("push") == "delta" else LR},
        "local_optimizer": {"type": "sgd", "lr": LR},
    }
    job["training"].update(training)
    save_file({"0.weight": np.zeros((1, rows), np.float32)}, folder / "zero.safetensors")
    path = write_job(folder, job, np.eye(rows), np.ones(rows), validate=True)
    summary = train(path, folder / "out", "--workers", 3)
    assert summary["status"] == "finished"
    return summary, load_file(folder / "out/model.safetensors")["0.weight"][0] / (2 * LR)


def batch_sizes(rows):
    """The size of each row's minibatch, for a slot with that many rows."""
    return [min(BATCH, rows - row // BATCH * BATCH) for row in range(rows)]


@pytest.mark.parametrize(("rows", "slots"), SIZES)
@pytest.mark.parametrize("mode", MODES)
def test_every_mode(tmp_path, mode, rows, slots):
    data = {"partition": "disjoint_contiguous", "shuffle": False}
    summary, uses = count_uses(tmp_path, rows, slots, MODES[mode], data)
    sizes = [size for part in np.array_split(range(rows), slots) for size in batch_sizes(len(part))]
    assert summary["examples"] == EPOCHS * rows
    np.testing.assert_allclose(uses * sizes, EPOCHS, rtol=0.01)


@pytest.mark.parametrize(("rows", "slots"), SIZES)
@pytest.mark.parametrize(
    "partition", ["disjoint_random", "disjoint_round_robin", "overlap_reshuffle"]
)
def test_every_shuffled_partition(tmp_path, partition, rows, slots):
    summary, uses = count_uses(tmp_path, rows, slots, {"batch_size": 1}, {"partition": partition})
    times = EPOCHS * (slots if partition == "overlap_reshuffle" else 1)
    assert summary["examples"] == times * rows
    np.testing.assert_allclose(uses, times, rtol=0.01)
