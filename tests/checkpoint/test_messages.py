"""Errors and warnings of checkpoints that no other test meets. Each names a remedy."""

import subprocess
import sys
import uuid
from collections import namedtuple
from functools import partial

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from kit import refused, run
from models import linear
from torch import nn

import fnloop as fl


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def saving(folder, **state):
    return fl.checkpoint(folder, state or {"model": linear()}, resume=True)


def test_a_start_behind_the_checkpoints(tmp_path):
    first = run(2, saving(tmp_path))
    run(2, saving(tmp_path), epochs=2)
    with refused(FileExistsError, "To go back to start=, name another folder"):
        run(2, saving(tmp_path), epochs=3, start=first)


def test_a_start_whose_objects_nothing_takes(tmp_path):
    run(2, saving(tmp_path))
    with refused(ValueError, "Add fl.checkpoint(to, resume=True)"):
        run(2, epochs=2, start=fl.latest_checkpoint(tmp_path))


def test_a_start_that_holds_no_run(tmp_path):
    torch.save(linear().state_dict(), tmp_path / "a.pt")
    with refused(ValueError, "Load those with fl.load_checkpoint"):
        run(2, start=tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (b"\x80\x02\xff", "not a file of torch.save. Replace it with a sound copy"),
        (1, "Pass a file of state dicts"),
        ({"optimizer": linear().state_dict()}, "the key that it was saved under"),
        ({"optimizer": sgd(nn.PReLU()).state_dict()}, "Build the optimizer as before"),
    ],
)
def test_a_file_that_does_not_fit(tmp_path, content, remedy):
    path = tmp_path / "a.pt"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    with refused(ValueError, remedy):
        fl.load_checkpoint(path, {"optimizer": sgd(linear())})


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_saved_class_that_has_changed_or_gone(tmp_path, monkeypatch):
    point = namedtuple("SavedPoint", "x", module="models")
    run(1, saving(tmp_path, holder=Holder(point(1))))
    load = partial(fl.load_checkpoint, fl.latest_checkpoint(tmp_path), Holder())
    point.__qualname__ = "Renamed"
    with refused(ValueError, "Import or define it before the run"):
        load()
    monkeypatch.setattr("models.SavedPoint", namedtuple("Wider", "x y"), raising=False)
    with refused(ValueError, "Give it those fields again"):
        load()


def test_a_folder_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with refused(OSError, "Name a folder that can"):
        run(1, saving(tmp_path / "file"))


@pytest.mark.skipif(sys.platform == "win32", reason="It locks with fcntl.")
def test_a_folder_that_another_process_holds(tmp_path):
    program = (
        "import fcntl, sys; file = open(sys.argv[1], 'w'); "
        "fcntl.flock(file, fcntl.LOCK_EX); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, tmp_path / ".iteration-lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with refused(RuntimeError, "Wait for it to end"):
            run(1, saving(tmp_path))


def test_a_url_that_cannot_be_written_to(monkeypatch):
    def fail(*arguments, **keywords):
        raise PermissionError

    monkeypatch.setattr(MemoryFileSystem, "makedirs", fail)
    with refused(PermissionError, "Check the address and the credentials"):
        run(1, saving(f"memory://{uuid.uuid4().hex}"))


def test_a_url_that_is_no_file():
    with refused(FileNotFoundError, "Choose one with fl.latest_checkpoint(folder)"):
        fl.load_checkpoint(f"memory://{uuid.uuid4().hex}/a.pt", linear())
