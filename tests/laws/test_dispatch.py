"""Dispatch, previews and resumption, each against the plain way of getting the same answer."""

from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import EPOCH, EVERYTHING, STEP, Stream, nothing

import fnloop as fl
from fnloop import Clock, Events, Tick
from fnloop.testing import FakeTimer, filters, trace, triggers

# Random triggers often cannot fire, and random limits often outlast the data.
pytestmark = pytest.mark.filterwarnings("ignore::fnloop.LoopWarning")

PING = fl.Event[None]("ping")
some_filter, some_trigger = filters(max_count=8), triggers(max_count=8)
staged = st.lists(st.tuples(some_trigger, st.sampled_from(fl.Stage)), min_size=1, max_size=4)
limits = st.fixed_dictionaries(
    {"epochs": st.integers(1, 4)},
    optional={"iterations": st.integers(1, 20), "samples": st.integers(1, 50)},
)
sizes = st.lists(st.integers(0, 5), min_size=1, max_size=7)


def plan_of(specs):
    return fl.plan(*(fl.on(w, nothing, name=str(n), stage=s) for n, (w, s) in enumerate(specs)))


@given(staged, sizes, limits)
def test_dispatch_fires_where_testing_every_filter_every_time_would(specs, data, limits):
    # The occurrences come from a run of their own, as a handler on all would hide missed ones.
    moments = []
    trace(fl.on(EVERYTHING, moments.append), data, size=int, **limits)
    expected, counts, in_epoch, previous = [], Counter(), Counter(), {}
    for moment in moments:
        event = moment.event
        counts[event] += 1
        in_epoch[event, moment.epoch] += 1
        earlier, previous[event] = previous.get(event, Clock()), moment.clock
        tick = Tick(counts[event], moment.clock, earlier, in_epoch[event, moment.epoch])
        for n, (when, _) in sorted(enumerate(specs), key=lambda spec: spec[1][1]):
            if when.events.get(event, fl.never)(tick):
                expected.append((str(n), event, moment.iteration, moment.epoch))
    assert list(trace(plan_of(specs), data, size=int, **limits).firings) == expected


@given(staged, some_filter, st.integers(1, 7), limits)
def test_a_preview_foretells_the_trace(specs, only, length, limits):
    plan = fl.plan(plan_of(specs), fl.during(only, nullcontext))
    firings = trace(plan, length, size=lambda batch: 3, **limits).firings
    for name, event, counts, depends_on in fl.preview(
        plan, epoch_length=length, batch_size=3, **limits
    ).forecasts:
        mine = [f for f in firings if (f.name, f.event) == (name, event)]
        if event in (STEP, Events.ITERATION_STARTED):
            fired = [f.iteration for f in mine]
        else:
            fired = [f.epoch if event in (EPOCH, Events.EPOCH_STARTED) else 1 for f in mine]
        assert depends_on in ((), ("time",))
        assert set(counts) <= set(fired) if depends_on else list(counts) == fired


@given(st.integers(1, 4), st.integers(1, 12))
def test_a_preview_shows_filters_the_ticks_of_a_real_run(length, iterations):
    def ticks_seen(look):
        seen = []
        spy = fl.where(lambda t: seen.append((t.count, t.epoch_count, t.now[:4], t.previous[:4])))
        look(fl.on(EVERYTHING(spy), nothing))
        return Counter(seen)

    real = ticks_seen(lambda plan: fl.Loop(abs).run(range(length), plan, iterations=iterations))
    assert real == ticks_seen(lambda p: fl.preview(p, epoch_length=length, iterations=iterations))


def busy_plan(log, watched, emitting, ending, only):
    """A plan with every kind of state that a run keeps."""

    def note(label, command=None):
        def handler(moment):
            log.append((label, moment.event, moment.clock, dict(moment.metrics)))
            return command

        return handler

    derived = PING | fl.published("mean") | fl.improved("x", mode="max")
    return fl.plan(
        fl.mean("mean", float),
        fl.fold("x", PING, 0, lambda n, m: (n * 7 + m.iteration + 3) % 11, publish=float),
        fl.on(Events.STARTED | emitting, note("emit", fl.Emit(PING))),
        fl.on(STEP(ending), note("end", fl.EndEpoch())),
        fl.on(watched | derived(only), note("watch")),
        fl.on(watched, note("once", fl.Detach())),
        fl.during(only, lambda m: nullcontext(note("during")(m))),
    )


@given(
    st.tuples(some_trigger, some_trigger, some_filter.map(lambda f: f & fl.every(3)), some_filter),
    some_trigger,
    sizes,
    st.sampled_from([list, Stream, iter]),
    st.none() | st.integers(1, 5),
    limits,
)
@settings(max_examples=settings.default.max_examples // 2)
def test_suspended_runs_join_up_to_an_unbroken_one(schedule, pauses, batches, kind, cut, limits):
    if kind is iter and cut is None:
        limits = {**limits, "epochs": 1}

    def outcome(pause):
        log, result = [], None
        while result is None or result.status is fl.Status.SUSPENDED:
            timer = FakeTimer()  # All is made anew, as it is in another process.
            loop = fl.Loop(
                lambda n, timer=timer: log.append(n) or timer.advance(n) or n, size=int, timer=timer
            )
            plans = busy_plan(log, *schedule), fl.on(pause, lambda m: fl.Suspend())
            result = loop.run(kind(batches), *plans, epoch_length=cut, start=result, **limits)
        # As text, so that NaN equals itself.
        return repr(log), repr(result), result.clock, repr(dict(result.history))

    unbroken = outcome(STEP(fl.never))
    assert outcome(pauses) == unbroken
    assert outcome(EVERYTHING) == unbroken
