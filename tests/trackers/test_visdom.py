import base64
import html
import io
import json
import re

import pytest
import visdom
from trackers.common import HALVES, at_step, curve, logging, pixels, train
from trackers.services import free_port

import fnloop as fl
from fnloop import Events, sinks, testing
from fnloop.probes import Histogram, Image, Parameter, Scalar, Text

HOST = "http://127.0.0.1"


@pytest.fixture
def server(visdom_server):
    return visdom_server


def client_of(server, env):
    return visdom.Visdom(HOST, port=server.port, env=env, use_incoming_socket=False)


def windows(server, env):
    return json.loads(client_of(server, env).get_window_data()).values()


def read(server, env):
    for window in windows(server, env):
        tag, content = window["title"], window["content"]
        if window["type"] == "image_history":
            for image in content:
                data = io.BytesIO(base64.b64decode(image["src"].partition(",")[2]))
                yield int(image["caption"].split()[1]), Image(tag, pixels(data))
        elif window["type"] == "text":
            text = html.unescape(re.fullmatch("<pre>([^<]*)</pre>", content)[1])
            if tag == "fnloop/parameters":
                yield 0, Parameter(*text.split(" = "))
            else:
                step, text = re.fullmatch(r"(?s)step (\d+): (.*)", text).groups()
                yield int(step), Text(tag, text)
        elif (trace := content["data"][0])["type"] == "bar":
            step = int(content["layout"]["xaxis"]["title"].split()[1])
            yield step, Histogram(tag, (), trace["y"], 0, 0)
        else:
            points = zip(trace["x"], trace["y"], strict=True)
            yield from ((int(x), Scalar(tag, y)) for x, y in points if y is not None)


def test_contract(server):
    testing.check_sink(
        lambda name: sinks.Visdom(HOST, env=name, port=server.port),
        lambda sink: read(server, sink.env),
    )


def test_a_tag_is_not_read_as_html(server):
    sink = sinks.Visdom(HOST, env="markup", port=server.port)
    train(sink, logging(sink, Scalar("<a href='x'>", 1.0)))
    titles = {window["content"]["layout"]["title"] for window in windows(server, "markup")}
    assert titles == {"loss", "&lt;a href=&#x27;x&#x27;&gt;"}


def test_a_histogram_of_one_value(server):
    sink = sinks.Visdom(HOST, env="constant", port=server.port)
    train(sink, logging(sink, Histogram("h", (2.0, 2.0), (7,), 2.0, 0.0)))
    assert [sum(r.counts) for _, r in read(server, "constant") if r.tag == "h"] == [7]


def test_the_callers_client_is_used(server):
    mine = client_of(server, "mine")
    assert train(sinks.Visdom(client=mine))[0] is mine
    assert curve(read(server, "mine")) == HALVES


def test_a_second_run_has_windows_of_its_own(server):
    for _ in range(2):
        train(sinks.Visdom(HOST, env="twice", port=server.port))
    assert curve(read(server, "twice")) == HALVES * 2
    assert len(windows(server, "twice")) == 2


def test_records_wait_for_the_server(server):
    sink = sinks.Visdom(HOST, env="restart", port=server.port)
    link = sinks.connect(sink)
    flushed = fl.on(Events.ITERATION_COMPLETED, link.flush, stage=fl.Stage.REPORT)
    with pytest.warns(fl.LoopWarning, match="Visdom failed"):
        train(sink, link, flushed, at_step(1, server.stop), at_step(5, server.start))
    assert curve(read(server, "restart")) == HALVES


def test_a_wrong_port_fails_before_the_first_step():
    with pytest.raises(ConnectionError, match="No Visdom server answers"):
        train(sinks.Visdom(HOST, port=free_port()), at_step(1, pytest.fail))
