"""Serves accrual.Embedding from the files of a finished run."""

import json
import subprocess
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from accrual._child import Child
from accrual._embedding import TableModule, named_as_tables
from accrual._settings import File, folder_of
from accrual.errors import UsageError

_INDEX_FORMAT = 1


def _read_table(folder: Path, name: str, dim: int) -> list[tuple[Tensor, Tensor]]:
    """The keys and the values of each of its files."""
    index = json.loads((folder / "index.json").read_bytes())
    if index["format"] > _INDEX_FORMAT:
        raise UsageError(f"{folder} is from a newer release; upgrade accrual")
    shapes = {(table["name"], table["dim"]): table for table in index["tables"]}
    if (name, dim) not in shapes:
        raise UsageError(
            f"{folder} has no table {name} with rows of {dim}, but "
            f"{', '.join(f'{other} of {width}' for other, width in shapes)}; give the model as it "
            "was joined, and the folder of its run"
        )
    parts = []
    for file in shapes[name, dim]["files"]:
        stored = safetensors.torch.load_file(folder / file["name"])
        if stored["values"].shape != (file["rows"], dim) or len(stored["keys"]) != file["rows"]:
            raise ValueError(f"{file['name']} is not the file that the index lists")
        parts.append((stored["keys"], stored["values"]))
    return parts


def _verify(folder: Path) -> None:
    """The program compares the checksums, since Python has no XXH3."""
    lines: list[str] = []
    child = Child(
        ["verify", str(folder.absolute())],
        {},
        subprocess.DEVNULL,
        lambda _, text: lines.append(text),
    )
    if child.wait() != 0:
        raise UsageError(lines[0] if lines else child.error)


class _StoredRows:
    """The files are mapped, so only the pages that are looked up take memory."""

    def __init__(self, folder: Path, name: str, dim: int) -> None:
        self._dim = dim
        try:
            self._parts = [part for part in _read_table(folder, name, dim) if len(part[0])]
        except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            raise UsageError(
                f"{folder} cannot be read ({error}); give the folder of a finished run, with all "
                "of its files"
            ) from None

    def __call__(self, keys: Tensor) -> Tensor:
        rows = torch.zeros(len(keys), self._dim, dtype=torch.float32, device="cpu")
        for known, values in self._parts:
            places = torch.searchsorted(known, keys).clamp_(max=len(known) - 1)
            found = known[places] == keys
            rows[found] = values[places[found]]
        return rows


def _holds_best(model: nn.Module, run: Path) -> bool:
    """Whether the model's other tensors are those of the run's best version, and not its last."""
    if not (run / "best-tables").is_dir() or not (run / "best.safetensors").is_file():
        return False
    own = getattr(model, "_orig_mod", model).state_dict()
    matches = []
    for file in (run / "model.safetensors", run / "best.safetensors"):
        stored = safetensors.torch.load_file(file) if file.is_file() else {}
        same = (
            name in own and own[name].equal(each.to(own[name])) for name, each in stored.items()
        )
        matches.append(bool(stored) and all(same))
    if not any(matches):
        raise UsageError(
            f"{run} has the tables of its last and of its best version, and the model's other "
            "weights do not tell which to take; load those first, or give best=True or best=False"
        )
    return not matches[0]


def load_tables(model: nn.Module, run: File, *, best: bool | None = None) -> None:
    """Gives each accrual.Embedding and EmbeddingBag of `model` the rows of a finished run.

    They then work outside a job, without gradients. A key that has no row reads as zeros.

    Args:
        model: As it was given to accrual.join, so that its modules have the same names.
        run: The run's folder.
        best: Whether to take the version of best.safetensors in place of the last. By default,
            the one whose other weights the model holds.
    """
    modules = {name: m for name, m in named_as_tables(model) if isinstance(m, TableModule)}
    if not modules:
        raise UsageError(
            "the model has no accrual.Embedding or EmbeddingBag; the rows of PyTorch's own are in "
            "model.safetensors"
        )
    if folder_of(run).startswith("s3://"):
        raise UsageError("load_tables maps local files; copy the run's folder from its bucket")
    best = _holds_best(model, Path(run)) if best is None else best
    folder = Path(run, "best-tables" if best else "tables")
    loaded = {m: _StoredRows(folder, name, m.embedding_dim) for name, m in modules.items()}
    _verify(folder)
    for module, rows in loaded.items():
        module.stored_rows = rows
