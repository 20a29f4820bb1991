"""Filters and triggers are values of a Boolean algebra, and plans are a monoid."""

import copy
import functools
import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kit import STEP, nothing, record, reply, run

import fnloop as fl
from fnloop import Tick, always, at, every, never
from fnloop.testing import _strategies, filters, ticks, trace, triggers

NAMES = {name: getattr(fl, name) for name in fl.__all__} | vars(_strategies)
any_filter, count_filter = filters(), filters(count_only=True)


@given(any_filter, any_filter, any_filter, st.lists(ticks(), min_size=2, max_size=4))
def test_filters_form_a_boolean_algebra(f, g, h, some_ticks):
    same_value = [
        (f & g, g & f),
        (f | g, g | f),
        ((f & g) & h, f & (g & h)),
        ((f | g) | h, f | (g | h)),
        (f & f, f),
        (f | f, f),
        (f & always, f),
        (f | never, f),
        (f & never, never),
        (f | always, always),
        (~~f, f),
    ]
    same_answers = [
        (f & (g | h), (f & g) | (f & h)),
        (f | (g & h), (f | g) & (f | h)),
        (f & (f | g), f),
        (~(f & g), ~f | ~g),
        (~(f | g), ~f & ~g),
        (f & ~f, never),
        (f | ~f, always),
    ]
    for left, right in same_value:
        assert left == right
        assert hash(left) == hash(right)
    for tick in some_ticks:
        assert (f & g)(tick) is (f(tick) and g(tick))
        assert (f | g)(tick) is (f(tick) or g(tick))
        assert (~f)(tick) is not f(tick)
        for left, right in same_value + same_answers:
            assert left(tick) is right(tick)


@given(any_filter, st.lists(ticks(), min_size=2, max_size=5))
def test_filters_are_pure(f, some_ticks):
    untouched = copy.deepcopy(f)
    answers = [f(tick) for tick in some_ticks]
    assert [f(tick) for tick in reversed(some_ticks)] == answers[::-1]
    assert f == untouched


@given(any_filter | triggers())
def test_pickles_and_reprs_give_an_equal_value(value):
    for duplicate in (pickle.loads(pickle.dumps(value)), eval(repr(value), NAMES)):
        assert duplicate == value
        assert hash(duplicate) == hash(value)


@pytest.mark.parametrize(
    "when", [fl.Event[int]("e"), fl.published(), fl.published("a"), fl.improved("a", mode="min")]
)
def test_the_other_events_are_values_too(when):
    for value in (when, when(every(2)) | STEP):
        assert {value, pickle.loads(pickle.dumps(value)), eval(repr(value), NAMES)} == {value}
    assert pickle.loads(pickle.dumps(STEP)) is STEP


@given(count_filter, st.integers(-9, 9), st.integers(-9, 9))
def test_counts_and_shifts_agree_with_testing_each_count(f, a, b):
    holds = [n for n in range(1, 101) if f(Tick(n))]
    assert list(f.counts(100)) == holds
    shifted = [n + a + b for n in holds if n + a >= 1 and 1 <= n + a + b <= 80]
    assert list(f.shift(a).shift(b).counts(80)) == shifted


@given(st.integers(1, 50), st.floats(1.01, 20))
def test_geometric_is_the_rounded_series(start, factor):
    terms = {round(start * factor**power) for power in range(200)}
    last = min(max(terms), 10**6)
    assert fl.geometric(start, factor).counts(last) == tuple(sorted(n for n in terms if n <= last))


@given(triggers(), triggers(), triggers(), any_filter, any_filter)
def test_trigger_unions_are_sets_and_filters_narrow_them(a, b, c, f, g):
    assert (a | b) | c == a | (b | c)
    assert len({a | b, b | a}) == 1
    assert a | a == a == a(always)
    assert a(f)(g) == a(f & g)


def test_combinations_built_in_a_loop_of_thousands_work():
    members = [at(10 * n) for n in range(1, 3_001)]
    union = functools.reduce(operator.or_, members)
    assert (
        union == pickle.loads(pickle.dumps(union)) == functools.reduce(operator.or_, members[::-1])
    )
    assert repr(union).count("|") == 2_999
    assert union(Tick(30_000))
    assert functools.reduce(operator.and_, [~f for f in members]).counts(11)[-2:] == (9, 11)
    assert functools.reduce(fl.Filter.shift, [1] * 3_000, at(1)).counts(9_999) == (3_001,)
    assert functools.reduce(fl.Filter.shift, [-1] * 3_000, at(3_001)).counts(9) == (1,)
    when = functools.reduce(operator.or_, map(STEP, members))
    assert trace(fl.on(when, nothing), 35).iterations() == [10, 20, 30]


@pytest.mark.filterwarnings("ignore:.*cannot fire:fnloop.LoopWarning")
@pytest.mark.parametrize(
    "only",
    [never, every(2) & ~every(2), every(2) & every(2).shift(1), at(1).shift(-1), ~every(1)],
    ids=repr,
)
def test_a_filter_that_never_holds_cannot_hang_a_run_without_limits(only):
    log = []
    plans = record(log, STEP(only)), record(log, STEP(fl.per_epoch(only)))
    assert run(7, *plans, reply(STEP(at(50)), fl.Stop()), until_stopped=True).iteration == 50
    assert log == []


handlers = st.builds(
    fl.on,
    st.just(STEP),
    st.just(nothing),
    stage=st.sampled_from(fl.Stage),
    name=st.uuids().map(str),
)
plans = st.lists(handlers, max_size=3).map(lambda parts: fl.plan(*parts))


@given(plans, plans, plans)
def test_plans_are_a_monoid(a, b, c):
    left, right = fl.plan(fl.plan(a, b), c), fl.plan(a, fl.plan(b, c))
    assert len({left, right, fl.plan(a, b, c), fl.Loop(abs).using(a).using(b, c).plan}) == 1
    assert fl.plan(fl.plan(), a) == a == fl.plan(a, fl.plan())
    assert left.parts == a.parts + b.parts + c.parts
    assert (fl.plan(a, b) == fl.plan(b, a)) == (not a.parts or not b.parts)


def test_handlers_compare_by_identity():
    assert fl.on(STEP, nothing) != fl.on(STEP, nothing)
