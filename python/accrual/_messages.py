"""The messages between a script and its agent, made from their descriptors in a pool of our own."""

from pathlib import Path
from typing import TYPE_CHECKING

__all__ = [
    "Answer",
    "Assignment",
    "Bucket",
    "ConstantPiece",
    "Cursor",
    "End",
    "Graph",
    "Job",
    "Join",
    "KeyedRows",
    "Lease",
    "Optimizer",
    "Parameter",
    "Rates",
    "Read",
    "Ready",
    "RowOptimizer",
    "ScriptJob",
    "Seated",
    "Span",
    "Stall",
    "Table",
    "TableSettings",
    "ToAgent",
    "ToScript",
    "Trailer",
    "Training",
    "Upload",
    "Work",
]

if TYPE_CHECKING:
    from accrual._proto.agent_pb2 import KeyedRows, Span, ToAgent, ToScript
    from accrual._proto.graph_pb2 import Graph, Parameter, Table
    from accrual._proto.job_pb2 import Job, Optimizer, RowOptimizer, TableSettings, Training
    from accrual._proto.shard_pb2 import Cursor, Rates
    from accrual._proto.wire_pb2 import (
        Assignment,
        ConstantPiece,
        Lease,
        Ready,
        ScriptJob,
        Stall,
        Trailer,
    )

    Answer = ToAgent.Answer
    Bucket = ToAgent.Bucket
    Join = ToAgent.Join
    Read = ToAgent.Read
    End = ToScript.End
    Seated = ToScript.Session
    Upload = ToScript.Upload
    Work = ToScript.Work
else:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    _pool = descriptor_pool.DescriptorPool()
    _bytes = (Path(__file__).parent / "_proto/agent.binpb").read_bytes()
    for _file in descriptor_pb2.FileDescriptorSet.FromString(_bytes).file:
        _pool.Add(_file)
    _nested = {name: f"ToAgent.{name}" for name in ("Answer", "Bucket", "Join", "Read")}
    _nested |= {name: f"ToScript.{name}" for name in ("End", "Upload", "Work")}
    _nested["Seated"] = "ToScript.Session"
    for _name in __all__:
        _descriptor = _pool.FindMessageTypeByName(f"accrual.v1.{_nested.get(_name, _name)}")
        globals()[_name] = message_factory.GetMessageClass(_descriptor)
