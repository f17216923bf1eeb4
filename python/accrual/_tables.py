"""The tables of one session, through each minibatch."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from accrual._embedding import TableModule, flat_keys
from accrual._messages import Answer, Graph
from accrual._own_table import OwnTable
from accrual._row_exchange import Gradient, RowExchange
from accrual._session import Session
from accrual._table_specs import TableSpec
from accrual._tensors import Tensors, pieces_of
from accrual._weight_table import WeightTable
from accrual.errors import UsageError

_log = logging.getLogger("accrual")
# A server that hangs must not keep a script from ending.
_LEAVING_SECONDS = 5

# From a batch to the keys that each module will look up: a tensor, or a list of them.
Keys = Callable[[Any], Mapping[Any, Tensor | Sequence[Tensor]]]


def drop_stored_rows(specs: list[TableSpec]) -> None:
    for spec in specs:
        if isinstance(spec.module, TableModule) and spec.module.stored_rows:
            spec.module.stored_rows = None
            _log.warning(
                "accrual: the rows that load_tables gave %s are not this job's, and are "
                "dropped; to train on from a run's rows, use resume_from",
                spec.message.name,
            )


def initial_rows(tensors: Tensors, graph: Graph) -> Iterator[bytes]:
    """Of the weights that become tables, in pieces."""
    weights = {entry.spec.name: entry.tensor for entry in tensors.entries}
    for table in graph.tables:
        if table.HasField("tensor"):
            yield from pieces_of(weights[table.tensor.name].detach().float())


class Tables:
    """For each assignment: begin_pass, then in `minibatch` any take, and at last finish."""

    def __init__(
        self,
        specs: list[TableSpec],
        keys: Keys | None,
        session: Session,
        graph: Graph,
        hooks: contextlib.ExitStack,
    ) -> None:
        self._keys, self._session = keys, session
        self._exchange = exchange = RowExchange(session, graph)
        self._tables: dict[object, OwnTable | WeightTable] = {}  # By module.
        self._taken: dict[int, list[Gradient]] = {}
        indices = {table.name: index for index, table in enumerate(graph.tables)}
        for spec in specs:
            index = indices.get(spec.message.name)
            if isinstance(spec.module, TableModule):
                assert index is not None
                name, trains = spec.message.name, not spec.frozen
                table = OwnTable(name, index, spec.module, trains, exchange, hooks)
                self._tables[spec.module] = table
            elif spec.entry and index is not None:
                weight = WeightTable(graph.tables[index], index, spec.entry, exchange, hooks)
                self._tables[spec.module] = weight
            elif spec.entry:
                spec.entry.on_servers = False

    @property
    def seconds(self) -> float:
        """For which this pass has waited for rows."""
        return self._exchange.seconds

    def begin_pass(self) -> None:
        self._taken, self._exchange.seconds = {}, 0
        for table in self._tables.values():
            if isinstance(table, WeightTable):
                table.begin_pass()

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """Around the script's code. Raises as Session.check does, if the task ended meanwhile."""
        self._exchange.forget()
        for table in self._tables.values():
            table.begin_minibatch()
        yield
        self._session.raise_if_over()
        for table in self._tables.values():
            table.end_minibatch()

    @contextlib.contextmanager
    def minibatch(self, batch: Any) -> Iterator[None]:
        """As `open`, with the rows that the script announces for it."""
        with self.open():
            if self._keys and self._tables:
                self._fetch_ahead(self._keys(batch))
                self._session.raise_if_over()
            yield

    def take(self) -> list[Tensor]:
        """Returns the rows' gradients."""
        taken = {table.index: table.take() for table in self._tables.values()}
        self._taken = {index: pieces for index, pieces in taken.items() if pieces}
        return self._gradients()

    def is_zero(self) -> bool:
        return not any(gradient.any() for gradient in self._gradients())

    def discard(self) -> None:
        self._taken = {}

    def finish(self, answer: Answer) -> None:
        if self._taken:
            self._exchange.deliver(self._taken, answer)
        self.begin_pass()

    def leave(self, in_hand: bool) -> None:
        """For a loop that ends early. Only a task that is in hand can still read rows."""
        can_fetch = in_hand and self._session.begin_leaving(_LEAVING_SECONDS)
        for table in self._tables.values():
            if isinstance(table, WeightTable) and not (can_fetch and table.fetch_all()):
                _log.warning(
                    "accrual: the loop has ended early, and most rows of %s are out of date; to "
                    "keep the trained rows, call job.stop() and let the loop run to its end",
                    table.name,
                )

    def _gradients(self) -> list[Tensor]:
        return [values for pieces in self._taken.values() for _, values in pieces]

    def _fetch_ahead(self, given: Any) -> None:
        remedy = "let it return a dict from each embedding module of the model to its keys"
        if not isinstance(given, Mapping):
            raise UsageError(f"keys returned a {type(given).__name__}; {remedy}")
        wanted = {}
        for module, keys in given.items():
            if table := self._tables.get(getattr(module, "_orig_mod", module)):
                pieces = keys if isinstance(keys, list | tuple) else [keys]
                wanted[table.index] = [table.wanted(flat_keys(piece)) for piece in pieces]
            elif not isinstance(module, nn.Embedding | nn.EmbeddingBag):  # Those may be dense.
                raise UsageError(f"keys names a {type(module).__name__}; {remedy}")
        if wanted := {index: pieces for index, pieces in wanted.items() if pieces}:
            self._exchange.fetch(wanted)
