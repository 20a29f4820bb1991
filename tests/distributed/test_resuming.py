"""Checkpoints of several ranks."""

import copy
import os
import pathlib
import pickle
import random
import sys
import time
import warnings
import zlib

import numpy as np
import pytest
import torch
from checkpoint.job import Augmented
from checkpoint.test_safety import Holder
from distributed.cluster import rank, weights, wrapped
from models import assert_identical, forward_of, linear, noisy
from torch.utils.data import DataLoader, DistributedSampler
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import Events, at
from fnloop._checkpoint.stores.folder import Folder

EACH = Events.ITERATION_COMPLETED


def train(folder, kind, sampler=False, pause_at=None, *plans):
    plain = noisy()
    average, model = wrapped(copy.deepcopy(plain), kind), wrapped(plain, kind)
    torch.manual_seed(rank())
    random.seed(rank())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    if sampler:
        data = DataLoader(Augmented(), 4, sampler=DistributedSampler(Augmented()), drop_last=True)
    else:
        data = fl.loader(Augmented(), 4, shuffle=True)
    scores = fl.plan(
        fl.mean("loss", lambda out: out.loss),
        fl.metric("accuracy", MulticlassAccuracy(3), lambda out: (out.prediction, out.target)),
    )
    np.random.seed(rank())  # noqa: NPY002 - the global one
    state = {"model": model, "optimizer": optimizer, "average": average}
    evaluator = fl.Loop(forward_of(model)).using(scores)
    result = fl.Loop(fl.train_step(forward_of(model), model, optimizer)).run(
        data,
        scores,
        fl.ema(model, average, decay=0.5),
        fl.evaluate("val", evaluator, fl.loader(Augmented(), 8), model=model),
        fl.checkpoint(folder, state, resume=True),
        fl.keep_best(folder, {"model": model}, "val/loss", mode="min"),
        fl.on(EACH, lambda m: fl.Suspend() if m.iteration == pause_at else None),
        *plans,
        epochs=3,
    )
    return weights(model), weights(average), dict(result.history)


@pytest.mark.parametrize(("kind", "sampler"), [("ddp", False), ("ddp", True), ("fsdp", False)])
def test_a_run_resumes_bit_for_bit_on_every_rank(cluster, tmp_path, kind, sampler):
    for pause_at in (2, 7, None):
        resumed = cluster(train, tmp_path / "broken", kind, sampler, pause_at)
    assert_identical(resumed, cluster(train, tmp_path / "whole", kind, sampler))
    names = [path.name for path in (tmp_path / "broken").iterdir()]
    assert (len(names), sum(".shards-" in name for name in names)) == (
        (7, 3) if kind == "fsdp" else (4, 0)
    )


def orders(folder, epochs):
    seen = []
    data = DataLoader(range(12), 3, sampler=DistributedSampler(range(12)))
    fl.Loop(seen.append).run(
        data, fl.checkpoint(folder, {}, resume=True, unsaved=[seen]), epochs=epochs
    )
    return torch.cat(seen).tolist()


def test_a_distributed_sampler_goes_on_with_the_next_epochs_order(two, tmp_path):
    two(orders, tmp_path / "a", 2)
    assert two(orders, tmp_path / "a", 3) == [own[12:] for own in two(orders, tmp_path / "b", 3)]


def own_buffer(folder, epochs):
    buffer = Holder([])
    saving = fl.checkpoint(folder, {"buffer": buffer}, resume=True)
    fl.Loop(lambda batch: buffer.value.append(rank())).run([0], saving, epochs=epochs)
    return buffer.value


def test_each_rank_gets_its_own_state_of_a_users_object_back(three, tmp_path):
    three(own_buffer, tmp_path, 1)
    assert three(own_buffer, tmp_path, 2) == [[0, 0], [1, 1], [2, 2]]


def owned_state(folder, *plans):
    model, chance, tally = wrapped(noisy(), "ddp"), random.Random(rank()), Holder(0)
    accuracy, optimizer = MulticlassAccuracy(3), torch.optim.Adam(model.parameters())
    forward = forward_of(model)

    def count(moment):
        accuracy.update(moment.output.prediction, moment.output.target)
        tally.value += chance.random()

    fl.Loop(fl.train_step(lambda b: forward((b[0] * chance.random(), b[1])), model, optimizer)).run(
        fl.loader(Augmented(), 4),
        fl.on(EACH, count),
        fl.on(EACH(at(2)), lambda m: model.module[1].eval()),
        fl.checkpoint(folder / "a", {"model": model, "optimizer": optimizer}, resume=True),
        fl.checkpoint(folder / "b", {"accuracy": accuracy, "tally": tally}, resume=True),
        *plans,
        epochs=2,
    )
    return weights(model), accuracy.tp, tally.value


