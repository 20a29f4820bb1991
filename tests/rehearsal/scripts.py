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
    "a global counter": (
        "calls = 0\ndef scale(batch):\n global calls\n calls += 1\n return min(calls / 9, 1)",
        3,
        "first in the output.*calls was 2 at the cut, and is 0 after it",
    ),
    "a weight halved at each epoch's end": (
        "weight = 1.0\nscale = lambda batch: weight\n"
        "@fl.on(Events.EPOCH_COMPLETED)\ndef halve(m):\n global weight\n weight /= 2\n"
        "plans.append(halve)",
        6,
        "Cut: at the end of epoch 1.*weight was 0.5 at the cut, and is 1.0 after it",
    ),
    "a closure's list": (
        "def make():\n seen = []\n def scale(batch):\n  seen.append(batch[0].std())\n"
        "  return sum(seen) / len(seen)\n return scale\nscale = make()",
        3,
        "seen was of length 2 at the cut, and is of length 0",
    ),
    "an iterator kept between epochs": (
        "rows = iter([dataset[n : n + 8] for n in range(0, 4000, 8)])\n"
        "data = fl.epochwise(lambda epoch: list(itertools.islice(rows, 5)))",
        8,
        "first in the batch.*rows had changed",
    ),
    "a second loader that the step draws from": (
        "other = itertools.cycle(X[:7])\nscale = lambda batch: next(other).abs().sum()",
        3,
        "first in the output",
    ),
    "an unseeded split": (
        "data = fl.loader(random_split(dataset, [0.9, 0.1])[0], 8)",
        3,
        "first in the batch.*Seed the split.*Subset.indices",
    ),
    "an unseeded projection": (
        "mix = torch.randn(4)\nscale = lambda batch: (batch[0] @ mix).abs().mean()",
        3,
        "mix is another in a new process.*Seed whatever is drawn",
    ),
    "a module's plain attribute": (
        "class Cooling(nn.Module):\n t = 1.0\n def forward(self, x):\n  self.t *= 0.5\n"
        "  return x * self.t\nmodel.append(Cooling())",
        3,
        "first in the output",
    ),
    "an entry of a config": (
        "config = {'alpha': 0.1}\nscale = lambda batch: config['alpha']\n"
        "plans.append(fl.on(Events.EPOCH_STARTED(fl.at(2)), lambda m: config.update(alpha=1)))",
        8,
        r"Cut: after iteration 7.*config\['alpha'\] was 1 at the cut, and is 0.1",
    ),
    "a dropout rate that a handler raises": (
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: setattr(model[1], 'p', 0.5)))",
        6,
        "first in the output",
    ),
    "a class attribute": (
        "class Meter:\n n = 0\n def __call__(self, batch):\n  Meter.n += 1\n  return Meter.n\n"
        "scale = Meter()",
        3,
        "Meter.n was 2 at the cut",
    ),
    "a count for every third update": (
        "turn = itertools.count(1)\n"
        "def shrink(m):\n if next(turn) % 4 == 0: model[0].weight.data.mul_(0.9)\n"
        "plans.append(fl.on(Events.ITERATION_COMPLETED, shrink))",
        4,
        r"first in model/0.weight.*turn was count\(3\) at the cut",
    ),
    "a generator inside a generator function": (
        "def draws(rng):\n while True: yield rng.random()\n"
        "noise = draws(random.Random(0))\nscale = lambda batch: next(noise)",
        3,
        "noise had changed",
    ),
    "a seed on the first batch": (
        "first = True\ndef scale(batch):\n global first\n if first: np.random.seed(0)\n"
        " first = False\n return np.random.rand()",
        3,
        "first in random/numpy.*first was False",
    ),
    "an unlisted teacher": (
        "teacher = nn.Linear(4, 1).requires_grad_(False)\nnn.init.ones_(teacher.weight)\n"
        "teacher.bias.zero_()\nscale = lambda batch: teacher(batch[0]).abs().mean()\n"
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: teacher.weight.mul_(0.5)))",
        6,
        "Warning: teacher, a Linear, has changed",
    ),
    "a metric from a list": (
        "losses = []\n"
        "plans.append(fl.on(Events.ITERATION_COMPLETED, lambda m: losses.append(m.output)))\n"
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: fl.Publish({'sum': sum(losses)})))",
        5,
        "at the end of epoch 1.*first in metrics/sum.*The training is the same",
    ),
    "patience in a variable": (
        "strikes = []\nplans.append(fl.on(Events.EPOCH_COMPLETED,"
        " lambda m: strikes.append(1) or (fl.Stop() if len(strikes) == 2 else None)))",
        10,
        "in its course",
    ),
}
