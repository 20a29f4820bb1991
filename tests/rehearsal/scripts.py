"""A script that resumes exactly, and edits of it that each hide one leak."""

import string

TEMPLATE = string.Template("""
import itertools, random, sys, time
import numpy as np, torch
from torch import nn
from torch.utils.data import TensorDataset, random_split
import fnloop as fl
from fnloop import Events, every, probes, sinks

X = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
dataset = TensorDataset(X, X.argmax(1))
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4))
data, plans, options = fl.loader(dataset, 8, shuffle=True), [], {"resume": True}
limits = {"epochs": 1000}
scale = lambda batch: 1.0
$setup
optimizer = torch.optim.Adam(model.parameters(), 0.01)
state = {"model": model, "optimizer": optimizer}
predict = fl.supervised(model, nn.functional.cross_entropy)
step = fl.train_step(lambda batch: predict(batch).loss * scale(batch), model, optimizer)
evaluator = fl.Loop(predict).using(fl.mean("loss", lambda out: out.loss))
result = fl.Loop(step).run(
    data,
    fl.mean("loss", lambda loss: loss),
    fl.evaluate(
        "val", evaluator, fl.loader(dataset, 8), model=model,
        when=Events.ITERATION_COMPLETED(every(5000)),
    ),
    fl.log(Events.ITERATION_COMPLETED, sinks.JsonLines("runs/a/log.jsonl"), probes.metrics()),
    fl.keep_best("runs/a", {"model": model}, "val/loss", mode="min"),
    fl.checkpoint("runs/a", state, **options),
    *plans,
    **limits,
)
fl.load_checkpoint(fl.best_checkpoint("runs/a"), model)
$after
""")


def written(folder, setup="", after=""):
    (path := folder / "train.py").write_text(TEMPLATE.substitute(setup=setup, after=after))
    return path


# The cuts come after iteration 2, at the end of epoch 1 (iteration 5), and after 7 and 8.
# Each leak has its code, the first iteration that differs, and what the report must say.
LEAKS = {
    "an unseeded projection": (
        ("mix = torch.randn(4)\nscale = lambda batch: (batch[0] @ mix).abs().mean()"),
        3,
        r"mix has a different value after a restart.*Seed whatever is drawn",
    ),
    "a generator that is left out": (
        (
            "noise = (1 / n for n in range(1, 99))\n"
            "scale = lambda batch: next(noise)\n"
            "options['unsaved'] = [noise]"
        ),
        3,
        r"first in the output",
    ),
    "a list that is left out": (
        (
            "seen = []\n"
            "scale = lambda batch: seen.append(1) or len(seen)\n"
            "options['unsaved'] = [seen]"
        ),
        3,
        r"seen was of length 2 at the cut, and is of length 0",
    ),
    "a count in a native object": (
        ("import io\nlog = io.StringIO()\nscale = lambda batch: log.write('x') / log.tell()"),
        3,
        r"first in the output",
    ),
    "a meter with a random start, which changes no weight": (
        (
            "meter = {'total': random.random()}\n"
            "plans.append(fl.on(Events.ITERATION_COMPLETED, lambda m: "
            "meter.update(total=meter['total'] + 1)))"
        ),
        3,
        r"first in variables/meter\['total'\]",
    ),
    "patience that is left out": (
        (
            "strikes = []\n"
            "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: strikes.append(1) or (fl.Stop()"
            " if len(strikes) == 2 else None)))\n"
            "options['unsaved'] = [strikes]"
        ),
        10,
        r"in its course",
    ),
}

SAVED = {
    "a global counter": (
        "calls = 0\ndef scale(batch):\n global calls\n calls += 1\n return min(calls / 9, 1)"
    ),
    "a weight halved at each epoch's end": (
        "weight = 1.0\n"
        "scale = lambda batch: weight\n"
        "@fl.on(Events.EPOCH_COMPLETED)\n"
        "def halve(m):\n"
        " global weight\n"
        " weight /= 2\n"
        "plans.append(halve)"
    ),
    "a closure's list": (
        "def make():\n"
        " seen = []\n"
        " def scale(batch):\n"
        "  seen.append(batch[0].std())\n"
        "  return sum(seen) / len(seen)\n"
        " return scale\n"
        "scale = make()"
    ),
    "an iterator kept between epochs": (
        "rows = iter([dataset[n : n + 8] for n in range(0, 4000, 8)])\n"
        "data = fl.epochwise(lambda epoch: list(itertools.islice(rows, 5)))"
    ),
    "a module's plain attribute": (
        "class Cooling(nn.Module):\n"
        " t = 1.0\n"
        " def forward(self, x):\n"
        "  self.t *= 0.5\n"
        "  return x * self.t\n"
        "model.append(Cooling())"
    ),
    "an entry of a config": (
        "config = {'alpha': 0.1}\n"
        "scale = lambda batch: config['alpha']\n"
        "plans.append(fl.on(Events.EPOCH_STARTED(fl.at(2)), lambda m: "
        "config.update(alpha=1)))"
    ),
    "a dropout rate that a handler raises": (
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: setattr(model[1], 'p', 0.5)))"
    ),
    "a class attribute": (
        "class Meter:\n"
        " n = 0\n"
        " def __call__(self, batch):\n"
        "  Meter.n += 1\n"
        "  return Meter.n\n"
        "scale = Meter()"
    ),
    "a count for every third update": (
        "turn = itertools.count(1)\n"
        "def shrink(m):\n"
        " if next(turn) % 4 == 0: model[0].weight.data.mul_(0.9)\n"
        "plans.append(fl.on(Events.ITERATION_COMPLETED, shrink))"
    ),
    "a seed on the first batch": (
        "first = True\n"
        "def scale(batch):\n"
        " global first\n"
        " if first: np.random.seed(0)\n"
        " first = False\n"
        " return np.random.rand()"
    ),
    "an unlisted teacher": (
        "teacher = nn.Linear(4, 1).requires_grad_(False)\n"
        "nn.init.ones_(teacher.weight)\n"
        "teacher.bias.zero_()\n"
        "scale = lambda batch: teacher(batch[0]).abs().mean()\n"
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: teacher.weight.mul_(0.5)))"
    ),
    "a metric from a list": (
        "losses = []\n"
        "plans.append(fl.on(Events.ITERATION_COMPLETED, lambda m: losses.append(m.output)))\n"
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: fl.Publish({'sum': "
        "sum(losses)})))"
    ),
    "patience in a variable": (
        "strikes = []\n"
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: strikes.append(1) or (fl.Stop()"
        " if len(strikes) == 2 else None)))"
    ),
}
"""Edits that keep state where no plan lists it."""
