"""A spike is skipped only if the losses are usual without it, and higher with it."""

import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import STEP

import fnloop as fl
from fnloop import probes

pytestmark = pytest.mark.filterwarnings("ignore:At iteration .* went back to iteration")


class Forever:
    """A sink that cannot delete a point, as many trackers cannot."""

    def __init__(self):
        self.points = set()

    def open(self, context):
        return self

    def write(self, entries):
        self.points |= {(each.step, record.value) for each in entries for record in each.records}

    def close(self, outcome):
        pass


def train(folder, data, *plans, sink=None, period=7, keep=1):
    """Each batch has its own loss, and the harm that it does to all later ones."""
    harm = [0.0]

    def step(batch):
        loss, harm[0] = batch[0] + harm[0], harm[0] + batch[1]
        return loss

    sink = sink or Forever()
    saving = fl.checkpoint(
        folder, {}, resume=True, keep=keep, when=STEP(fl.every(period)), unsaved=[sink]
    )
    result = fl.Loop(step).run(data, saving, fl.log(STEP, sink, probes.output(float)), *plans)
    return result.skipped, sink.points


def batches(count=120, **special):
    usual = {n: (1 + n % 5 / 10, 0) for n in range(1, count + 1)}
    return [
        *(usual | {n: batch for each in special.values() for n, batch in each.items()}).values()
    ]


def at(numbers, loss, harm):
    return dict.fromkeys(numbers, (loss, harm))


HEALTHY = {
    "a hard batch": at([40], 50, 0),
    "two hard batches": at([40, 42], 50, 0),
    "a hard last batch": at([120], 5, 0),
    "a curriculum's next stage": at(range(40, 121), 9, -0.05),
    "a stage near the end": at(range(110, 121), 30, -0.05),
    "a short stage": at(range(40, 50), 9, 0),
}


@pytest.mark.filterwarnings("error::fnloop.LoopWarning")
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_as_without_it(tmp_path, name):
    data = batches(special=HEALTHY[name])
    assert train(tmp_path / "a", data, fl.recover()) == train(tmp_path / "b", data)


POISONED = {
    "one": at([40], 50, 3),
    "twenty in a row": at(range(40, 60), 50, 3),
    "scattered": at([40, 41, 43, 50, 70, 72, 73, 100], 50, 3),
    "with NaN among them": at([40, 44], 50, 3) | at([42], float("nan"), 0),
    "then NaN": at([40], 50, float("nan")),
    "near the end": at([117], 50, 3),
    "the last": at([120], 50, 3),
}


@pytest.mark.parametrize("name", POISONED)
def test_exactly_the_harmful_batches_are_skipped_and_never_logged(tmp_path, name):
    data, bad = batches(special=POISONED[name]), POISONED[name]
    fresh = train(tmp_path / "b", data, fl.skip_batches(*bad))
    assert train(tmp_path / "a", data, fl.recover()) == fresh


def test_the_batch_before_the_spike_may_be_the_cause(tmp_path):
    assert train(tmp_path, batches(special=at([40], 1, 30)), fl.recover(), period=10, keep=2)[
        0
    ] == (40,)


def test_a_hard_batch_stays_beside_one_that_is_not_finite(tmp_path):
    data = batches(special=at([40], 50, 0) | at([42], float("nan"), 0))
    assert train(tmp_path, data, fl.recover())[0] == (42,)


def test_the_verdict_is_one_warning(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(tmp_path, batches(special=at([40, 41], 50, 3)), fl.recover())
    (said,) = (str(each.message) for each in caught)
    assert said.startswith("At iteration 40, the loss spiked to 50")
    assert said.endswith("skips batches 40, 41.")


@settings(max_examples=8)
@given(st.sampled_from([*HEALTHY.values(), *POISONED.values()]), st.integers(38, 119))
def test_a_run_that_is_cut_during_a_trial_ends_the_same(special, cut):
    data, sink = batches(special=special), Forever()
    with tempfile.TemporaryDirectory() as root:
        pause = fl.on(STEP(fl.at(cut)), lambda moment: fl.Suspend())
        train(Path(root, "cut"), data, fl.recover(), pause, sink=sink)
        resumed = train(Path(root, "cut"), data, fl.recover(), sink=sink)
        assert resumed == train(Path(root, "whole"), data, fl.recover())


def test_a_run_in_which_most_batches_do_harm_ends(tmp_path):
    data = batches(300, special=at([n for n in range(40, 300) if n % 4], 50, 3))
    with pytest.raises(FloatingPointError, match="training is unstable"):
        train(tmp_path, data, fl.recover())
