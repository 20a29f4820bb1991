"""Whatever a run changed is in its checkpoint. Any warning fails these tests."""

import copy
import gc
import io
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
import warnings
import weakref
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint.pausing import DATASET, X, Y, assert_resumes, fit, pause
from distributed.cluster import rank, weights, wrapped
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import EPOCH, STEP, raising, refused, reply, run, warned
from models import assert_identical, batches, forward_of, linear, noisy, scripted
from state.places import PLACES
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, Dataset

import fnloop as fl
from fnloop import Events, at, every, probes, sinks
from fnloop import Rollback as Back
from fnloop._checkpoint.format import encoding


def program(folder, places, *plans, saves=2):
    """It lists nothing. The result has each step's value, as a fold has kept them."""
    model = linear()
    uses, optimizer = [PLACES[name](model) for name in places], SGD(model.parameters(), 0.1)

    def forward(batch):
        value = sum(use() for use in uses)
        return {"loss": forward_of(model)(batch).loss * math.cos(value) ** 2, "value": value}

    values = fl.fold("values", STEP, (), lambda kept, m: (*kept, float(m.output["value"])))
    saving = fl.checkpoint(folder, resume=True, when=STEP(every(saves)), keep=None)
    loop = fl.Loop(fl.train_step(forward, model, optimizer))
    result = loop.run(batches(4, 4, 4), values, saving, *plans, epochs=3)
    return result.state(values), model.state_dict()


def rolling_back(iteration):
    return fl.on(STEP(at(iteration)), lambda m: None if m.rollbacks else Back())


def assert_survives(root, places, cuts, saves=2):
    skipped = [fl.skip_batches(n) for how, n in cuts if how == "rollback"][:1]
    back = [rolling_back(n) for how, n in cuts if how == "rollback"][:1]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The run went back")
        for how, iteration in sorted(cuts, key=lambda cut: cut[1]):
            crash = fl.on(STEP(at(iteration)), raising(OSError()))
            with suppress(OSError):
                if how != "rollback":
                    cut = pause(iteration) if how == "suspension" else crash
                    program(root / "cut", places, *back, cut, saves=saves)
        resumed = program(root / "cut", places, *back, saves=saves)
    assert_identical(resumed, program(root / "whole", places, *skipped))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "cuts",
    [[("suspension", 1), ("suspension", 3), ("kill", 7)], [("rollback", 2)], [("rollback", 6)]],
    ids=str,
)
def test_state_in_each_place(tmp_path, place, cuts):
    assert_survives(tmp_path, [place], cuts)


