"""What shipped plans declare, a user's plans can declare too."""

from contextlib import nullcontext

import pytest
import torch
from kit import EPOCH, STEP, nothing, reply, run
from models import linear

import fnloop as fl
from fnloop import Events, at


def test_a_label_is_shown_and_may_be_shared():
    plan = fl.plan(
        fl.on(STEP, nothing, label="mine"),
        fl.on(EPOCH, nothing, label="mine"),
        fl.scope(lambda moment: nullcontext(), label="mine"),
        fl.during(at(1), lambda moment: nullcontext(), label="mine"),
        fl.observe(lambda moment: nullcontext(nothing), label="mine"),
    )
    assert str(plan).count("mine") == 5
    assert run(1, plan).iteration == 1


def test_a_handler_that_promises_no_command_may_give_one_only_outside_iterations():
    assert run(3, reply(EPOCH, fl.Stop(), commands=False), epochs=2).status is fl.Status.STOPPED
    assert run(3, reply(STEP, 0.5, commands=False)).iteration == 3
    with pytest.raises(TypeError, match=r"returned Stop.*Drop commands=False"):
        run(3, reply(STEP, fl.Stop(), commands=False))


def test_what_a_handler_updates_has_a_key_in_a_checkpoint(tmp_path):
    teacher = linear().requires_grad_(False)
    updating = fl.on(STEP, lambda moment: teacher and None, updates=[teacher])
    run(1, updating, fl.checkpoint(tmp_path, resume=True))
    assert torch.equal(
        torch.load(fl.latest_checkpoint(tmp_path))["model"]["weight"], teacher.weight
    )
    with pytest.raises(TypeError, match=r"updates=\[teacher\]"):
        fl.on(STEP, nothing, updates=teacher)


@pytest.mark.parametrize(
    ("command", "status"), [(None, "finished"), (fl.Stop(), "stopped"), (fl.Suspend(), "suspended")]
)
def test_a_scope_learns_how_the_run_ended(command, status):
    told = []
    held = fl.scope(lambda m: nullcontext(7), key="a", on_end=lambda *ended: told.append(ended))
    inner = fl.on(Events.STARTED, lambda m: fl.Loop(str).run([0], held, parent=m) and None)
    run(2, held, inner, reply(STEP, command))
    assert told == [(7, fl.Status(status))]


def names_in(folder):
    return sorted(path.name for path in folder.glob("*.pt"))


def test_a_handler_asks_for_a_checkpoint(tmp_path):
    best = fl.keep_best(tmp_path, {}, "score", mode="max")
    run(
        5,
        fl.checkpoint(tmp_path, {}, resume=True),
        best,
        reply(STEP(at(2)), fl.Save()),
        reply(STEP(at(3)), fl.Save(best, score=9)),
        reply(EPOCH, fl.Publish({"score": 1})),
    )
    saved = ["best-max-score=9-iteration-00000003", "iteration-00000002", "iteration-00000005"]
    assert names_in(tmp_path) == [f"{name}.pt" for name in saved]
    with pytest.raises(TypeError, match="score=value"):
        fl.Save(best)
    with pytest.raises(TypeError, match=r"write fl.Save\(\)"):
        fl.Save("runs/a")
    with pytest.raises(ValueError, match=r"Add fl.checkpoint"):
        run(1, reply(STEP, fl.Save()))


def test_a_plan_sees_and_may_refuse_each_save(tmp_path):
    def look(state, clock):
        if clock.iteration == 2:
            raise ValueError([*state])

    saving = fl.checkpoint(tmp_path, {"model": linear()}, resume=True, when=STEP)
    with pytest.raises(ValueError, match="model"):
        run(3, saving, fl.before_save(look))
    assert names_in(tmp_path) == ["iteration-00000001.pt"]


def test_a_subclass_of_plan_works_through_its_parts_or_is_refused():
    class Empty(fl.Plan):
        pass

    class Stopping(fl.Plan):
        parts = (fl.plan(reply(STEP, None), reply(STEP, fl.Stop())),)

    assert run(3, Stopping()).iteration == 1
    with pytest.raises(TypeError, match=r"cannot interpret the class Empty.*`parts`"):
        run(3, Empty())
