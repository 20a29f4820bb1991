"""Windows' behaviour, simulated."""

import enum
import os
import signal
from pathlib import Path

import pytest

import fnloop as fl
from fnloop import Events
from fnloop._checkpoint.stores import folder as stores
from fnloop.sinks._trackers import hooks_kept

FIRST = "iteration-00000001.pt"


def train(folder, steps):
    saving = fl.checkpoint(folder, {}, resume=True, when=Events.ITERATION_COMPLETED, keep=1)
    return fl.Loop(float).run(range(steps), saving)


def refuse(monkeypatch, method, times):
    """Fail as Windows does while a reader has the first checkpoint open."""
    real, refusals = getattr(Path, method), iter(range(times))

    def refusing(*paths, **keywords):
        if paths[-1].name == FIRST and paths[-1].exists() and next(refusals, None) is not None:
            raise PermissionError(13, "The file is being used by another process")
        return real(*paths, **keywords)

    monkeypatch.setattr(Path, method, refusing)


def test_a_checkpoint_that_is_open_is_deleted_later(tmp_path, monkeypatch):
    refuse(monkeypatch, "unlink", times=2)
    with pytest.warns(fl.LoopWarning, match=f"{FIRST} cannot be deleted.*Close any") as caught:
        train(tmp_path, 5)
    assert (len(caught), {*os.listdir(tmp_path)}) == (1, {"iteration-00000005.pt", "run.json"})


def test_saving_over_a_checkpoint_that_is_open_waits_a_little(tmp_path, monkeypatch):
    folder = stores.Folder(tmp_path)
    (tmp_path / FIRST).write_bytes(b"old")
    refuse(monkeypatch, "replace", times=1)
    folder.save(FIRST, lambda file: file.write(b"new"), {})
    refuse(monkeypatch, "replace", times=1)
    monkeypatch.setattr(stores, "SECONDS_FOR_A_READER", -1)
    with pytest.raises(PermissionError, match="close any program that has"):
        folder.save(FIRST, lambda file: file.write(b"newer"), {})
    assert (os.listdir(tmp_path), (tmp_path / FIRST).read_bytes()) == ([FIRST], b"new")


def test_handlers_are_restored_where_console_events_count_as_signals(monkeypatch):
    numbers = {"CTRL_C_EVENT": 0, "CTRL_BREAK_EVENT": 1, "SIGINT": 2, "SIGTERM": 15}
    monkeypatch.setattr(signal, "Signals", enum.IntEnum("Signals", numbers))
    before = signal.getsignal(signal.SIGTERM)
    with hooks_kept():
        signal.signal(signal.SIGTERM, lambda number, frame: None)
    assert signal.getsignal(signal.SIGTERM) == before
