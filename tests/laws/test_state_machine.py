"""Random scripts of handlers, played on the real loop and on the reference, leave equal logs."""

import functools
import operator
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from kit import EVERYTHING, STEP
from laws.reference import Reference, Spec

import fnloop as fl
from fnloop.testing import filters

pytestmark = pytest.mark.filterwarnings("ignore::fnloop.LoopWarning")

PING, PONG = fl.Event[None]("ping"), fl.Event[None]("pong")
COMMANDS = [fl.Emit(PING), fl.Emit(PONG), fl.Publish({"x": 1}), fl.Detach()]
COMMANDS += [fl.EndEpoch(), fl.Suspend(), fl.Stop()]


class ScriptedError(Exception):
    pass


class Script(NamedTuple):
    when: fl.Trigger
    stage: fl.Stage
    turns: list
    """The actions of each call: a command, a script to attach, a handle to close, or "raise"."""


events = st.sampled_from([STEP, STEP, *EVERYTHING.events, PING, PONG, fl.published()])
counted = filters(count_only=True, max_count=5)
only = counted | counted.map(fl.per_epoch) | st.integers(1, 4).map(lambda n: fl.every(samples=n))
whens = st.lists(events | st.builds(operator.call, events, only), min_size=1, max_size=3)


def scripts_of(actions):
    return st.builds(
        Script,
        whens.map(lambda parts: functools.reduce(operator.or_, parts)),
        st.sampled_from(fl.Stage),
        st.lists(st.lists(actions, max_size=2), max_size=4),
    )


plain = st.sampled_from([*COMMANDS, "raise", 0, 1, 2, -1, -2])
scripts = scripts_of(plain | scripts_of(plain))


class World:
    """A loop of either kind, with the handles and the log of what was played on it."""

    def __init__(self):
        self.log, self.handles = [], []

    def step(self, batch):
        self.log.append(("step", batch))
        if batch == "bad":
            raise ScriptedError

    def attach(self, script):
        number, turns = len(self.handles), iter(script.turns)

        def handler(moment):
            self.log.append((number, moment.event, moment.iteration, moment.epoch))
            return tuple(filter(None, map(self.act, next(turns, ()))))

        @contextmanager
        def factory(moment):
            self.log.append(("open", number))
            try:
                yield
            finally:
                self.log.append(("close", number))

        self.handles.append(self.add(Spec(script.when, script.stage, handler, factory)))

    def act(self, action):
        if isinstance(action, Script):
            return self.attach(action)
        if isinstance(action, int):
            return self.handles[action % len(self.handles)].close()
        if action == "raise":
            raise ScriptedError
        return action

    def play(self, *job):
        try:
            result = self.run(*job)
            self.log.append((result.status, result.iteration, result.epoch))
        except ScriptedError:
            self.log.append("raised")


class Naive(World):
    def __init__(self):
        super().__init__()
        reference = Reference(self.step)
        self.add, self.run = reference.attach, reference.run


class Real(World):
    def __init__(self):
        super().__init__()
        self.loop = fl.Loop(self.step, size=lambda batch: 1)
        self.suspended = None

    def add(self, spec):
        handler = fl.on(spec.when, spec.handler, stage=spec.stage, name=str(len(self.handles)))
        return self.loop.attach(handler, fl.scope(spec.factory))

    def run(self, data, epochs, iterations):
        start, self.suspended = self.suspended, None
        result = self.loop.run(data, epochs=epochs, iterations=iterations, start=start)
        if result.status is fl.Status.SUSPENDED:
            self.suspended = result
        return result


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.real, self.naive = self.worlds = Real(), Naive()

    @initialize(first=st.lists(scripts, min_size=1, max_size=3))
    def begin(self, first):
        for script in first:
            self.attach(script)

    @rule(script=scripts)
    def attach(self, script):
        for world in self.worlds:
            world.attach(script)

    @rule(index=st.integers(0, 9))
    def close(self, index):
        for world in self.worlds:
            world.act(index)

    @rule(
        data=st.sampled_from([[1, 2, 3], [1], [1, 2], [1, 2, 3, 4, 5], [1, 2, "bad"]]),
        epochs=st.integers(1, 3),
        iterations=st.integers(1, 12),
    )
    def run_or_resume(self, data, epochs, iterations):
        if self.real.suspended is None:
            self.job = data, epochs, iterations
        for world in self.worlds:
            world.play(*self.job)

    @invariant()
    def the_logs_agree(self):
        assert self.real.log == self.naive.log

    @invariant()
    def every_scope_that_opened_closed_exactly_once(self):
        held = Counter()
        for kind, number in (e for e in self.real.log if e[0] in ("open", "close")):
            held[number] += 1 if kind == "open" else -1
            assert held[number] in (0, 1)
        assert held.total() == 0


TestAgainstTheReference = Machine.TestCase
TestAgainstTheReference.settings = settings(stateful_step_count=12)
