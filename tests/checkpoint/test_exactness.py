"""Resuming in this process, with new objects: the result is that of an unbroken run."""

import functools
import itertools
import operator
import random
import tempfile
import warnings
from types import SimpleNamespace

import pytest
import torch
from checkpoint.job import DATA, Augmented, Job, X, Y, stateful
from checkpoint.pausing import Tally
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from models import Centring, assert_identical, echo, linear, noisy
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

import fnloop as fl
from fnloop import Events, at
from fnloop.testing import FakeTimer, triggers

pytestmark = pytest.mark.filterwarnings("ignore:.*the trigger (cannot fire|waits for an epoch)")
BOUNDARIES = Events.STARTED | Events.EPOCH_STARTED | Events.ITERATION_COMPLETED
BOUNDARIES |= Events.EPOCH_COMPLETED


class CrashError(Exception):
    pass


def crash(moment):
    raise CrashError


def attempt(data, folder, *plans, limits, **options):
    job = Job(data)
    if callable(make_data := options.pop("make_data", None)):
        job.data = make_data()
    if any(folder.iterdir()):  # A new process starts with other random states.
        torch.seed()
        random.seed()
    saving = fl.checkpoint(folder, job.state, resume=True, **options)
    result = job.loop.run(job.data, saving, *plans, **limits)
    return result, job.outcome(result)


def unbroken(data, *plans, limits, make_data=None):
    job = Job(data)
    return job.outcome(job.loop.run(make_data() if make_data else job.data, *plans, **limits))


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("cut", [None, 4])
def test_suspended_at_every_boundary(tmp_path, data, cut):
    limits = {"epochs": 3, "epoch_length": cut}
    pause = fl.on(BOUNDARIES, lambda moment: fl.Suspend())
    attempts = 0
    while True:
        attempts += 1
        result, outcome = attempt(data, tmp_path, pause, limits=limits)
        if result.status is not fl.Status.SUSPENDED:
            break
    assert attempts == result.iteration + 8
    assert_identical(outcome, unbroken(data, limits=limits))


@pytest.mark.parametrize("data", ["plain", "stateful", "loader", "counted"])
def test_epochs_that_a_handler_ends_early(tmp_path, data):
    limits = {"epochs": 3}
    early = fl.on(Events.ITERATION_COMPLETED(fl.per_epoch(at(2))), lambda moment: fl.EndEpoch())
    pause = fl.on(BOUNDARIES, lambda moment: fl.Suspend())
    while True:
        result, outcome = attempt(data, tmp_path, early, pause, limits=limits)
        if result.status is not fl.Status.SUSPENDED:
            break
    assert_identical(outcome, unbroken(data, early, limits=limits))


@pytest.mark.parametrize("data", ["workers", "persistent loader"])
@pytest.mark.parametrize("iteration", [6, 9])
def test_workers_that_augment(tmp_path, data, iteration):
    limits, when = {"epochs": 3}, Events.ITERATION_COMPLETED(at(iteration))
    with pytest.raises(CrashError):
        attempt(
            data, tmp_path, fl.on(Events.ITERATION_STARTED(at(11)), crash), limits=limits, when=when
        )
    assert_identical(attempt(data, tmp_path, limits=limits)[1], unbroken(data, limits=limits))


@pytest.mark.parametrize("when", [Events.ITERATION_COMPLETED(at(8)), Events.EPOCH_COMPLETED(at(1))])
def test_a_stateful_loader_with_workers_is_exact_if_they_draw_nothing(tmp_path, when):
    data, limits = "stateful workers", {"epochs": 3}
    for plans in ([fl.on(when, lambda moment: fl.Suspend())], []):
        _, outcome = attempt(data, tmp_path, *plans, limits=limits)
    assert_identical(outcome, unbroken(data, limits=limits))


def test_a_higher_limit_carries_a_finished_run_on(tmp_path):
    attempt("plain", tmp_path, limits={"epochs": 1})
    _, outcome = attempt("plain", tmp_path, limits={"epochs": 3})
    assert_identical(outcome, unbroken("plain", limits={"epochs": 3}))


def test_stateful_data_loads_nothing_that_it_skips(tmp_path):
    loaded = []

    class Noting(Augmented):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    for name, make in {"torchdata": stateful, "ours": lambda d: fl.loader(d, 8)}.items():
        (folder := tmp_path / name).mkdir()
        loaded.clear()
        for iterations in (1, 3):
            options = {"make_data": lambda make=make: fl.grouped(make(Noting()), 2)}
            attempt("plain", folder, limits={"iterations": iterations}, **options)
        assert loaded == list(range(46))


