"""Nothing is lost: to a crash, a full disk, a damaged file, a second run or a changed setting."""

import contextlib
import copy
import enum
import os
import resource
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from models import assert_identical, batches, echo, forward_of, linear, noisy, scripted, state_of
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import fnloop as fl
from fnloop import Events, at
from fnloop._checkpoint.record.keeping import RecordKeeper

EACH = Events.ITERATION_COMPLETED


def run(folder, *plans, data=range(3), state=None, resume=True, epochs=1, **options):
    saving = fl.checkpoint(folder, state or {}, resume=resume, **options)
    return fl.Loop(echo).run(data, saving, *plans, epochs=epochs)


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != "run.json")


def files(*iterations):
    return [f"iteration-{iteration:08}.pt" for iteration in iterations]


def steps_into(seen):
    return fl.on(EACH, lambda m: seen.append((m.iteration, m.batch)))


def test_the_next_step_follows_the_last(tmp_path):
    seen = []
    for _ in range(2):
        run(
            tmp_path,
            steps_into(seen),
            fl.on(EACH(at(3)), lambda m: fl.Suspend()),
            data=["a", "b", "c", "d", "e"],
        )
    assert seen == list(enumerate("abcde", 1))


def test_old_files_go_and_others_stay(tmp_path):
    theirs = ["checkpoint_1.pt", "iteration-1.pt", "iteration-00000001.pt.bak", ".notes.partial"]
    for name in theirs:
        (tmp_path / name).write_text("mine")
    run(tmp_path, epochs=4, keep=3)
    assert names(tmp_path) == sorted(theirs + files(6, 9, 12))


def test_files_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        run(tmp_path)
    finally:
        os.umask(before)
    assert fl.latest_checkpoint(tmp_path).stat().st_mode & 0o777 == 0o640


def test_a_file_is_synced_before_it_is_named_and_the_old_one_goes(tmp_path, monkeypatch):
    seen, sync = [], os.fsync
    monkeypatch.setattr(RecordKeeper, "write", lambda self: None)
    monkeypatch.setattr(os, "fsync", lambda file: (seen.append(names(tmp_path)[1:]), sync(file)))
    run(tmp_path, when=EACH(at(1, 2)), keep=1)
    assert seen[2:4] == [[".iteration-lock", *files(1)], files(1, 2)]


@pytest.mark.parametrize(
    ("plans", "said"),
    [
        ([], "already reached the limit"),
        ([fl.on(EACH(at(2)), lambda m: fl.Stop("bored"))], "bored"),
    ],
)
def test_a_run_that_is_over_takes_no_step_and_says_why(tmp_path, plans, said):
    count, model = fl.fold("n", EACH, 0, lambda n, m: n + 1), linear(1)
    first = run(tmp_path, fl.mean("x", echo), count, *plans, state={"model": linear(0)})
    opened = fl.scope(lambda moment: pytest.fail("opened"))
    with pytest.warns(fl.LoopWarning, match=f"No step was taken.*{said}.*another folder"):
        again = run(tmp_path, count, opened, state={"model": model}, epochs=1 + len(plans))
    assert (again.status, again.reason, again.clock[:3]) == (
        first.status,
        first.reason,
        first.clock[:3],
    )
    assert (again.history, again.state(count)) == (first.history, first.state(count))
    assert_identical(state_of(model), state_of(linear(0)))


def test_a_stop_is_not_lost_to_a_crash_while_the_run_completes(tmp_path):
    stop = fl.on(Events.EPOCH_COMPLETED, lambda m: fl.Stop("enough"))
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, stop, fl.on(Events.COMPLETED, lambda m: 1 / 0), epochs=5)
    result = run(tmp_path, stop, epochs=5)
    assert (result.iteration, result.reason) == (3, "enough")


def test_patience_survives(tmp_path):
    plans = scripted("x", 1, 2, 2, 2, 0), fl.early_stop("x", mode="min", patience=3)
    run(tmp_path, *plans, epochs=3)
    result = run(tmp_path, *plans, epochs=5)
    assert (result.status, result.epoch) == (fl.Status.STOPPED, 4)


def test_nothing_is_saved_after_an_error(tmp_path):
    with pytest.raises(FloatingPointError):
        run(tmp_path, fl.require_finite(), data=[1.0, 2.0, float("nan")], when=EACH)
    assert names(tmp_path) == files(1, 2)


