"""Finds the modules that are tables or could be, and describes them for the server."""

import gc
import logging
from dataclasses import dataclass

from torch import Tensor, nn

from accrual._embedding import TableModule, named_as_tables
from accrual._holders import in_whole_graphs, is_held
from accrual._messages import RowOptimizer, Table
from accrual._optimizers import Groups
from accrual._tensors import Entry, Tensors
from accrual.errors import UsageError

_MAX_DIM = 65536


@dataclass(frozen=True)
class TableSpec:
    message: Table
    module: nn.Module
    # The weight of one of PyTorch's modules. The server decides whether that becomes a table.
    entry: Entry | None = None

    @property
    def frozen(self) -> bool:
        """At accrual.join, whatever the script does to requires_grad later."""
        return self.message.tensor.frozen


def _describe_own(name: str, module: TableModule, groups: Groups | None) -> Table:
    table = Table(
        name=name, dim=module.embedding_dim, settings=module.settings, init=module.init_range
    )
    if not module.handle.requires_grad:
        table.tensor.frozen = True  # With no name, this only marks the table.
    group = groups.by_parameter.get(id(module.handle)) if groups else None
    if group is not None:
        table.group = group
    elif groups and module.handle.requires_grad and not module.settings.optimizer.HasField("type"):
        raise UsageError(
            f"the table {name} is in none of the optimizers; add its parameters() to one, give it "
            'an optimizer= with a "type", or call requires_grad_(False) on it'
        )
    return table


def _is_held_for_good(weight: Tensor) -> bool:
    if is_held(weight):
        gc.collect()  # Or workers would differ by when their collectors last ran.
    return is_held(weight)


def _why_dense(
    module: nn.Embedding | nn.EmbeddingBag, entry: Entry, groups: Groups | None, compiled: set[int]
) -> str:
    """As far as that does not depend on the job."""
    if entry.spec.aliases:
        return f"it is tied to {entry.spec.aliases[0]}"
    if id(module) in compiled:
        return "it is compiled with fullgraph=True"
    if module.max_norm is not None:
        return "max_norm writes to it"
    if type(entry.tensor) is not nn.Parameter or entry.words:
        return "it is no plain parameter of floats"
    if len(entry.shape) != 2 or not entry.count or entry.shape[1] > _MAX_DIM:
        return f"no table has the shape {list(entry.shape)}"
    # Neither SparseAdam nor a frozen weight's earlier run may do without the table, which then
    # fetches all rows.
    optional = entry.trained and not (groups and entry.spec.group in groups.sparse)
    if optional and _is_held_for_good(entry.tensor):
        return "another tensor or a TorchScript module shares its memory"
    return ""


def _describe_weight(name: str, entry: Entry, groups: Groups | None) -> Table:
    table = Table(name=name, dim=entry.shape[1], tensor=entry.spec)
    if groups and entry.trained:
        table.group = entry.spec.group
        if table.group in groups.sparse:
            table.settings.optimizer.type = RowOptimizer.SPARSE_ADAM
    return table


def find_tables(model: nn.Module, tensors: Tensors, groups: Groups | None) -> list[TableSpec]:
    specs, reasons = [], {}
    any_sparse = any(getattr(module, "sparse", None) is True for module in model.modules())
    compiled = in_whole_graphs() if any_sparse else set()
    entries = {id(entry.tensor): entry for entry in tensors.entries}
    for name, module in named_as_tables(tensors.model):
        if isinstance(module, TableModule):
            specs.append(TableSpec(_describe_own(name, module, groups), module))
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            if (entry := entries.get(id(module._parameters.get("weight")))) is None:
                reasons[f"{name}.weight"] = "it is computed from other tensors"
            elif not (reason := _why_dense(module, entry, groups, compiled)):
                specs.append(TableSpec(_describe_weight(name, entry, groups), module, entry))
            elif entry.trained:
                reasons[entry.spec.name] = reason
    tables = {spec.entry.spec.name for spec in specs if spec.entry}
    for entry in tensors.entries:
        name = entry.spec.name
        if groups and entry.trained and entry.spec.group in groups.sparse and name not in tables:
            reason = reasons.get(name, "it is not the weight of an embedding with sparse=True")
            raise UsageError(
                f"SparseAdam needs a table, and {name} is none since {reason}; give it to Adam"
            )
    for name, reason in reasons.items():
        logging.getLogger("accrual").warning(
            "accrual: %s has sparse=True, and stays dense since %s", name, reason
        )
    return specs
