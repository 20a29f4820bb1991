"""Sinks say where `fl.log` writes. They are frozen values that open only in a run."""

from fnloop._shipped.records import Sink, Writer
from fnloop.sinks._tensorboard import TensorBoard

__all__ = ["Sink", "TensorBoard", "Writer"]
