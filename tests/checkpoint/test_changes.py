"""What a resumed run notices of a script that has changed: its data, parameters and schedule."""

import re

import pytest
import torch
from checkpoint.pausing import DATASET, Tally, X, Y, assert_resumes, fit, pause
from kit import STEP, refused
from models import assert_identical, echo, forward_of, linear
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, SubsetRandomSampler, default_collate, random_split

import fnloop as fl
from fnloop import Events

LOADERS = pytest.mark.parametrize("load", [fl.loader, DataLoader])
PLACES = pytest.mark.parametrize("plans", [[pause(8)], []], ids=["mid-epoch", "an epoch's end"])


@LOADERS
@PLACES
def test_another_split_is_refused(tmp_path, load, plans):
    def data(seed):
        return load(random_split(DATASET, [20, 4], torch.Generator().manual_seed(seed))[0], 4)

    fit(tmp_path, linear(), *plans, data=data(0), epochs=2)
    with refused(ValueError, "If it is split or generated at random, seed that"):
        fit(tmp_path, linear(), data=data(1))


@PLACES
def test_another_split_by_a_sampler_is_refused(tmp_path, plans):
    def data(rows):
        return DataLoader(DATASET, 4, sampler=SubsetRandomSampler([*rows]))

    fit(tmp_path, linear(), *plans, data=data(range(20)), epochs=2)
    with refused(ValueError, "If it is split or generated at random, seed that"):
        fit(tmp_path, linear(), data=data(range(4, 24)))


class Collator:
    mixes = True

    def __call__(self, samples):
        return default_collate(samples)


@LOADERS
def test_a_collator_that_a_handler_had_changed_is_restored(tmp_path, load):
    collate = Collator()
    stop = fl.on(Events.EPOCH_STARTED(fl.at(2)), lambda m: setattr(collate, "mixes", False))
    fit(tmp_path, linear(), stop, data=load(DATASET, 4, collate_fn=collate), epochs=2)
    fit(tmp_path, linear(), data=load(DATASET, 4, collate_fn=(fresh := Collator())))
    assert fresh.mixes is False


class Scaled:
    def __init__(self):
        self.scale, self.length, self.cache = 1, 24, {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.cache.setdefault(index, X[index]) * self.scale, Y[index]


@LOADERS
@PLACES
def test_a_dataset_that_a_handler_had_changed_is_restored(tmp_path, load, plans):
    def train(folder, *plans, epochs):
        dataset, model = Scaled(), linear()
        grow = fl.on(Events.EPOCH_STARTED(fl.at(2)), lambda m: setattr(dataset, "scale", 2))
        fit(folder, model, grow, *plans, data=load(dataset, 4), epochs=epochs)
        return model.state_dict()

    train(tmp_path / "cut", *plans, epochs=2)
    assert_identical(train(tmp_path / "cut", epochs=3), train(tmp_path / "whole", epochs=3))


class Growing(Scaled):
    def set_epoch(self, epoch):
        self.length, self.scale = 16 + 4 * epoch, 1 + epoch


@LOADERS
@pytest.mark.parametrize("kind", [Scaled, Growing])
def test_a_cache_or_a_length_that_varies_by_epoch_raises_no_alarm(tmp_path, load, kind):
    def train(folder, *plans):
        return fit(folder, linear(), *plans, data=load(kind(), 4, shuffle=True))

    assert_resumes(train, tmp_path, at=(3, 4, 8, 14))


@LOADERS
def test_a_change_made_with_since_raises_no_alarm(tmp_path, load):
    def train(folder, *plans):
        dataset = Scaled()
        grow = fl.since(Events.EPOCH_STARTED(fl.at(2)), lambda: setattr(dataset, "scale", 2))
        return fit(folder, linear(), grow, *plans, data=load(dataset, 4))

    assert_resumes(train, tmp_path)


def rows_seen(folder, make, *pauses):
    seen = []
    for plans in (*([pause(each)] for each in pauses), []):
        saving = fl.checkpoint(folder, {}, resume=True)
        fl.Loop(seen.append).run(make(), saving, *plans, epochs=2)
    return seen


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("load", [lambda rows: rows.batch(4), lambda rows: DataLoader(rows, 4)])
def test_a_hugging_face_stream_loses_no_row(tmp_path, load, shuffles):
    import datasets

    def make():
        stream = datasets.Dataset.from_dict({"n": range(80)}).to_iterable_dataset(num_shards=4)
        return load(stream.shuffle(seed=0, buffer_size=30) if shuffles else stream)

    resumed, whole = rows_seen(tmp_path / "a", make, 7, 20, 31), rows_seen(tmp_path / "b", make)
    assert [[*map(int, b["n"])] for b in resumed] == [[*map(int, b["n"])] for b in whole]


class ReadingAhead(Tally):
    """Its state is how far it has read, which is ahead of what it has given."""

    def __iter__(self):
        while self.count < 8:
            self.count += 4
            yield from range(self.count - 4, self.count)
        self.count = 0


def test_a_replay_can_be_asked_for(tmp_path):
    assert rows_seen(tmp_path / "state", ReadingAhead, 2) == [0, 1, 4, 5, 6, 7, *range(8)]
    assert rows_seen(tmp_path / "replay", lambda: fl.replayed(ReadingAhead()), 2) == [*range(8)] * 2


def test_named_parameters_in_another_order_are_refused(tmp_path):
    def train(order, epochs):
        model = torch.nn.ModuleDict({"a": linear(), "b": linear()})
        optimizer = Adam(order([*model.named_parameters()]))
        saving = fl.checkpoint(tmp_path, {"model": model, "optimizer": optimizer}, resume=True)
        fl.Loop(echo).run([1], saving, epochs=epochs)

    train(list, 1)
    with pytest.raises(ValueError, match=r"another order: b\.weight is where a\.weight was"):
        train(lambda named: named[2:] + named[:2], 2)


SCHEDULES = {
    "T_max": lambda o, n: lr_scheduler.CosineAnnealingLR(o, T_max=n),
    "total_steps": lambda o, n: lr_scheduler.OneCycleLR(o, 0.1, total_steps=n),
    "milestones": lambda o, n: lr_scheduler.MultiStepLR(o, [n // 2, n - 2]),
    "lr_lambda": lambda o, n: lr_scheduler.LambdaLR(o, lambda step: 1 - step / (n + 1)),
    "scheduler 1's T_max": lambda o, n: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=3), lr_scheduler.CosineAnnealingLR(o, n - 3)], [3]
    ),
}