def test_only_a_long_replay_shows_its_progress(tmp_path, capsys, monkeypatch):
    for iterations in (3, 4):
        attempt("plain", tmp_path, limits={"iterations": iterations})
    assert "Finding" not in capsys.readouterr().err
    monkeypatch.setattr("fnloop._data.replay.SECONDS_UNSHOWN", 0)
    attempt("plain", tmp_path, limits={"iterations": 5})
    assert "Finding the place in the data: 100%" in capsys.readouterr().err


class Buffered(IterableDataset):
    def __iter__(self):
        buffer = []
        for index in range(len(X)):
            buffer.append((X[index], Y[index]))
            if len(buffer) > 10:
                yield buffer.pop(torch.randint(len(buffer), ()))


@pytest.mark.parametrize(
    ("make_data", "message"),
    [
        (lambda: DataLoader(Augmented(), 8, num_workers=1, persistent_workers=True), "fl.loader"),
        (lambda: stateful(Augmented(), num_workers=1), "workers' random state.*fl.loader"),
        (lambda: iter([(X, Y)] * 9), "read only once.*can be read again"),
    ],
)
def test_where_exactness_cannot_be_had_one_warning_says_why(tmp_path, make_data, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fl.LoopWarning)
        attempt("plain", tmp_path, limits={"iterations": 3}, make_data=make_data)
    with pytest.warns(fl.LoopWarning, match=message) as caught:
        attempt("plain", tmp_path, limits={"iterations": 5}, make_data=make_data)
    assert sum("bit for bit" in str(warning.message) for warning in caught) == 1


class Pools:
    """A batch sampler that shuffles each pool of so many batches when it comes to it."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for _ in range(0, 24, self.batches):
            yield from torch.randint(40, (self.batches, 4)).tolist()


@pytest.mark.filterwarnings("ignore:.*waits for an epoch to end")
@pytest.mark.parametrize(
    ("make_data", "cut"),
    [
        (lambda: DataLoader(Augmented(), batch_sampler=Pools(12)), 15),
        (lambda: DataLoader(Augmented(), batch_sampler=Pools(1), num_workers=1), 15),
        (lambda: DataLoader(Buffered(), 4), 3),
    ],
    ids=["pools", "prefetched", "buffered"],
)
def test_data_that_draws_ahead_is_refused_unless_told_to_go_on(tmp_path, make_data, cut):
    attempt("plain", tmp_path, limits={"iterations": cut}, make_data=make_data)
    with pytest.raises(ValueError, match=r"keeps global random draws.*generator of its own"):
        attempt("plain", tmp_path, limits={"iterations": cut + 1}, make_data=make_data)
    attempt("plain", tmp_path, limits={"iterations": cut + 1}, make_data=make_data, changes="apply")


class DrawnByEpoch(Augmented):
    def set_epoch(self, epoch):
        self.rows = torch.randperm(len(self))

    def __getitem__(self, index):
        return super().__getitem__(self.rows[index])


class DrawnByItself(DrawnByEpoch):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def set_epoch(self, epoch):
        self.rows = torch.randperm(len(self), generator=self.generator)


class Advancing:
    """A sampler that is told its epoch, and also counts its passes."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(40), 40))


def sampled(sampler):
    return lambda: StatefulDataLoader(Augmented(), 8, sampler=sampler)


DRAWING = {
    "for each batch": lambda: DataLoader(Augmented(), batch_sampler=Pools(1)),
    "in set_epoch": lambda: DataLoader(DrawnByEpoch(), 8),
    "in set_epoch, under fl.loader": lambda: fl.loader(DrawnByEpoch(), 8),
    "in set_epoch, from its own": lambda: fl.loader(DrawnByItself(), 8),
    "by its count of passes": lambda: DataLoader(Augmented(), 8, sampler=Advancing()),
    "torchdata's, by a batch sampler": lambda: StatefulDataLoader(
        Augmented(), batch_sampler=BatchSampler(RandomSampler(range(40)), 8, False)
    ),
    "torchdata's, for each batch": lambda: StatefulDataLoader(Augmented(), batch_sampler=Pools(1)),
    "RandomSampler": sampled(RandomSampler(range(40))),
    "SubsetRandomSampler": sampled(SubsetRandomSampler(range(40))),
    "WeightedRandomSampler": sampled(WeightedRandomSampler([1.0] * 40, 40)),
}


@pytest.mark.parametrize("draws", DRAWING)
def test_data_that_draws_its_order_is_exact(tmp_path, draws):
    for iterations in (8, 27, 30):
        limits = {"iterations": iterations}
        _, outcome = attempt("plain", tmp_path, limits=limits, make_data=DRAWING[draws])
    assert_identical(outcome[0], unbroken("plain", limits=limits, make_data=DRAWING[draws])[0])


class InPlace:
    def __init__(self):
        self.rows = list(range(40))

    def __iter__(self):
        random.shuffle(self.rows)
        return ((X[self.rows[n : n + 8]], Y[self.rows[n : n + 8]]) for n in range(0, 40, 8))


