"""The job that a script asks for, and how it differs from the one that it gets."""

import hashlib
import json
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from accrual._messages import Job, ScriptJob
from accrual._optimizers import Groups, plain
from accrual._schedule import Schedule
from accrual._settings import File, folder_of
from accrual._tensors import Tensors
from accrual.errors import UsageError


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """As dotted keys."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", plain(value)


def _script_name() -> str:
    path = getattr(sys.modules.get("__main__"), "__file__", None)
    stem = Path(path).stem if path else ""
    return stem if stem.isprintable() and stem.strip(".") else "notebook"


def script_keys(
    tensors: Tensors, groups: Groups, schedule: Schedule | None, metric: str | None
) -> dict[str, Any]:
    """The job's key `script`."""
    members = sorted([e.spec.name, e.spec.group] for e in tensors.entries if e.trained)
    facts = [groups.settings, members, schedule and schedule.fingerprint(), *groups.sparse]
    if schedule and schedule.plateau_modes:
        metric = metric or ("accuracy" if "max" in schedule.plateau_modes else "loss")
    elif metric:
        raise UsageError("scheduler_metric is for ReduceLROnPlateau; remove it")
    return {
        "fingerprint": hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16],
        "groups": groups.settings,
        "scheduled": True if schedule else None,
        "plateau_metric": metric,
    }


def _split(key: str, tables: Collection[str]) -> list[str]:
    """A table's name may have dots."""
    for name in sorted(tables, key=len, reverse=True):
        if key.startswith(prefix := f"tables.{name}."):
            return ["tables", name, *key.removeprefix(prefix).split(".")]
    return key.split(".")


def make_script_job(
    keys: Mapping[str, Any],
    tables: Collection[str],
    out: File | None,
    rows: int,
    schedule: Schedule | None,
) -> ScriptJob:
    job: dict[str, Any] = {"name": _script_name(), "model": "external"}
    try:
        for key, value in keys.items():
            *outer, last = _split(key, tables)
            place = job
            for name in outer:
                place = place.setdefault(name, {})
            place[last] = value
        text = json.dumps(job, ensure_ascii=False, allow_nan=False)
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"the job's settings must be finite numbers and texts ({error})") from None
    script = ScriptJob(job=text, out=folder_of(out) if out else "", rows=rows)
    if schedule:
        lengths = script.schedule_epochs if schedule.by_epoch else script.schedule_updates
        lengths.extend(schedule.lengths)
    return script


def _look_up(message: Any, key: str) -> Any:
    """As a job file would have it. None if it is unset."""
    for name in key.split("."):
        field = getattr(message, "DESCRIPTOR", None) and message.DESCRIPTOR.fields_by_name.get(name)
        if not field or (field.has_presence and not message.HasField(name)):
            return None
        message = getattr(message, name)
        if field.enum_type:
            return field.enum_type.values_by_number[message].name.lower()
    return message if isinstance(message, str | int | float) else list(message)


def overridden(keys: Mapping[str, Any], job: Job) -> list[str]:
    """What the job has in place of the script's wishes."""
    found = []
    wishes: list[tuple[Any, str, str, Any]] = [
        (job, key, key, value)
        for key, value in keys.items()
        if not key.startswith(("script.", "tables."))
    ]
    tables = {table.name: table for table in job.tables}
    for key, value in keys.items():
        if key.startswith("tables."):
            _, name, *rest = _split(key, tables)
            wishes.append((tables.get(name), ".".join(rest), key, value))
    if "script.groups" in keys and not job.script.groups:
        found.append("its own `optimizer` and `schedule`")
    elif keys.get("script.scheduled") and not job.script.scheduled:
        found.append("its own `schedule`")
    for given, group in zip(keys.get("script.groups", []), job.script.groups, strict=False):
        wishes += [(group, key, f"optimizer.{key}", value) for key, value in given.items()]
    for message, key, name, wish in wishes:
        value = _look_up(message, key)
        if value != wish and (value is not None or wish):
            found.append(f"{name} {'unset' if value is None else value}, not {wish}")
    return list(dict.fromkeys(found))
