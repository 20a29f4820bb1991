"""What the loop and its handlers cost around a step that does nothing."""

from benchmarks.measuring import in_turns, median, ratio, report, timed
from benchmarks.peers import lightning, quiet_trainer
from ignite.engine import Engine
from ignite.engine import Events as Ignite

import fnloop as fl


def ours(handlers, period, steps=200_000):
    when = fl.Events.ITERATION_COMPLETED
    when = when if period == 1 else when(fl.every(period))
    loop = fl.Loop(lambda batch: None).using(
        *(fl.on(when, lambda m: None) for _ in range(handlers))
    )
    return timed(lambda: loop.run(range(steps))) / steps


def ignites(handlers, period):
    steps = 20_000 if handlers < 100 else 2_000
    engine = Engine(lambda engine, batch: None)
    for _ in range(handlers):
        when = Ignite.ITERATION_COMPLETED
        engine.add_event_handler(when if period == 1 else when(every=period), lambda engine: None)
    return timed(lambda: engine.run(range(steps))) / steps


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
    for work, case, target in [
        ("Empty step, no handlers", (0, 1), 30),
        ("10 handlers on every iteration", (10, 1), 5),
        ("100 handlers on every 100th", (100, 100), 300),
    ]:
        ways = {"ours": lambda c=case: ours(*c), "ignite": lambda c=case: ignites(*c)}
        seconds = in_turns(9, **ways, **({} if case[0] else {"Lightning": lightnings}))
        each = ", ".join(
            f"{name} {median(values) * 1e6:.3g} us" for name, values in seconds.items()
        )
        report(
            work, f"{ratio(seconds, 'ignite', 'ours'):.1f}x less than ignite: {each}", f"{target}x"
        )
