"""Checkpoints as ClearML artifacts, with the real client offline."""

import json
import os
import shutil
import uuid
from pathlib import Path

import pytest
from clearml import Task
from models import assert_identical
from trackers.common import at_step, python
from trackers.stored import BEST, job, latest, suspend_at, weights_in

import fnloop as fl
from fnloop import sinks


def in_a_new_process(script):
    """One that does not inherit this one's task or mode."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.endswith(("_OFFLINE_MODE", "_PROC_MASTER_ID")):
                patch.delenv(name)
        return python(script)


@pytest.fixture
def name():
    return f"a run (1+1) {uuid.uuid4().hex}"


@pytest.fixture
def tracker(name, clearml_options):
    return sinks.ClearML("tests", name, mode="offline", **clearml_options)


@pytest.fixture
def start_task(name, clearml_options):
    Task.set_offline(True)
    yield lambda: Task.init("tests", name, auto_connect_streams=False, **clearml_options)
    if running := Task.current_task():
        running.close()


@pytest.fixture(scope="module")
def unbroken():
    return job(None)[0]


def folders(name):
    paths = Path.home().glob("clearml/offline/*/task.json")
    return [path.parent for path in paths if json.loads(path.read_text())["name"] == name]


def recorded(name):
    """Each artifact's key and metadata, as ClearML wrote them down."""
    tasks = [json.loads((folder / "task.json").read_text()) for folder in folders(name)]
    artifacts = [each for task in tasks for each in task["execution"]["artifacts"]]
    return [(each["key"], dict(each.get("display_data", []))) for each in artifacts]


def files(*places):
    return sorted(path.name for place in places for path in place.rglob("*.pt"))


def put(store, name, content):
    store.save(name, lambda file: file.write(content), {})


def test_keeping_n_leaves_n_files_with_their_metadata(tracker, name, unbroken):
    store = fl.ClearMLStore(tracker)
    job(store, sinks.connect(tracker))
    slots = dict(recorded(name))
    assert files(*folders(name)) == sorted(f"{key}.pt" for key in slots)
    assert set(slots) < {f"fnloop-{k}-{n}" for k in ("latest", "best-min-score") for n in range(3)}
    notes = {each["name"]: each for each in slots.values()}
    assert sorted(notes) == store.names() == [*BEST, *latest(15, 20)]
    assert len(slots) == 4
    expected = {"iteration": "10", "epoch": "2", "metric": "score", "score": "0.2"}
    assert notes[BEST[1]].items() >= expected.items()
    for path in (fl.best_checkpoint(store), fl.latest_checkpoint(fl.ClearMLStore(tracker))):
        assert_identical(weights_in(path), unbroken[0])


def test_a_new_process_resumes_what_a_killed_one_left(tracker, name, clearml_options, unbroken):
    script = f"""
import os
import fnloop as fl
from trackers.stored import job

tracker = fl.sinks.ClearML("tests", {name!r}, mode="offline", **{clearml_options!r})

class Dying(fl.ClearMLStore):
    def remove(self, name):
        os._exit(0)

job(Dying(tracker), fl.sinks.connect(tracker))
raise AssertionError("Nothing was removed.")
"""
    in_a_new_process(script)
    store = fl.ClearMLStore(tracker)
    assert store.names()[2:] == latest(5, 10, 15)
    state, steps = job(store, sinks.connect(tracker))
    assert steps == [*range(16, 21)]
    assert_identical(state, unbroken)
    assert store.names() == [*BEST, *latest(15, 20)]
    assert len(files(*folders(name))) == len(recorded(name)) == 4


def test_an_earlier_runs_files_are_not_overwritten(tracker):
    job(fl.ClearMLStore(tracker), sinks.connect(tracker), suspend_at(2))
    with pytest.raises(FileExistsError, match="of another run"):
        job(fl.ClearMLStore(tracker), sinks.connect(tracker), resume=False)


def test_output_uri(start_task, name, tmp_path, unbroken):
    task = start_task()
    store = fl.ClearMLStore(output_uri="my models")
    job(store, suspend_at(7))
    assert_identical(job(store)[0], unbroken)
    assert (len(files(tmp_path / "my models")), files(*folders(name))) == (4, [])
    assert task.output_uri is None
    task.close()
    assert_identical(weights_in(fl.best_checkpoint(store)), unbroken[0])


def test_an_unusable_output_uri_is_refused_before_the_first_step(tracker, tmp_path):
    (tmp_path / "file").touch()
    store = fl.ClearMLStore(tracker, output_uri=tmp_path / "file" / "models")
    with pytest.raises(OSError, match=r"cannot write to.*Correct output_uri"):
        job(store, at_step(1, pytest.fail))


def test_a_new_task_of_the_same_name_does_not_begin_anew_in_silence(start_task, unbroken):
    first = start_task()
    job(fl.ClearMLStore(first), suspend_at(7))
    first.close()
    with pytest.warns(fl.LoopWarning, match=f"begins anew, though {first.id}"):
        assert job(fl.ClearMLStore(start_task()), suspend_at(1))[1] == [1]
    state, steps = job(fl.ClearMLStore(first.id))
    assert steps[0] == 8
    assert_identical(state, unbroken)