def rates(folder, setting, length, iterations, **options):
    optimizer, seen = SGD(linear().parameters(), 0.1, 0.9), []
    scheduler = SCHEDULES[setting](optimizer, length)
    state = {"optimizer": optimizer, "scheduler": scheduler, "tally": Tally()}

    def step(batch):
        optimizer.step()
        seen.append([optimizer.param_groups[0][key] for key in ("lr", "momentum")])

    fl.Loop(step).run(
        range(4),
        fl.schedule(scheduler, STEP),
        fl.checkpoint(folder, state, resume=True, unsaved=[seen], **options),
        iterations=iterations,
    )
    return seen


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("setting", SCHEDULES)
def test_a_longer_schedule_is_noticed_and_can_be_applied(tmp_path, setting):
    old, new = rates(tmp_path / "old", setting, 12, 12), rates(tmp_path / "new", setting, 24, 24)
    for folder in ("refuse", "ignore", "apply"):
        rates(tmp_path / folder, setting, 12, 8)
    with refused(ValueError, f"in the scheduler 'scheduler', {setting}"):
        rates(tmp_path / "refuse", setting, 24, 10)
    if setting == "lr_lambda":
        with refused(ValueError, "A function is not saved"):
            rates(tmp_path / "ignore", setting, 24, 10, changes="ignore")
    else:
        assert rates(tmp_path / "ignore", setting, 24, 10, changes="ignore") == old[8:10]
    applied = rates(tmp_path / "apply", setting, 24, 16, changes="apply")
    assert applied + rates(tmp_path / "apply", setting, 24, 24) == new[8:]


def test_a_scheduler_that_changes_its_own_settings_raises_no_alarm(tmp_path):
    class Doubling(lr_scheduler.StepLR):
        def step(self):
            super().step()
            self.step_size += 1

    def train(folder, *plans):
        optimizer = SGD((model := linear()).parameters())
        state = {"model": model, "optimizer": optimizer, "scheduler": Doubling(optimizer, 1)}
        loop = fl.Loop(lambda batch: optimizer.step()).using(fl.schedule(state["scheduler"], STEP))
        loop.run(range(18), fl.checkpoint(folder, state, resume=True), *plans)
        return state["scheduler"].state_dict()

    assert_resumes(train, tmp_path)


