"""A client for tensord, the server that runs and trains tensor programs.

with tensord.local() as client:  # or tensord.connect("host:7464", token=...)
    model = client.load("model.onnx")
    print(model(x=[[1.0, 2.0]]))

What is public is imported from here. The modules below may change.
"""

from .client import Client, connect, load, local
from .connection import Reply
from .errors import (
    AlreadyExists,
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    InvalidType,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unsupported,
)
from .graph import Graph, Symbol
from .model import Model
from .server import Server
from .tensor import Tensor, no_grad
from .trainer import Trainer
from .values import Array, Ragged, RowSparse

__version__ = "0.1.0"

__all__ = [
    "AlreadyExists",
    "Array",
    "Cancelled",
    "Client",
    "DataLoss",
    "DeadlineExceeded",
    "Error",
    "FailedPrecondition",
    "Graph",
    "Internal",
    "InvalidArgument",
    "InvalidType",
    "Model",
    "NotFound",
    "PermissionDenied",
    "Ragged",
    "Reply",
    "ResourceExhausted",
    "RowSparse",
    "Server",
    "Symbol",
    "Tensor",
    "Trainer",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
    "connect",
    "load",
    "local",
    "no_grad",
]
