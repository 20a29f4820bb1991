"""Probes say what `fl.log` measures. Every probe works with every sink."""

from fnloop._logging.records import (
    Histogram,
    Image,
    Notice,
    Parameter,
    Probe,
    Record,
    Scalar,
    Table,
    Text,
)
from fnloop.probes._hyperparameters import hyperparameters
from fnloop.probes._media import figure, histogram, image, text
from fnloop.probes._memory import memory
from fnloop.probes._model import grad_histograms, grads, weight_histograms, weights
from fnloop.probes._optimizer import optimizer
from fnloop.probes._table import table
from fnloop.probes._values import clock, fold, metrics, output

__all__ = [
    "Histogram",
    "Image",
    "Notice",
    "Parameter",
    "Probe",
    "Record",
    "Scalar",
    "Table",
    "Text",
    "clock",
    "figure",
    "fold",
    "grad_histograms",
    "grads",
    "histogram",
    "hyperparameters",
    "image",
    "memory",
    "metrics",
    "optimizer",
    "output",
    "table",
    "text",
    "weight_histograms",
    "weights",
]
