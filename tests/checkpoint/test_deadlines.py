"""Stores and sinks whose services have stopped answering, or are only slow."""

import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import fnloop as fl
from fnloop import Events, sinks
from fnloop._checkpoint.stores.folder import Folder
from fnloop._process import deadlines

LIMIT = 0.5
REMEDY = "Check that its server is running and can be reached. To wait longer, set FNLOOP_TIMEOUT"


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setenv("FNLOOP_TIMEOUT", str(LIMIT))
    yield
    deadlines.given_up.clear()


@pytest.fixture
def hang():
    """Retries through any `Exception` until the test is over, as ClearML's client does."""
    over = threading.Event()

    def hang(*args, **keywords):
        while not over.is_set():
            with suppress(Exception):
                over.wait()

    yield hang
    over.set()


class Service:
    """A user's store, which calls a hook as each of its operations begins."""

    def __init__(self, path, **hooks):
        self.folder, self.hooks, self.threads = Folder(path), hooks, {}

    def __str__(self):
        return "the service"

    def begin(self, operation):
        self.threads.setdefault(operation, set()).add(threading.current_thread())
        self.hooks.get(operation, lambda: None)()
        return self.folder

    @contextmanager
    def reserve(self, prefix):
        with self.begin("reserve").reserve(prefix):
            yield
            self.begin("release")

    def names(self):
        return self.begin("names").names()

    def save(self, name, write, metadata):
        self.folder.save(name, write, metadata)
        self.begin("save")

    def fetch(self, name):
        return self.begin("fetch").fetch(name)

    def remove(self, name):
        self.begin("remove").remove(name)


def train(to, epochs=2, step=float, **state):
    return fl.Loop(step).run([1], fl.checkpoint(to, state, resume=True, keep=1), epochs=epochs)


@pytest.mark.parametrize("operation", ["reserve", "names", "fetch", "save", "remove"])
def test_a_store_that_hangs_ends_the_run(tmp_path, hang, operation, monkeypatch):
    monkeypatch.setattr("fnloop._checkpoint.stores.timeouts.TIMEOUTS_TO_FETCH", 2)
    train(tmp_path, epochs=1)
    handler = signal.getsignal(signal.SIGURG)
    with pytest.raises(TimeoutError, match=f"the service gave no answer.*{REMEDY}"):
        train(Service(tmp_path, **{operation: hang}))
    assert signal.getsignal(signal.SIGURG) == handler
    assert train(tmp_path, epochs=3).iteration == 3


def test_a_store_that_hangs_outside_the_main_thread(tmp_path, hang):
    with ThreadPoolExecutor() as pool, pytest.raises(TimeoutError, match="listing its files"):
        pool.submit(fl.latest_checkpoint, Service(tmp_path, names=hang)).result()


def test_a_store_that_hangs_once_all_is_saved_is_a_warning(tmp_path, hang, monkeypatch):
    def shorten():  # The removal is the last call before the release.
        monkeypatch.setenv("FNLOOP_TIMEOUT", "0.1")

    monkeypatch.delenv("FNLOOP_TIMEOUT")
    with pytest.warns(fl.LoopWarning, match="while being released"):
        assert train(Service(tmp_path, remove=shorten, release=hang)).iteration == 2


def test_a_signal_shortens_the_wait(tmp_path, hang, monkeypatch):
    monkeypatch.setenv("FNLOOP_TIMEOUT", "inf")
    monkeypatch.setattr(deadlines, "SECONDS_AFTER_A_SIGNAL", 0.1)
    with pytest.raises(TimeoutError, match="while saving"):
        train(Service(tmp_path, save=hang), step=lambda _: signal.raise_signal(signal.SIGTERM))


def test_a_store_keeps_to_two_threads_and_the_second_ends(tmp_path, monkeypatch):
    monkeypatch.delenv("FNLOOP_TIMEOUT")
    train(tmp_path, epochs=1)
    train(store := Service(tmp_path), epochs=4)
    [writer] = store.threads.pop("save") | store.threads.pop("remove")
    assert set.union(*store.threads.values()) == {threading.current_thread()}
    writer.join(60)
    assert not writer.is_alive()


def test_a_large_file_gets_more_time(tmp_path):
    slow = Service(tmp_path, save=lambda: time.sleep(2 * LIMIT))
    train(slow, epochs=1, model=torch.nn.Linear(1000, 1000))
    assert slow.names() == ["iteration-00000001.pt"]


def test_an_upload_takes_any_time_while_the_service_answers(hang, monkeypatch):
    url, put_file = f"memory://{uuid.uuid4().hex}", MemoryFileSystem.put_file

    def slow(*args):
        time.sleep(3 * LIMIT)
        put_file(*args)

    def last(*args):
        monkeypatch.setattr(MemoryFileSystem, "ls", hang)
        hang()

    monkeypatch.setattr(MemoryFileSystem, "put_file", slow)
    train(url, epochs=1)
    assert fl.latest_checkpoint(url).name == "iteration-00000001.pt"
    monkeypatch.setattr(MemoryFileSystem, "put_file", last)
    with pytest.raises(TimeoutError, match=f"{url} gave no answer"):
        train(url)
    fsspec.filesystem("memory").rm_file(f"{url}/iteration-00000001.pt")


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_timeout_that_is_not_a_time(tmp_path, monkeypatch, text):
    monkeypatch.setenv("FNLOOP_TIMEOUT", text)
    with pytest.raises(ValueError, match="Set it to a positive number of seconds"):
        train(Service(tmp_path))


class Tracker:
    direct = True

    def __init__(self, opening=lambda: None, closing=lambda: None):
        self.opening, self.closing = opening, closing

    def open(self, context):
        self.opening()
        return self

    def write(self, entries):
        raise AssertionError("Nothing is logged.")

    def close(self, outcome):
        self.closing()


def test_a_sink_that_hangs_as_it_opens(hang):
    never = fl.on(Events.ITERATION_STARTED, lambda moment: pytest.fail("A step began."))
    with pytest.raises(TimeoutError, match=f"Tracker gave no answer.*while opening. {REMEDY}"):
        fl.Loop(float).run([1], sinks.connect(Tracker(opening=hang)), never)


def test_a_sink_that_hangs_as_it_closes_in_the_training_thread(hang):
    with pytest.warns(fl.LoopWarning, match="could not end its run: TimeoutError"):
        fl.Loop(float).run([1], sinks.connect(Tracker(closing=hang)))


def test_only_the_clients_exit_handlers_are_cut_short(tmp_path):
    (tmp_path / "client.py").write_text("import time\ndef send():\n    time.sleep(600)\n")
    script = """
import atexit, sys, time
import client
import fnloop as fl
from fnloop._process import deadlines
from fnloop._logging import writer_thread

class Sink:
    def open(self, context): return self
    def write(self, entries): client.send()
    def close(self, outcome): client.send()

atexit.register(lambda: (time.sleep(1.2), print("mine ended")))
atexit.register(client.send)
writer_thread.SECONDS_TO_RECOVER, deadlines.SECONDS_TO_CLEAN_UP = 0.5, 0.1
fl.Loop(float).run([1], fl.log(fl.Events.COMPLETED, Sink(), fl.probes.clock("epoch")))
sys.exit(7)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (7, "mine ended\n")