def test_each_rank_gets_its_modes_generators_and_metrics_back_from_two_plans(two, tmp_path):
    two(owned_state, tmp_path / "paused", fl.on(EACH(at(4)), lambda m: fl.Suspend()))
    assert_identical(two(owned_state, tmp_path / "paused"), two(owned_state, tmp_path / "whole"))


def on_rank_0_only(folder):
    with pytest.raises(ValueError, match=r"different numbers of checkpoint plans: \[1, 0\]"):
        fl.Loop(str).run([0], *[fl.checkpoint(folder, {}, resume=True)] * (rank() == 0))


def test_a_checkpoint_on_one_rank_only_is_refused(two, tmp_path):
    two(on_rank_0_only, tmp_path)


def sparse(folder):
    model = wrapped(torch.nn.Embedding(4, 2, sparse=True), "ddp")
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    step = fl.train_step(lambda batch: model(batch).sum(), *state.values())
    return fl.Loop(step).run([torch.arange(3)], fl.checkpoint(folder, state, resume=True)).iteration


def test_where_ddp_cannot_be_exact_it_trains_with_a_warning(three, tmp_path):
    iterations, (said,) = three(saying, "sparse", tmp_path)[0]
    assert (iterations, "sparse gradients" in said) == (1, True)


def saying(function, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fl.LoopWarning)
        value = globals()[function](*arguments)
    return value, [str(w.message) for w in caught if w.category is fl.LoopWarning]


def samples_seen(folder, pause_at):
    seen = []
    fl.Loop(lambda batch: seen.extend(batch.tolist())).run(
        fl.loader(range(47), 3, shuffle=True),
        fl.checkpoint(folder, {}, resume=True, unsaved=[seen]),
        fl.on(EACH, lambda m: fl.Suspend() if m.iteration == pause_at else None),
    )
    return seen


def test_another_number_of_ranks_neither_repeats_nor_drops_a_sample(two, three, tmp_path):
    parts = two(saying, "samples_seen", tmp_path, 2) + three(saying, "samples_seen", tmp_path, 4)
    parts += [saying("samples_seen", tmp_path, 5), *two(saying, "samples_seen", tmp_path, None)]
    assert sorted(n for seen, _ in parts for n in seen) == list(range(47))
    (said,) = parts[2][1]
    assert "from 2 rank(s), and this run has 3. No longer exact are the random draws" in said
    assert "To resume exactly, run on 2 rank(s)" in said


@pytest.mark.parametrize(("kind", "sampler"), [("ddp", True), ("fsdp", False)])
def test_weights_carry_over_to_another_number_of_ranks(two, three, tmp_path, kind, sampler):
    before = two(train, tmp_path, kind, sampler, 5)[0][0]
    fl.load_checkpoint(fl.latest_checkpoint(tmp_path), {"model": (alone := noisy(1))})
    assert_identical(weights(alone), before)
    (after, _, history), (said,) = three(saying, "train", tmp_path, kind, sampler)[0]
    assert ("may be repeated" in said) == sampler
    assert len(history["val/loss"]) == 3
    assert 0 < (after["0.weight"] - before["0.weight"]).abs().max() < 0.12


def test_a_sharded_checkpoint_counts_only_if_every_shard_is_sound(two, tmp_path):
    expected = two(train, tmp_path / "whole", "fsdp")
    two(train, tmp_path, "fsdp", False, 8)
    (shard,) = tmp_path.glob("iteration-00000008.pt.shards-*/__1_0.distcp")
    shard.write_bytes(shard.read_bytes()[:-1])
    (leftover := tmp_path / "iteration-00000009.pt.shards-0123abcd").mkdir()
    resumed = two(saying, "train", tmp_path, "fsdp")
    assert_identical([value for value, _ in resumed], expected)
    assert "Going on from iteration-00000006.pt" in resumed[0][1][0]
    assert not leftover.exists()


