"""Jobs with `model: external`, and their workers."""

import re
import runpy
import sys

import torch

import accrual
from tests.harness import EXAMPLES, ROOT, save_job

TRANSFORMER = EXAMPLES / "transformer"
language_model = runpy.run_path(str(TRANSFORMER / "language_model.py"))
# Small enough for a round to take milliseconds.
TINY = ["--width", "16", "--layers", "1"]


# Round r is then rows [r * n, (r + 1) * n), with n = slots * batch_size, as in one process.
AS_ONE_PROCESS = {"partition": "disjoint_round_robin", "shuffle": False}


def external_job(folder, training=None, **keys):
    job = {
        "model": "external",
        "training": {"epochs": 1, "batch_size": 4, "slots": 2, **(training or {})},
        "optimizer": {"type": "sgd", "lr": 0.1},
    }
    return save_job(folder, job | keys)


def short_text(folder, rows):
    """A file with so many training rows for the example."""
    text = language_model["read_text"](None)[: (rows * 64 + 8) * 10 // 9]
    (folder / "text").write_bytes(text)
    return folder / "text"


def example_command(text, *args):
    return [sys.executable, TRANSFORMER / "train.py", "--text", text, *args]


def readme_script():
    return re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]


def regression(rows=16, width=3):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, width, generator=generator)
    return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))


def fit(model, dataset, loss_of=torch.nn.functional.mse_loss, **options):
    """Makes this process a worker, until the job has finished."""
    with accrual.join(model, dataset, **options) as job:
        for x, y in job.batches():
            loss = loss_of(model(x), y)
            loss.backward()
            job.step(loss)


def batches_of(dataset, size, epochs=1):
    """What one process would train on."""
    return list(torch.utils.data.DataLoader(dataset, size)) * epochs


def assert_same_state(model, expected, atol=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=atol)


def loader_of(dataset, size=4, **options):
    return torch.utils.data.DataLoader(dataset, size, **options)


def network():
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
