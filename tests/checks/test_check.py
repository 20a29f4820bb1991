"""The check before the first step, and the one at the end."""

import itertools
from contextlib import nullcontext

import pytest
from kit import EPOCH, STEP, Stream, echo, nothing, publishing, raising, record, reply, run

import fnloop as fl
from fnloop import Events, after, at, every, per_epoch

no_step = fl.Loop(raising(AssertionError("a step was taken")))
loss = fl.mean("loss", float)
validation = fl.evaluate("val", fl.Loop(echo).using(loss), [1], model=[])


def held(**options):
    return fl.scope(lambda m: nullcontext(), **options)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (fl.on(STEP, nothing, name="x"), fl.fold("x", STEP, 0, max)),
        (held(name="x"), held(name="x")),
        (held(name="x", key=1), held(name="x", key=2)),
        (fl.mean("x", float), fl.on(STEP, nothing, publishes=["y", "x"])),
    ],
)
def test_clashing_names_are_refused_wherever_they_meet(one, other):
    loop = no_step.using(one)
    meetings = [fl.plan, no_step.using, no_step.attach, no_step.check]
    meetings += [lambda _, b: loop.attach(b), lambda _, b: loop.run([1], b)]
    for meet in meetings:
        with pytest.raises(ValueError, match="'x' is used by both"):
            meet(one, other)


def test_a_refused_attachment_claims_no_name():
    loop = fl.Loop(echo).using(held(name="x"))
    with pytest.raises(ValueError, match="used by both"):
        loop.attach(held(name="y"), held(name="x"))
    assert not loop.attach(held(name="y")).closed


def test_scopes_with_equal_keys_may_share_a_name():
    assert (
        len(fl.plan(held(name="x", key=(1, 2)), held(name="x", key=tuple(range(1, 3)))).parts) == 2
    )


@pytest.mark.parametrize("when", [fl.published, lambda name: fl.improved(name, mode="min")])
@pytest.mark.parametrize(
    ("name", "nearest"),
    [("val/los", "val/loss"), ("Loss", "loss"), ("vall/loss", "val/loss"), ("los/cat", "loss")],
)
def test_a_misspelt_metric_is_refused_with_the_nearest_match(when, name, nearest):
    loop = no_step.using(loss, validation, fl.on(when(name), nothing))
    for attempt in (loop.check, lambda: loop.run([1])):
        with pytest.raises(ValueError, match=f"'{name}'.*Did you mean '{nearest}'"):
            attempt()


def test_a_forgotten_prefix_is_a_near_miss():
    long_named = fl.evaluate("validation", fl.Loop(echo).using(loss), [1], model=[])
    with pytest.raises(ValueError, match="Did you mean 'validation/loss'"):
        no_step.run([1], long_named, fl.on(fl.published("loss"), nothing))


def test_a_misspelling_inside_an_evaluation_is_refused_before_the_first_step():
    inner = fl.Loop(echo).using(loss, fl.on(fl.published("los"), nothing))
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        no_step.run([1], fl.evaluate("val", inner, [1], model=[]))


def test_a_misspelling_attached_in_a_run_is_refused_at_once():
    loop = fl.Loop(echo).using(loss)
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        loop.run([1], fl.on(STEP, lambda m: loop.attach(fl.on(fl.published("los"), nothing))))
    assert loop.attached == fl.plan()


def test_declared_names_their_keys_and_unlike_names_pass():
    log = []
    listeners = [record(log, fl.published(name)) for name in ("val/loss", "f1/cat", "reward")]
    undeclared = reply(STEP, fl.Publish({"reward": 1}))
    run(1, validation, publishing("f1", [{"cat": 1}]), undeclared, *listeners)
    assert log == [1, 1, 1]


@pytest.mark.parametrize(("name", "words"), [("reward", r"published\."), ("text", "as a number")])
def test_a_needed_name_that_is_never_published_is_an_error_at_the_end(name, words):
    plan = fl.plan(loss, publishing("text", "ab"), fl.on(fl.published(name), nothing))
    with pytest.raises(ValueError, match=rf"needs the metric '{name}'.*{words}.*\['loss'\]"):
        run(2, plan)
    assert run(2, plan, reply(STEP, fl.Suspend())).status is fl.Status.SUSPENDED