def test_another_experiment_of_the_same_name_keeps_its_files(start_task, tracker):
    job(fl.ClearMLStore(other := start_task()), suspend_at(7))
    other.close()
    before = fl.ClearMLStore(other.id).names()
    assert job(fl.ClearMLStore(tracker), sinks.connect(tracker))[1][0] == 8
    assert fl.ClearMLStore(other.id).names() == before


def test_saving_again_removing_and_fetching(start_task, name):
    task = start_task()
    task.upload_artifact("mine", {"a": 1}, metadata={"name": "x", "serial": 1}, wait_on_upload=True)
    store, [one, two] = fl.ClearMLStore(sinks.ClearML(task=task)), latest(1, 2)
    put(store, one, b"old")
    copy = store.fetch(one)
    with pytest.raises(ZeroDivisionError):
        store.save(one, lambda file: file.write(b"half") / 0, {})
    assert store.fetch(one).read_bytes() == b"old"
    put(store, one, b"new")
    put(store, two, b"other")
    assert (copy.read_bytes(), store.fetch(one).read_bytes()) == (b"old", b"new")
    store.remove(one)
    store.remove(one)
    task.upload_artifact("more", {"b": 2}, wait_on_upload=True)
    assert store.names() == [two]
    assert sorted(key for key, _ in recorded(name)) == ["fnloop-latest-0", "mine", "more"]
    with pytest.raises(FileNotFoundError, match=f"no {one}.*{two}"):
        store.fetch(one)


def test_a_failed_upload_leaves_the_earlier_file(start_task, name):
    store, [one] = fl.ClearMLStore(start_task()), latest(1)
    put(store, one, b"old")
    [slot] = folders(name)[0].rglob("fnloop-latest-0")
    slot.with_name("fnloop-latest-1").touch()  # Where the next slot's folder would go.
    with pytest.raises((OSError, ValueError), match=r"fnloop-latest-1|Upload failed"):
        put(store, one, b"new")
    assert store.fetch(one).read_bytes() == b"old"


def test_files_out_of_reach_are_no_fresh_start(tracker, tmp_path):
    store = fl.ClearMLStore(tracker, output_uri=tmp_path / "models")
    job(store, sinks.connect(tracker), suspend_at(2))
    shutil.rmtree(tmp_path / "models")
    with pytest.raises(OSError, match=f"{latest(2)[0]}.*cannot be fetched"):
        job(store, sinks.connect(tracker))


def test_a_damaged_task_is_no_silent_fresh_start(tracker, name):
    job(store := fl.ClearMLStore(tracker), sinks.connect(tracker), suspend_at(2))
    [folder] = folders(name)
    (folder / "task.json").write_text("{")
    try:
        with pytest.warns(fl.LoopWarning, match="task.json is damaged"):
            assert store.names() == []
    finally:
        shutil.rmtree(folder)


def test_a_second_live_run_is_refused(tracker):
    second = at_step(1, lambda: job(fl.ClearMLStore(tracker)))
    with pytest.raises(RuntimeError, match=r"Another live run.*the ClearML task"):
        job(fl.ClearMLStore(tracker), sinks.connect(tracker), second)


def test_a_running_task_of_another_name_is_refused(start_task):
    start_task()
    with pytest.raises(ValueError, match="Another task is running"):
        job(fl.ClearMLStore(sinks.ClearML("tests", "other")), at_step(1, pytest.fail))


def test_a_sink_that_is_not_in_the_plan(tracker):
    with pytest.raises(RuntimeError, match="Add the store's sink to the plan"):
        job(fl.ClearMLStore(tracker), at_step(1, pytest.fail))


@pytest.mark.parametrize(
    ("task", "error", "message"),
    [
        (None, ValueError, "could not find its checkpoints"),
        (sinks.ClearML("tests", mode="offline"), ValueError, "could not find its checkpoints"),
        (sinks.ClearML("tests", "a", mode="disabled"), ValueError, "name a folder"),
        (sinks.TensorBoard("a"), TypeError, "must be a sinks.ClearML"),
        ("offline-0", FileNotFoundError, "no offline ClearML task"),
    ],
)
def test_without_a_way_to_find_earlier_files(task, error, message):
    Task.set_offline(True)
    with pytest.raises(error, match=message):
        job(fl.ClearMLStore(task), at_step(1, pytest.fail))


def test_a_server_that_does_not_answer_is_no_fresh_start():
    script = """
import pytest, fnloop as fl
with pytest.raises(ConnectionError) as caught:
    fl.ClearMLStore(fl.sinks.ClearML("tests", "a")).names()
print(caught.value)
"""
    assert "No ClearML server answers at http://127.0.0.1" in in_a_new_process(script)
