"""The file: who else can read it, what it can hold, and what else we can read."""

import collections
import dataclasses
import enum
import pathlib
import shutil
from typing import NamedTuple

import attrs
import numpy as np
import pytest
import torch
from checkpoint.job import Job
from checkpoint.test_safety import Holder
from models import assert_identical, echo, linear, noisy, state_of
from torch import nn
from torchmetrics import MetricCollection, MinMaxMetric
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryPrecision

import fnloop as fl
from fnloop import Events

FIXTURES = pathlib.Path(__file__).parent / "formats"


def saved(folder, state, *plans):
    fl.Loop(echo).run([1], fl.checkpoint(folder, state, resume=False), *plans)
    return fl.latest_checkpoint(folder)


def test_plain_torch_reads_it_without_wrappers_prefixes(tmp_path):
    job = Job()
    job.loop.run(job.data)
    inner = nn.Sequential(torch.compile(job.model[0], backend="eager"), *job.model[1:])
    wrapped = torch.compile(nn.DataParallel(inner), backend="eager")
    path = saved(tmp_path, {**job.state, "model": wrapped})
    contents = torch.load(path, weights_only=True)
    assert [*contents] == ["model", "optimizer", "scheduler", "__fnloop__"]
    assert contents["__fnloop__"]["format"] == 3
    fresh = Job()
    for key, each in fresh.state.items():
        each.load_state_dict(contents[key])
    assert_identical(state_of(fresh.model), state_of(job.model))
    assert type(fresh.optimizer.param_groups[0]["lr"]) is float

    nn.init.zeros_(job.model[0].weight)
    fl.load_checkpoint(path, {"model": wrapped})
    assert_identical(state_of(job.model), state_of(fresh.model))


def test_a_submodule_called_module_keeps_its_name(tmp_path):
    model = nn.ModuleDict({"module": linear()})
    assert [*torch.load(saved(tmp_path, {"m": model}))["m"]] == ["module.weight", "module.bias"]


def test_ignite_reads_ours_and_we_read_ignites(tmp_path):
    from ignite.engine import Engine
    from ignite.handlers import Checkpoint, DiskSaver

    job, theirs, ours, alone = Job(), Job(), Job(), noisy(5)
    job.loop.run(job.data)
    Checkpoint.load_objects(theirs.state, torch.load(saved(tmp_path / "ours", job.state)))
    for folder, state in {"several": theirs.state, "one": {"model": theirs.model}}.items():
        Checkpoint(state, DiskSaver(tmp_path / folder))(Engine(print))
    fl.load_checkpoint(*(tmp_path / "several").iterdir(), ours.state)
    fl.load_checkpoint(*(tmp_path / "one").iterdir(), {"model": alone})
    assert_identical(state_of(ours.model, alone), state_of(job.model, job.model))
    assert_identical(ours.optimizer.state_dict()["state"], job.optimizer.state_dict()["state"])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_a_bare_state_dict_loads(tmp_path, prefix):
    torch.save({prefix + k: v for k, v in linear(1).state_dict().items()}, tmp_path / "bare.pt")
    fl.load_checkpoint(tmp_path / "bare.pt", model := linear(2))
    assert_identical(state_of(model), state_of(linear(1)))


def test_a_file_from_a_gpu_loads_here(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save({"model": linear(1).state_dict()}, tmp_path / "gpu.pt")
    fl.load_checkpoint(tmp_path / "gpu.pt", {"model": (model := linear(2))})
    assert_identical(state_of(model), state_of(linear(1)))


def test_weights_that_fit_can_be_taken(tmp_path):
    path = saved(tmp_path, {"net": noisy(1)})
    model = nn.Sequential(*noisy(2)[:4], nn.Linear(8, 5))
    with pytest.warns(fl.LoopWarning, match="of another shape: 4.weight, 4.bias"):
        fl.load_checkpoint(path, model, strict=False)
    assert_identical(state_of(model[0]), state_of(noisy(1)[0]))
    with pytest.raises(KeyError, match=r"has no \['model'\].*\['net'\]"):
        fl.load_checkpoint(path, {"model": model})
    fl.load_checkpoint(tmp_path, from_the_folder := noisy(3))
    assert_identical(state_of(from_the_folder[0]), state_of(model[0]))


def test_nothing_is_unpickled_unsafely(tmp_path):
    class Trap:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "sprung",)

    torch.save({"model": Trap()}, path := tmp_path / "iteration-00000001.pt")
    with pytest.raises(ValueError, match="not safe to load"):
        fl.load_checkpoint(path, {"model": linear()})
    with pytest.raises(ValueError, match="not safe to load"):
        fl.Loop(echo).run([1], fl.checkpoint(tmp_path, {}, resume=True))
    assert not (tmp_path / "sprung").exists()


class Pair(NamedTuple):
    left: object
    right: object


@attrs.frozen
class Private:
    _secret: object


class Colour(enum.Enum):
    RED = (1, 0, 0)


