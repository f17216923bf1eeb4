"""Passes keys, rows and their gradients through the agent's scratch memory."""

import inspect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from accrual._messages import Answer, Graph, KeyedRows, Read, ToAgent
from accrual._session import Session

_LEAST_FLOATS = 1 << 16
_ALIGNMENT = 16  # In floats: a cache line.

# Flat int64 keys with repeats, and a gradient for each. Both may be on any device.
Gradient = tuple[Tensor, Tensor]


def uncompiled(lookup: Callable[..., Any]) -> Callable[..., Any]:
    """It waits for another process, so torch.compile must cut its graph there."""
    reason = "a table's rows come from the servers; drop fullgraph=True, or sparse=True"
    explains = "reason" in inspect.signature(torch.compiler.disable).parameters
    options: dict[str, Any] = {"reason": reason} if explains else {}
    wrapped: Callable[..., Any] = torch.compiler.disable(lookup, **options)
    return wrapped


def _aligned(floats: int) -> int:
    return -(-floats // _ALIGNMENT) * _ALIGNMENT


class RowExchange:
    """Serves one session. Tables go by their indices in its graph.

    The rows that it returns are views of that memory. Hold `lock` until they are copied.
    """

    def __init__(self, session: Session, graph: Graph) -> None:
        self._session = session
        self._dims = [table.dim for table in graph.tables]
        self._scratch = torch.empty(0, dtype=torch.float32, device="cpu")
        # The keys and rows of the latest request, by table.
        self._at_hand: dict[int, list[tuple[Tensor, Tensor]]] = {}
        self._forget = False
        self.lock = threading.RLock()
        self.seconds = 0.0  # Spent waiting for rows.

    @property
    def is_void(self) -> bool:
        """Whether the task is over, so that the rows are made up."""
        return self._session.task_is_over

    def forget(self) -> None:
        """Lets the agent free the rows that it has, which it otherwise never asks for again."""
        self._at_hand, self._forget = {}, True

    def fetch(self, wanted: Mapping[int, Sequence[Tensor]]) -> None:
        """Gets all their rows in one request. The keys must not change afterwards."""
        began = time.perf_counter()
        parts = self._place(wanted)
        read = Read(parts=parts, forget=self._forget)
        self._forget = False
        if self._session.ask(ToAgent(read=read), "rows_written") is None:
            # This work is void, but the script's code must reach its end. Zeros could give it NaN.
            for part in parts:
                self._rows(part).uniform_(-0.01, 0.01)
        for part in parts:
            keys = wanted[part.table]
            rows = self._rows(part).split([len(piece) for piece in keys])
            self._at_hand[part.table] = list(zip(keys, rows, strict=True))
        self.seconds += time.perf_counter() - began

    def rows(self, table: int, keys: Tensor) -> Tensor:
        """`keys` are flat int64 on the CPU, and must not change afterwards."""
        for known, rows in self._at_hand.get(table, []):
            if known.equal(keys):
                return rows
        self.fetch({table: [keys]})
        return self._at_hand[table][0][1]

    def deliver(self, gradients: Mapping[int, Sequence[Gradient]], answer: Answer) -> None:
        parts = self._place({t: [keys for keys, _ in pieces] for t, pieces in gradients.items()})
        for part in parts:
            pieces = gradients[part.table]
            places = self._rows(part).split([len(keys) for keys, _ in pieces])
            for place, (_, values) in zip(places, pieces, strict=True):
                place.copy_(values)
        answer.gradients.extend(parts)

    def _place(self, wanted: Mapping[int, Sequence[Tensor]]) -> list[KeyedRows]:
        """Writes the keys, and leaves room for their rows."""
        self._at_hand, parts, end = {}, [], 0
        for table, pieces in wanted.items():
            count = sum(map(len, pieces))
            rows = end + _aligned(2 * count)
            parts.append(KeyedRows(table=table, count=count, keys=end, rows=rows))
            end = rows + _aligned(count * self._dims[table])
        if end > len(self._scratch) or not len(self._scratch):
            self._reserve(max(_aligned(end + end // 4), _LEAST_FLOATS))
        for part in parts:
            keys = self._scratch[part.keys : part.keys + 2 * part.count].view(torch.int64)
            pieces = wanted[part.table]
            for place, piece in zip(keys.split([len(p) for p in pieces]), pieces, strict=True):
                place.copy_(piece)
        return parts

    def _rows(self, part: KeyedRows) -> Tensor:
        dim = self._dims[part.table]
        return self._scratch[part.rows : part.rows + part.count * dim].view(part.count, dim)

    def _reserve(self, floats: int) -> None:
        with torch.inference_mode(False):  # The memory outlasts a validation.
            if reply := self._session.ask(ToAgent(reserve=floats), "scratch"):
                buffer = self._session.buffer(reply.scratch)
                self._scratch = buffer.region.floats[buffer.offset :]
            else:
                self._scratch = self._scratch.new_empty(floats)
