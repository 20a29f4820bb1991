"""What the loop and its handlers cost around a step that does nothing."""

import time
from functools import partial

from benchmarks.measuring import in_turns, median, ratio, report, timed
from benchmarks.peers import lightning, quiet_trainer
from ignite.engine import Engine
from ignite.engine import Events as Ignite

import fnloop as fl


def ours(filters, steps=100_000):
    when = fl.Events.ITERATION_COMPLETED
    loop = fl.Loop(lambda batch: None).using(*(fl.on(when(f), lambda m: None) for f in filters))
    return timed(lambda: loop.run(range(steps))) / steps


def ignites(filters):
    steps = 10_000 if len(filters) < 100 else 1_000
    engine = Engine(lambda engine, batch: None)
    for options in filters:
        when = Ignite.ITERATION_COMPLETED
        engine.add_event_handler(when(**options) if options else when, lambda engine: None)
    return timed(lambda: engine.run(range(steps))) / steps


def periods(*each):
    return [fl.every(n) for n in each], [{"every": n} for n in each]


def lightnings(steps=2_000):
    class Empty(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return []

    trainer = quiet_trainer(max_epochs=1, barebones=True)
    return timed(lambda: trainer.fit(Empty(), range(steps))) / steps


def main():
    later = time.monotonic() + 600
    timed_filter = {"event_filter": lambda engine, count: time.monotonic() > later}
    for work, (own, theirs) in {
        "Empty step, no handlers": ([], []),
        "10 handlers on every iteration": ([fl.always] * 10, [{}] * 10),
        "10 handlers under every(1)": periods(*[1] * 10),
        "10 handlers with periods 1 to 10": periods(*range(1, 11)),
        "100 handlers on every 100th": periods(*[100] * 100),
        "One every(seconds=600) that is not due": ([fl.every(seconds=600)], [timed_filter]),
    }.items():
        ways = {"ours": partial(ours, own), "ignite": partial(ignites, theirs)}
        seconds = in_turns(9, **ways, **({} if own else {"Lightning": lightnings}))
        each = ", ".join(
            f"{name} {median(values) * 1e6:.3g} us" for name, values in seconds.items()
        )
        report(work, f"{ratio(seconds, 'ignite', 'ours'):.1f}x less than ignite: {each}")
