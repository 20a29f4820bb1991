"""Probes say what `fl.log` measures. Every probe works with every sink."""

from fnloop._shipped.records import Probe, Record, Scalar
from fnloop.probes._optimizer import optimizer
from fnloop.probes._values import metrics, output

__all__ = ["Probe", "Record", "Scalar", "metrics", "optimizer", "output"]
