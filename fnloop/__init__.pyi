from . import probes, sinks
from ._arguments import LoopWarning
from ._attachments import Handle
from ._checkpoint.plans import before_save, checkpoint, keep_best
from ._checkpoint.recovery.plans import recover
from ._checkpoint.resuming.since import since
from ._checkpoint.signal_events import on_signal
from ._checkpoint.specs import Rollback, Save
from ._checkpoint.stores.protocol import Store
from ._data.cycling import cycle
from ._data.draws import draws
from ._data.loader import loader
from ._data.shuffling import shuffled
from ._data.skipping import skip_batches
from ._data.wrappers import epochwise, grouped, replayed
from ._debug.fingerprints.comparing import Difference, first_difference
from ._debug.fingerprints.plans import fingerprint
from ._debug.watchdog import watchdog
from ._interop.exporting import export_checkpoint
from ._interop.inspecting import diff_checkpoints, inspect_checkpoints
from ._interop.reading import best_checkpoint, latest_checkpoint, load_checkpoint
from ._interop.runs import compare_runs, load_result
from ._interpreter.result import Point, Result
from ._language.clock import Clock, Limits, RolledBack, Status, Tick
from ._language.commands import Detach, Emit, EndEpoch, Publish, Reply, Stop, Suspend
from ._language.events import Event, Events, Trigger, improved, published
from ._language.filters import Filter, always, never
from ._language.groups import Group
from ._language.moments import AfterStep, BeforeStep, Emitted, Failure, Moment, Published
from ._language.plan import Fold, Plan, Resource, Stage, plan
from ._language.primitives import (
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
from ._language.schedules import (
    after,
    at,
    before,
    between,
    every,
    geometric,
    per_epoch,
    where,
)
from ._logging.log import log
from ._loop import Loop
from ._metrics.averages import mean, smoothed
from ._metrics.collect import collect
from ._metrics.derived import derived
from ._metrics.evaluation import eval_mode, evaluate
from ._metrics.metric_objects import metric
from ._metrics.step_metrics import step_metrics
from ._metrics.throughput import throughput
from ._presets import Trainer, trainer
from ._preview import Forecast, Preview, preview
from ._state.objects.stateful import Stateful
from ._state.objects.trainable import trainable
from ._training.ema import ema
from ._training.forward import Supervised, on_device, supervised
from ._training.lr_finder import find_lr, lr_finder
from ._training.non_finite import find_non_finite
from ._training.profile import Profile, profile
from ._training.progress import progress
from ._training.scheduling import schedule, schedule_value
from ._training.stopping import early_stop, require_finite, time_limit
from ._training.sweep import Sweep
from ._training.torch_profile import torch_profile
from ._training.train_step import train_step
from .probes._grad_hooks import log_grad_histograms
from .sinks._clearml_store import ClearMLStore

__all__ = [
    "AfterStep",
    "BeforeStep",
    "ClearMLStore",
    "Clock",
    "Detach",
    "Difference",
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
    "Rollback",
    "RolledBack",
    "Save",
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
    "before_save",
    "best_checkpoint",
    "between",
    "checkpoint",
    "collect",
    "compare_runs",
    "count_samples",
    "cycle",
    "derived",
    "diff_checkpoints",
    "draws",
    "during",
    "early_stop",
    "ema",
    "epochwise",
    "eval_mode",
    "evaluate",
    "every",
    "export_checkpoint",
    "find_lr",
    "find_non_finite",
    "fingerprint",
    "first_difference",
    "fold",
    "geometric",
    "grouped",
    "improved",
    "inspect_checkpoints",
    "keep_best",
    "latest_checkpoint",
    "load_checkpoint",
    "load_result",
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
    "on_signal",
    "per_epoch",
    "plan",
    "preview",
    "probes",
    "profile",
    "progress",
    "published",
    "recover",
    "replayed",
    "require_finite",
    "schedule",
    "schedule_value",
    "scope",
    "shuffled",
    "since",
    "sinks",
    "skip_batches",
    "smoothed",
    "step_metrics",
    "supervised",
    "throughput",
    "time_limit",
    "torch_profile",
    "train_step",
    "trainable",
    "trainer",
    "watchdog",
    "where",
]