def test_weights_that_a_finite_loss_spoilt_stay_out_of_a_file(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    optimizer = SGD(model.parameters())
    step = fl.train_step(lambda x: model(x).square().sum().sqrt(), model, optimizer)
    saving = fl.checkpoint(tmp_path, {"m": model, "o": optimizer}, resume=True, when=EACH, keep=1)
    with pytest.raises(FloatingPointError, match="At iteration 2, m/weight is not finite"):
        fl.Loop(step).run([torch.ones(1), torch.zeros(1)], saving, fl.require_finite())
    assert names(tmp_path) == files(1)


def test_require_finite_allows_a_parameter_that_is_infinite_on_purpose(tmp_path):
    model = linear()
    model.mask = nn.Parameter(torch.full((2, 2), -torch.inf).triu(1), requires_grad=False)
    run(tmp_path, fl.require_finite(), state={"model": model})
    assert names(tmp_path) == files(3)


def test_a_full_disk_raises_in_the_run_and_spares_the_earlier_file(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    run(tmp_path, keep=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            run(tmp_path, keep=1, epochs=10**9)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "while writing iteration-00000006.pt" in raised.value.__notes__[0]
    assert names(tmp_path) == files(3)
    assert run(tmp_path, keep=1, epochs=2).iteration == 6


KILLED_WHILE_WRITING = """
import os, sys, fnloop as fl
def die(moment):
    os.fsync = lambda file: os.kill(os.getpid(), 9)
saving = fl.checkpoint(sys.argv[1], {}, resume=True, keep=1)
fl.Loop(str).run(range(3), saving, fl.on(fl.Events.EPOCH_STARTED, die), epochs=2)
"""


def test_a_kill_during_a_write_spares_the_earlier_file_and_the_next_run_clears_up(tmp_path):
    run(tmp_path, keep=1)
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING, tmp_path]).returncode == -9
    assert names(tmp_path) == [".iteration-00000006.pt.partial", ".iteration-lock", *files(3)]
    seen = []
    run(tmp_path, steps_into(seen), keep=1, epochs=3)
    assert (seen[0], names(tmp_path)) == ((4, 0), files(9))


def cut_short(data):
    return data[: len(data) // 2]


def one_bit_flipped(data):
    place = data.index(linear().weight.detach().numpy().tobytes())
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def weights_marked_as_a_folder(data):
    place = data.rindex(b"archive/data/0") - 8  # That entry's attributes, in the zip's index.
    return data[:place] + bytes([data[place] | 0x10]) + data[place + 1 :]


def begins_like_a_pickle(data):
    return b"\x80" + data[1:]


@pytest.mark.parametrize(
    "damage",
    [cut_short, one_bit_flipped, weights_marked_as_a_folder, begins_like_a_pickle, lambda _: b""],
)
def test_a_damaged_file_gives_a_warning_and_the_one_before(tmp_path, damage):
    state, seen = {"model": linear()}, []
    run(tmp_path, state=state, epochs=2)
    older, newer = (tmp_path / name for name in files(3, 6))
    newer.write_bytes(damage(newer.read_bytes()))
    with pytest.warns(fl.LoopWarning, match="00006.pt is damaged.*from iteration-00000003.pt"):
        assert fl.latest_checkpoint(tmp_path) == older
    pause = fl.on(EACH, lambda m: fl.Suspend())
    with pytest.warns(fl.LoopWarning, match="damaged"):
        run(tmp_path, steps_into(seen), pause, state=state, epochs=3, keep=1)
    assert (seen, names(tmp_path)) == ([(4, 0)], files(4, 6))

    (tmp_path / files(4)[0]).write_bytes(b"junk")
    with pytest.raises(ValueError, match="None of the checkpoints"):
        run(tmp_path, state=state, epochs=3)
    assert names(tmp_path) == files(4, 6)


def test_a_newer_format_is_an_error(tmp_path):
    run(tmp_path, epochs=2)
    contents = torch.load(path := fl.latest_checkpoint(tmp_path))
    contents["__fnloop__"]["format"] += 1
    torch.save(contents, path)
    with pytest.raises(RuntimeError, match="Upgrade fnloop"):
        run(tmp_path, epochs=3)


def test_resume_false_refuses_an_occupied_folder_but_not_its_own_run(tmp_path):
    loop = fl.Loop(echo).using(fl.checkpoint(tmp_path, {}, resume=False))
    first = loop.run([1])
    with pytest.raises(FileExistsError, match="resume=True"):
        loop.run([1])
    assert loop.run([1], epochs=2, start=first).iteration == 2


def test_another_runs_files_are_never_deleted(tmp_path):
    def train(latest, best, resume, **options):
        plans = fl.checkpoint(tmp_path / latest, {}, resume=resume), scripted("x", 2, 1)
        keeping = fl.keep_best(tmp_path / best, {}, "x", mode="min")
        fl.Loop(echo).run([1], *plans, keeping, **options)

    train("a", "a", False), train("b", "b", False)
    before, start = names(tmp_path / "b"), fl.latest_checkpoint(tmp_path / "a")
    for arguments in [("b", "a", False), ("b", "a", True), ("a", "b", True)]:
        with pytest.raises(FileExistsError, match="of another run"):
            train(*arguments, epochs=2, start=start)
    assert names(tmp_path / "b") == before

    torch.save({}, foreign := tmp_path / "a" / files(2)[0])
    with pytest.warns(fl.LoopWarning, match="not written by fnloop"):
        run(tmp_path / "a", data=[1], epochs=5, when=EACH(at(3, 4)), keep=1)
    assert foreign.exists()


def test_any_damage_to_the_archives_index_is_noticed_or_harmless(tmp_path):
    run(tmp_path, state={"model": linear()}, epochs=2)
    sound = (path := fl.latest_checkpoint(tmp_path)).read_bytes()
    expected, noticed = torch.load(path), set()
    for place in range(sound.index(b"PK\x01\x02", -1500), len(sound)):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 0xFF]) + sound[place + 1 :])
        with warnings.catch_warnings(action="ignore"):
            passed_over = fl.latest_checkpoint(tmp_path) != path
        noticed.add(passed_over)
        if not passed_over:
            assert_identical(torch.load(path), expected)
    assert noticed == {True, False}


