"""Streams that resume through a state: `fl.shuffled`, Hugging Face's and torchdata's."""

import json
import os
import threading
from functools import partial

import pytest
import torch
from data import resuming
from data.resuming import STEP, Counting
from kit import Stream, refused
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import fnloop as fl


def files_of(folder, rows):
    for part in range(4):
        lines = (json.dumps({"n": n}) for n in range(part, rows, 4))
        (folder / f"{part}.jsonl").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return files_of(tmp_path_factory.mktemp("small"), 64)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return files_of(tmp_path_factory.mktemp("large"), 1000)


def share():
    ready = torch.distributed.is_initialized()
    return (torch.distributed.get_rank(), torch.distributed.get_world_size()) if ready else (0, 1)


def streamed(folder):
    import datasets
    from datasets.distributed import split_dataset_by_node

    files = sorted(map(str, folder.glob("*.jsonl")))
    stream = datasets.IterableDataset.from_generator(rows_in, gen_kwargs={"files": files})
    return split_dataset_by_node(stream, *share())


def rows_in(files):
    for name in files:
        with open(name) as file:
            yield from map(json.loads, file)


def collating(counts):
    return Counting(counts, default_collate)


def sampler_of(folder):
    rows = range(sum(len(each.read_text().splitlines()) for each in folder.glob("*.jsonl")))
    return DistributedSampler(rows, share()[1], share()[0])


def node_of(folder, counts=os.devnull, workers=0):
    batches = nodes.Batcher(nodes.SamplerWrapper(sampler_of(folder)), 4)
    return nodes.ParallelMapper(batches, collating(counts), workers, method="thread")


KINDS = {
    "a stream": lambda f, c: DataLoader(streamed(f), 4, collate_fn=collating(c)),
    "shuffled": lambda f, c: DataLoader(fl.shuffled(streamed(f), 20), 4, collate_fn=collating(c)),
    "shuffled, with workers": lambda f, c: StatefulDataLoader(
        fl.shuffled(streamed(f), 10), 4, num_workers=2, collate_fn=collating(c)
    ),
    "shuffled batches": lambda f, c: fl.shuffled(
        DataLoader(streamed(f), 4, collate_fn=collating(c)), 5
    ),
    "torchdata's loader": lambda f, c: StatefulDataLoader(
        (sampler := sampler_of(f)).dataset, 4, sampler=sampler, collate_fn=collating(c)
    ),
    "nodes": lambda f, c: nodes.Loader(node_of(f, c)),
    "nodes, with workers": lambda f, c: nodes.Loader(node_of(f, c, 2)),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_it_resumes_with_no_sample_lost_or_repeated(tmp_path, small, kind):
    seen = resuming.assert_resumes(tmp_path, partial(KINDS[kind], small, os.devnull), 16)
    epochs = [[n for rows in seen[at : at + 16] for n in rows] for at in (0, 16, 32)]
    assert all(sorted(each) == [*range(64)] for each in epochs)
    assert kind == "a stream" or epochs[0] != epochs[1] != epochs[2]


@each_kind
def test_passes_that_end_early_and_rollbacks(tmp_path, small, kind):
    resuming.assert_leaves_passes_and_rolls_back(tmp_path, partial(KINDS[kind], small, os.devnull))


@each_kind
def test_it_loads_nothing_that_it_skips(tmp_path, large, kind):
    resuming.assert_loads_little(tmp_path, partial(KINDS[kind], large), 200, 30)


def on_two_ranks(folder, small, kind):
    return resuming.assert_resumes(folder, partial(KINDS[kind], small, os.devnull), 8)


@pytest.mark.parametrize("kind", ["shuffled", "torchdata's loader", "nodes"])
def test_on_two_ranks_each_has_its_own_share(two, tmp_path, small, kind):
    shares = two(on_two_ranks, tmp_path, small, kind)
    assert sorted(n for own in shares for rows in own[:8] for n in rows) == [*range(64)]


@pytest.mark.parametrize("kind", ["plain", "shuffled", "without a state"])
def test_nodes_around_a_stream(tmp_path, small, kind):
    def make():
        stream = (
            Stream([{"n": n} for n in range(64)]) if kind == "without a state" else streamed(small)
        )
        rows = nodes.IterableWrapper(stream if kind == "plain" else fl.shuffled(stream, 9))
        return nodes.Loader(nodes.Mapper(nodes.Batcher(rows, 4), default_collate))

    resuming.assert_resumes(tmp_path, make, 16)


def test_a_bare_node(tmp_path, large):
    resuming.assert_loads_little(tmp_path, partial(node_of, large), 200, 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_buffer_around_a_stream_without_a_state_is_replayed(tmp_path, workers):
    def make():
        return DataLoader(fl.shuffled(Stream(range(64)), 20), 4, num_workers=workers)

    resuming.assert_resumes(tmp_path, make, 16)


def test_a_buffer_moves_a_sample_no_further_ahead_than_its_size():
    torch.manual_seed(0)
    order = [*fl.shuffled(range(1000), 10)]
    assert max(n - place for place, n in enumerate(order)) == 9
    assert [*fl.shuffled(range(5), 1)] == [*range(5)]


def test_a_buffer_of_samples_that_cannot_be_saved_is_refused_after_one_step(tmp_path, small):
    data = fl.shuffled(streamed(small).map(lambda row: {"n": object()}), 5)
    with refused(TypeError, "could not load back safely"):
        fl.Loop(id).run(
            data, fl.checkpoint(tmp_path, resume=True), fl.on(STEP(fl.at(2)), pytest.fail)
        )


@pytest.mark.parametrize("prefetches", [False, True])
def test_a_pass_that_ends_early_leaves_no_thread_to_read_from_the_next(tmp_path, prefetches):
    readers, left = set(), []

    class Noting(DistributedSampler):
        def __iter__(self):
            for thread in readers - {threading.current_thread()}:
                thread.join(5)
                left.append(thread.is_alive())
            return (readers.add(threading.current_thread()) or n for n in super().__iter__())

    node = nodes.Batcher(nodes.SamplerWrapper(Noting(range(64), 1, 0)), 4)
    node = nodes.Prefetcher(node, 2) if prefetches else nodes.ParallelMapper(node, list, 2)
    early = fl.on(resuming.STEP(fl.per_epoch(fl.at(5))), lambda moment: fl.EndEpoch())
    saving = fl.checkpoint(tmp_path, resume=True, when=resuming.THIRD, unsaved=[readers, left])
    fl.Loop(len).run(nodes.Loader(node), saving, early, epochs=3)
    assert left
    assert not any(left)
