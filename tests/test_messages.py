"""The errors and warnings that no other quick test meets. Each must name its remedy."""

import errno
import random
import subprocess
import sys
import threading
import uuid
from collections import namedtuple
from functools import partial
from itertools import count
from re import escape

import pytest
import torch
from core.kit import EPOCH, STEP, reply, run
from fsspec.implementations.memory import MemoryFileSystem
from models import batches, forward_of, linear
from torch import nn
from torch.optim.swa_utils import AveragedModel

import fnloop as fl
from fnloop import at, demo, probes, sinks
from fnloop._checkpoint.stores import folder as stores
from fnloop._logging import writer_thread


def refused(kind, remedy):
    return pytest.raises(kind, match=escape(remedy))


def warned(remedy):
    return pytest.warns(fl.LoopWarning, match=escape(remedy))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def saving(folder, **state):
    return fl.checkpoint(folder, state or {"model": linear()}, resume=True)


def averaging_with_two_rules():
    model = linear()
    fl.ema(model, AveragedModel(model), decay=0.9)


def sweeping_lazy_layers():
    model = nn.LazyLinear(3)
    optimizer = sgd(model)
    step = fl.train_step(forward_of(model), model, optimizer)
    fl.Loop(step).run(batches(4), fl.lr_finder(model, optimizer), until_stopped=True)


