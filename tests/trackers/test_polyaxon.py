import json
import logging as logs
import math
import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from polyaxon._schemas.client import ClientConfig
from polyaxon.client import PolyaxonClient, ProjectClient, RunClient
from polyaxon.schemas import V1Project
from traceml.events import V1Events
from traceml.tracking import Run
from trackers.common import HALVES, at_step, curve, logging, pixels, python, train

import fnloop as fl
from fnloop import Events, probes, sinks, testing
from fnloop._logging import writer_thread as pump
from fnloop.probes import Histogram, Image, Parameter, Scalar, Text
from fnloop.sinks import _polyaxon_compat as compat
from fnloop.sinks import _polyaxon_uploads as uploads

QUIET = dict.fromkeys(("track_code", "track_env", "track_logs", "collect_resources"), False)
OUTCOMES = {"succeeded": "finished", "failed": "failed", "stopped": "interrupted"}


@pytest.fixture
def server(polyaxon_server):
    return polyaxon_server


@pytest.fixture
def api(server):
    return PolyaxonClient(ClientConfig(host=server.url))


@pytest.fixture(autouse=True)
def logging_as_outside_pytest(monkeypatch):
    """pytest raises on the client's malformed log messages, which turns its error paths."""
    monkeypatch.setattr(logs.getLogger("polyaxon.cli"), "disabled", True)


def uploading_threads():
    threads = threading.enumerate()
    return [t for t in threads if type(t).__name__ == "SidecarThread" or t.name == "fnloop uploads"]


def online(api, project, **options):
    ProjectClient(owner="default", client=api).create(V1Project(name=project))
    return sinks.Polyaxon(f"default/{project}", client=api, **QUIET, **options)


def the_run(api, sink):
    [run] = RunClient(project=sink.project, client=api).list().results
    client = RunClient(project=sink.project, run_uuid=run.uuid, client=api)
    client.refresh_data()
    return client


def read(folder):
    for path in Path(folder).glob("events/*/*"):
        kind, tag = path.parent.name, path.stem
        for row in V1Events.read(kind, tag, str(path)).df.itertuples():
            value = getattr(row, kind)
            if kind in ("metric", "text"):
                yield row.step, (Scalar if kind == "metric" else Text)(tag, value)
                continue
            value = json.loads(value) if isinstance(value, str) else value
            if kind == "histogram":
                yield row.step, Histogram(tag, value["counts"], value["values"], 0, 0)
            else:
                yield row.step, Image(tag, pixels(Path(folder) / value["path"]))


def offline_data(folder):
    return json.loads((Path(folder) / "run.plx.json").read_text())


def parameters(inputs):
    return [(0, Parameter(*item)) for item in (inputs or {}).items()]


def served(run, names=("loss",)):
    # The oldest client's get_metrics() fails its own check of the names.
    where = run.namespace, run.owner, run.project, run.run_uuid
    query = {"kind": "metric", "names": ",".join(names), "orient": "dict", "force": True}
    for series in run.client.runs_v1.get_run_events(*where, **query).data:
        for step, value in zip(series["data"]["step"], series["data"]["metric"], strict=True):
            yield step, Scalar(series["name"], math.nan if value is None else value)


def test_contract_offline(tmp_path):
    def make(name):
        place = str(tmp_path / name)
        return sinks.Polyaxon("tests", name, is_offline=True, artifacts_path=place, **QUIET)

    testing.check_sink(
        make,
        lambda sink: [*read(sink.name), *parameters(offline_data(sink.name).get("inputs"))],
        outcome=lambda sink: OUTCOMES[offline_data(sink.name)["status"]],
    )


def test_contract_against_a_server(api, server):
    def from_the_server(sink):
        run = the_run(api, sink)
        [folder] = server.folder.glob(f"**/{run.run_uuid}")
        names = [path.stem for path in folder.glob("events/metric/*")]
        others = [item for item in read(folder) if not isinstance(item[1], Scalar)]
        return [*served(run, names), *others, *parameters(run.run_data.inputs)]

    testing.check_sink(
        lambda name: online(api, name),
        from_the_server,
        outcome=lambda sink: OUTCOMES[the_run(api, sink).status],
    )


def test_the_end_is_stored_before_the_run_returns_though_the_client_is_behind(api):
    sink = online(api, "behind")
    train(sink, at_step(1, lambda: api.api_client.pool.apply_async(time.sleep, [5])))
    assert the_run(api, sink).status == "succeeded"


def test_all_is_uploaded_though_the_client_takes_the_run_for_ended(api):
    def hear_of_an_old_status(moment):
        link.flush(moment)
        link.client(moment).run_data.status = "failed"

    link = sinks.connect(sink := online(api, "stale"))
    train(sink, link, fl.on(Events.COMPLETED, hear_of_an_old_status))
    run = the_run(api, sink)
    assert (run.status, curve(served(run))) == ("succeeded", HALVES)
    assert not uploading_threads()


