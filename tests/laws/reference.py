"""A naive interpreter: the design's rules written plainly, with every filter tested every time.

It has the part of `Loop` that the state machine uses, and shares no code with the real one.
"""

from collections import Counter
from contextlib import suppress
from types import SimpleNamespace
from typing import NamedTuple

import fnloop as fl
from fnloop import Events


class Spec(NamedTuple):
    """What one attachment holds: a handler, and a scope."""

    when: fl.Trigger
    stage: fl.Stage
    handler: object
    factory: object


class Reference:
    def __init__(self, step):
        self.step = step
        self.attached = {}
        self.active = {}
        self.status = None

    def attach(self, spec):
        key = object()
        self.attached[key] = spec
        return SimpleNamespace(close=lambda: self.close(key))

    def close(self, key):
        self.attached.pop(key, None)
        if key in self.active:
            self.active.pop(key).__exit__(None, None, None)

    def run(self, data, epochs, iterations):
        """Run, or resume the last run if it was suspended."""
        if self.status is not fl.Status.SUSPENDED:
            self.iteration = self.epoch = 0
            self.counts, self.in_epoch, self.previous = Counter(), Counter(), {}
            self.detached, self.ends_epoch = set(), False
            self.boundaries = self.events(data, epochs, iterations)
        self.status, self.commands, self.queue = None, set(), []
        try:
            self.activate()
            for _ in self.boundaries:
                if fl.Stop in self.commands:
                    self.status = fl.Status.STOPPED
                    break
                if fl.Suspend in self.commands:
                    self.status = fl.Status.SUSPENDED
                    return self
            self.status = self.status or fl.Status.FINISHED
            self.fire(Events.COMPLETED)
        except Exception:
            self.status = None
            self.fail()
            raise
        finally:
            while self.active:
                self.active.popitem()[1].__exit__(None, None, None)
        return self

    def events(self, data, epochs, iterations):
        """Fire the run's events, and yield at each boundary."""
        yield self.fire(Events.STARTED)
        while self.epoch < epochs and self.iteration < iterations:
            self.epoch += 1
            self.in_epoch.clear()
            self.ends_epoch = False
            yield self.fire(Events.EPOCH_STARTED)
            for batch in data:
                if self.ends_epoch:
                    break
                if self.iteration == iterations:
                    return
                self.iteration += 1
                self.fire(Events.ITERATION_STARTED)
                self.activate()  # The turn of `during` plans counts as an event.
                self.step(batch)
                yield self.fire(Events.ITERATION_COMPLETED)
            yield self.fire(Events.EPOCH_COMPLETED)

    def activate(self):
        for key, spec in self.attached.items():
            if key not in self.active:
                self.active[key] = spec.factory(None)
                self.active[key].__enter__()

    def chosen(self, event):
        self.activate()
        self.counts[event] += 1
        self.in_epoch[event] += 1
        now = fl.Clock(self.iteration, self.epoch, samples=self.iteration)
        earlier, self.previous[event] = self.previous.get(event, fl.Clock()), now
        tick = fl.Tick(self.counts[event], now, earlier, self.in_epoch[event])
        specs = self.attached.items()
        return {key: spec for key, spec in specs if spec.when.events.get(event, fl.never)(tick)}

    def call(self, key, spec, event):
        if key not in self.attached or key in self.detached:
            return ()
        return spec.handler(
            SimpleNamespace(event=event, iteration=self.iteration, epoch=self.epoch)
        )

    def fire(self, event, queued=False):
        chosen = self.chosen(event)
        for stage in fl.Stage:
            for key, spec in chosen.items():
                for command in self.call(key, spec, event) if spec.stage is stage else ():
                    self.obey(key, command)
            while self.queue and not queued:
                self.fire(self.queue.pop(0), queued=True)

    def obey(self, key, command):
        self.commands.add(type(command))
        match command:
            case fl.Emit(event):
                self.queue.append(event)
            case fl.Publish(values):
                self.queue += [when for n in values for when in (fl.published(n), fl.published())]
            case fl.Detach():
                self.detached.add(key)
            case fl.EndEpoch():
                self.ends_epoch = True

    def fail(self):
        for key, spec in sorted(self.chosen(Events.FAILED).items(), key=lambda kv: kv[1].stage):
            with suppress(Exception):
                self.call(key, spec, Events.FAILED)
