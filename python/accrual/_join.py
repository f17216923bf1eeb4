"""From a script's objects to its place in a job."""

import hashlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from accrual._constants import Constants
from accrual._data import Collate, Source
from accrual._job import Job
from accrual._leftovers import Leftovers
from accrual._messages import Join, Ready
from accrual._optimizers import Groups, listed
from accrual._process import describe_platform, use_exit_codes
from accrual._progress import Progress
from accrual._replica import Program
from accrual._sample import hash_sample
from accrual._schedule import Schedule
from accrual._script_job import flatten, make_script_job, script_keys
from accrual._session import check_settings
from accrual._settings import File, Settings
from accrual._sources import open_source
from accrual._table_specs import find_tables
from accrual._tables import Keys
from accrual._tensors import Tensors
from accrual._validation import ScoreAll, Validate
from accrual._watchdog import watching_start
from accrual.errors import UsageError


def _describe(
    tensors: Tensors,
    train: Source,
    validation: Source | None,
    fingerprint: str | bytes,
    hang_timeout: float,
) -> Ready:
    """All but its tensors."""
    ready = Ready(
        lanes=1,
        platforms=[describe_platform(tensors.device)],
        init_fingerprint=tensors.fingerprint(),
        lookahead=train.lookahead,
    )
    content = fingerprint.encode() if isinstance(fingerprint, str) else fingerprint
    ready.train.fingerprint = int.from_bytes(hashlib.sha256(content).digest()[:8], "little")
    for info, source in [(ready.train, train), (ready.validation, validation)]:
        if source is None:
            continue
        info.rows, info.shards = source.rows, source.shards
        if not content:
            with watching_start(hang_timeout) as progress:
                if (sample := hash_sample(source.sample(), progress)) is not None:
                    info.sample = sample
    return ready


def _loss_scale(scaler: Any) -> dict[str, float]:
    state = scaler.state_dict()
    names = "growth_factor", "backoff_factor", "growth_interval"
    return {"init_scale": state["scale"], **{name: state[name] for name in names}}