def test_a_server_that_is_down_at_the_end_gets_a_command_that_sends_the_files(api, server):
    sink = online(api, "down")
    try:
        with pytest.warns(fl.LoopWarning) as caught:
            train(sink, at_step(6, server.stop))
    finally:
        server.start()
    [advice] = [str(each.message) for each in caught if "last upload failed" in str(each.message)]
    program, *words = shlex.split(advice.rpartition("with: ")[2])
    command = [Path(sys.executable).with_name(program), *words]
    subprocess.run(command, env=os.environ | {"POLYAXON_HOST": server.url}, check=True)
    assert curve(served(the_run(api, sink))) == HALVES
    assert not uploading_threads()


def test_curves_arrive_from_a_folder_of_any_name(api, tmp_path):
    train(sink := online(api, "folder", artifacts_path=str(tmp_path / "mine")))
    assert curve(served(the_run(api, sink))) == HALVES


def test_the_users_files_are_sent_and_removed_as_the_run_goes(api, server, monkeypatch):
    def write_and_remove(moment):
        path = Path(link.client(moment).get_outputs_path("model.pt"))
        path.write_text("weights")
        wait_until(lambda: copies(server, link.run_id(moment)))
        server.stop()
        path.unlink()
        server.start()
        wait_until(lambda: not copies(server, link.run_id(moment)))

    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_UPLOADS", 0.1)
    link = sinks.connect(sink := online(api, "files"))
    with pytest.warns(fl.LoopWarning, match="failed to upload"):
        train(sink, link, fl.on(Events.COMPLETED, write_and_remove))


@pytest.mark.parametrize(
    ("call", "arrives"),
    [("upload_artifact", True), ("upload_artifact", False), ("delete_artifact", True)],
)
def test_a_file_is_removed_though_a_request_got_no_reply(api, server, monkeypatch, call, arrives):
    def write_and_remove(moment):
        def unanswered(name, *arguments, **options):
            if not name.endswith("model.pt") or lost.is_set():
                return request(name, *arguments, **options)
            if arrives:
                request(name, *arguments, **options)
            path.unlink(missing_ok=True)
            lost.set()
            raise ConnectionResetError

        run = link.client(moment)
        path, request = Path(run.get_outputs_path("model.pt")), getattr(run, call)
        setattr(run, call, unanswered)
        path.write_text("weights")
        if call == "delete_artifact":
            wait_until(lambda: copies(server, run.run_uuid))
            path.unlink()
        wait_until(lost.is_set)

    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_UPLOADS", 0.1)
    link, lost = sinks.connect(sink := online(api, f"{call}-{arrives}")), threading.Event()
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(sink, link, fl.on(Events.COMPLETED, write_and_remove))
    assert not copies(server, the_run(api, sink).run_uuid)
    assert not [each for each in caught if "last upload failed" in str(each.message)]


def test_a_removal_is_tried_again_after_an_outage_of_the_servers_store(api, server, monkeypatch):
    def remove_in_an_outage(moment):
        def delete_artifact(name):
            del run.delete_artifact
            stored.rename(away)
            run.delete_artifact(name)

        def update_ends():
            if away.exists():
                away.rename(stored)
            sync()

        run = link.client(moment)
        path = Path(run.get_outputs_path("model.pt"))
        path.write_text("weights")
        link.flush(moment)
        wait_until(lambda: copies(server, run.run_uuid))
        stored = copies(server, run.run_uuid)[0].parents[1]
        away, sync = stored.with_name("away"), run.sync_artifacts_and_summaries
        run.delete_artifact, run.sync_artifacts_and_summaries = delete_artifact, update_ends
        path.unlink()
        wait_until(lambda: "delete_artifact" not in vars(run))

    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_UPLOADS", 0.1)
    link = sinks.connect(sink := online(api, "store"))
    with pytest.warns(fl.LoopWarning, match="failed to upload"):
        train(sink, link, fl.on(Events.COMPLETED, remove_in_an_outage))
    assert not copies(server, the_run(api, sink).run_uuid)


def copies(server, run_id):
    return [*server.folder.glob(f"**/{run_id}/outputs/model.pt")]


