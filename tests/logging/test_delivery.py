"""The queue between training and a tracker, with a tracker whose faults the test controls."""

import threading

import pytest

import fnloop as fl
from fnloop import Events, probes, sinks
from fnloop._logging import writer_thread

STEP = Events.ITERATION_COMPLETED
REMEDY = "Check that the tracker answers and accepts them, or log less often."


class Tracker:
    """A sink that is its own writer."""

    def __init__(self, check=lambda entries: None):
        self.client = self
        self.check = check
        self.batches = []
        self.arrived = threading.Event()
        self.outcome = None

    def open(self, context):
        return self

    def write(self, entries):
        self.check(entries)
        self.batches.append([record.value for entry in entries for record in entry.records])
        self.arrived.set()

    def close(self, outcome):
        self.outcome = outcome

    @property
    def values(self):
        return [value for batch in self.batches for value in batch]


def run(tracker, step=float, steps=8, flush=False):
    link = sinks.connect(tracker)
    plans = [link, fl.log(STEP, tracker, probes.output(lambda out: out))]
    if flush:
        plans.append(fl.on(STEP, link.flush, stage=fl.Stage.REPORT))
    return fl.Loop(step).run(range(1, steps + 1), *plans)


def messages(caught):
    return [str(warning.message) for warning in caught]


def test_a_tracker_that_fails_during_steps_3_to_5():
    current = []

    def check(entries):
        if 3 <= current[-1] <= 5:
            raise RuntimeError("down")

    tracker = Tracker(check)
    with pytest.warns(fl.LoopWarning, match="Tracker failed with RuntimeError") as caught:
        result = run(tracker, lambda n: current.append(n) or n, flush=True)
    assert len(caught) == 1
    assert (result.iteration, tracker.values) == (8, [*range(1, 9)])


def test_a_stuck_tracker_does_not_stall_training_and_gets_batches():
    release = threading.Event()
    tracker = Tracker(lambda entries: release.wait())
    run(tracker, lambda n: (n == 500 and release.set()) or n, steps=500)
    assert tracker.values == [*range(1, 501)]
    assert len(tracker.batches) <= 3


def test_records_arrive_without_being_asked_for():
    tracker = Tracker()
    run(tracker, lambda n: n == 1 or tracker.arrived.wait(60), steps=2)
    assert tracker.batches == [[1], [True]]


def test_a_full_queue_drops_and_counts(monkeypatch):
    monkeypatch.setattr(writer_thread, "CAPACITY", 10)
    release = threading.Event()
    tracker = Tracker(lambda entries: release.wait())
    log = fl.log(STEP, tracker, probes.output(lambda out: out))
    with pytest.warns(fl.LoopWarning) as caught:
        fl.Loop(float).run(range(25), log, fl.on(Events.COMPLETED, lambda moment: release.set()))
    assert tracker.values == [*range(10)]
    assert messages(caught)[1:] == [f"Tracker dropped 15 of 25 records. {REMEDY}"]


def test_a_tracker_that_never_returns_is_given_up_and_the_run_still_ended(monkeypatch):
    def check(entries):
        raise ConnectionError("gone")

    monkeypatch.setattr(writer_thread, "SECONDS_TO_RECOVER", 0.01)
    tracker = Tracker(check)
    with pytest.warns(fl.LoopWarning) as caught:
        run(tracker, flush=True)
    assert "dropped 8 of 8 records. The last error was ConnectionError" in messages(caught)[-1]
    assert tracker.outcome == "finished"


def test_a_tracker_that_hangs_holds_up_neither_a_flush_nor_the_end(monkeypatch):
    monkeypatch.setattr(writer_thread, "SECONDS_TO_RECOVER", 0.01)
    monkeypatch.setattr(writer_thread, "SECONDS_TO_FLUSH", 0.01)
    release = threading.Event()
    with pytest.warns(fl.LoopWarning, match="dropped 8 of 8"):
        run(Tracker(lambda entries: release.wait()), flush=True)
    release.set()


def test_a_refused_record_does_not_take_others_with_it():
    def check(entries):
        if any(record.value == 3 for entry in entries for record in entry.records):
            raise ValueError("not 3")

    tracker = Tracker(check)
    with pytest.warns(fl.LoopWarning) as caught:
        run(tracker, steps=5)
    assert tracker.values == [1, 2, 4, 5]
    assert "refused 'output'" in messages(caught)[0]
    assert messages(caught)[1:] == [f"Tracker dropped 1 of 5 records. {REMEDY}"]


def test_a_failure_to_close_is_a_warning():
    tracker = Tracker()
    tracker.close = lambda outcome: 1 / 0
    with pytest.warns(fl.LoopWarning, match="could not end its run"):
        assert run(tracker).iteration == 8


def test_no_thread_outlives_the_run():
    before = set(threading.enumerate())
    during = []
    run(Tracker(), lambda n: during.extend(set(threading.enumerate()) - before) or n, steps=1)
    [thread] = during
    thread.join(60)
    assert not thread.is_alive()
