"""Trains any PyTorch model through Accrual's parameter servers.

with accrual.join(model, loader, optimizer=optimizer, epochs=3) as job:
    for x, y in job.batches():
        loss = loss_fn(model(x), y)
        loss.backward()
        job.step(loss)
"""

from accrual import _environment  # noqa: F401
from accrual._embedding import Embedding, EmbeddingBag
from accrual._job import Job
from accrual._join import join
from accrual._sources import updates
from accrual._stored_tables import load_tables
from accrual._stream import Stream
from accrual._version import __version__
from accrual.errors import (
    AccrualError,
    Interrupted,
    JobFailedError,
    NoServerError,
    RefusedError,
    UsageError,
)

__all__ = [
    "AccrualError",
    "Embedding",
    "EmbeddingBag",
    "Interrupted",
    "Job",
    "JobFailedError",
    "NoServerError",
    "RefusedError",
    "Stream",
    "UsageError",
    "__version__",
    "join",
    "load_tables",
    "updates",
]