@pytest.mark.filterwarnings("ignore:.*the trigger waits for an epoch")
def test_data_that_shuffles_in_place_resumes(tmp_path):
    attempt("plain", tmp_path, limits={"iterations": 7}, make_data=InPlace)
    _, outcome = attempt("plain", tmp_path, limits={"iterations": 9}, make_data=InPlace)
    expected = unbroken("plain", limits={"iterations": 9}, make_data=InPlace)
    assert_identical(outcome[0], expected[0])


@pytest.mark.filterwarnings("ignore:.*waits for an epoch to end")
def test_data_that_replays_otherwise_is_refused(tmp_path):
    def train(iterations):
        data = InPlace()
        options = {"make_data": lambda: data, "unsaved": [data]}
        attempt("plain", tmp_path, limits={"iterations": iterations}, **options)

    train(7)
    with pytest.raises(ValueError, match=r"with another batch.*shuffles in place"):
        train(9)


class Nested:
    """A loader under any name, whose data set has a generator inside a list of transforms."""

    description = "as Hugging Face's data sets have"

    def __init__(self):
        dataset = Transformed()
        self.anything = DataLoader(dataset, 8, True, generator=torch.Generator().manual_seed(1))

    def __iter__(self):
        return iter(self.anything)


class Transformed(Augmented):
    def __init__(self):
        self.transform = SimpleNamespace(steps=[SimpleNamespace(rng=random.Random(1))])

    def __getitem__(self, index):
        return X[index] + self.transform.steps[0].rng.random(), Y[index]


def test_generators_deep_in_the_data_are_saved(tmp_path):
    for limits in ({"epochs": 1}, {"iterations": 8}, {"epochs": 3}):
        _, outcome = attempt("plain", tmp_path, limits=limits, make_data=Nested)
    assert_identical(outcome[0], unbroken("plain", limits=limits, make_data=Nested)[0])


def test_gradients_that_a_step_accumulates_by_hand_are_saved(tmp_path):
    def train(folder, iterations):
        model = noisy()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(batch, clock):
            model(batch).square().mean().backward()
            if clock.iteration % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

        saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
        fl.Loop.with_clock(step).run(X[:40].split(5), saving, iterations=iterations)
        return model.state_dict()

    for iterations in (2, 3, 7, 8):
        resumed = train(tmp_path / "broken", iterations)
    assert_identical(resumed, train(tmp_path / "whole", 8))


@pytest.mark.parametrize("zeroes_first", [False, True])
def test_gradients_that_are_zeroed_in_place_come_back(tmp_path, zeroes_first):
    """Adam goes on moving a head that has a gradient of zero, but not one that has none."""

    def train(folder, iterations):
        heads = torch.nn.ModuleList([linear(0), linear(1)])
        optimizer = torch.optim.Adam(heads.parameters())

        def step(index):
            if zeroes_first:
                optimizer.zero_grad(set_to_none=False)
            heads[index % 2](X).square().mean().backward()
            optimizer.step()
            if not zeroes_first:
                optimizer.zero_grad(set_to_none=False)

        saving = fl.checkpoint(folder, {"model": heads, "optimizer": optimizer}, resume=True)
        fl.Loop(step).run(range(9), saving, iterations=iterations)
        return heads.state_dict()

    train(tmp_path / "broken", 3)
    assert_identical(train(tmp_path / "broken", 6), train(tmp_path / "whole", 6))


PING = fl.Event[int]("ping")
REPLIES = {
    "nothing": lambda m: None,
    "end": lambda m: fl.EndEpoch(),
    "detach": lambda m: fl.Detach(),
    "emit": lambda m: fl.Emit(PING, m.iteration),
    "publish": lambda m: fl.Publish({"score": random.random()}),
    "stop": lambda m: fl.Stop() if m.iteration > 6 else None,
}
CHANGES = {
    "mode": lambda own: own.model.train(not own.model.training),
    "freeze": lambda own: own.model.bias.requires_grad_(not own.model.bias.requires_grad),
    "buffer": lambda own: own.model.offset.add_(1),
    "draw": lambda own: own.chance.random(),
    "reseed": lambda own: setattr(own, "chance", random.Random(own.chance.random())),
    "tally": lambda own: own.tally(None),
}


class Owned:
    """State that handlers change, and on all of which the step's output depends."""

    def __init__(self):
        self.model = torch.nn.BatchNorm1d(1)
        self.model.register_buffer("offset", torch.zeros(()), persistent=False)
        self.chance, self.tally = random.Random(0), Tally()

    def value(self):
        flags = self.model.training + 2 * self.model.bias.requires_grad
        return flags + self.model.offset.item() + self.chance.random() + self.tally.count


