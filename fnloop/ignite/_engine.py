"""The stand-in `Engine`, which ignite's handlers attach to and which never runs by itself."""

from collections.abc import Callable
from typing import Any, Final, NoReturn

from fnloop._language.moments import Moment

try:
    from ignite.engine import Engine, Events, State
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        'fnloop.ignite needs pytorch-ignite. Install it with: pip install "fnloop[ignite]"'
    ) from None

__all__ = ["Engine", "Events", "MirroredState", "StandIn"]

_NEVER_FIRED: Final = (Events.GET_BATCH_STARTED, Events.DATALOADER_STOP_ITERATION)


class Metrics(dict[str, Any]):
    """Knows which values ignite's side has written, as opposed to those copied from the loop."""

    def __init__(self) -> None:
        self.own: set[str] = set()
        self.unpublished: set[str] = set()

    def __setitem__(self, name: str, value: object) -> None:
        super().__setitem__(name, value)
        self.own.add(name)
        self.unpublished.add(name)

    def update(self, *others: Any, **named: Any) -> None:
        for name, value in dict(*others, **named).items():
            self[name] = value


class MirroredState(State):
    """Copies the loop's metrics only when they are read, as that waits for an accelerator."""

    def __init__(self) -> None:
        self._moment: Moment | None = None
        self._metrics = Metrics()
        super().__init__()

    @property
    def metrics(self) -> dict[str, Any]:
        if (moment := self._moment) is not None:
            self._moment, ours = None, self._metrics
            theirs = {**moment.results, **moment.metrics}.items()
            dict.update(ours, {name: value for name, value in theirs if name not in ours.own})
        return self._metrics

    @metrics.setter
    def metrics(self, values: dict[str, Any]) -> None:
        if values is not self._metrics:
            self._metrics.clear()
            self._metrics.update(values)

    def show(self, moment: Moment) -> None:
        self._moment = moment

    def stored_metrics(self) -> Metrics:
        return self._metrics


class StandIn(Engine):
    state: MirroredState

    def __init__(self) -> None:
        super().__init__(lambda engine, batch: None)
        self.state = MirroredState()
        self.added: list[tuple[Any, Callable[..., object], tuple[object, ...]]] = []
        """Each handler with its event and arguments, in order."""

    def add_event_handler(
        self, event_name: Any, handler: Callable[..., object], *args: Any, **kwargs: Any
    ) -> Any:
        if hasattr(event_name, "name") or isinstance(event_name, str):  # A list comes again.
            self.added.append((event_name, handler, (*args, *kwargs.values())))
        return super().add_event_handler(event_name, handler, *args, **kwargs)

    def refuse_other_events(self) -> None:
        """The profilers add their handlers past `add_event_handler`, so this reads the table."""
        for event in [each for each in _NEVER_FIRED if self._event_handlers.get(each)]:
            raise NotImplementedError(
                f"A loop has no {event.name} event, so its handler would never run. To time the "
                "data, use fl.profile()."
            )

    def fire_with(self, event: Events, *args: object, **kwargs: object) -> None:
        """`fire_event` takes no arguments for the handlers, so this uses ignite's private form."""
        self._fire_event(event, *args, **kwargs)

    def set_data(self, data: object) -> NoReturn:
        raise NotImplementedError(
            "set_data cannot change a loop's data. Pass fl.epochwise(lambda epoch: loader) to "
            "run()."
        )

    def run(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "This engine stands in for a loop, and cannot run. Call the loop's run(); for the "
            "learning-rate finder, use fl.find_lr."
        )

    def load_state_dict(self, state_dict: object) -> NoReturn:
        raise NotImplementedError(
            "A loop cannot take an engine's state. Resume with fl.checkpoint(..., resume=True)."
        )