def join(
    model: nn.Module,
    dataset: Any,
    *,
    optimizer: Any = None,
    scheduler: Any = None,
    scheduler_step: str = "update",
    scheduler_metric: str | None = None,
    scaler: Any = None,
    epochs: int | None = None,
    max_updates: int | None = None,
    slots: int | None = None,
    batch_size: int | None = None,
    clip_norm: float | None = None,
    ema: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    out: File | None = None,
    overwrite: bool = False,
    resume_from: File | None = None,
    progress: bool | None = None,
    collate_fn: Collate | None = None,
    validation: Any = None,
    validate: Validate | None = None,
    score: ScoreAll | None = None,
    keys: Keys | None = None,
    fingerprint: str | bytes = "",
    server: str | None = None,
    server_file: File | None = None,
    name: str | None = None,
    connect_timeout: float | None = None,
    token: str | None = None,
    token_file: File | None = None,
    tls_ca: File | None = None,
    tls_cert: File | None = None,
    tls_key: File | None = None,
    tls_server_name: str | None = None,
    insecure: bool | None = None,
) -> Job:
    """Makes this process a worker. If no server is named, it starts one of its own.

    Args:
        model: On its device, and with its parameters frozen or tied as they will stay.
        dataset: A DataLoader, all training rows with `__len__` and `__getitem__`, or a `Stream`.
        optimizer: One of torch.optim's, or a list of them. The servers run the same rules.
        scheduler: At most one for each optimizer. It steps after each update, or after each epoch
            with `scheduler_step="epoch"`. ReduceLROnPlateau follows the validation's
            `scheduler_metric`: by default "loss", or "accuracy" with `mode="max"`.
        scaler: A GradScaler for float16, whose scale the servers keep.
        epochs, max_updates: The job ends with whichever comes first.
        slots: The batches in one update, and so the most workers that the job can use.
        batch_size: Of one slot, unless `dataset` is a DataLoader.
        clip_norm: Limits the norm of each update's gradient.
        ema: The decay of an average of the weights, which is written as ema.safetensors.
        seed: Decides the order of the rows, and all that is random in a batch.
        settings: Any other keys of a job file, such as {"best": {"patience": 3}}.
        out: The run's folder, which may be "s3://BUCKET/FOLDER".
        overwrite, resume_from: The flags of those names, for a script that runs alone.
        progress: Whether to show a bar; by default in a terminal or a notebook.
        collate_fn: Makes a minibatch of a list of rows, for what is no DataLoader.
        validation: The rows to validate on after each epoch, or a DataLoader of them.
        validate: Takes a minibatch of those, and returns its mean loss, or a dict of means with a
            "loss". It runs in eval mode and without gradients. The dict may have a "weight", as
            `Job.step` does, and for `score` the "outputs", with one row for each example.
        score: Takes the outputs of all validation rows, in order, and returns a dict of numbers.
        keys: Takes a minibatch, also of the validation, and returns a dict from embedding modules
            to the keys that they will look up. All their rows then come in one round trip.
        fingerprint: Anything that names the data's content. A worker with another is refused.
            Without it, a sample of the rows is compared.

    The other arguments are the flags of `accrual worker`, and default to the same variables, as
    `server` does to ACCRUAL_SERVER.
    """
    use_exit_codes()
    if not isinstance(model, nn.Module):
        raise UsageError(f"model is a {type(model).__name__}; pass a torch.nn.Module")
    if (validation is None) != (validate is None):
        raise UsageError("give validation and validate together")
    if score is not None and validate is None:
        raise UsageError('score needs validation, and a validate that returns "outputs"')
    if keys is not None and not callable(keys):
        raise UsageError("keys is no function; write keys=lambda batch: {module: its keys}")
    if isinstance(dataset, DataLoader) and (batch_size or collate_fn):
        raise UsageError("a DataLoader has its own batch_size and collate_fn; give them only there")
    connection = Settings(
        name,
        overwrite,
        resume_from,
        server=server,
        server_file=server_file,
        connect_timeout=connect_timeout,
        token=token,
        token_file=token_file,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
        tls_server_name=tls_server_name,
        insecure=insecure,
    )
    if not connection.alone:
        check_settings(connection.variables)
    optimizers, schedulers = listed(optimizer), listed(scheduler)
    groups = Groups(optimizers, schedulers)
    schedule = Schedule(optimizers, schedulers, scheduler_step) if schedulers else None
    tensors = Tensors(model, groups if optimizers else None)
    tables = find_tables(model, tensors, groups if optimizers else None)
    # A job needs an optimizer, even if that has nothing to do.
    all_own = all(spec.message.settings.optimizer.HasField("type") for spec in tables)
    idle = (
        {"optimizer.type": "sgd"} if all_own and not (optimizers or tensors.trains_dense()) else {}
    )
    train = open_source("dataset", dataset, collate_fn)
    held_back = None if validation is None else open_source("validation", validation, train.collate)
    scaler = scaler if scaler is not None and scaler.is_enabled() else None
    wishes = {
        "seed": seed,
        "training": {
            "epochs": epochs,
            "max_updates": max_updates,
            "slots": slots,
            "batch_size": batch_size,
            "loss_scale": scaler and _loss_scale(scaler),
        },
        "optimizer.clip_norm": clip_norm,
        "ema.decay": ema,
        "script": script_keys(tensors, groups, schedule, scheduler_metric) if optimizers else None,
    }
    job_keys = train.keys | dict(flatten(settings or {})) | dict(flatten(wishes))
    request = Join(
        name=connection.name,
        script=make_script_job(
            idle | job_keys, [spec.message.name for spec in tables], out, train.rows, schedule
        ),
        ready=_describe(tensors, train, held_back, fingerprint, connection.hang_timeout),
    )
    request.ready.tables.extend(spec.message for spec in tables)
    helpers = Constants(tensors), Leftovers(tensors)
    program = Program(
        model, tensors, *helpers, train, held_back, validate, score, schedule, scaler, tables, keys
    )
    return Job(program, request, job_keys, connection, Progress(progress))
