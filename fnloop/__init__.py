"""A typed, functional training loop for PyTorch."""

from fnloop import probes, sinks
from fnloop._arguments import LoopWarning
from fnloop._interpreter.handles import Handle
from fnloop._interpreter.loop import Loop
from fnloop._interpreter.preview import Forecast, Preview, preview
from fnloop._interpreter.result import Point, Result
from fnloop._interpreter.snapshot import Status
from fnloop._language.clock import Clock, Limits, Tick
from fnloop._language.commands import Detach, Emit, EndEpoch, Publish, Reply, Stop, Suspend
from fnloop._language.events import Event, Events, Trigger, improved, published
from fnloop._language.filters import Filter, always, never
from fnloop._language.groups import Group
from fnloop._language.moments import AfterStep, BeforeStep, Emitted, Failure, Moment, Published
from fnloop._language.plan import Fold, Plan, Resource, Stage, plan
from fnloop._language.primitives import Span, alone, count_samples, during, fold, observe, on, scope
from fnloop._language.schedules import (
    after,
    at,
    before,
    between,
    every,
    geometric,
    per_epoch,
    where,
)
from fnloop._shipped.averages import mean, smoothed
from fnloop._shipped.evaluation import eval_mode, evaluate
from fnloop._shipped.grad_hooks import log_grad_histograms
from fnloop._shipped.log import log
from fnloop._shipped.metric_objects import metric
from fnloop._shipped.progress import progress

__all__ = [
    "AfterStep",
    "BeforeStep",
    "Clock",
    "Detach",
    "Emit",
    "Emitted",
    "EndEpoch",
    "Event",
    "Events",
    "Failure",
    "Filter",
    "Fold",
    "Forecast",
    "Group",
    "Handle",
    "Limits",
    "Loop",
    "LoopWarning",
    "Moment",
    "Plan",
    "Point",
    "Preview",
    "Publish",
    "Published",
    "Reply",
    "Resource",
    "Result",
    "Span",
    "Stage",
    "Status",
    "Stop",
    "Suspend",
    "Tick",
    "Trigger",
    "after",
    "alone",
    "always",
    "at",
    "before",
    "between",
    "count_samples",
    "during",
    "eval_mode",
    "evaluate",
    "every",
    "fold",
    "geometric",
    "improved",
    "log",
    "log_grad_histograms",
    "mean",
    "metric",
    "never",
    "observe",
    "on",
    "per_epoch",
    "plan",
    "preview",
    "probes",
    "progress",
    "published",
    "scope",
    "sinks",
    "smoothed",
    "where",
]
