"""An iteration with nothing due makes no call into fnloop."""

import os
import sys

import pytest
from kit import EPOCH, STEP, Stream, nothing

import fnloop as fl

PACKAGE = os.path.dirname(fl.__file__)


def calls_between_steps(data, *plans, **limits):
    """The functions of fnloop that run from the tenth step to the twentieth."""
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_name)

    def step(batch):
        if batch in (10, 20):
            sys.setprofile(note if batch == 10 else None)

    assert fl.Loop(step).run(data, *plans, **limits).iteration > 20
    return calls


@pytest.mark.parametrize("data", [range(30), Stream(range(30))], ids=["sized", "stream"])
@pytest.mark.parametrize("limits", [{}, {"iterations": 25}, {"epoch_length": 25}], ids=str)
def test_handlers_and_checkpoints_that_are_not_due_cost_no_call(tmp_path, data, limits):
    plans = [
        fl.on(STEP(fl.at(1, 22)), nothing),
        fl.on(EPOCH | fl.Events.ITERATION_STARTED(fl.every(22)), nothing),
        fl.checkpoint(tmp_path, {}, resume=True, when=STEP(fl.every(22))),
    ]
    assert calls_between_steps(data, *plans, **limits) == []


def test_a_handler_that_is_due_is_noticed():
    assert "fire" in calls_between_steps(range(30), fl.on(STEP(fl.at(15)), nothing))
