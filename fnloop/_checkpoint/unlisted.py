"""Noticing objects that the run changes but that no checkpoint plan lists."""

import gc
import re
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, Final

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from fnloop import _arguments as arguments
from fnloop._checkpoint.specs import CheckpointSpec
from fnloop._data import sources
from fnloop._interpreter.config import RunConfig
from fnloop._interpreter.run import Run
from fnloop._language.plan import AnyPlan, Fold, Handler, Resource, Scope
from fnloop._torch import compat, find_state, metric_attributes, ranks, wrapped
from fnloop._torch.digests import SAMPLE, digest, digests_of_samples
from fnloop._torch.nested import walk
from fnloop._torch.stateful import Updater, parameters_of

_TORCHS = nn.Module | Optimizer | LRScheduler | GradScaler
_SMALL_STATE: Final = 1_000


def functions_of(config: RunConfig, parts: Iterable[AnyPlan]) -> list[tuple[str, object]]:
    """The step and the plans' functions, as roots for a search."""
    functions: list[object] = [config.step]
    for part in parts:
        if isinstance(part, Handler | Fold | Resource):
            functions.append(part.factory if isinstance(part, Resource) else part.fn)
    return [("", each) for each in functions]


class UnlistedObjects:
    """Refuses what is declared or seen to be trained, and warns of all else that changes."""

    def __init__(self, run: Run, specs: Sequence[CheckpointSpec]) -> None:
        self._spec = specs[0]
        parts = run.plans.parts()
        listed = [each for spec in specs for each in (*spec.objects.values(), *spec.unsaved)]
        scopes = {part: run.state.live.get(part) for part in parts if isinstance(part, Scope)}
        listed += [value for scope, value in scopes.items() if scope.name]
        listed += [*map(wrapped.inner_scheduler, listed)]
        self._wrappers = [each for each in listed if not _is_known(each)]
        self._covered = {id(each): each for each in _saved_with(listed)}
        """The listed objects and their parts. They are kept, so that no id is used again."""
        self._in_wrappers = {id(each.value) for each in _search(("", w) for w in self._wrappers)}

        for step in find_state.reached(Updater, run.config.step):
            self._require_listed(step.updated_objects())
        for handler in [part for part in parts if isinstance(part, Handler)]:
            self._require_listed(handler.updates, handler.label)
        self._warn_of_unsaved_weights(specs)

        unnamed = [("", value) for scope, value in scopes.items() if not scope.name]
        in_data = {id(piece) for piece in sources.pieces(run.config.data)}
        self._watched: list[tuple[find_state.Found, _Watch]] = []
        self._metrics: list[find_state.Found] = []
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._found_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._warned_of: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        for found in _search([*functions_of(run.config, parts), *unnamed]):
            if not (
                found.in_data or id(found.value) in in_data or id(found.value) in self._covered
            ):
                self._watch(found)
        # An optimizer that the search cannot find still shows itself by stepping.
        hook = _step_hook(self._stepped, run.bus.interrupt)
        self.close = register_optimizer_step_post_hook(hook).remove
        self._checks = 0

    def _watch(self, found: find_state.Found) -> None:
        value = found.value
        is_metric = isinstance(value, nn.Module) or metric_attributes.is_ignites(value)
        if is_metric and metric_attributes.is_metric(value):
            if not self._is_listed(value):
                self._covered |= {id(each): each for each in _saved_with([value])}
                self._watched.append((found, _StateWatch(value, metric_attributes.of)))
                self._metrics.append(found)
        elif isinstance(value, nn.Module):
            if (watch := _ModuleWatch(value, self._covered)).tensors():
                self._covered |= {id(each): each for each in _saved_with([value])}
                self._watched.append((found, watch))
        elif isinstance(value, Optimizer):
            self._found_optimizers.add(value)
        elif wrapped.is_accelerator_type(type(value)):
            listed = wrapped.ListedAccelerator(value)
            self._watched.append((found, _StateWatch(listed, lambda held: held.state_dict())))
        elif not self._is_listed(value):
            self._covered |= {id(each): each for each in find_state.schedulers_within([value])}
            self._watched.append((found, _StateWatch(value, lambda held: held.state_dict())))

    def check_optimizers(self) -> None:
        """Refuse one that was there from the start, as soon as it steps."""
        self._require_listed([each for each in self._stepped if each in self._found_optimizers])

    def after_the_first_step(self) -> None:
        self._require_listed(self._unlisted_optimizers())
        self.check(thorough=True)
        # A metric that steps leave alone is a validation's, which resets it before each use.
        metrics = {id(found) for found in self._metrics}
        self._watched = [each for each in self._watched if id(each[0]) not in metrics]

    def _unlisted_optimizers(self) -> list[Optimizer]:
        def are_known() -> bool:
            return all(self._is_listed(each) or each in self._warned_of for each in self._stepped)

        if are_known():
            return []
        gc.collect()  # An optimizer that lived only for a while has nothing to save.
        return [o for o in self._stepped if not (self._is_listed(o) or o in self._warned_of)]

    def check(self, *, thorough: bool) -> None:
        """Warn of each object that has changed. Values are read only now and then, to save time."""
        for optimizer in self._unlisted_optimizers():
            self._warned_of.add(optimizer)
            if ranks.world()[0] == 0:
                arguments.warn(
                    f"A {type(optimizer).__name__} that was made during the run has stepped but is "
                    "in no checkpoint plan, so a resumed run would begin it anew. Make it before "
                    "the run and list it, or add a group to a listed one in fl.since."
                )
        self._checks += 1
        thorough = thorough or self._checks.bit_count() == 1
        for found, watch in [*self._watched]:
            if (changed := watch.change(thorough=thorough)) is not None:
                self._watched.remove((found, watch))
                if ranks.world()[0] == 0 and not self._is_in_a_wrapper(found.value, changed):
                    _warn_of(found)

    def _is_listed(self, value: object) -> bool:
        """A user's own listed object is trusted to save the optimizers and the like in it."""
        return id(value) in self._covered or id(value) in self._in_wrappers

    def _is_in_a_wrapper(self, value: object, changed: object) -> bool:
        """Whether a user's own listed object has this tensor's values in its state."""
        if not isinstance(changed, Tensor):
            return False
        states = [each.state_dict() for each in self._wrappers if hasattr(each, "state_dict")]
        alike = [t for t in walk(states) if isinstance(t, Tensor) and t.shape == changed.shape]
        own, *saved = digests_of_samples([changed, *alike])
        return own in saved

    def _require_listed(self, used: Iterable[object], handler: str | None = None) -> None:
        for each in used:
            if not self._is_listed(each):
                kinds = {Optimizer: "optimizer", LRScheduler: "scheduler", GradScaler: "scaler"}
                other = "average" if handler == "ema" else "updated"
                key = next((key for kind, key in kinds.items() if isinstance(each, kind)), other)
                who = "run" if handler is None else f"handler {handler}"
                raise ValueError(
                    f"The {who} uses a {type(each).__name__} that is not in the state of "
                    f"{self._spec!r}, so a resumed run would begin it anew. {_remedy(key, key)}"
                )

    def _warn_of_unsaved_weights(self, specs: Sequence[CheckpointSpec]) -> None:
        """This is known before the first step, unless a user's own object may be saving them."""
        objects = [item for spec in specs for item in spec.objects.items()]
        for key, each in objects if all(_is_known(o) for _, o in objects) else ():
            trained = parameters_of(each) if isinstance(each, Optimizer) else []
            if any(p.requires_grad and id(p) not in self._covered for p in trained):
                self._covered |= {id(p): p for p in trained}
                arguments.warn(
                    f"The state has the optimizer {key!r} but not all the weights that it trains, "
                    'so a resumed run would not have them. Add them: {"model": model, ...}. '
                    "A parameter outside any model can be listed as nn.ParameterList([parameter])."
                )


