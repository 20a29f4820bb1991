"""Data that an inner run shares with the runs around it, whose epoch it must not change."""

from contextvars import ContextVar

from fnloop._data import bases, sources
from fnloop._data.changes import OtherData
from fnloop._data.cursor import DataCursor
from fnloop._data.generators import generators_of
from fnloop._language.moments import Moment
from fnloop._torch.randomness import kept_random_state

_enclosing = ContextVar[tuple[DataCursor, ...]]("fnloop.enclosing", default=())
"""The cursors of the runs up the call stack. A handler may start a run without naming a parent."""


def is_inside_a_run() -> bool:
    return bool(_enclosing.get())


def current_cursor() -> DataCursor | None:
    """That of the innermost run under way."""
    return next(reversed(_enclosing.get()), None)


def may_be_undone() -> bool:
    """Whether what happens now may be taken back, by any of the runs under way."""
    for cursor in _enclosing.get():
        if cursor.is_in_doubt or (cursor.requests and any(r.undoes for r in cursor.requests)):
            return True
    return False


def on_other_data() -> OtherData:
    cursor = current_cursor()
    return cursor.on_other_data if cursor else OtherData()


def calling_moment() -> Moment | None:
    """The moment of the handler that is being called, if any is."""
    cursor = current_cursor()
    return cursor.clocks()[0].firing if cursor and cursor.is_open else None


class SharedData:
    """A context around one run. On exit, what it shares with outer runs is in their epoch again."""

    def __init__(self, cursor: DataCursor, parent: Moment | None) -> None:
        self._cursor = cursor
        self._outer = dict.fromkeys(_enclosing.get())
        while parent is not None:  # A parent may be running on another thread.
            outer = parent._epoch.run.cursor()
            if isinstance(outer, DataCursor) and outer.is_open:
                self._outer[outer] = None
            parent = parent.parent

    def __enter__(self) -> None:
        self._pieces = {id(p): p for outer in self._outer for p in sources.pieces(outer.data)}
        self._wrappers = {
            key: vars(p).copy() for key, p in self._pieces.items() if isinstance(p, bases.Wrapper)
        }
        # An outer run may be cycling through a loader where it cannot be seen.
        loaders = sources.seekables(self._cursor.data) if self._outer else []
        self._next_passes = [(each, each.next_pass) for each in loaders]
        for outer in self._outer:
            outer.inner, outer.runs = outer.inner or self._cursor, outer.runs + 1
        self._cursor.outer = next(reversed(self._outer), None)
        self._token = _enclosing.set((*_enclosing.get(), self._cursor))

    def __exit__(self, *error: object) -> None:
        _enclosing.reset(self._token)
        self._cursor.outer = None
        for outer in self._outer:
            outer.inner = None if outer.inner is self._cursor else outer.inner
        told = set()
        for piece in sources.pieces(self._cursor.data) if self._pieces else ():
            if id(piece) in self._wrappers:  # Making its source anew might give another one.
                vars(piece).update(self._wrappers[id(piece)])
            elif id(piece) in self._pieces and sources.takes_epochs(piece):
                told.add(id(piece))
        for outer in self._outer if told else ():
            with kept_random_state(generators_of(outer.data)):
                outer.set_epoch_again(told)
        for each, next_pass in self._next_passes:
            each.next_pass = next_pass