def test_the_shards_index_is_not_unpickled_unsafely(two, tmp_path):
    two(train, tmp_path, "fsdp", False, 1)
    path = fl.latest_checkpoint(tmp_path)
    contents = torch.load(path)
    (index,) = tmp_path.glob("iteration-*/.metadata")
    index.write_bytes(pickle.dumps(random.Random()))
    contents["__fnloop__"]["shards"]["checksums"][".metadata"] = zlib.crc32(index.read_bytes())
    torch.save(contents, path)
    with pytest.raises(ValueError, match=r"random.Random, which is unsafe"):
        fl.load_checkpoint(path, {"model": noisy()})


def loaded_into_shards(path):
    model = wrapped(noisy(1), "fsdp")
    fl.load_checkpoint(path, model)
    return weights(model)


def test_a_plain_file_loads_into_a_sharded_model(two, tmp_path):
    torch.save(noisy().state_dict(), tmp_path / "plain.pt")
    assert_identical(two(loaded_into_shards, tmp_path / "plain.pt"), [weights(noisy())] * 2)


def main(folder, kind):
    """Under torchrun: one rank is killed at some iteration of the first attempt."""
    is_first, draws = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", random.Random(kind)
    victim, iteration = draws.randrange(2), draws.randrange(2, 12)

    def die(moment):
        if is_first and moment.rank == victim:
            os.kill(os.getpid(), 9)

    if not is_first and os.environ["RANK"] == "0":
        time.sleep(2)  # The other rank then finds this one's earlier address, if that is left.
    torch.distributed.init_process_group("gloo")
    outcome = train(folder, kind, False, None, fl.on(EACH(at(iteration)), die))
    pathlib.Path(folder, f"rank {rank()}").write_bytes(pickle.dumps(outcome))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])


def pause(iteration):
    return fl.on(EACH, lambda m: fl.Suspend() if m.iteration == iteration else None)


def on_texts(folder, pause_at):
    """The batches have no size of their own, and the last differs between the ranks."""
    model = wrapped(linear(), "ddp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def forward(batch):
        return model(torch.tensor([[float(len(t))] * 4 for t in batch["text"]])).square().mean()

    data = fl.loader([{"text": "a" * (i % 7)} for i in range(19)], 4)
    saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
    fl.Loop(fl.train_step(forward, model, optimizer)).run(data, saving, pause(pause_at))
    return weights(model)


def accumulating_shards_by_hand(folder, pause_at):
    model = wrapped(noisy(), "fsdp")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch, clock):
        model(batch[0]).square().mean().backward()
        if clock.iteration % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()

    saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
    fl.Loop.with_clock(step).run(fl.loader(Augmented(), 4), saving, pause(pause_at))
    return weights(model)


def counting(folder, pause_at):
    """Written out without a comma, the two ranks' states are alike."""
    holder = Holder(None)
    keeping = fl.on(Events.STARTED, lambda m: setattr(holder, "value", [[1, 11], [11, 1]][rank()]))
    saving = fl.checkpoint(folder, {"own": holder}, resume=True)
    fl.Loop(str).run(range(2), keeping, saving, pause(pause_at))
    return holder.value


@pytest.mark.parametrize("job", [on_texts, accumulating_shards_by_hand, counting])
def test_what_differs_between_ranks_resumes_bit_for_bit(two, tmp_path, job):
    two(job, tmp_path / "broken", 1)
    assert_identical(two(job, tmp_path / "broken", None), two(job, tmp_path / "whole", None))


class SpoiltOnTheWay(Folder):
    def fetch(self, name):
        data = super().fetch(name).read_bytes()
        own = self.path.parent / f"download-{rank()}"
        own.write_bytes(data.replace(b"sound", b"wrong") if rank() else data)
        return own


def downloading(folder, epochs):
    saving = fl.checkpoint(SpoiltOnTheWay(folder), {"own": Holder("sound")}, resume=True)
    try:
        fl.Loop(str).run([1], saving, epochs=epochs)
    except (ValueError, RuntimeError) as error:
        return str(error)


def test_each_rank_verifies_its_own_download(two, tmp_path):
    assert two(downloading, tmp_path / "store", 1) == [None, None]
    assert all("download-1 is damaged" in said for said in two(downloading, tmp_path / "store", 2))