def _is_known(listed: object) -> bool:
    """Whether it is of a kind whose state is known, and so saves nothing else that it holds."""
    return isinstance(wrapped.inner_scheduler(listed), _TORCHS | wrapped.ListedAccelerator)


def _search(roots: Iterable[tuple[str, object]]) -> list[find_state.Found]:
    def has_state(kind: type) -> bool:
        methods = (getattr(kind, name, None) for name in ("state_dict", "load_state_dict"))
        return all(map(callable, methods)) or wrapped.is_accelerator_type(kind)

    return find_state.search(roots, has_state).found


def _saved_with(listed: Sequence[object]) -> Iterator[object]:
    """The objects, with the submodules, tensors, schedulers and optimizers that they save."""
    yield from chain(listed, find_state.schedulers_within(listed))
    for each in listed:
        if isinstance(each, wrapped.ListedAccelerator):
            yield from (each.accelerator, each.accelerator.scaler)
        if isinstance(each, nn.Module):
            yield from chain(each.modules(), each.parameters(), each.buffers())
        if isinstance(each, nn.Module | Optimizer):  # It may be a wrapper around an optimizer.
            inside = [v for v in vars(each).values() if isinstance(v, find_state.Trainer)]
            yield from chain(inside, find_state.schedulers_within(inside))


