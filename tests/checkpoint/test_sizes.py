"""Checkpoints of many small tensors, and of large results."""

import itertools
import zipfile
from collections import deque

import pytest
import torch
from kit import EPOCH, STEP, record, run
from models import assert_identical

import fnloop as fl
from fnloop._torch.digests import digest, digests_of_tensors


def test_many_small_tensors_share_a_few_parts_of_the_file_and_come_back_apart(tmp_path):
    rows = [torch.randn(n % 5, 2).to([torch.float32, torch.int8][n % 2]) for n in range(1, 3000)]
    rows = [each for each in rows if each.numel()]
    memory = deque(itertools.pairwise(rows))
    run(1, fl.checkpoint(tmp_path, {"memory": memory}, resume=True))
    path = fl.latest_checkpoint(tmp_path)
    assert len(zipfile.ZipFile(path).namelist()) < 300
    assert_identical(torch.load(path)["memory"], [*memory])
    run(1, fl.checkpoint(tmp_path, {"memory": (loaded := deque())}, resume=True), epochs=2)
    assert_identical([*loaded], [*memory])
    assert loaded[-2][1] is loaded[-1][0]
    assert all(a.untyped_storage().nbytes() == a.nbytes for a, _ in loaded)


def predicting(**options):
    every = fl.collect("all", lambda out: torch.ones(100_000))
    return fl.evaluate("val", float, [1], every, **options)


def large_files(folder, *plans):
    result = run(3, *plans, fl.checkpoint(folder, resume=True, when=STEP, keep=None), epochs=2)
    assert len(result.results["val/all"][0]) == 100_000
    return [n for n, p in enumerate(sorted(folder.glob("*.pt")), 1) if p.stat().st_size > 400_000]


def test_an_evaluations_items_are_saved_once(tmp_path):
    reading = fl.on(EPOCH, lambda moment: moment.results["val/all"] and None)
    assert large_files(tmp_path, predicting(), reading) == [4, 6]
    (tmp_path / "iteration-00000006.pt").unlink()
    assert large_files(tmp_path, predicting(), reading) == [4, 6]


@pytest.mark.parametrize(
    "plans",
    [
        [predicting(when=EPOCH)],
        [predicting(), record([], STEP, lambda moment: "val/all" in moment.results)],
    ],
)
def test_they_stay_if_a_resumed_run_might_miss_them(tmp_path, plans):
    assert large_files(tmp_path, *plans) == [4, 5, 6]


def test_a_finished_epochs_items_are_in_its_file_once(tmp_path):
    every = fl.collect("all", lambda out: torch.ones(100_000))
    run(2, every, fl.checkpoint(tmp_path, resume=True))
    assert 800_000 < fl.latest_checkpoint(tmp_path).stat().st_size < 900_000


@pytest.mark.parametrize("read", [digest, lambda each: digests_of_tensors([each])])
def test_a_tensor_can_be_resized_after_its_digest(read):
    """A quantisation observer does that to its buffers."""
    before = read(tensor := torch.ones(3))
    assert read(tensor.resize_(100).fill_(1)) != before


def test_a_listed_buffers_deque_is_in_the_file_once(tmp_path):
    class Buffer:
        def __init__(self):
            self.rows = deque()

        def state_dict(self):
            return {"rows": self.rows}

        def load_state_dict(self, state):
            self.rows = state["rows"]

    buffer = Buffer()
    saving = fl.checkpoint(tmp_path, {"buffer": buffer}, resume=True)
    fl.Loop(lambda batch: buffer.rows.append(torch.ones(100_000))).run([1], saving)
    assert 400_000 < fl.latest_checkpoint(tmp_path).stat().st_size < 500_000


class Corpus(torch.utils.data.Dataset):
    def __init__(self, text):
        self.text = text

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ord(self.text[index])


def test_another_long_text_is_noticed_by_a_sample_of_it(tmp_path):
    def train(text, epochs):
        run(fl.loader(Corpus(text), 2), fl.checkpoint(tmp_path, resume=True), epochs=epochs)

    train("ab" * 10**6, 1), train("ab" * 10**6, 2)
    with pytest.raises(ValueError, match="the data differs"):
        train("ba" * 10**6, 3)
