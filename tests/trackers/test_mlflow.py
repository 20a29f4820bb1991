import json
import math
import os
import random
import re
import sys
import time
from pathlib import Path
from unittest import mock

import mlflow
import pytest
from mlflow.tracking import fluent
from mlflow.tracking.default_experiment import registry
from trackers.common import HALVES, TABLE, at_step, curve, logging, pixels, python, train
from trackers.services import Server, free_port

import fnloop as fl
from fnloop import Events, sinks, testing
from fnloop.probes import Histogram, Image, Parameter, Scalar, Text
from fnloop.sinks import _mlflow_compat as compat

OUTCOMES = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "interrupted"}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = "-m mlflow server --host 127.0.0.1 --port {port} --workers 1"
    store = "--backend-store-uri=sqlite:///runs.db"
    with Server(tmp_path_factory.mktemp("server"), sys.executable, *command.split(), store) as it:
        yield it


def the_run(sink):
    client = mlflow.MlflowClient(sink.tracking_uri)
    [run] = client.search_runs([client.get_experiment_by_name(sink.experiment).experiment_id])
    return client, run


def read(sink):
    client, run = the_run(sink)
    for key in run.data.metrics:
        history = sorted(client.get_metric_history(run.info.run_id, key), key=lambda m: m.step)
        yield from ((metric.step, Scalar(key, metric.value)) for metric in history)
    yield from ((0, Parameter(*item)) for item in run.data.params.items())
    if client.list_artifacts(run.info.run_id):
        folder = Path(client.download_artifacts(run.info.run_id, ""))
        for path in folder.glob("text/*/*.txt"):
            yield int(path.stem), Text(path.parent.name, path.read_text())
        for path in folder.glob("images/*.png"):
            tag, step = re.match(r"(\w+)\Wstep\W(\d+)", path.name).groups()
            yield int(step), Image(tag, pixels(path))


@pytest.mark.parametrize("store", ["database", "server"])
def test_contract(store, request):
    place = request.getfixturevalue(store)
    testing.check_sink(
        lambda name: sinks.MLflow(getattr(place, "url", place), experiment=name),
        read,
        outcome=lambda sink: OUTCOMES[the_run(sink)[1].info.status],
        kinds=(Scalar, Text, Image, Parameter),
    )