def _step_hook(
    stepped: weakref.WeakSet[Optimizer], wake: Callable[[], None]
) -> Callable[..., None]:
    thread = threading.get_ident()

    def note_step(optimizer: Optimizer, *called: object) -> None:
        if threading.get_ident() == thread and optimizer not in stepped:
            stepped.add(optimizer)
            wake()

    return note_step


def _warn_of(found: find_state.Found) -> None:
    kind = type(found.value).__name__
    key = [*re.findall(r"[A-Za-z_]\w*", found.name), kind][-2 if found.name else -1].lower()
    # An object that only fnloop holds, such as the step itself, has no variable that is known.
    name, who = (
        (key, f"A {kind}") if found.name == kind else (found.name, f"{found.name}, a {kind},")
    )
    arguments.warn(
        f"{who} has changed during the run but is in no checkpoint plan, so a resumed run would "
        f"begin it anew. {_remedy(key, name)}"
    )


def _remedy(key: str, name: str) -> str:
    return (
        f'Add it: {{..., "{key}": {name}}}. '
        f"If it is meant to be left out, say so with unsaved=[{name}]."
    )


class _ModuleWatch:
    """Keeps a version and a digest of a few values for each tensor, and so copies no model."""

    def __init__(self, model: nn.Module, covered: Collection[int]) -> None:
        # FSDP swaps a module's parameters, so those are held. A forward pass may replace a buffer.
        self._parameters = [each for each in model.parameters() if id(each) not in covered]
        self._buffers = [
            (module, name)
            for module in model.modules()
            for name in compat.buffers_of(module)
            if id(module) not in covered and name not in compat.non_persistent_buffers(module)
        ]
        self._versions = [*map(compat.version_of, self.tensors())]
        self._digests = digests_of_samples(self.tensors())

    def tensors(self) -> list[Tensor]:
        buffers = (compat.buffers_of(module).get(name) for module, name in self._buffers)
        return [*self._parameters, *(each for each in buffers if each is not None)]

    def change(self, *, thorough: bool) -> object:
        """A tensor that has changed. Updates through `.data` show only in a thorough check."""
        tensors = self.tensors()
        versions = [*map(compat.version_of, tensors)]
        if versions == self._versions and not thorough:
            return None
        digests = digests_of_samples(tensors)
        rows = zip(tensors, versions, self._versions, digests, self._digests, strict=False)
        for tensor, version, first_version, now, first in rows:
            # An in-place operation may have changed values outside the sample.
            if now != first or (version > first_version and tensor.numel() > SAMPLE):
                return tensor
        return tensors[-1] if len(digests) > len(self._digests) else None


class _StateWatch:
    """Keeps a digest of an object's state. Only a small state is read at every save."""

    def __init__(self, value: object, read: Callable[[Any], object]) -> None:
        self._value, self._read = value, read
        self._is_small = False
        self._digest = self._now()

    def change(self, *, thorough: bool) -> object:
        looks = thorough or self._is_small
        return self._value if looks and self._now() != self._digest else None

    def _now(self) -> int | None:
        # The user never asked for its state, so no error from that may end the run.
        with suppress(Exception):
            leaves = [*walk(self._read(self._value))]
            tensors = [each for each in leaves if isinstance(each, Tensor)]
            self._is_small = len(leaves) + sum(t.numel() for t in tensors) <= _SMALL_STATE
            plain = [e for e in leaves if not isinstance(e, Tensor | dict | list | tuple)]
            queues = [[*each] for each in leaves if isinstance(each, deque)]
            return digest([len(leaves), digests_of_samples(tensors), plain, queues])
        return None


_Watch = _ModuleWatch | _StateWatch