def local():
    @dataclasses.dataclass(frozen=True)
    class Local:
        value: object

    return Local(np.float32(0.1))


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**100, -0.0, 1j, "é", b"", b"\xff", torch.bfloat16, torch.Size([2])],
        [np.float32(0.1), np.int64(3), np.bool_(True), np.str_("a")],
        [np.arange(4, dtype=np.uint32)[::-1], np.array(["a", "bc"]), np.array(1.5)],
        [{1, 2}, frozenset([(1, 2)]), collections.deque([1], maxlen=3), range(1, 9, 2)],
        [collections.defaultdict(list, a=[Pair(1, 2)]), collections.Counter("aab")],
        {(1, 2): Colour.RED, Colour.RED: pathlib.Path("a/b"), np.int8(3): {None: {1}}},
        Pair(Private(Pair(1, torch.ones(2, dtype=torch.bfloat16))), local()),
        torch.eye(2).to_sparse(),
    ],
)
def test_a_folds_state_comes_back_with_its_types(tmp_path, value):
    fold = fl.fold("state", Events.STARTED, None, lambda state, moment: value)
    torch.load(saved(tmp_path, {}, fold), weights_only=True)
    result = fl.Loop(echo).run([1], fl.checkpoint(tmp_path, {}, resume=True), fold, epochs=2)
    assert repr(result.state(fold)) == repr(value)


@dataclasses.dataclass
class Cached:
    size: int

    def __post_init__(self):
        self.cache = {self.size}


def test_huge_integers_empty_arrays_and_attributes_beside_fields_come_back(tmp_path):
    huge = [1 << 3000, [1, -(1 << 2040)], {1 << 2040: None, "a": 1 << 2040}]
    path = saved(tmp_path, {"own": Holder([huge, np.empty((0, 3), np.uint32), Cached(2)])})
    fl.load_checkpoint(path, {"own": (holder := Holder(None))})
    numbers, array, record = holder.value
    assert (numbers, array.shape, vars(record)) == (huge, (0, 3), {"size": 2, "cache": {2}})


def test_a_result_that_cannot_be_saved_is_left_out_with_a_warning(tmp_path):
    publish = fl.on(Events.STARTED, lambda m: fl.Publish({"odd": object(), "eye": torch.eye(2)}))
    with pytest.warns(fl.LoopWarning, match="'odd' is a object"):
        saved(tmp_path, {}, publish)
    result = fl.Loop(echo).run([1], fl.checkpoint(tmp_path, {}, resume=True), epochs=2)
    assert_identical(dict(result.results), {"eye": torch.eye(2)})


class Largest:
    def reset(self):
        self.seen = []

    def update(self, scores, labels):
        self.seen.append(scores.max())

    def compute(self):
        return max(self.seen)


@pytest.mark.parametrize(
    "make",
    [
        BinaryAUROC,
        lambda: MetricCollection([BinaryAccuracy(), BinaryPrecision()]),
        lambda: MinMaxMetric(BinaryAccuracy()),
        lambda: BinaryAccuracy() + BinaryPrecision(),
        Largest,
    ],
)
def test_metric_objects_resume_in_mid_epoch(tmp_path, make):
    torch.manual_seed(0)
    data = [(torch.rand(9) / (1 + n), torch.randint(2, (9,))) for n in range(3)]
    loop = fl.Loop(echo).using(fl.metric("m", make(), echo))
    pause = fl.on(Events.ITERATION_COMPLETED(fl.at(2, 4)), lambda m: fl.Suspend())
    for _ in range(3):
        result = loop.run(data, fl.checkpoint(tmp_path, {}, resume=True), pause, epochs=2)
    assert result.history == loop.run(data, epochs=2).history


def test_tied_weights_are_saved_once_and_wide_optimizer_state_stays_wide(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).bfloat16()
        model[1].weight = model[0].weight
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    first, second = build(), build()
    first["optimizer"].state[first["model"][0].weight]["master"] = torch.full((2, 2), 1.001)
    weights = torch.load(path := saved(tmp_path, first))["model"]
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()
    fl.load_checkpoint(path, second)
    assert_identical(state_of(*second.values()), state_of(*first.values()))


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("*/")), ids=lambda path: path.name)
def test_a_file_of_each_released_format_resumes(tmp_path, fixture):
    """Each was written by `Job("loader")`, suspended at iteration 8 of 3 epochs."""
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    whole = Job("loader")
    # A loader without a seed had the seed 0 then, and a stored run keeps that.
    expected = whole.loop.run(fl.loader(whole.data.dataset, 8, shuffle=True, seed=0), epochs=3)
    job = Job("loader")
    nn.init.zeros_(job.model[4].weight)
    result = job.loop.run(job.data, fl.checkpoint(tmp_path, job.state, resume=True), epochs=3)
    # Another processor may round otherwise, which Adam magnifies in the bias before batch norm.
    for name in ("loss", "smooth"):
        assert result.history[name] == tuple(
            pytest.approx(p, abs=1e-3) for p in expected.history[name]
        )
    torch.testing.assert_close(job.model[4].weight, whole.model[4].weight, rtol=0, atol=1e-3)
    assert (result.iteration, len(result.history["val/accuracy"])) == (18, 3)
