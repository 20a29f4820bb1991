"""What a handler can ask of the run, by returning it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol, TypeAlias, TypeVar, overload

import attrs

from fnloop import _arguments as arguments
from fnloop._language.events import Event, Trigger
from fnloop._language.moments import Emitted

P = TypeVar("P")


@attrs.frozen(init=False)
class Publish:
    """Give metrics their final values, as the handler returns."""

    values: Mapping[str, object]

    def __init__(self, values: Mapping[str, object]) -> None:
        example = 'Publish({"score": 0.9})'
        arguments.instance(values, Mapping, "What is published", "a mapping", example)
        named = {arguments.text(key, "A metric's name", example): values[key] for key in values}
        object.__setattr__(self, "values", named)


@attrs.frozen
class Detach:
    """The handler that returns this is done for the rest of the run."""


@attrs.frozen(init=False)
class Emit:
    """Raise an `Event` of your own, once the current stage is over."""

    event: Trigger[Emitted[object]]
    payload: object

    @overload
    def __init__(self, event: Event[None]) -> None: ...
    @overload
    def __init__(self, event: Event[P], payload: P) -> None: ...
    def __init__(self, event: object, payload: object = None) -> None:
        example = 'Emit(Event[int]("episode ended"), 200)'
        arguments.instance(event, Event, "What is emitted", "an Event of your own", example)
        object.__setattr__(self, "event", event)
        object.__setattr__(self, "payload", payload)


def _require_reason(command: object, field: object, reason: object) -> None:
    example = f'lambda moment: fl.{type(command).__name__}("time is up")'
    arguments.instance(reason, str, "The reason", "a string", example)


@attrs.frozen
class Stop:
    """End the run for good at the next boundary. `COMPLETED` fires."""

    reason: str = attrs.field(default="a handler returned Stop", validator=_require_reason)


@attrs.frozen
class Suspend:
    """Leave the run at the next boundary, to be resumed later. No event fires."""

    reason: str = attrs.field(default="a handler returned Suspend", validator=_require_reason)


@attrs.frozen
class EndEpoch:
    """End the epoch under way at the next boundary. `EPOCH_COMPLETED` fires."""


class Request:
    """The base of commands, such as `Save`, that a service carries out at the next boundary."""

    __slots__ = ()
    undoes: ClassVar[bool] = False
    """Whether it takes back the iteration under way."""


class _Chained(Protocol):
    """A module or tensor, as `model.train()` and `weight.fill_(0)` return. It is ignored."""

    def requires_grad_(self) -> object: ...


Command: TypeAlias = Publish | Detach | Emit | Stop | Suspend | EndEpoch | Request
Reply: TypeAlias = Command | Sequence[Command] | _Chained | None
"""What a handler may return."""
