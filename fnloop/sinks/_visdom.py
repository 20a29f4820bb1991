"""The Visdom sink."""

from __future__ import annotations

import html
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Final

import attrs
import numpy as np

from fnloop._logging.records import Histogram, Image, Parameter, Record, Scalar, Text
from fnloop._logging.sink import Context, Entry, Outcome, Writer
from fnloop.sinks import _trackers as trackers
from fnloop.sinks._trackers import Call, Calls, Options

if TYPE_CHECKING:
    import visdom

_EXAMPLE: Final = 'sinks.Visdom("http://localhost", port=8097, env="digits")'
_BUILD_ADVICE: Final = (
    '. On Python 3.11: pip install "setuptools<81" wheel && pip install --no-build-isolation visdom'
)


@attrs.frozen(init=False)
class Visdom:
    """A window for each tag, on a Visdom server. Each run has windows of its own.

    Args:
        server: The default is `"http://localhost"`.
        env: The environment that holds the windows. The default is `"main"`.
        client: A `visdom.Visdom` of yours to use instead.
        options: For `visdom.Visdom`, such as `port` or `username`.
    """

    server: str | None = attrs.field(repr=lambda server: repr(trackers.without_secrets(server)))
    env: str | None
    client: visdom.Visdom | None
    _options: Options

    def __init__(
        self,
        server: str | None = None,
        *,
        env: str | None = None,
        client: visdom.Visdom | None = None,
        **options: object,
    ) -> None:
        trackers.optional_texts(_EXAMPLE, server=server, env=env)
        trackers.alone("client", client, "line", server=server, env=env, **options)
        trackers.assign(self, server, env, client, Options(options))

    @property
    def place(self) -> tuple[str, ...]:
        return trackers.without_secrets(self.server), str(self.env)

    def open(self, context: Context, /) -> Writer[visdom.Visdom]:
        trackers.require("visdom", "visdom", _BUILD_ADVICE)
        return _WindowWriter(self, context)


class _WindowWriter(Calls):
    def __init__(self, sink: Visdom, context: Context) -> None:
        super().__init__("Visdom", context)
        self._owned = sink.client is None
        self.client = _connected(sink)
        self._stem = context.notes.setdefault("run_id", os.urandom(4).hex()) + "/"
        if context.resumed and not self.client.offline:
            self._rewind()

    def _rewind(self) -> None:
        """Cut each curve back to the save."""
        for name, window in json.loads(self.client.get_window_data() or "{}").items():
            if name.startswith(self._stem) and window["type"] == "plot":
                tag, trace = name.removeprefix(self._stem), window["content"]["data"][0]
                if trace["type"] == "scatter":
                    last = self.context.written.get(tag, -1)
                    points = [p for p in zip(trace["x"], trace["y"], strict=True) if p[0] <= last]
                    if points:
                        self._draw(tag, points, None)
                    else:
                        self.client.close(name)

    def calls(self, entries: Sequence[Entry]) -> Iterable[Call]:
        # An append costs as much as the whole curve, so each curve gets one.
        curves: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
        for step, _, records in entries:
            for tag, value in (record for record in records if isinstance(record, Scalar)):
                if math.isinf(value):
                    self.context.warn(
                        f"Visdom cannot show inf in {tag!r}, so leaves a gap. "
                        "To keep it, log to sinks.JsonLines too."
                    )
                curves[tag].append((step, math.nan if math.isinf(value) else value))
        for tag, points in curves.items():
            yield f"records of {tag!r}", partial(self._draw, tag, points, "append")
        yield from trackers.each(entries, self._show, Scalar, Parameter)
        if parameters := trackers.parameters_in(entries):
            text = _as_html(trackers.listing(self.context, parameters))
            yield "parameters", partial(self._send, self.client.text, "fnloop/parameters", text)

    def _draw(self, tag: str, points: Sequence[tuple[int, float]], update: str | None) -> None:
        steps, values = np.array(points, dtype=np.float64).T
        self._send(partial(self.client.line, update=update), tag, values, steps)

    def _show(self, entry: Entry, record: Record) -> None:
        client, caption = self.client, f"step {entry.step}"
        match record:
            case Histogram(tag, edges, counts):
                middles = [a / 2 + b / 2 for a, b in itertools.pairwise(edges)]
                # The client squeezes a single bar away, so an empty one goes beside it.
                extra = len(counts) == 1
                bars = np.array([*counts, *[0] * extra]), np.array(middles + middles * extra)
                self._send(client.bar, tag, *bars, xlabel=caption)
            case Image(tag, pixels):
                planes = pixels.transpose(2, 0, 1)
                self._send(client.image, tag, planes, caption=caption, store_history=True)
            case Text(tag, text):
                exists = not client.offline and bool(client.win_exists(self._stem + tag))
                self._send(partial(client.text, append=exists), tag, _as_html(f"{caption}: {text}"))

    def _send(self, method: Callable[..., object], tag: str, *data: object, **opts: object) -> None:
        # A pane's title is shown as text, but a plot's is read as HTML.
        opts |= {"title": tag, "layoutopts": {"plotly": {"title": html.escape(tag)}}}
        answer = method(*data, win=self._stem + tag, opts=opts)
        if answer != self._stem + tag:  # The client hands back an error page like any answer.
            raise ConnectionError(
                f"The Visdom server did not draw {tag!r}, and answered {answer!r:.100}. Close that "
                "window if something else has drawn in it, or see the server's log for the cause."
            )

    def close(self, outcome: Outcome, /) -> None:
        if self._owned:
            self.client.save([self.client.env])


def _connected(sink: Visdom) -> visdom.Visdom:
    import visdom

    server = sink.server or "http://localhost"
    try:
        client = sink.client or sink._options.call(
            visdom.Visdom,
            server=server,
            env=sink.env or "main",
            use_incoming_socket=False,
            raise_exceptions=True,
        )
        if client.offline or client.check_connection():
            return client
    except ConnectionError:
        pass
    raise ConnectionError(
        f"No Visdom server answers for {sink!r}. Start one with `python -m visdom.server`, or "
        f"correct the address. For example: {_EXAMPLE}"
    )


def _as_html(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>"
