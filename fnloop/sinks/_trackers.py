"""What the sinks share: their arguments, safe names, and calls that can be tried again."""

import hashlib
import importlib.util
import json
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Final, TypeAlias, TypeVar

import attrs

from fnloop import _arguments as arguments
from fnloop._logging.records import Parameter, Record
from fnloop._logging.sink import Context, Entry

T = TypeVar("T")

Call: TypeAlias = tuple[str, Callable[[], object]]
"""What a call to a client stores, for a warning, and the call."""

_LONGEST_NAME: Final = 150
"""Several trackers make file names of them."""


@attrs.frozen(repr=False, unsafe_hash=False, eq=False)
class Options:
    """Extra arguments for a client, as a hashable value. They may be secret, so are not shown."""

    values: Mapping[str, object]

    def call(self, fn: Callable[..., T], /, *args: object, **defaults: object) -> T:
        return fn(*args, **{**defaults, **self.values})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self.values == other.values

    def __hash__(self) -> int:
        return hash(frozenset(self.values))

    def __repr__(self) -> str:
        return f"<{', '.join(self.values) or 'none'}>"


def assign(sink: attrs.AttrsInstance, *values: object) -> None:
    """Set a frozen sink's fields, in order."""
    for name, value in zip(attrs.fields_dict(type(sink)), values, strict=True):
        object.__setattr__(sink, name, value)


def optional_texts(example: str, **values: object) -> None:
    for name, value in values.items():
        if value is not None:
            arguments.text(value, name, example)


def alone(what: str, given: object, method: str, /, **others: object) -> None:
    """Check the caller's own run, beside which the arguments for a new one would do nothing."""
    if given is None:
        return
    if not hasattr(given, method):
        raise TypeError(
            f"{what}= must be the tracker's own object, with {method}(), got "
            f"{arguments.shown(given)}. Leave it out to have one made."
        )
    if extra := [name for name, value in others.items() if value is not None]:
        raise ValueError(
            f"{what}= is used as it is, so {extra} would be ignored. Drop one of them."
        )


def require(module: str, extra: str, advice: str = "") -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f'This sink needs {module}. Install it with: pip install "fnloop[{extra}]"{advice}',
            name=module,
        )


def require_server(tracker: str, uri: str, remedy: str) -> None:
    """Clients retry, and would take minutes to give up on a wrong address."""
    import socket
    from urllib import parse, request

    address = parse.urlsplit(uri)
    if address.scheme not in ("http", "https") or not address.hostname:
        return
    if address.scheme in request.getproxies() and not request.proxy_bypass(address.hostname):
        return
    port = address.port or (443 if address.scheme == "https" else 80)
    try:
        socket.create_connection((address.hostname, port), timeout=10).close()
    except OSError as error:
        raise ConnectionError(
            f"No {tracker} server answers at {without_secrets(uri)} ({error}). {remedy}"
        ) from None


def without_secrets(address: str | None) -> str:
    """A URL without its user, password and query."""
    return re.sub(r"(?<=://).*@", "", address or "").partition("?")[0]


def path_parts(path: str) -> tuple[str, ...]:
    return tuple(re.split(r"[/\\]", without_secrets(path) if "://" in path else path))


def safe_name(tag: str, acceptable: str) -> str:
    """The tag if it matches the pattern. Otherwise its letters and digits, and a digest of it."""
    if len(tag) <= _LONGEST_NAME and re.fullmatch(acceptable, tag):
        return tag
    words = ("_".join(re.findall(r"[A-Za-z0-9]+", part)) for part in tag.split("/"))
    stem = "/".join(filter(None, words))[:100].rstrip("/_")
    return f"{stem or 'tag'}-{digest(tag)}"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def listing(context: Context, parameters: Iterable[Parameter]) -> str:
    """All parameters so far as text, for a tracker that has no place for them."""
    known = json.loads(context.notes.get("parameters", "{}")) | dict(parameters)
    context.notes["parameters"] = json.dumps(known)
    return "\n".join(f"{name} = {value!r}" for name, value in known.items())


@contextmanager
def hooks_kept() -> Iterator[None]:
    """Undo a client's changes to how signals, exits and uncaught errors are handled."""
    main = threading.current_thread() is threading.main_thread()
    # On Windows `Signals` includes CTRL_C_EVENT, which is 0 and has no handler to ask for.
    numbers = [number for number in signal.Signals if number.name.startswith("SIG")]
    handlers = {number: signal.getsignal(number) for number in numbers if main}
    hooks = sys.excepthook, sys.exit
    try:
        yield
    finally:
        sys.excepthook, sys.exit = hooks
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


class Calls:
    """A writer whose batch takes several calls. After an error it goes on where it was."""

    def __init__(self, label: str, context: Context) -> None:
        self.label = label
        self.context = context
        self._batch: Sequence[Entry] | None = None
        self._left: deque[Call] = deque()

    def write(self, entries: Sequence[Entry], /) -> None:
        if entries is not self._batch:
            self._left = deque(self.calls(entries))
            self._batch = entries
        while self._left:
            what, call = self._left[0]
            try:
                call()
            except Exception as error:
                if not self.is_refusal(error):
                    raise
                self.refused(what, error)
            self._left.popleft()
        self._batch = None

    def calls(self, entries: Sequence[Entry]) -> Iterable[Call]:
        raise NotImplementedError

    def refused(self, what: str, error: Exception) -> None:
        self.context.warn(
            f"{self.label} refused {what}, and drops them: {error!r:.200}. "
            "Correct them, or log them to another sink."
        )

    def is_refusal(self, error: Exception) -> bool:
        """Whether trying again is of no use."""
        return isinstance(error, ValueError | TypeError) and not isinstance(error, OSError)


def each(
    entries: Sequence[Entry], store: Callable[[Entry, Record], object], *skipped: type
) -> Iterator[Call]:
    """One call for each record."""
    for entry in entries:
        for record in entry.records:
            if not isinstance(record, skipped):
                yield f"records of {record.tag!r}", partial(store, entry, record)


def parameters_in(entries: Sequence[Entry]) -> list[Parameter]:
    return [r for entry in entries for r in entry.records if isinstance(r, Parameter)]