def logging_uncounted_samples():
    log = fl.log(STEP, sinks.Memory(), probes.output(float), axis="samples")
    inner = fl.Loop(float, size=lambda batch: 1).using(log)
    run(1, fl.evaluate("val", inner, [1.0], model=linear()))


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (lambda: fl.grouped(fl.grouped([1], 2), 2), TypeError, "Group it once"),
        (lambda: len(fl.grouped(iter([1]), 2)), TypeError, "Group sized data"),
        (lambda: len(fl.epochwise(range)), TypeError, "return data that has a len()"),
        (averaging_with_two_rules, TypeError, "Drop decay="),
        (sweeping_lazy_layers, ValueError, "Call it on one batch"),
        (lambda: fl.progress(file="log.txt"), TypeError, "file=sys.stdout"),
        (lambda: fl.log(STEP, sinks.Memory()), TypeError, "For example: fl.log("),
        (
            lambda: fl.log(STEP, sinks.Memory(), probes.metrics(), axis="steps"),
            ValueError,
            'Use axis="epochs"',
        ),
        (
            lambda: fl.log(EPOCH, sinks.Memory(), probes.output(float)),
            TypeError,
            "Log it on Events.ITERATION_COMPLETED",
        ),
        (logging_uncounted_samples, ValueError, "Give that loop fl.count_samples()"),
        (lambda: probes.optimizer(linear()), TypeError, "For example: probes.optimizer("),
        (lambda: probes.weights(linear(), select=[]), ValueError, "Leave it out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_call(mistake, kind, remedy):
    with refused(kind, remedy):
        mistake()


def test_an_unknown_name_lists_the_known_ones():
    memory = sinks.Memory()
    run(1, fl.log(STEP, memory, probes.output(float)))
    with refused(KeyError, "These were: ['output']"):
        memory.curve("loss")
    with refused(KeyError, "There are: ['mean']"):
        run(1, fl.mean("mean", float), fl.on(EPOCH, lambda moment: moment.metrics["loss"]))


@pytest.mark.parametrize(
    ("module", "use", "kind", "remedy"),
    [
        ("matplotlib", fl.Sweep((), (), "").plot, ModuleNotFoundError, "pip install matplotlib"),
        ("sklearn.datasets", demo.digits, SystemExit, 'pip install ".[demo]"'),
        ("clearml", partial(fl.ClearMLStore, "id"), ModuleNotFoundError, '"fnloop[clearml]"'),
    ],
    ids=["plot", "demo", "clearml"],
)
def test_a_missing_extra(monkeypatch, module, use, kind, remedy):
    monkeypatch.setitem(sys.modules, module, None)
    with refused(kind, remedy):
        use()


@pytest.mark.parametrize(
    ("probe", "remedy"),
    [
        (probes.figure("x", lambda moment: "axes"), "use axes.figure"),
        (probes.weights(linear(), select=lambda name, parameter: False), "Check its select="),
        (probes.metrics("val/*"), "Correct the pattern"),
    ],
)
def test_a_probe_with_nothing_to_log(probe, remedy):
    with warned(remedy):
        run(1, fl.log(STEP, sinks.Memory(), probe))


def test_gradient_hooks_that_catch_nothing():
    with warned("Is select= right?"):
        run(1, fl.log_grad_histograms(STEP, sinks.Memory(), linear()))


class NoWriter:
    def open(self, context):
        return None


class SlowToClose:
    def __init__(self):
        self.client = self.release = threading.Event()

    def open(self, context):
        return self

    def write(self, entries):
        pass

    def close(self, outcome):
        self.release.wait(60)


def test_a_sink_that_opens_no_writer():
    with refused(TypeError, "must return a writer, with write(entries) and close(outcome)"):
        run(1, sinks.connect(NoWriter()))


def test_a_sink_that_is_slow_to_close(monkeypatch):
    monkeypatch.setattr(writer_thread, "SECONDS_TO_RECOVER", 0.01)
    sink = SlowToClose()
    with warned("slow to close, and does so in the background. If its run stays open, end it"):
        run(1, sinks.connect(sink))
    sink.release.set()


def test_a_start_behind_the_checkpoints(tmp_path):
    first = run(2, saving(tmp_path))
    run(2, saving(tmp_path), epochs=2)
    with warned("To go back to start=, name another folder"):
        run(2, saving(tmp_path), epochs=3, start=first)


def test_a_start_whose_objects_nothing_takes(tmp_path):
    run(2, saving(tmp_path))
    with warned("Add fl.checkpoint(to, state, resume=True)"):
        run(2, epochs=2, start=fl.latest_checkpoint(tmp_path))


def test_a_start_that_holds_no_run(tmp_path):
    torch.save(linear().state_dict(), tmp_path / "a.pt")
    with refused(ValueError, "Load those with fl.load_checkpoint"):
        run(2, start=tmp_path / "a.pt")


def test_an_optimizer_saved_without_its_weights(tmp_path):
    with warned('Add them: {"model": model, ...}'):
        run(1, saving(tmp_path, optimizer=sgd(linear())))


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        (b"\x80\x02\xff", "not a file of torch.save. Replace it with a sound copy"),
        ([1], "Pass a file of state dicts"),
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


def test_a_folder_that_cannot_be_locked(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(stores, "_lock_or_fail", fail)
    with warned("Take care to start only one"):
        run(1, saving(tmp_path))


@pytest.mark.skipif(sys.platform == "win32", reason="It locks with fcntl.")
def test_a_folder_that_another_process_holds(tmp_path):
    program = (
        "import fcntl, sys; file = open(sys.argv[1], 'w'); "
        "fcntl.lockf(file, fcntl.LOCK_EX); print(flush=True); sys.stdin.read()"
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


def test_data_that_can_be_read_only_once(tmp_path):
    with warned("Pass an iterable that can be read again"):
        run(iter([1, 2]), saving(tmp_path))


class CountsPasses:
    def __init__(self):
        self.passes = count()

    def __iter__(self):
        return iter([torch.tensor(next(self.passes))] * 6)


class ShuffleBuffer:
    def __iter__(self):
        held = [random.random(), random.random()]
        for _ in range(12):
            held.append(random.random())
            yield held.pop(0)


@pytest.mark.parametrize(
    ("data", "remedy"),
    [(CountsPasses, "give it state_dict()"), (ShuffleBuffer, "a generator of its own")],
)
def test_data_that_replays_differently(tmp_path, data, remedy):
    data, loop = data(), fl.Loop(lambda batch: random.random())
    loop.run(data, saving(tmp_path), reply(STEP(at(4)), fl.Suspend()))
    with warned(remedy):
        loop.run(data, saving(tmp_path))