class Why(enum.StrEnum):
    DONE = "done"


def test_odd_settings_and_reasons_load_back(tmp_path):
    for epochs in (1, 2):
        model = linear()
        optimizer = SGD([{"params": model.parameters(), "kind": Why.DONE, "home": tmp_path}])
        pause = fl.on(Events.EPOCH_COMPLETED, lambda m: fl.Suspend(Why.DONE))
        result = run(tmp_path, pause, state={"m": model, "o": optimizer}, epochs=9)
        assert result.epoch == epochs
    with pytest.raises(ValueError, match="'o' is a SGD, whose state a Adam"):
        run(tmp_path, state={"m": model, "o": Adam(model.parameters())}, changes="apply")


SECOND_RUN = """
import sys, fnloop as fl
fl.Loop(str).run([1], fl.checkpoint(sys.argv[1], {}, resume=True))
"""


def test_a_second_live_run_is_refused(tmp_path):
    def intrude(moment):
        with pytest.raises(RuntimeError, match="Another live run"):
            run(tmp_path)
        other = subprocess.run([sys.executable, "-c", SECOND_RUN, tmp_path], capture_output=True)
        assert b"Another live run" in other.stderr

    run(tmp_path, fl.on(Events.STARTED, intrude))
    assert names(tmp_path) == files(3)


def test_the_write_is_in_the_background_from_a_copy(tmp_path, monkeypatch):
    model, later_steps_done, save = linear(), threading.Event(), torch.save

    def slow_save(*arguments):
        assert later_steps_done.wait(60)
        save(*arguments)

    monkeypatch.setattr(torch, "save", slow_save)
    change = fl.on(EACH, lambda m: model.bias.data.fill_(m.iteration))
    release = fl.on(EACH(at(3)), lambda m: later_steps_done.set())
    run(tmp_path, change, release, state={"model": model}, when=EACH(at(1)))
    assert [torch.load(tmp_path / name)["model"]["bias"][0] for name in files(1, 3)] == [1, 3]


def test_a_second_signal_acts_at_once_and_handlers_are_put_back(tmp_path):
    def impatient(moment):
        signal.raise_signal(signal.SIGINT)
        reached.append("after the first")
        signal.raise_signal(signal.SIGINT)
        reached.append("after the second")

    reached, before = [], signal.signal(signal.SIGTERM, print)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(tmp_path, fl.on(EACH, impatient))
        assert (reached, names(tmp_path)) == (["after the first"], [])
        with pytest.raises(SystemExit) as raised:
            run(tmp_path, fl.on(EACH, lambda m: signal.raise_signal(signal.SIGTERM)))
        assert (raised.value.code, names(tmp_path)) == (143, files(1))
        assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, before)


