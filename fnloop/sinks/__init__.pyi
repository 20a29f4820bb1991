from ._clearml import ClearML
from ._console import Console
from ._json_lines import JsonLines
from ._memory import Memory
from ._mlflow import MLflow
from ._polyaxon import Polyaxon
from ._protocol import Connection, Context, Entry, Outcome, Sink, Writer, connect
from ._tensorboard import TensorBoard
from ._visdom import Visdom
from ._wandb import WandB

__all__ = [
    "ClearML",
    "Connection",
    "Console",
    "Context",
    "Entry",
    "JsonLines",
    "MLflow",
    "Memory",
    "Outcome",
    "Polyaxon",
    "Sink",
    "TensorBoard",
    "Visdom",
    "WandB",
    "Writer",
    "connect",
]
