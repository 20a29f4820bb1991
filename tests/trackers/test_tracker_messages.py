"""The trackers' errors and warnings that no other test meets. Each must name its remedy."""

import shutil

import pytest
from polyaxon._schemas.client import ClientConfig
from polyaxon.client import PolyaxonClient
from trackers.common import HALVES, at_step, curve, logging, train
from trackers.services import free_port
from trackers.stored import job
from trackers.test_polyaxon import online
from trackers.test_visdom import HOST, client_of, read
from trackers.test_wandb import offline
from trackers.test_wandb import read as read_wandb

import fnloop as fl
from fnloop import Events, probes, sinks
from fnloop.probes import Histogram, Scalar


def test_an_output_uri_that_clearml_has_no_credentials_for(clearml_options, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    tracker = sinks.ClearML("tests", "no credentials", mode="offline", **clearml_options)
    store = fl.ClearMLStore(tracker, output_uri=f"s3://127.0.0.1:{free_port()}/models")
    with pytest.raises(OSError, match=r"no driver or credentials.*credentials in clearml\.conf"):
        job(store, at_step(1, pytest.fail))


def test_a_record_that_the_client_refuses():
    sink = offline("run")
    too_fine = Histogram("h", tuple(map(float, range(514))), (1,) * 513, 256.0, 148.0)
    with pytest.warns(fl.LoopWarning, match=r"WandB refused.*'h'.*512.*log them to another sink"):
        train(sink, logging(sink, too_fine, Scalar("beside", 1.0)))
    assert curve(read_wandb("run"), "beside") == [(1, 1.0)]


def test_polyaxon_curves_that_cannot_be_fetched(polyaxon_server):
    sink = online(PolyaxonClient(ClientConfig(host=polyaxon_server.url)), "unfetched")
    link = sinks.connect(sink)
    log = fl.log(Events.ITERATION_COMPLETED, sink, probes.output(float))
    loop = fl.Loop(float).using(link, log)
    saved = loop.run(range(2), at_step(1, fl.Suspend))
    [served] = polyaxon_server.folder.glob(f"**/{link.run_id(saved)}")
    for folder in (served, link.client(saved).get_artifacts_path()):
        shutil.rmtree(folder)
    with pytest.warns(fl.LoopWarning, match="check access to the run's artifacts"):
        loop.run(range(2), start=saved)


def test_a_visdom_window_that_something_else_has_drawn_in(visdom_server):
    sink = sinks.Visdom(HOST, env="taken", port=visdom_server.port)
    link, other = sinks.connect(sink), client_of(visdom_server, "taken")

    def draw(moment):
        other.bar([1, 2], win=f"{link.run_id(moment)}/loss")

    def follow_the_remedy(moment):
        link.flush(moment)
        other.close(f"{link.run_id(moment)}/loss")

    closing = fl.on(Events.ITERATION_COMPLETED(fl.at(3)), follow_the_remedy)
    with pytest.warns(fl.LoopWarning, match=r"did not draw.*loss.*Close that window"):
        train(sink, link, fl.on(Events.STARTED, draw), closing)
    assert curve(read(visdom_server, "taken")) == HALVES
