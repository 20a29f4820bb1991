"""An fsspec URL whose uploads are not atomic, and a store of a user's own."""

import json
import sys
import uuid
from contextlib import nullcontext

import fsspec
import pytest
import torch
from models import assert_identical, batches, forward_of, linear, scripted

import fnloop as fl
from fnloop import Events, at
from fnloop._checkpoint.stores import leases, remote

MEMORY = fsspec.filesystem("memory")
KEPT = ["best-max-score=3-iteration-00000004.pt", "iteration-00000004.pt", "iteration-00000006.pt"]
ELSEWHERE = json.dumps({"host": "another machine", "pid": 1, "run": "theirs"}).encode()


@pytest.fixture(params=["a", "lr[0.1]"])
def url(request):
    top = f"memory://{uuid.uuid4().hex}"
    yield f"{top}/{request.param}"
    MEMORY.rm(top, recursive=True)


def names(url):
    return sorted({path.rpartition("/")[2] for path in MEMORY.ls(url, detail=False)} - {"run.json"})


def at_step(step, fn):
    return fl.on(Events.ITERATION_COMPLETED(at(step)), lambda moment: fn())


def train(to, *plans):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    fl.Loop(fl.train_step(forward_of(model), model, optimizer)).run(
        batches(4, 4),
        scripted("score", 1, 3, 2),
        fl.checkpoint(to, {"model": model, "optimizer": optimizer}, resume=True),
        fl.keep_best(to, {"model": model}, "score", mode="max"),
        *plans,
        epochs=3,
    )
    return model.state_dict()


def test_a_url_resumes_and_clears_what_a_crash_left(url, tmp_path):
    train(url, at_step(3, fl.Suspend))
    MEMORY.pipe_file(f"{url}/.iteration-00000009.pt.partial", b"half")
    assert_identical(train(url, at_step(3, pytest.fail)), train(tmp_path))
    assert names(url) == KEPT


def test_a_second_run_in_this_process_is_refused(url):
    with pytest.raises(RuntimeError, match="Another live run"):
        train(url, at_step(1, lambda: train(url)))
    assert names(url) == []


@pytest.mark.parametrize("lease", [ELSEWHERE, b"{", b"[]"])
def test_a_lease_that_nobody_renews_is_taken(url, lease, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.01)
    MEMORY.pipe_file(f"{url}/.iteration-lock", lease)
    train(url)
    assert names(url) == KEPT


def test_a_run_whose_lease_was_taken_touches_nothing(url):
    lease = f"{url}/.iteration-lock"
    with pytest.raises(RuntimeError, match="Another run has taken over"):
        train(url, at_step(1, lambda: MEMORY.pipe_file(lease, ELSEWHERE)))
    assert (names(url), MEMORY.cat_file(lease)) == ([".iteration-lock"], ELSEWHERE)


def test_messages_leave_out_a_password():
    assert str(remote.store_at("memory://me:secret@host/a/?token=secret")) == "memory://host/a"


@pytest.mark.parametrize("scheme", ["az", "abfs", "abfss"])
def test_azure_gets_a_file_under_its_own_name(scheme, monkeypatch):
    root, uploads = f"/{uuid.uuid4().hex}", []
    monkeypatch.setattr("fsspec.core.url_to_fs", lambda url: (MEMORY, root))
    monkeypatch.setattr(MEMORY, "put_file", lambda local, target: uploads.append(target))
    store = remote.store_at(f"{scheme}://runs@account.dfs.core.windows.net/a")
    store.save("a.pt", lambda file: file.write(b"a"), {})
    assert uploads == [f"{root}/a.pt"]


class Shoebox:
    def __init__(self, folder):
        self.folder, self.held, self.calls = folder, {}, []

    def reserve(self, prefix):
        return nullcontext()

    def names(self):
        return iter(self.held)

    def save(self, name, write, metadata):
        with (self.folder / "upload").open("wb") as file:
            write(file)
        self.held[name] = (self.folder / "upload").read_bytes(), dict(metadata)
        self.calls.append(("save", name))

    def fetch(self, name):
        (self.folder / name).write_bytes(self.held[name][0])
        return self.folder / name

    def remove(self, name):
        del self.held[name]
        self.calls.append(("remove", name))


def test_a_store_of_ones_own(tmp_path):
    store = Shoebox(tmp_path)
    train(store, at_step(3, fl.Suspend))
    assert_identical(train(store, at_step(3, pytest.fail)), train(tmp_path / "unbroken"))
    assert sorted(store.held) == KEPT
    assert store.held[KEPT[0]][1] == {"iteration": 4, "epoch": 2, "metric": "score", "score": 3}
    assert store.calls.index(("save", KEPT[1])) < store.calls.index(
        ("remove", "iteration-00000002.pt")
    )
    assert fl.best_checkpoint(store).name == KEPT[0]


def test_the_clearml_store_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "clearml", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "fnloop\[clearml\]"'):
        fl.ClearMLStore("an id")
