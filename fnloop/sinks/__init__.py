"""Sinks say where `fl.log` writes. They are frozen values that open only in a run."""

from fnloop.sinks._clearml import ClearML
from fnloop.sinks._connection import Connection, connect
from fnloop.sinks._console import Console
from fnloop.sinks._json_lines import JsonLines
from fnloop.sinks._memory import Memory
from fnloop.sinks._mlflow import MLflow
from fnloop.sinks._polyaxon import Polyaxon
from fnloop.sinks._protocol import Context, Entry, Outcome, Sink, Writer
from fnloop.sinks._tensorboard import TensorBoard
from fnloop.sinks._visdom import Visdom
from fnloop.sinks._wandb import WandB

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
