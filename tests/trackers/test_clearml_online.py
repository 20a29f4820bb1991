"""The real ClearML client, against a stand-in for its server."""

import io
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from urllib.parse import unquote

import pytest
from trackers import clearml_script as script
from trackers.clearml_server import ClearMLServer
from trackers.common import ROOT, pixels
from trackers.stored import latest

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["fnloop._presets", "fnloop.sinks._clearml_store"])


@pytest.fixture
def server():
    with ClearMLServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def environment(server):
    inherited = ("_OFFLINE_MODE", "_PROC_MASTER_ID")
    return {
        **{name: value for name, value in os.environ.items() if not name.endswith(inherited)},
        **{f"CLEARML_{part}_HOST": server.url for part in ("API", "WEB", "FILES")},
        **{f"CLEARML_API_{part}_KEY": "made-up" for part in ("ACCESS", "SECRET")},
        "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}",
    }


@pytest.fixture
def default_settings(tmp_path):
    (tmp_path / "clearml.conf").write_text("sdk {}\n")
    return {"CLEARML_CONFIG_FILE": str(tmp_path / "clearml.conf")}


@pytest.fixture
def start(environment):
    def start(fn=script.train, variables=(), **keywords):
        results = PROCESSES.SimpleQueue()
        given = environment | dict(variables), results, fn, keywords
        process = PROCESSES.Process(target=script.start, args=given)
        process.start()
        process.join(120)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.exitcode if results.empty() else results.get()

    return start


def checkpoints(server, task):
    """The names of those whose files exist."""
    artifacts = task["execution"]["artifacts"]
    held = [each for each in artifacts if unquote(each["uri"][len(server.url) :]) in server.files]
    return sorted(dict(each["display_data"])["name"] for each in held)


def test_a_clone_and_its_template_keep_to_their_own_files(server, start):
    start(steps=2)
    [template] = server.tasks.values()
    template["status"] = "in_progress"  # As after a kill, when the server would allow deletions.
    clone = server.clone(template)
    agent = {"CLEARML_TASK_ID": clone["id"]}
    assert start(steps=4, variables=agent) == [1, 2, 3, 4]
    assert start(steps=5, variables=agent) == [5]
    assert checkpoints(server, template) == latest(1, 2)
    assert start(steps=3) == [3]
    assert checkpoints(server, template) == latest(2, 3)
    assert checkpoints(server, clone) == latest(4, 5)

    refusal = start(steps=4, task_id=template["id"], variables=agent)
    assert "is not the one that this agent runs" in str(refusal)
    del server.tasks[template["id"]]
    assert start(script.names) == latest(4, 5)


def test_restarting_after_a_task_has_completed(server, start):
    start(steps=2, own_task=True)
    assert start(steps=4, own_task=True) == [3, 4]
    first, second = server.tasks.values()
    assert (checkpoints(server, first), checkpoints(server, second)) == (latest(1, 2), latest(3, 4))

    assert start(steps=5, task_id=second["id"]) == [5]
    assert (second["status"], checkpoints(server, second)) == ("completed", latest(4, 5))
    second["status"] = "published"
    assert "is published, so its files cannot change" in str(start(steps=6, task_id=second["id"]))


def test_a_kill_loses_no_step_and_resuming_overwrites_no_image(server, start, default_settings):
    assert start(script.killed_at_step_5, default_settings) == -signal.SIGKILL
    server.batches_to_fail = 1
    assert start(steps=7)[0] > 1
    scalars = [event for event in server.events if event["type"] == "training_stats_scalar"]
    assert {event["iter"] for event in scalars} == {*range(1, 8)}
    images = {
        event["iter"]: pixels(io.BytesIO(server.files[unquote(event["url"][len(server.url) :])]))
        for event in server.events
        if event["type"] == "training_debug_image"
    }
    assert {step: round(image.mean() / 20) for step, image in images.items()} == {
        step: step for step in range(1, 8)
    }


def test_sigterm_ends_a_run_whose_server_is_gone(server, environment, default_settings, tmp_path):
    with (
        open(tmp_path / "errors", "w") as errors,
        subprocess.Popen(
            [sys.executable, "-m", script.__name__],
            env=environment | default_settings,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,
        ) as process,
    ):
        try:
            assert b"Step 3\n" in process.stdout
            server.gone = True
            process.stdin.close()
            assert process.wait(120) == 1
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    said = (tmp_path / "errors").read_text()
    assert "TimeoutError: the ClearML task 'run' of 'tests' gave no answer" in said