def test_records_outlast_a_restart_of_the_server(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    sink = sinks.MLflow(server.url, experiment="restart")
    link = sinks.connect(sink)
    flushed = fl.on(Events.ITERATION_COMPLETED, link.flush, stage=fl.Stage.REPORT)
    with pytest.warns(fl.LoopWarning, match="MLflow failed") as caught:
        train(sink, link, flushed, at_step(3, server.stop), at_step(6, server.start))
    assert len([w for w in caught if w.category is fl.LoopWarning]) == 1
    assert curve(read(sink)) == HALVES
    assert the_run(sink)[1].info.status == "FINISHED"


def test_a_wrong_address_fails_before_the_first_step():
    sink = sinks.MLflow(f"http://me:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(ConnectionError, match="No MLflow server answers") as caught:
        train(sink, at_step(1, pytest.fail))
    assert "hunter2" not in str(caught.value)


def test_name_and_options_reach_the_run(database):
    sink = sinks.MLflow(database, experiment="options", name="first", tags={"team": "a"})
    client, run_id = train(sink)
    run = client.get_run(run_id)
    assert (run.info.run_name, run.data.tags["team"]) == ("first", "a")


def test_the_callers_run_is_left_running(database):
    client = mlflow.MlflowClient(database)
    run_id = client.create_run("0").info.run_id
    train(sinks.MLflow(database, run_id=run_id))
    run = client.get_run(run_id)
    assert (run.info.status, run.data.metrics) == ("RUNNING", {"loss": 3.0})


def test_without_arguments_the_active_run_is_used(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    with mlflow.start_run() as active:
        client, run_id = train(sinks.MLflow())
        assert run_id == active.info.run_id
        assert client.get_run(run_id).info.status == "RUNNING"


def test_fallbacks(database):
    sink = sinks.MLflow(database, experiment="fallbacks")
    histogram = Histogram("h", (1.0, 2.0, 5.0), (1, 1), 3.0, 2.0)
    first = logging(sink, Parameter("lr", 0.1), histogram, Scalar("big", math.inf))
    with pytest.warns(fl.LoopWarning) as caught:
        train(sink, first, logging(sink, Parameter("lr", 0.2), step=2))
    messages = " ".join(str(warning.message) for warning in caught)
    assert "'lr' keeps its first value" in messages
    assert "inf in 'big'" in messages
    data = the_run(sink)[1].data
    assert data.params == {"lr": "0.1"}
    summary = {"min": 1.0, "max": 5.0, "mean": 3.0, "std": 2.0}
    assert data.metrics == {"loss": 3.0} | {f"h/histogram_{k}": v for k, v in summary.items()}


def test_resuming_into_another_store_starts_a_new_run_there(database, server):
    def run(uri, **keywords):
        log = logging(sinks.MLflow(uri, experiment="moved"), Scalar("x", 1.0), step=3)
        return fl.Loop(float).run(range(3), log, **keywords)

    first = run(database)
    with pytest.warns(fl.LoopWarning, match="has no run"):
        run(server.url, start=first, epochs=2)
    assert the_run(sinks.MLflow(server.url, experiment="moved"))[1].info.status == "FINISHED"


def test_a_new_process_continues_the_run_from_a_checkpoint_file(database):
    sink = sinks.MLflow(database, experiment="from a file")
    suspend = fl.on(Events.ITERATION_COMPLETED(fl.at(3)), lambda moment: fl.Suspend())
    _, run_id = train(sink, fl.checkpoint("saved", {}, resume=True), suspend)
    assert curve(read(sink)) == HALVES[:3]
    script = f"""
import fnloop as fl
from trackers.common import train
sink = fl.sinks.MLflow({database!r}, experiment="from a file")
print(train(sink, fl.checkpoint("saved", {{}}, resume=True))[1])
"""
    assert python(script).split()[-1] == run_id
    assert curve(read(sink)) == HALVES
    assert the_run(sink)[1].info.status == "FINISHED"


def test_a_failing_artifact_store_does_not_hold_up_the_metrics(database, tmp_path):
    (blocked := tmp_path / "a file").touch()
    mlflow.MlflowClient(database).create_experiment("no files", artifact_location=str(blocked))
    sink = sinks.MLflow(database, experiment="no files")
    with pytest.warns(fl.LoopWarning, match="files of 'note', as its artifact store fails"):
        train(sink, logging(sink, Text("note", "hello"), Scalar("beside", 1.0)))
    assert "beside" in the_run(sink)[1].data.metrics


def test_nor_does_one_that_the_client_retries_for_minutes(server):
    sink = sinks.MLflow(server.url, experiment="retried files")
    experiment = mlflow.MlflowClient(server.url).create_experiment(sink.experiment)
    (store := server.folder / "mlartifacts").mkdir(exist_ok=True)
    (store / experiment).touch()
    notes = [logging(sink, Text("note", "hello"), step=step) for step in range(1, 6)]
    before = random.getstate()
    with pytest.warns(fl.LoopWarning, match="files of 'note', as its artifact store") as caught:
        train(sink, *notes)
    assert random.getstate() == before, "The retries drew their pauses from the run's generator."
    assert len([w for w in caught if w.category is fl.LoopWarning]) == 1
    run = the_run(sink)[1]
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 3.0})


def test_a_slow_artifact_store_loses_no_file(database):
    def slow_down(moment):
        def log_text(*text):
            time.sleep(9)
            upload(*text)

        client = link.client(moment)
        upload, client.log_text = client.log_text, log_text

    link = sinks.connect(sink := sinks.MLflow(database, experiment="slow files"))
    notes = [logging(sink, Text("note", "hello"), step=step) for step in range(1, 5)]
    train(sink, link, fl.on(Events.STARTED, slow_down), *notes)
    assert sorted(step for step, record in read(sink) if record.tag == "note") == [1, 2, 3, 4]


@pytest.mark.parametrize("store", ["database", "server"])
def test_resuming_a_deleted_run_starts_a_new_one(store, request):
    place = request.getfixturevalue(store)
    sink = sinks.MLflow(getattr(place, "url", place), experiment="deleted run")
    saving = fl.checkpoint("saved", {}, resume=True)
    client, deleted = train(sink, saving, at_step(3, fl.Suspend))
    client.delete_run(deleted)
    with pytest.warns(fl.LoopWarning, match=f"{deleted} is deleted.*mlflow runs restore"):
        train(sink, saving)
    assert curve(read(sink)) == HALVES[3:]
    assert client.get_run(deleted).info.lifecycle_stage == "deleted"


def test_a_deleted_experiment_is_named_with_the_remedy(database):
    client = mlflow.MlflowClient(database)
    client.delete_experiment(client.create_experiment("gone"))
    with pytest.raises(ValueError, match=r"'gone' is deleted.*mlflow experiments restore"):
        train(sinks.MLflow(database, experiment="gone"), at_step(1, pytest.fail))


def test_the_run_in_the_environment_is_used_unless_a_new_one_is_described(database, monkeypatch):
    client = mlflow.MlflowClient(database)
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id := client.create_run("0").info.run_id)
    assert train(sinks.MLflow(database))[1] == run_id
    run = client.get_run(run_id)
    assert (run.info.status, run.data.metrics) == ("RUNNING", {"loss": 3.0})
    assert train(sinks.MLflow(database, name="another"))[1] != run_id