def test_the_end_waits_while_files_arrive_and_curves_go_first(api, monkeypatch):
    def slow_down(moment):
        def upload_artifact(file, folder, **options):
            time.sleep(1)
            folders.append(folder.partition("/")[0])
            return upload(file, folder, **options)

        run = link.client(moment)
        upload, run.upload_artifact = run.upload_artifact, upload_artifact

    monkeypatch.setattr(pump, "SECONDS_TO_RECOVER", 10)
    monkeypatch.setattr(uploads, "SECONDS_BETWEEN_UPLOADS", 600)
    link, folders = sinks.connect(sink := online(api, "many")), []
    image = probes.image("seen", lambda moment: torch.zeros(2, 2))
    images = fl.log(Events.ITERATION_COMPLETED, sink, image)
    train(sink, link, fl.on(Events.STARTED, slow_down), images, steps=12)
    assert folders == ["events"] * 2 + ["assets"] * 12


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_caller_may_end_their_run_inside_the_loop(api, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    place = online(api, "theirs")
    mine = Run(project=place.project, client=api, **QUIET)
    link = sinks.connect(sink := sinks.Polyaxon(run=mine))
    train(sink)
    ending = fl.on(Events.COMPLETED, lambda moment: link.flush(moment) or mine.end())
    fl.Loop(float).run([1], link, logging(sink, Scalar("late", 1.0)), ending)
    stored = [*served(the_run(api, place), ("loss", "late"))]
    assert (curve(stored), curve(stored, "late")) == (HALVES, [(1, 1.0)])
    assert not uploading_threads()


def test_resuming_on_another_machine_keeps_the_earlier_points(api):
    sink = online(api, "elsewhere")
    link = sinks.connect(sink)
    log = fl.log(Events.ITERATION_COMPLETED, sink, probes.output(lambda out: {"loss": out}))
    loop = fl.Loop(lambda n: n / 2).using(link, log)
    saved = loop.run(range(1, 7), at_step(3, fl.Suspend))
    shutil.rmtree(link.client(saved).get_artifacts_path())
    loop.run(range(1, 7), start=saved)
    assert curve(served(the_run(api, sink))) == HALVES


@pytest.mark.parametrize("step", [3, 6])
def test_records_outlast_a_restart_of_the_server(api, server, step):
    def outage(moment):
        server.stop()
        link.flush(moment)
        time.sleep(uploads.SECONDS_BETWEEN_UPLOADS + 2)
        server.start()

    link = sinks.connect(sink := online(api, f"outage-{step}"))
    down = fl.on(Events.ITERATION_COMPLETED(fl.at(step)), outage, stage=fl.Stage.REPORT)
    with pytest.warns(fl.LoopWarning, match="failed to upload"):
        train(sink, link, logging(sink, Scalar("once", 1.0), step=2), down)
    stored = [*served(the_run(api, sink), ("loss", "once"))]
    assert (curve(stored), curve(stored, "once")) == (HALVES, [(2, 1.0)])


def test_a_job_that_raises_is_not_marked_as_a_success(api, server):
    sink = online(api, "raising")
    job = RunClient(project=sink.project, client=api)
    job.create()
    job.start()
    script = (
        "import contextlib\n"
        "from trackers.common import at_step, sinks, train\n"
        "with contextlib.suppress(ZeroDivisionError):\n"
        f"    train(sinks.Polyaxon(**{QUIET}), at_step(4, lambda: 1 / 0))"
    )
    python(
        script,
        POLYAXON_HOST=server.url,
        POLYAXON_IS_MANAGED="true",
        POLYAXON_HAS_PROCESS_SIDECAR="true",
        POLYAXON_RUN_INSTANCE=f"default.raising.runs.{job.run_uuid}",
    )
    run = the_run(api, sink)
    assert (run.status, curve(served(run))[:3]) == ("running", HALVES[:3])


def test_it_needs_no_arguments_inside_a_job(api, server):
    sink = online(api, "managed")
    job = RunClient(project=sink.project, client=api)
    job.create()
    job.start()
    script = (
        "from trackers.common import sinks, train\n"
        "print(train(sinks.Polyaxon())[0].get_artifacts_path())"
    )
    folder = python(
        script,
        POLYAXON_HOST=server.url,
        POLYAXON_IS_MANAGED="true",
        POLYAXON_RUN_INSTANCE=f"default.managed.runs.{job.run_uuid}",
    ).splitlines()[-1]
    assert job.run_uuid in folder
    assert curve(read(folder)) == HALVES
    run = the_run(api, sink)
    assert (run.status, run.run_data.outputs) == ("running", {"loss": 3.0})


def test_the_callers_run_is_flushed_and_left_running(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    mine = Run(project="tests", is_offline=True, artifacts_path=str(tmp_path), **QUIET)
    sink = sinks.Polyaxon(run=mine)
    train(sink, logging(sink, Scalar("val/top_5", 1.0)))
    assert mine.status == "running"
    assert curve(read(tmp_path)) == HALVES
    assert curve(read(tmp_path), "val__top_5") == [(1, 1.0)]
    mine.end()


def test_the_private_names_that_the_sink_uses_exist(api, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    offline = Run(project="tests", is_offline=True, artifacts_path=str(tmp_path), **QUIET)
    offline.log_metric("loss", 1.0, 1)
    compat.event_flusher(offline)()
    assert (compat.is_offline(offline), curve(read(tmp_path))) == (True, [(1, 1.0)])
    offline.end()

    run = Run(project=online(api, "private").project, client=api, **QUIET)
    assert not compat.is_offline(run)
    assert compat.sidecar(run).is_alive()
    compat.sidecar(run).close()
    compat.replace_sidecar(run, ours := Mock())
    run.end()
    ours.close.assert_called_with()


def test_the_exception_hook_is_left_alone(tmp_path):
    before = sys.excepthook
    train(sinks.Polyaxon("tests", is_offline=True, artifacts_path=str(tmp_path), **QUIET))
    assert sys.excepthook is before


def test_an_unknown_project_fails_before_the_first_step(api):
    with pytest.raises(Exception, match="404"):
        train(sinks.Polyaxon("default/absent", client=api, **QUIET), at_step(1, pytest.fail))
