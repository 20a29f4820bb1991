import attrs
import pytest
from kit import EPOCH, STEP, nothing, record, run

import fnloop as fl
from fnloop import Clock, Events, Tick, after, at, before, between, every, geometric, per_epoch
from fnloop.testing import trace


@pytest.mark.parametrize(
    ("only", "counts"),
    [
        (every(7), (7, 14, 21)),
        (at(9, 1, 9, 99), (1, 9)),
        (at(), ()),
        (before(1), ()),
        (before(3), (1, 2)),
        (after(23), (24, 25)),
        (after(0), tuple(range(1, 26))),
        (between(4, 6), (4, 5, 6)),
        (between(4, 4), (4,)),
        (geometric(3, 2), (3, 6, 12, 24)),
        (geometric(1, 1.4), (1, 2, 3, 4, 5, 8, 11, 15, 21)),
        (geometric(2, 1e300), (2,)),
        (every(10).shift(1), (11, 21)),
        (every(10).shift(-1), (9, 19)),
        (at(1, 5).shift(-2).shift(2), (5,)),
        (at(1, 5).shift(2).shift(-2), (1, 5)),
        (at(1, 5).shift(-1).shift(-1), (3,)),
        (~after(1).shift(2), (1, 2, 3)),
        (every(3) & before(10), (3, 6, 9)),
        (every(5) & after(9) & before(21), (10, 15, 20)),
        (every(10) | at(1), (1, 10, 20)),
        (~every(2) & before(6), (1, 3, 5)),
        (fl.never, ()),
    ],
    ids=repr,
)
def test_counts(only, counts):
    assert only.counts(25) == counts
    assert tuple(n for n in range(1, 26) if only(Tick(n))) == counts


def test_counts_skips_ahead():
    assert (every(10**11) & ~before(10**11 + 1)).counts(3 * 10**11) == (2 * 10**11, 3 * 10**11)
    assert (at(10**12) | geometric(1, 10**6)).shift(1).counts(10**13) == (2, 10**6 + 1, 10**12 + 1)
    assert (~every(1) | ~after(0) | fl.never.shift(1)).counts(10**15) == ()
    assert every(1).counts(0) == ()


def fired(when, *arguments, **options):
    return trace(fl.on(when, nothing), *arguments, **options).iterations()


def test_seconds_fire_once_for_each_new_multiple():
    assert fired(STEP(every(seconds=10)), 10, seconds_per_step=4) == [3, 5, 8, 10]
    assert fired(STEP(every(seconds=1)), 3, seconds_per_step=5) == [1, 2, 3]
    assert fired(EPOCH(every(seconds=5)), 2, epochs=6) == [6, 10]


def test_samples_fire_once_for_each_new_multiple():
    assert fired(STEP(every(samples=10)), [4, 4, 4, 30, 1, 7], size=int) == [3, 4, 6]
    assert fired(STEP(every(samples=2)), 5) == [2, 4]
    assert fired(STEP(every(samples=10)), [9, 2], size=int) == [2]


def test_a_gated_clock_filter_still_compares_with_the_previous_occurrence():
    assert fired(STEP(every(seconds=4) & after(5)), 12) == [8, 12]
    assert fired(STEP(every(seconds=3) & after(5)), 9) == [6, 9]
    assert fired(STEP(fl.where(lambda tick: tick.previous.seconds == 5) & after(5)), 9) == [6]


def test_per_epoch_counts_from_each_epochs_start():
    assert fired(STEP(per_epoch(every(2))), 5, epochs=2) == [2, 4, 7, 9]
    assert fired(STEP(per_epoch(at(1)) & after(1)), 3, epochs=3) == [4, 7]


def test_where_sees_the_count_and_both_clocks():
    ticks = []
    fired(EPOCH(fl.where(lambda tick: ticks.append(tick))), 3, epochs=2)
    first, second = Clock(3, 1, 3, 3, 3.0), Clock(6, 2, 3, 3, 6.0)
    assert ticks == [Tick(1, first, Clock(), 1), Tick(2, second, first, 1)]


@pytest.mark.parametrize("only", [every(seconds=1), every(samples=1), per_epoch(at(1)) | at(2)])
@pytest.mark.parametrize("use", [per_epoch, lambda f: f.shift(1), lambda f: f.counts(3)])
def test_some_operations_need_a_count_only_filter(only, use):
    with pytest.raises(TypeError, match="count alone"):
        use(only)


def test_neither_filters_nor_triggers_have_a_truth_value():
    with pytest.raises(TypeError, match="f & g"):
        _ = every(2) and every(3)
    with pytest.raises(TypeError, match=r"a \| b"):
        _ = STEP or EPOCH


@attrs.frozen
class Digit(fl.Filter):
    last: int

    def __call__(self, tick):
        return tick.count % 10 == self.last


def test_a_users_own_filter_combines():
    assert fired(STEP(Digit(3) & after(5) | at(1)), 25) == [1, 13, 23]


def test_equal_filters_are_tested_once_and_only_when_due():
    tested = []

    class Spy(type(every(1))):
        def __call__(self, tick):
            tested.append(tick.count)
            return super().__call__(tick)

    log = []
    run(350, *[record(log, STEP(Spy(100))) for _ in range(3)])
    assert log == [100] * 3 + [200] * 3 + [300] * 3
    assert tested[3:] == [100, 200, 300]  # The first three are the check before the run.


def test_a_second_filter_narrows_a_trigger():
    assert fired(STEP(every(2))(every(3)), 12) == [6, 12]
    assert fired((STEP | EPOCH)(at(2)), 3, epochs=2) == [2, 6]


def test_a_union_fires_once_for_one_occurrence():
    assert fired(STEP(every(2)) | STEP(every(3)), 6) == [2, 3, 4, 6]
    assert fired(STEP(at(2)) | EPOCH | Events.COMPLETED, 2) == [2, 2, 2]


def test_different_values_are_unequal():
    values = [every(2), every(3), at(2), every(seconds=2), every(samples=2), ~every(2)]
    values += [every(2) & at(3), every(2) | at(3), every(2) | at(4), every(2).shift(1)]
    values += [STEP, STEP(at(1)), STEP(at(2)), EPOCH(at(1)), fl.Event("a"), fl.published("a")]
    values += [fl.improved("a", mode="min"), fl.improved("a", mode="max"), fl.published()]
    assert [(a, b) for a in values for b in values if a is not b and a == b] == []