@pytest.mark.parametrize(("name", "words"), [("los", "Did you mean 'loss'"), ("f1", "never")])
def test_a_name_that_is_only_shown_gets_one_warning(name, words):
    with pytest.warns(fl.LoopWarning, match=words) as caught:
        run(1, loss, fl.on(STEP, nothing, reads=[name, "loss"]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("limits", "last"),
    [
        ({"epochs": 2}, {STEP: 10, Events.EPOCH_STARTED: 2, EPOCH: 2, Events.COMPLETED: 1}),
        ({"iterations": 11}, {Events.ITERATION_STARTED: 11, Events.EPOCH_STARTED: 3, EPOCH: 2}),
        ({"iterations": 10, "epochs": 9}, {STEP: 10, Events.EPOCH_STARTED: 2, EPOCH: 2}),
        ({"iterations": 99, "epochs": 3, "epoch_length": 2}, {STEP: 6, EPOCH: 3}),
    ],
)
def test_a_trigger_gets_a_warning_just_when_it_is_beyond_the_limits(limits, last):
    for event, count in last.items():
        run(5, fl.on(event(at(count)), nothing), **limits)
        with pytest.warns(fl.LoopWarning, match=f"cannot fire.*at most {count} times"):
            run(5, fl.on(event(after(count)), nothing), **limits)


@pytest.mark.parametrize(
    "plan",
    [
        fl.on(STEP(fl.never), nothing),
        fl.on(STEP(every(2) & ~every(2)), nothing),
        fl.on(STEP(per_epoch(at(6))), nothing),
        fl.on(STEP(every(seconds=1) & after(9)), nothing),
        fl.on(STEP(per_epoch(at(6)) | at(10)), nothing),
        fl.on(STEP(at(10)) | EPOCH(at(2)), nothing),
        fl.during(at(10), lambda m: nullcontext()),
        fl.fold("f", STEP, 0, lambda n, m: n, reset=STEP(at(10))),
    ],
    ids=repr,
)
def test_these_cannot_fire(plan):
    with pytest.warns(fl.LoopWarning, match="cannot fire"):
        run(5, plan, iterations=9)


@pytest.mark.parametrize(
    "when",
    [
        STEP(at(10)) | EPOCH,
        STEP(per_epoch(at(5)) | at(10)),
        STEP(every(seconds=1) & after(3)),
        STEP(every(seconds=1) & per_epoch(fl.before(3))),
        STEP(every(seconds=1) | every(2)),
        STEP(per_epoch(every(2)) & every(3)),
        fl.Event("e")(at(10**6)),
    ],
    ids=repr,
)
def test_these_get_no_warning(when, recwarn):
    run(5, fl.on(when, nothing), iterations=9)
    assert not recwarn.list


@pytest.mark.parametrize(
    "only",
    [
        every(seconds=5) & every(2),
        at(1) | (every(samples=5) & per_epoch(every(2))),
    ],
    ids=repr,
)
def test_a_clock_and_a_count_together_get_a_warning(only):
    with pytest.warns(fl.LoopWarning, match="drops most firings"):
        run(5, fl.on(STEP(only), nothing))


@pytest.mark.parametrize("when", [EPOCH, EPOCH | Events.COMPLETED, Events.EPOCH_STARTED(at(2))])
def test_epoch_triggers_on_a_stream_get_a_warning(when):
    plan = fl.on(when, nothing)
    with pytest.warns(fl.LoopWarning, match="epoch_length="):
        run(itertools.count(), plan, iterations=4)
    run(itertools.count(), plan, iterations=4, epoch_length=2)
    run(Stream([1]), plan, epochs=2)


@pytest.mark.parametrize("when", [Events.EPOCH_STARTED, EPOCH | STEP, Events.COMPLETED])
def test_other_triggers_on_a_stream_get_none(when, recwarn):
    run(itertools.count(), fl.on(when, nothing), iterations=4)
    assert not recwarn.list


def test_an_epoch_that_the_limit_cuts_short_cannot_complete():
    with pytest.warns(fl.LoopWarning, match="at most 0 times"):
        run(5, fl.on(EPOCH, nothing), iterations=4)


@pytest.mark.parametrize("event", [EPOCH, Events.COMPLETED])
def test_an_epochs_event_occurs_once_in_an_epoch(event):
    with pytest.warns(fl.LoopWarning, match="cannot fire"):
        run(5, fl.on(event(per_epoch(at(2))), nothing), epochs=3)


def test_a_shown_name_is_found_by_its_spelling(recwarn):
    name = "".join(["lo", "ss"])
    run(1, loss, publishing("f1", [{"cat": 1}]), fl.on(STEP, nothing, reads=[name, "f1"]))
    assert not recwarn.list


def test_waiting_for_a_mean_on_a_stream_without_epochs_warns():
    stop = fl.early_stop("loss", mode="min", patience=2)
    with pytest.warns(fl.LoopWarning, match="final values of 'loss'.*epoch_length="):
        fl.Loop(echo).run(itertools.count(), loss, stop, iterations=9)
    cut = fl.Loop(echo).run(itertools.count(), loss, stop, iterations=9, epoch_length=2)
    assert cut.status is fl.Status.STOPPED


def test_a_tag_of_the_trainers_is_no_name_of_a_metric():
    with pytest.raises(ValueError, match="Did you mean 'loss'"):
        no_step.run([1], loss, fl.early_stop("train/loss", mode="min", patience=2))
