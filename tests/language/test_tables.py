"""Plans as data: tables and previews."""

from contextlib import nullcontext
from functools import partial

import pytest
from kit import EPOCH, STEP, echo, nothing, raising

import fnloop as fl
from fnloop import Events, Stage, after, at, every


def test_a_plan_prints_its_handlers_in_the_order_they_run():
    plan = fl.plan(
        fl.on(fl.published("loss"), nothing),
        fl.on(EPOCH | STEP(every(2)), partial(nothing), stage=Stage.REPORT),
        fl.during(at(1), echo),
        fl.on(Events.ITERATION_STARTED, nothing, name="last", stage=Stage.REPORT),
        fl.mean("loss", float),
        fl.scope(echo, name="file"),
    )
    assert str(plan).splitlines() == [
        "event                filter    stage    handler       publishes",
        "-------------------  --------  -------  ------------  ---------",
        "around the run                          losses",
        "around the run                          file",
        "EPOCH_STARTED                  MEASURE  loss (reset)",
        "ITERATION_STARTED              REPORT   last",
        "around the step      at(1)              echo",
        "ITERATION_COMPLETED            MEASURE  loss          loss",
        "ITERATION_COMPLETED  every(2)  REPORT   nothing",
        "EPOCH_COMPLETED                REPORT   nothing",
        "published('loss')              REACT    nothing",
    ]


def test_a_lambda_is_labelled_by_its_place():
    assert "<lambda at test_tables.py:" in str(fl.on(STEP, lambda m: None))


def test_a_loop_shows_its_attachments_too():
    own, attached = fl.on(STEP, nothing), fl.on(STEP, echo)
    loop = fl.Loop(echo).using(own)
    loop.attach(attached)
    assert str(loop) == str(fl.plan(own, attached))
    assert fl.preview(loop, iterations=2) == fl.preview(fl.plan(own, attached), iterations=2)


def test_what_alone_shuts_out_is_not_shown():
    trial = fl.on(STEP, nothing)
    plan = fl.plan(fl.on(STEP, echo), fl.scope(echo), fl.alone(trial))
    assert str(plan) == str(trial)
    assert fl.preview(plan, iterations=2) == fl.preview(trial, iterations=2)


@pytest.mark.parametrize("view", [echo, partial(fl.preview, iterations=1)])
def test_users_text_is_escaped(view):
    shown = view(fl.on(fl.Event("<i>"), nothing, name="<script>&\n"))
    html = shown._repr_html_()
    assert "&lt;script&gt;&amp;" in html
    assert "<script>" not in html
    assert "<i>" not in html
    assert html.count("<tr>") == 2
    assert len(str(shown).splitlines()) == 3


def test_a_preview_says_what_fires_when_without_calling_anything():
    fail = raising(AssertionError("called"))
    triggers = [
        Events.STARTED | Events.COMPLETED | Events.FAILED,
        STEP(every(200)) | EPOCH(after(1)) | Events.EPOCH_STARTED(at(9)),
        STEP(every(seconds=9) | at(1)),
        STEP(every(samples=9)),
        STEP(fl.per_epoch(every(250))),
        fl.Event("e") | fl.improved("x", mode="min"),
    ]
    plan = fl.plan(fl.scope(fail), *(fl.on(when, fail) for when in triggers))
    rows = str(fl.preview(plan, epochs=3, epoch_length=500)).splitlines()[2:]
    assert [" ".join(row.partition("fail")[2].split()) for row in rows] == [
        "1 the start",
        "0 never",
        "7 iteration 200, 400, 600, ..., 1400",
        "1 iteration 1; otherwise depends on time",
        "0 depends on batch sizes",
        "6 iteration 250, 500, 750, 1000, 1250, 1500",
        "2 epoch 2, 3",
        "1 the end",
        "0 depends on an error",
        "0 depends on Emit",
        "0 depends on results",
    ]


def test_a_batch_size_settles_the_samples_clock():
    plan = fl.during(every(samples=10), lambda m: nullcontext())
    (forecast,) = fl.preview(plan, samples=29, batch_size=4).forecasts
    assert forecast[1:] == (Events.ITERATION_STARTED, (3, 5, 8), ())


def test_time_does_not_matter_where_the_count_decides():
    plan = fl.on(STEP(~every(seconds=1) & after(9)), nothing)
    unknowns = [fl.preview(plan, iterations=n).forecasts[0].depends_on for n in (9, 10)]
    assert unknowns == [(), ("time",)]


@pytest.mark.parametrize("limits", [{}, {"epochs": 3}, {"samples": 9, "iterations": 5}])
def test_a_preview_needs_an_end(limits):
    with pytest.raises(ValueError, match="where the run ends"):
        fl.preview(fl.plan(), **limits)


def test_a_plans_repr_names_its_parts():
    parts = [fl.on(EPOCH, echo), fl.fold("f", EPOCH, 0, max), fl.scope(echo), fl.observe(echo)]
    assert repr(fl.alone(*parts, fl.during(at(1), echo), fl.count_samples())) == (
        "plan(alone(), on(Events.EPOCH_COMPLETED, echo), fold('f', Events.EPOCH_COMPLETED), "
        "scope(echo), observe(echo), during(at(1), echo), count_samples())"
    )