def test_an_inner_run_without_gradients_saves_its_random_state(tmp_path):
    def draws(folder, *limits):
        drawn = []

        def inner(moment):
            for epochs in limits:
                torch.manual_seed(0)
                saving = fl.checkpoint(folder, {}, resume=True)
                loop = fl.Loop(lambda batch: drawn.append(torch.rand(1).item()))
                torch.no_grad()(loop.run)([0], saving, epochs=epochs, parent=moment)

        fl.Loop(echo).run([0], fl.on(Events.STARTED, inner))
        return drawn

    assert draws(tmp_path / "broken", 1, 2) == draws(tmp_path / "whole", 2)


def test_a_run_in_another_thread_saves_too(tmp_path):
    thread = threading.Thread(target=run, args=[tmp_path])
    thread.start()
    thread.join()
    assert names(tmp_path) == files(3)


def test_a_checkpoint_can_join_and_leave_a_run(tmp_path):
    loop, handles = fl.Loop(echo), []
    saving = fl.checkpoint(tmp_path, {}, resume=False, when=EACH, keep=9)
    loop.run(
        range(6),
        fl.on(EACH(at(2)), lambda m: handles.append(loop.attach(saving))),
        fl.on(EACH(at(5)), lambda m: handles[0].close()),
    )
    assert names(tmp_path) == files(3, 4)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_state_that_could_not_be_loaded_back_is_refused_early(tmp_path):
    never = fl.on(EACH, lambda m: pytest.fail("stepped"))
    with pytest.raises(TypeError, match=r"state\['x'\]\['value'\]\[0\] is the function len"):
        run(tmp_path, never, state={"x": Holder([len])})
    with pytest.raises(TypeError, match="The fold 'f' is"):
        run(tmp_path, never, fl.fold("f", EACH, object(), lambda s, m: s))
    later = fl.on(EACH(at(2)), lambda m: pytest.fail("stepped again"))
    with pytest.raises(TypeError, match="The fold 'f' is"):
        run(tmp_path, later, fl.fold("f", EACH, None, lambda s, m: object()))


class Trainer:
    def __init__(self, lr=0.1, model=None, schedule=True, **options):
        self.model = model or linear()
        self.optimizer = SGD(self.model.parameters(), lr=lr, **options)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        if schedule:
            self.state["scheduler"] = lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.5**n)
        forward = forward_of(self.model)
        scheduler = self.state.get("scheduler")
        self.loop = fl.Loop(fl.train_step(forward, self.model, self.optimizer, scheduler=scheduler))

    def run(self, folder, epochs, *plans, data=(4, 4), **options):
        saving = fl.checkpoint(folder, self.state, resume=True, **options)
        return self.loop.run(batches(*data), saving, *plans, epochs=epochs)


@pytest.mark.parametrize(
    ("changed", "options", "message"),
    [
        ({"lr": 0.2}, {}, 'lr of group 0 was 0.1 and is now 0.2.*changes="apply".*another folder'),
        ({"momentum": 0.9}, {}, "momentum of group 0 was 0 and is now 0.9"),
        ({}, {"data": (4, 4, 4)}, "length was 2 and is now 3"),
        ({"model": nn.Linear(4, 5)}, {}, r"was \(3,\) and is now \(5,\).*strict=False"),
    ],
)
def test_a_resumption_that_differs_is_refused(tmp_path, changed, options, message):
    Trainer().run(tmp_path, 1)
    trainer = Trainer(**changed)
    before = state_of(trainer.model, trainer.optimizer)
    with pytest.raises(ValueError, match=message):
        trainer.run(tmp_path, 2, **options)
    assert_identical(state_of(trainer.model, trainer.optimizer), before)