@settings(max_examples=settings.default.max_examples // 5)
@given(
    places=st.lists(st.sampled_from([*PLACES]), min_size=1, max_size=4, unique=True),
    cuts=st.lists(
        st.tuples(st.sampled_from(["suspension", "kill", "rollback"]), st.integers(1, 7)),
        max_size=3,
        unique_by=lambda cut: cut[1],
    ),
    saves=st.integers(1, 4),
)
def test_state_in_any_places_cut_in_any_ways(places, cuts, saves):
    with tempfile.TemporaryDirectory() as root:
        assert_survives(Path(root), places, cuts, saves)


@pytest.mark.parametrize("place", PLACES)
def test_a_second_run_in_the_process_goes_on_from_the_file(tmp_path, place):
    def build():
        use = PLACES[place](linear())
        return fl.Loop(lambda batch: float(use())).using(fl.collect("values", lambda out: out))

    saving, loop = fl.checkpoint(tmp_path, resume=True, when=STEP(every(3))), build()
    with suppress(OSError):
        loop.run(range(9), saving, fl.on(STEP(at(5)), raising(OSError())))
    loop.run(range(9), saving, pause(7))
    assert build().run(range(9), saving).results == build().run(range(9)).results


def test_a_finished_run_keeps_no_model_alive(tmp_path):
    def train():
        model = noisy()
        use = PLACES["average_in_a_dict"](model)
        fit(tmp_path, model, fl.on(STEP, lambda m: use()))
        return weakref.ref(model[0].weight)

    reference = train()
    gc.collect()
    assert reference() is None


def test_an_edited_argument_and_a_start_time_stay(tmp_path):
    def train(often, *plans):
        options = {"every": often, "seen": 0, "began": (began := time.time_ns())}

        def step(batch):
            options.update(seen=options["seen"] + 1, began=options["began"] + 1)

        fl.Loop(step).run(range(12), fl.checkpoint(tmp_path, resume=True), *plans)
        return options["every"], options["seen"], options["began"] - began

    train(10, pause(8))
    assert train(50) == (50, 12, 4)


class Sharpness(torch.optim.Optimizer):
    """As SAM does, it leaves its inner optimizer out of its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = Adam(self.param_groups, 0.05)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


def test_what_a_wrappers_state_leaves_out_and_schedulers_that_nobody_listed(tmp_path):
    from ignite.handlers import LinearCyclicalScheduler

    def train(folder, *plans):
        optimizer = Sharpness((model := linear()).parameters())
        held = {"decay": lr_scheduler.StepLR(optimizer, 4, 0.5)}
        cyclical = LinearCyclicalScheduler(optimizer, "eps", 0.1, 0.2, 4)
        fl.Loop(fl.train_step(forward_of(model), model, optimizer)).run(
            fl.loader(DATASET, 4),
            fl.on(STEP, lambda m: held["decay"].step()),
            fl.on(Events.ITERATION_STARTED, cyclical),
            fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True),
            *plans,
            epochs=3,
        )
        return model.state_dict()

    assert_resumes(train, tmp_path)


def test_pruning_and_a_new_group_of_a_listed_model_need_no_since(tmp_path):
    def train(folder, *plans):
        optimizer = Adam((model := noisy())[4].parameters())

        def change(moment):
            torch.nn.utils.prune.l1_unstructured(model[4], "weight", 0.2)
            if moment.epoch == 1:
                optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})

        step = fl.train_step(forward_of(model), model, optimizer)
        saving = fl.checkpoint(folder, resume=True)
        fl.Loop(step).run(fl.loader(DATASET, 4), fl.on(EPOCH, change), saving, *plans, epochs=3)
        return model.state_dict()

    assert_resumes(train, tmp_path)


def test_a_change_that_cannot_be_made_again_needs_since(tmp_path):
    def train(folder, *plans, lasting=True):
        model = linear()

        def change(*moment):
            nn.utils.parametrizations.spectral_norm(model)

        return fit(folder, model, (fl.since if lasting else fl.on)(STEP(at(3)), change), *plans)

    train(tmp_path / "plain", pause(5), lasting=False)
    with refused(ValueError, "Make that change in fl.since"):
        train(tmp_path / "plain", lasting=False)
    assert_resumes(train, tmp_path)


class Scaling:
    size = 1.0

    def __call__(self, x):
        return x * self.size


class Transformed(Dataset):
    def __init__(self):
        self.transform, self.loaded, self.is_open = Scaling(), {}, False

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        if index not in self.loaded:
            self.loaded[index], self.is_open = X[index].repeat(10_000), True
        return self.transform(self.loaded[index][:4]), Y[index]


@pytest.mark.parametrize("load", [fl.loader, DataLoader])
@pytest.mark.parametrize("when", [Events.EPOCH_STARTED, STEP(every(4))], ids=str)
def test_a_transform_that_a_handler_changes_is_state_and_a_cache_is_not(tmp_path, load, when):
    def train(folder, *plans):
        dataset = Transformed()
        grow = fl.on(when, lambda m: setattr(dataset.transform, "size", dataset.transform.size + 1))
        return fit(folder, linear(), grow, *plans, data=load(dataset, 4, shuffle=True))

    assert_resumes(train, tmp_path)
    assert fl.latest_checkpoint(tmp_path / "whole").stat().st_size < 100_000


def test_a_long_list_that_a_handler_shuffles(tmp_path):
    def train(folder, *plans):
        rows, chooser = [{"n": n} for n in range(6_000)], random.Random(0)
        shuffle = fl.on(Events.EPOCH_STARTED, lambda m: chooser.shuffle(rows))
        saving = fl.checkpoint(folder, resume=True)
        fl.Loop(len).run(rows, shuffle, saving, *plans, epochs=3, epoch_length=6)
        return rows

    assert_resumes(train, tmp_path)


@pytest.mark.parametrize(
    "make",
    [lambda: (n for n in range(9)), lambda: itertools.cycle([1]), lambda: iter(DataLoader(X))],
)
def test_a_running_iterator_is_refused_after_the_first_step(tmp_path, make):
    other = make()
    loop = fl.Loop(lambda batch: next(other))
    with refused(
        TypeError,
        "unsaved=[other]",
    ):
        loop.run(range(5), fl.checkpoint(tmp_path, resume=True))
    assert loop.unfinished.iteration == 1
    assert loop.run(range(5), fl.checkpoint(tmp_path, resume=True, unsaved=[other])).iteration == 5


def test_cycle_refuses_data_that_it_cannot_repeat():
    with refused(ValueError, "Pass the loader itself"):
        fl.cycle(n for n in range(2))
    with refused(ValueError, "The data has no batches"):
        next(fl.cycle([]))


def test_files_and_bars_are_no_state_and_neither_is_a_flag_beside_them(tmp_path):
    from tqdm import tqdm

    def train(*plans):
        file, is_open, count, bar = None, False, 0, tqdm(file=io.StringIO())

        def step(batch):
            nonlocal file, is_open, count
            file, is_open = file if is_open else io.StringIO(), True
            count += file.write("x")
            bar.update()

        fl.Loop(step).run(range(9), fl.checkpoint(tmp_path, resume=True), *plans)
        return count, file.getvalue(), bar.n

    train(pause(6))
    assert train() == (9, "xxx", 3)


def test_unsaved_leaves_out_all_that_is_reached_only_through_it(tmp_path):
    def train(*plans):
        shared, own = [], []
        log = {"shared": shared, "own": own}
        del own
        fill = fl.on(STEP, lambda m: [each.append(1) for each in log.values()] + shared)
        run(9, fill, fl.checkpoint(tmp_path, resume=True, unsaved=[log]), *plans)
        return len(shared), len(log["own"])

    train(pause(6))
    assert train() == (9, 3)


def test_too_much_changed_state_is_refused_unless_it_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "MOST_BYTES", 1_000)
    memory = {"frames": np.zeros(999)}
    fill = fl.on(STEP, lambda m: memory["frames"].fill(m.iteration))
    with refused(TypeError, "With memory['frames'], the run has changed more than"):
        run(2, fill, fl.checkpoint(tmp_path, resume=True))
    run(2, fill, fl.checkpoint(tmp_path, {"memory": memory}, resume=True))


def test_listed_values_are_restored_in_place(tmp_path):
    def build():
        return {
            "counts": {"n": 0, "t": torch.zeros(2)},
            "total": torch.zeros(()),
            "array": np.zeros(2),
            "list": [],
        }

    saved, state = build(), build()
    inner = state["counts"]["t"]
    saved["counts"]["n"] = 1
    (
        saved["counts"]["t"].add_(2),
        saved["total"].add_(3),
        saved["array"].fill(4),
        saved["list"].append(5),
    )
    run(1, fl.checkpoint(tmp_path, saved, resume=True))
    fl.load_checkpoint(fl.latest_checkpoint(tmp_path), state)
    assert (repr(state), state["counts"]["t"] is inner) == (repr(saved), True)
    with refused(TypeError, "not model.state_dict()"):
        fl.checkpoint(tmp_path, {"model": linear().state_dict()}, resume=True)


def keys_in(path):
    return [key for key in torch.load(path, weights_only=True) if key != "__fnloop__"]


def test_the_keys_of_a_plan_that_lists_nothing(tmp_path):
    student, frozen = linear(), nn.Embedding(1000, 1000).requires_grad_(False)
    average, adam = copy.deepcopy(student), Adam(student.parameters())
    options = {"scheduler": lr_scheduler.StepLR(adam, 1), "scaler": torch.amp.GradScaler("cpu")}
    fl.Loop(fl.train_step(forward_of(student), student, adam, **options)).run(
        batches(4),
        fl.on(STEP, lambda m: frozen(torch.tensor(0))),
        scripted("score", 1),
        fl.keep_best(tmp_path / "one", metric="score", mode="min"),
        fl.checkpoint(tmp_path / "one", resume=True),
    )
    assert keys_in(latest := fl.latest_checkpoint(tmp_path / "one")) == [
        "model",
        "optimizer",
        "scheduler",
        "scaler",
    ]
    assert (keys_in(fl.best_checkpoint(tmp_path / "one")), latest.stat().st_size < 99_000) == (
        ["model"],
        True,
    )
    best = fl.keep_best(tmp_path / "two", metric="score", mode="min")
    step = fl.train_step(forward_of(student), student, adam)
    fl.Loop(step).run(batches(4), fl.ema(student, average), scripted("score", 1), best)
    assert sorted(keys_in(fl.best_checkpoint(tmp_path / "two"))) == ["average", "student"]


def test_a_frozen_model_is_not_copied(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    teacher, sizes = nn.Embedding(2000, 1000).requires_grad_(False), []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view:
                sizes.append(result.numel())
            return result

    with Copies():
        loop = fl.Loop(lambda batch: teacher(batch).sum())
        loop.run([torch.tensor(0)], fl.checkpoint(tmp_path, resume=True), fl.recover(), epochs=3)
    assert 0 < max(sizes) < 20_000


def test_a_rollback_sets_back_a_large_buffer(tmp_path):
    def train(name, *plans):
        (model := linear()).register_buffer("queue", torch.zeros(400_000), persistent=False)
        add = fl.on(Events.ITERATION_STARTED, lambda m: model.queue.data[77].add_(m.batch[0].sum()))
        fit(tmp_path / name, model, add, *plans)
        return model.queue

    with warned("The run went back to iteration 0"):
        assert_identical(train("a", rolling_back(3)), train("b", fl.skip_batches(3)))


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (["object", subprocess.__name__, "Popen", None, {}], "unsafe"),
        (["object", "this", "Zen", None, {}], "not defined"),
    ],
)
def test_a_file_cannot_name_what_to_import_or_run(tmp_path, made, message):

    def train(*plans):
        held = {}
        run(
            3,
            fl.on(STEP, lambda m: held.update(x=[])),
            fl.checkpoint(tmp_path, resume=True),
            *plans,
        )

    train(pause(1))
    contents = torch.load(path := fl.latest_checkpoint(tmp_path))
    changes = contents["__fnloop__"]["ranks"][0]["changes"]
    changes["text"] = json.dumps(json.loads(changes["text"]) | {"objects": [made]})
    torch.save(contents, path)
    with refused(ValueError, message):
        train()
    assert "this" not in sys.modules


def test_the_rate_finder_leaves_nothing_in_the_steps_variables():
    model, seen = linear(), []
    optimizer = SGD(model.parameters(), 0.1)
    step = fl.train_step(lambda b: seen.append(1) or forward_of(model)(b), model, optimizer)
    with warnings.catch_warnings(action="ignore"):
        fl.find_lr(fl.Loop(step), batches(4, 4), model, optimizer, steps=10)
    assert seen == []


def test_an_evaluation_guards_every_network_and_keeps_its_records():
    encoder, head, rng, records = noisy(), nn.Identity(), random.Random(0), []
    scoring = fl.Loop(lambda batch: records.append((head(encoder(batch[0])), rng.random())))
    run(1, fl.evaluate("val", scoring, batches(4, 4), model=head))
    assert (int(encoder[1].num_batches_tracked), encoder.training, len(records)) == (0, True, 2)
    assert rng.random() == random.Random(0).random()


def test_a_probe_that_runs_the_model_and_draws_does_not_change_the_training(tmp_path):
    def train(name, logs):
        model = noisy()
        sample = probes.text("sample", lambda m: str(model(torch.randn(2, 4))))
        return fit(tmp_path / name, model, *[fl.log(EPOCH, sinks.Memory(), sample)] * logs)

    assert_identical(train("a", 1), train("b", 0))


def test_the_dataset_inside_a_subset():
    assert fl.loader(torch.utils.data.Subset(DATASET, [5, 6]), 2).dataset.dataset is DATASET


def compressed(folder, iteration):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    model, own, shared = (
        wrapped(nn.Sequential(linear(), nn.Linear(3, 3)), "ddp"),
        [],
        torch.zeros(99_999),
    )
    state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, power.powerSGD_hook)
    note = fl.on(STEP, lambda m: (own.append(m.output.loss.item()), shared.add_(1)))
    step = fl.train_step(forward_of(model), model, SGD(model.parameters(), 0.1))
    plans = [reply(STEP(at(iteration)), fl.Suspend())] if iteration else []
    fl.Loop(step).run(
        batches(*[4] * 8, seed=rank()), note, fl.checkpoint(folder, resume=True), *plans
    )
    return weights(model), own, shared[0]


def test_a_communication_hook_and_each_ranks_own_state(two, tmp_path):
    two(compressed, tmp_path / "paused", 5)
    assert fl.latest_checkpoint(tmp_path / "paused").stat().st_size < 600_000
    assert_identical(
        two(compressed, tmp_path / "paused", 0), two(compressed, tmp_path / "whole", 0)
    )


@pytest.mark.parametrize("name", [None, "totals"])
@pytest.mark.parametrize("cut", ["suspension", "rollback"])
def test_a_value_that_a_scope_has_made(tmp_path, name, cut):
    def train(folder, *plans):
        made = fl.scope(lambda m: nullcontext({"seen": [], "sum": torch.zeros(())}), name=name)

        def add(moment):
            moment.resource(made)["seen"].append(moment.batch)
            moment.resource(made)["sum"] += moment.batch

        saving = fl.checkpoint(folder, {}, resume=True, when=STEP(every(2)))
        return fl.Loop(abs).run(range(1, 7), made, fl.on(STEP, add), saving, *plans).resource(made)

    if cut == "suspension":
        train(tmp_path, pause(3))
        assert train(tmp_path) == {"seen": [1, 2, 3, 4, 5, 6], "sum": 21}
    else:
        with pytest.warns(fl.LoopWarning, match="went back to iteration 2"):
            assert train(tmp_path, rolling_back(4)) == {"seen": [1, 2, 3, 5, 6], "sum": 17}


def test_an_optimizer_that_is_listed_without_its_model(tmp_path):
    def train(folder, *plans):
        optimizer = Adam((model := linear()).parameters())
        saving = fl.checkpoint(folder, {"optimizer": optimizer}, resume=True)
        step = fl.train_step(forward_of(model), model, optimizer)
        fl.Loop(step).run(batches(4, 4, 4), saving, *plans)
        return model.state_dict()

    train(tmp_path / "cut", pause(2))
    assert_identical(train(tmp_path / "cut"), train(tmp_path / "whole"))


@pytest.mark.filterwarnings("ignore:.*can be read again")
@pytest.mark.parametrize(
    "make",
    [
        itertools.count,
        lambda: iter([*range(9)]),
        lambda: (n for n in itertools.count()),
        lambda: (n for n in [*range(9)]),
    ],
)
def test_data_that_is_an_iterator_is_not_moved_twice(tmp_path, make):
    for plans in ([pause(2)], []):
        seen, saving = [], fl.checkpoint(tmp_path, {}, resume=True)
        fl.Loop(seen.append).run(make(), saving, *plans, iterations=5)
    assert seen == [0, 1, 2, 3, 4]


def test_an_unsaved_generator_begins_anew(tmp_path):
    def last_draw(*plans):
        generator = torch.Generator().manual_seed(0)
        loop = fl.Loop(lambda batch: torch.rand((), generator=generator))
        saving = fl.checkpoint(tmp_path, resume=True, unsaved=[generator])
        return loop.run([1, 2], saving, fl.smoothed("draw", float, window=1), *plans).metrics[
            "draw"
        ]

    first = last_draw(fl.on(fl.Events.ITERATION_COMPLETED, lambda moment: fl.Suspend()))
    assert last_draw() == first