FOLLOWERS = [PING(fl.every(2)), fl.published()(fl.every(3)), fl.improved("x", mode="max")]


@pytest.mark.filterwarnings("ignore::fnloop.LoopWarning")
@settings(max_examples=settings.default.max_examples // 3)
@given(
    handlers=st.lists(st.tuples(triggers(max_count=6), st.sampled_from([*REPLIES])), max_size=4),
    changes=st.lists(st.tuples(triggers(max_count=6), st.sampled_from([*CHANGES])), max_size=3),
    saves=st.tuples(triggers(max_count=4), triggers(max_count=4)),
    length=st.integers(1, 5),
    sized=st.booleans(),
    limits=st.fixed_dictionaries(
        {"epochs": st.integers(1, 4)},
        optional={"iterations": st.integers(1, 12), "epoch_length": st.integers(1, 4)},
    ),
    breaks=st.lists(st.tuples(st.integers(1, 25), st.booleans()), max_size=3),
)
def test_any_plan_interrupted_anywhere_joins_up(
    handlers, changes, saves, length, sized, limits, breaks
):
    """Each break suspends or crashes. The trace is a fold, so a crash loses its unsaved part."""

    class Shuffled:
        def __iter__(self):
            return iter(random.sample(range(100), length))

    class Sized(Shuffled):
        def __len__(self):
            return length

    def noting(label):
        def note(trace, m):
            return [*trace, (label, repr(m.event), tuple(m.clock), dict(m.metrics))]

        return note

    def run(*extra, folder=None):
        timer, own = FakeTimer(), Owned()
        if folder:
            states = {"a": {"model": own.model}, "b": {"tally": own.tally}}
            for (name, state), when in zip(states.items(), saves, strict=True):
                extra += (fl.checkpoint(f"{folder}/{name}", state, resume=True, when=when),)

        def step(batch):
            timer.advance(1)
            return batch + torch.rand(1).item() + own.value()

        whens = [*(when for when, _ in handlers), *FOLLOWERS, BOUNDARIES | Events.COMPLETED]
        traces = [fl.fold(f"t{i}", when, [], noting(i)) for i, when in enumerate(whens)]
        acting = [fl.on(when, REPLIES[reply]) for when, reply in handlers]
        acting += [
            fl.on(when, lambda m, kind=kind: [CHANGES[kind](own), None][1])
            for when, kind in changes
        ]
        score = fl.on(Events.STARTED, lambda m: fl.Publish({"x": 0}))
        plans = (
            score,
            fl.mean("y", echo),
            fl.on(fl.published("y"), lambda m: fl.Publish({"x": m.value})),
        )
        result = fl.Loop(step, timer=timer).run(
            Sized() if sized else Shuffled(), *plans, *acting, *traces, *extra, **limits
        )
        return result, [[result.state(t) for t in traces], dict(result.history), result.status]

    def seed():
        random.seed(0)
        torch.manual_seed(0)

    seed()
    try:
        _, expected = run()
    except ValueError as error:  # Handlers may end every epoch before its first step.
        assume("never published" not in str(error))
        raise
    with tempfile.TemporaryDirectory() as folder:
        for count, crashes in [*breaks, (0, False)]:
            seen = itertools.count(1)

            def interrupt(m, seen=seen, count=count, crashes=crashes):
                if next(seen) == count:
                    return crash(m) if crashes else fl.Suspend()

            seed()
            anywhere = functools.reduce(operator.or_, [BOUNDARIES, Events.ITERATION_STARTED, PING])
            try:
                _, actual = run(fl.on(anywhere, interrupt), folder=folder)
            except CrashError:
                continue
        assert actual == expected


@pytest.mark.parametrize(
    "batch",
    [
        lambda: torch.ones(1, 3)[:, -1],
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    ],
    ids=["a column of one row", "jagged"],
)
def test_batches_of_odd_tensors_resume(tmp_path, batch):
    for iterations in (1, 2):
        saving = fl.checkpoint(tmp_path, {}, resume=True)
        result = fl.Loop(echo).run([batch()] * 2, saving, iterations=iterations)
    assert result.iteration == 2


def observed():
    return torch.nn.Sequential(linear(), PerChannelMinMaxObserver(ch_axis=1))


@pytest.mark.parametrize(
    "make", [lambda: Centring(None), lambda: Centring(torch.empty(0)), observed]
)
def test_buffers_that_the_first_batch_shapes_come_back(tmp_path, make):
    models = make(), make()
    for epochs, model in enumerate(models, 1):
        saving = fl.checkpoint(tmp_path, {"model": model}, resume=True)
        fl.Loop(model if epochs == 1 else echo).run([X], saving, epochs=epochs)
    assert_identical(*(model.state_dict() for model in models))