@pytest.mark.parametrize(("changes", "rate"), [("ignore", 0.1), ("apply", 0.4)])
@pytest.mark.parametrize("schedule", [False, True])
def test_one_can_go_on_deliberately(tmp_path, changes, rate, schedule):
    Trainer(schedule=schedule).run(tmp_path, 1)
    trainer, rates = Trainer(lr=0.4, schedule=schedule), []
    note = fl.on(
        Events.ITERATION_STARTED, lambda m: rates.append(trainer.optimizer.param_groups[0]["lr"])
    )
    trainer.run(tmp_path, 2, note, data=(4, 4, 4), changes=changes)
    assert rates == pytest.approx([rate * 0.5 ** (n * schedule) for n in (2, 3, 4)])
    assert Trainer(lr=rate, schedule=schedule).run(tmp_path, 3, data=(4, 4, 4)).iteration == 8


def test_a_cell_run_again_with_the_same_objects_is_no_change_unless_edited(tmp_path):
    trainer = Trainer()
    with pytest.raises(ZeroDivisionError):
        trainer.run(tmp_path, 3, fl.on(EACH(at(3)), lambda m: 1 / 0))
    trainer.run(tmp_path, 3)
    trainer.optimizer.param_groups[0]["lr"] = 7
    with pytest.raises(ValueError, match="is now 7"):
        trainer.run(tmp_path, 4)


def test_layers_that_were_unfrozen_are_so_again(tmp_path):
    def train(folder, *limits):
        model = noisy()
        average = copy.deepcopy(model)
        model[:2].requires_grad_(False)
        optimizer = Adam(model[4].parameters(), lr=0.01)

        def unfreeze(layer):
            layer.requires_grad_(True)
            optimizer.add_param_group({"params": layer.parameters(), "lr": 0.001})

        loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer)).using(
            fl.since(Events.EPOCH_STARTED(at(4)), lambda: unfreeze(model[0])),
            fl.since(Events.EPOCH_STARTED(at(3)), lambda: unfreeze(model[1])),
            fl.ema(model, average, decay=0.5),
            fl.checkpoint(folder, {"m": model, "o": optimizer, "a": average}, resume=True),
        )
        for epochs in limits:
            loop.run(batches(8, 8), epochs=epochs)
        return state_of(model, optimizer, average)

    train(tmp_path / "broken", 4)
    assert_identical(train(tmp_path / "broken", 5, 6), train(tmp_path / "whole", 6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": linear()}, "a dict of named objects"),
        ({"state": {"model": linear().state_dict()}}, "not model.state_dict"),
        ({"state": {"__fnloop__": linear()}}, "reserved"),
        ({"resume": "auto"}, "True or False"),
        ({"keep": 0}, "at least 1"),
        ({"when": fl.every(2)}, "inside an event"),
        ({"when": Events.FAILED}, "follows an error"),
        ({"signals": [signal.SIGKILL]}, "not a signal that a run can wait for"),
        ({"changes": "yes"}, '"refuse", "ignore" or "apply"'),
        ({"to": None}, "place for checkpoints"),
    ],
)
def test_bad_arguments_are_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fl.checkpoint(**{"to": "unused", "state": {}, "resume": True, **options})


@pytest.mark.parametrize("schedule", [False, True])
def test_a_changed_setting_stays_a_change_until_a_save_has_it(tmp_path, schedule):
    Trainer(schedule=schedule).run(tmp_path, 1)
    changed = Trainer(lr=0.001, schedule=schedule)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"was 0\.1 and is now 0\.001"):
            changed.run(tmp_path, 2)
    with pytest.raises(ZeroDivisionError):
        changed.run(tmp_path, 2, fl.on(EACH, lambda m: 1 / 0), changes="apply")
    changed.run(tmp_path, 2, changes="apply")
    assert changed.optimizer.param_groups[0]["lr"] == pytest.approx(0.001 / 16**schedule)


@pytest.mark.parametrize(("layers", "on_cuda"), [(2, True), (1, True), (2, False)])
@pytest.mark.filterwarnings("ignore:dropout option")
def test_only_dropout_inside_cudnn_gets_a_warning(tmp_path, layers, on_cuda):
    rnn = torch.nn.GRU(2, 2, layers, dropout=0.5)
    rnn.weight_ih_l0.__class__ = type("Weight", (torch.nn.Parameter,), {"is_cuda": on_cuda})
    saving = fl.checkpoint(tmp_path, {"rnn": rnn}, resume=True)
    warning = pytest.warns(fl.LoopWarning, match="cuDNN keeps the dropout state of the GRU")
    with warning if layers > 1 and on_cuda else contextlib.nullcontext():
        assert fl.Loop(str).run([0], saving).iteration == 1
