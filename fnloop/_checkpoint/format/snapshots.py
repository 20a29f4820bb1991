"""A snapshot as the checkpoint format has it. Changing this changes the format."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from fnloop import _arguments as arguments
from fnloop._checkpoint.contents import devices
from fnloop._checkpoint.format import codec
from fnloop._checkpoint.format.packing import Packing
from fnloop._data.cursor import DataPosition, DataState
from fnloop._interpreter.channel import EventCount
from fnloop._interpreter.snapshot import Phase, Snapshot
from fnloop._interpreter.state import HistoryEntry
from fnloop._language.clock import Clock, RolledBack
from fnloop._language.events import (
    BuiltIn,
    Event,
    Events,
    Improvement,
    Publication,
    Trigger,
)
from fnloop._language.moments import Moment
from fnloop._language.readings import NonNumber, Number, fetch
from fnloop._torch import ranks
from fnloop._torch.randomness import RandomState


class HistoryRows:
    """One run's history as arrays that only grow, so that a save converts just the new values."""

    def __init__(self) -> None:
        self._arrays: dict[str, tuple[np.ndarray[Any, Any], int]] = {}

    def of(self, name: str, entries: Sequence[HistoryEntry]) -> Tensor:
        array, known = self._arrays.get(name) or (np.empty((0, 3)), 0)
        if len(entries) > len(array):
            array = np.concatenate([array, np.empty((len(entries), 3))])
        if fresh := entries[known:]:
            fetch(entry.value for entry in fresh)
            array[known : len(entries)] = [(float(value), *when) for value, *when in fresh]
        self._arrays[name] = (array, len(entries))
        return torch.from_numpy(array[: len(entries)])


def encoded(snapshot: Snapshot, rows: HistoryRows) -> tuple[Any, codec.Note]:
    position, random = snapshot.position, snapshot.services.get("random")
    assert isinstance(position, DataPosition)
    assert isinstance(random, RandomState | None)
    fetch(snapshot.finals.values())
    finals = snapshot.finals.items()
    record = {
        "identity": snapshot.identity,
        "clock": snapshot.clock._asdict(),
        "phase": snapshot.phase.name,
        "stopping": snapshot.stopping and str(snapshot.stopping),
        "random": _random(random),
        "data": {
            "pass": position.number,
            "first_iteration": position.first_iteration,
            "random": _random(position.random),
            "made_with": _random(position.at_set_epoch),
            "first_batch": position.first_batch,
            "finished": position.finished,
            "ended": position.ended,
            "one_shot": position.one_shot is not None,
            "bookmark": position.data_state and position.data_state._asdict(),
            "datasets_at_start": dict(position.datasets_at_start),
            "datasets": dict(position.datasets),
            "summary": position.summary,
            "changes_at_start": position.changes_at_start,
            "changes_at_set_epoch": position.changes_at_set_epoch,
            "seed": position.seed,
        },
        "events": [
            (_spelling(event), counted.occurrences, counted.epoch_base, counted.previous._asdict())
            for event, counted in snapshot.event_counts.items()
        ],
        "folds": dict(snapshot.folds),
        "scopes": dict(snapshot.scopes),
        "detached": sorted(snapshot.detached),
        "best_after": dict(snapshot.best_after),
        "skipped": [*snapshot.skipped],
        "rollbacks": [each._asdict() for each in snapshot.rollbacks],
        "metrics": {name: float(value) for name, value in finals if isinstance(value, Number)},
        "results": {
            name: value.value
            for name, value in finals
            if isinstance(value, NonNumber) and _is_savable(name, value.value)
        },
    }
    # Ranks send this by pickle, which would write a whole block for each view of it.
    keep = Packing() if ranks.world()[1] == 1 else codec.copied
    data, note = codec.encode(record, ("run",), keep)
    data["history"] = {name: rows.of(name, entries) for name, entries in snapshot.history.items()}
    return data, note


def decoded(data: Any, note: codec.Note, known: Iterable[type], moves: devices.Moves) -> Snapshot:
    record = codec.decode(data, note, known=known, device=moves.target)
    random = _random_from(record["random"])
    place = record["data"]
    return Snapshot(
        identity=record["identity"],
        clock=Clock(**record["clock"]),
        phase=Phase[record["phase"]],
        stopping=record["stopping"],
        services={"random": random.moved(moves.known)} if random else {},
        position=DataPosition(
            number=place["pass"],
            first_iteration=place["first_iteration"],
            random=_random_from(place["random"]),
            at_set_epoch=_random_from(place["made_with"]),
            first_batch=place["first_batch"],
            finished=place["finished"],
            ended=place["ended"],
            one_shot=object() if place["one_shot"] else None,
            data_state=place["bookmark"] and DataState(**place["bookmark"]),
            datasets_at_start=place["datasets_at_start"],
            datasets=place["datasets"],
            summary=place["summary"],
            from_a_file=True,
            changes_at_start=place["changes_at_start"],
            changes_at_set_epoch=place["changes_at_set_epoch"],
            seed=place["seed"],
        ),
        event_counts={
            _event(*spelling): EventCount(occurrences, base, Clock(**previous))
            for spelling, occurrences, base, previous in record["events"]
        },
        folds=record["folds"],
        scopes=record["scopes"],
        detached=frozenset(record["detached"]),
        best_after=record["best_after"],
        skipped=tuple(record["skipped"]),
        rollbacks=tuple(RolledBack(**each) for each in record["rollbacks"]),
        finals=record["metrics"] | {name: NonNumber(v) for name, v in record["results"].items()},
        history=history_from(record["history"]),
    )


def history_from(rows: Mapping[str, Tensor]) -> dict[str, tuple[HistoryEntry, ...]]:
    return {
        name: tuple(HistoryEntry(value, int(n), int(epoch)) for value, n, epoch in points.tolist())
        for name, points in rows.items()
    }


def _is_savable(name: str, result: object) -> bool:
    """Whether a published result can be saved. If not, warn: the run resumes without it."""
    try:
        codec.encode(result, (name,), lambda tensor, path: None)
    except codec.UnsavableError:
        arguments.warn(
            f"The result {name!r} is a {type(result).__name__}, which checkpoints leave out. "
            "For a resumed run to have it, publish plain data."
        )
        return False
    return True


def _random(state: RandomState | None) -> dict[str, object] | None:
    """Python's 625 words are a tensor, as `weights_only=True` reads a tuple slowly."""
    if state is None:
        return None
    python = _with_words(state.python, lambda words: torch.tensor(words, device="cpu"))
    return attrs.asdict(state, recurse=False) | {"python": python}


def _random_from(fields: dict[str, Any] | None) -> RandomState | None:
    if fields is None:
        return None
    python = _with_words(fields["python"], lambda words: (*np.asarray(words).tolist(),))
    return attrs.evolve(RandomState(**fields), python=python)


def _with_words(python: tuple[Any, ...], change: Callable[[Any], object]) -> tuple[Any, ...]:
    return (python[0], change(python[1]), python[2]) if python else ()


def _spelling(event: Trigger[Moment]) -> tuple[str | None, ...]:
    match event:
        case BuiltIn(name):
            return "built-in", name
        case Event(name):
            return "own", name
        case Publication(metric):
            return "published", metric
        case Improvement(metric, mode):
            return "improved", metric, mode
    raise AssertionError(event)


def _event(kind: str, *details: Any) -> Trigger[Moment]:
    if kind == "built-in":
        built_in: Trigger[Moment] = vars(Events)[details[0]]
        return built_in
    if kind == "own":
        return Event(*details)
    return Publication(*details) if kind == "published" else Improvement(*details)