def test_a_run_in_the_environment_that_the_store_lacks(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.warns(fl.LoopWarning, match="has no run 0{32}"):
        client, run_id = train(sinks.MLflow(database))
    assert client.get_run(run_id).info.status == "FINISHED"


@pytest.fixture
def experiment_of(database, monkeypatch):
    """Trains with MLflow's global settings, which are restored afterwards."""

    def name(sink):
        client, run_id = train(sink)
        return client.get_experiment(client.get_run(run_id).info.experiment_id).name

    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setattr(fluent, "_active_experiment_id", None)
    with mock.patch.dict(os.environ):
        yield name


def test_the_private_names_that_the_sink_uses_exist(experiment_of):
    chosen = mlflow.set_experiment("private names")
    assert compat.chosen_experiment() == chosen.experiment_id
    assert compat.default_experiment() == registry.get_experiment_id()


def test_the_private_names_for_an_older_clients_files_exist(server, monkeypatch):
    monkeypatch.setattr(mlflow, "__version__", "2.22.0")
    sink = sinks.MLflow(server.url, experiment="older")
    train(sink, logging(sink, Text("note", "hello")))
    assert (1, Text("note", "hello")) in read(sink)


def test_the_experiment_is_chosen_in_mlflows_order(experiment_of):
    assert experiment_of(sinks.MLflow()) == "Default"
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "from the environment"
    assert experiment_of(sinks.MLflow()) == "from the environment"
    mlflow.set_experiment("set in code")
    assert experiment_of(sinks.MLflow()) == "set in code"
    assert experiment_of(sinks.MLflow(experiment="given")) == "given"


def test_the_platforms_default_experiment_is_used(experiment_of, server, monkeypatch):
    """A Databricks notebook gives its experiment through such a provider."""
    notebook = mlflow.MlflowClient().create_experiment("notebook")
    provider = mock.Mock(in_context=lambda: True, get_experiment_id=lambda: notebook)
    monkeypatch.setattr(registry, "_default_experiment_provider_registry", [provider])
    assert experiment_of(sinks.MLflow()) == "notebook"
    assert experiment_of(sinks.MLflow(server.url)) == "Default"
    provider.get_experiment_id = lambda: None
    with pytest.raises(ValueError, match=r"no default experiment\. Name one"):
        train(sinks.MLflow())


def test_a_table(database):
    sink = sinks.MLflow(database, experiment="table")
    client, run_id = train(sink, logging(sink, TABLE))
    stored = json.loads(
        Path(client.download_artifacts(run_id, "tables/samples/1.json")).read_text()
    )
    assert (stored["columns"], stored["data"]) == ([*TABLE.columns], [*map(list, TABLE.rows)])