def test_the_refusal_of_another_split_gives_the_seed_that_repeats_it(tmp_path):
    def train(folder, *plans):
        data = fl.loader(random_split(DATASET, [20, 4])[0], 4, shuffle=True)
        return fit(tmp_path / folder, nn.Linear(4, 3), *plans, data=data)

    torch.seed()
    train("cut", pause(7))
    torch.seed()
    with pytest.raises(ValueError, match=r"manual_seed\((\d+)\)") as caught:
        train("cut")
    seed = int(re.findall(r"manual_seed\((\d+)\)", str(caught.value))[0])
    torch.manual_seed(seed)
    resumed = train("cut")
    torch.manual_seed(seed)
    assert_identical(resumed, train("whole"))


@pytest.mark.parametrize(
    "data",
    [
        lambda n: fl.loader(DATASET, n, shuffle=True),
        lambda n: fl.loader(DATASET, 4, shuffle=True, seed=n),
        lambda n: DataLoader(DATASET, n, shuffle=True),
        lambda n: fl.grouped(fl.loader(DATASET, 1, shuffle=True), n),
    ],
)
def test_ignore_goes_on_with_the_saved_batches(tmp_path, data):
    fit(tmp_path / "cut", linear(), pause(4), data=data(4))
    with refused(ValueError, "was 4 and is now 6"):
        fit(tmp_path / "cut", linear(), data=data(6))
    fit(tmp_path / "cut", linear(), pause(9), data=data(6), changes="ignore")
    resumed = fit(tmp_path / "cut", linear(), data=data(6), changes="ignore")
    assert_identical(resumed, fit(tmp_path / "whole", linear(), data=data(4)))


def test_ignore_goes_on_with_the_saved_epoch_length(tmp_path):
    saving = fl.checkpoint(tmp_path, resume=True, changes="ignore")
    fl.Loop(float).run(range(9), saving, pause(4), epoch_length=3, epochs=3)
    assert fl.Loop(float).run(range(9), saving, epoch_length=5, epochs=3).iteration == 9


@pytest.mark.parametrize("how", ["fused", "foreach"])
def test_a_file_does_not_switch_how_an_optimizer_computes(tmp_path, how):
    for epochs, chosen in enumerate([None, True, None], 1):
        model = linear()
        optimizer = torch.optim.Adam(model.parameters(), **{how: chosen})
        loop = fl.Loop(fl.train_step(forward_of(model), model, optimizer))
        loop.run(fl.loader(DATASET, 8), fl.checkpoint(tmp_path, resume=True), epochs=epochs)
        assert (optimizer.param_groups[0][how], optimizer.state[model.bias]["step"]) == (
            chosen,
            3 * epochs,
        )


def test_a_schedule_that_reads_a_changed_variable_raises_no_alarm(tmp_path):
    def train(*plans):
        optimizer, factor = torch.optim.SGD(linear().parameters(), 1.0), [1.0]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: factor[0])

        def step(batch):
            optimizer.step()
            scheduler.step()
            factor[0] /= 2

        fl.Loop(step).run(range(4), fl.checkpoint(tmp_path, resume=True), *plans)
        return scheduler.get_last_lr()

    train(pause(2))
    assert train() == [1 / 8]


def test_a_later_file_wins_only_if_its_run_began_from_the_start(tmp_path):
    def train(folder, start, epochs, **options):
        seen = []
        saving = fl.checkpoint(tmp_path / folder, resume=True, keep=None, unsaved=[seen], **options)
        fl.Loop(seen.append).run([0], saving, start=start, epochs=epochs)
        return len(seen)

    train("parent", None, 3)
    first, second = sorted((tmp_path / "parent").glob("*.pt"))[:2]
    assert [train("fork", first, epochs) for epochs in (4, 5, 6)] == [3, 1, 1]
    for folder, start in (("fork", second), ("parent", first)):
        with refused(FileExistsError, "did not begin from there"):
            train(folder, start, 7)
    assert train("fork", second, 7, changes="ignore") == 1
    assert [train("fork", second, epochs, changes="apply") for epochs in (3, 5)] == [1, 2]
    assert fl.latest_checkpoint(tmp_path / "fork").name == "iteration-00000005.pt"
    assert len([*tmp_path.glob("fork/abandoned-*/*.pt")]) == 5
