"""A typed, functional training loop for PyTorch."""

from fnloop import probes, sinks
from fnloop._arguments import LoopWarning
from fnloop._checkpoints.clearml import ClearMLStore
from fnloop._checkpoints.plans import checkpoint, keep_best
from fnloop._checkpoints.reading import best_checkpoint, latest_checkpoint, load_checkpoint
from fnloop._checkpoints.since import since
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
from fnloop._language.primitives import (
    Span,
    alone,
    count_samples,
    during,
    fold,
    main_only,
    observe,
    on,
    scope,
)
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
from fnloop._presets import Trainer, trainer
from fnloop._shipped.averages import mean, smoothed
from fnloop._shipped.batches import epochwise, grouped
from fnloop._shipped.collect import collect
from fnloop._shipped.ema import ema
from fnloop._shipped.evaluation import eval_mode, evaluate
from fnloop._shipped.forward import Supervised, on_device, supervised
from fnloop._shipped.grad_hooks import log_grad_histograms
from fnloop._shipped.loader import loader
from fnloop._shipped.log import log
from fnloop._shipped.lr_finder import find_lr, lr_finder
from fnloop._shipped.metric_objects import metric
from fnloop._shipped.progress import progress
from fnloop._shipped.scheduling import schedule, schedule_value
from fnloop._shipped.stopping import early_stop, require_finite, time_limit
from fnloop._shipped.sweep import Sweep
from fnloop._shipped.timing import Profile, profile, throughput, torch_profile
from fnloop._shipped.updates import train_step
from fnloop._storage.stores import Store
from fnloop._support.stateful import Stateful

__all__ = [
    "AfterStep",
    "BeforeStep",
    "ClearMLStore",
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
    "Profile",
    "Publish",
    "Published",
    "Reply",
    "Resource",
    "Result",
    "Span",
    "Stage",
    "Stateful",
    "Status",
    "Stop",
    "Store",
    "Supervised",
    "Suspend",
    "Sweep",
    "Tick",
    "Trainer",
    "Trigger",
    "after",
    "alone",
    "always",
    "at",
    "before",
    "best_checkpoint",
    "between",
    "checkpoint",
    "collect",
    "count_samples",
    "during",
    "early_stop",
    "ema",
    "epochwise",
    "eval_mode",
    "evaluate",
    "every",
    "find_lr",
    "fold",
    "geometric",
    "grouped",
    "improved",
    "keep_best",
    "latest_checkpoint",
    "load_checkpoint",
    "loader",
    "log",
    "log_grad_histograms",
    "lr_finder",
    "main_only",
    "mean",
    "metric",
    "never",
    "observe",
    "on",
    "on_device",
    "per_epoch",
    "plan",
    "preview",
    "probes",
    "profile",
    "progress",
    "published",
    "require_finite",
    "schedule",
    "schedule_value",
    "scope",
    "since",
    "sinks",
    "smoothed",
    "supervised",
    "throughput",
    "time_limit",
    "torch_profile",
    "train_step",
    "trainer",
    "where",
]
