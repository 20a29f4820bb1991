"""The places where training code keeps its state.

Each function makes its state anew, as a new process would. It returns what changes the state on
each step and gives a number that depends on it.
"""

import collections
import copy
import dataclasses
import datetime
import functools
import itertools
import random
import sys
import types

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

import fnloop as fl

PLACES = {}
Transition = collections.namedtuple("Transition", "x reward")


def place(make):
    PLACES[make.__name__] = make
    return make


@place
def closure(model):
    count = 0

    def use():
        nonlocal count
        count += 1
        return count

    return use


@place
def installed_package(model):
    package = sys.modules["annealing"] = types.ModuleType("annealing")
    package.__file__ = "/lib/site-packages/annealing.py"
    code = "def use():\n global n, last\n n += 1\n last = n\n return n\nn = 0"
    exec(code, vars(package))
    return lambda: package.use()


@place
def class_and_slots(model):
    class Meter:
        __slots__ = ("total",)
        calls = 0

        def __call__(self):
            Meter.calls += 1
            self.total = getattr(self, "total", 0) + Meter.calls
            return self.total

    return Meter()


@place
def defaults_and_partials(model):
    def use(seen, memo={"n": 0}):  # noqa: B006 - that is the place
        seen.add(len(seen))
        memo["n"] += 2
        use.calls += 1
        return sum(seen) + memo["n"] + use.calls

    use.calls = 0
    return functools.partial(use, set())


@place
def average_in_a_dict(model):
    shadow = {name: each.detach().clone() for name, each in model.named_parameters()}

    def use():
        for name, each in model.named_parameters():
            shadow[name].data.lerp_(each.detach(), 0.5)
        return sum(float(each.sum()) for each in shadow.values())

    return use


@place
def views(model):
    table, array = torch.zeros(2, 3), np.zeros((2, 3))
    row, column = table[1], array[:, 0]

    def use():
        row.add_(1)
        column[:] += 1
        return float(table.sum()) + array.sum()

    return use


@place
def replay_buffer(model):
    memory, chooser = collections.deque(maxlen=3), random.Random(0)

    def use():
        memory.append(Transition(torch.rand(2), np.float32(len(memory))))
        return float(chooser.choice(memory).x.sum())

    return use


@place
def new_objects_that_share(model):
    @dataclasses.dataclass
    class Node:
        visits: list
        rng: np.random.Generator
        parent: object = None

    held = types.SimpleNamespace(first=None)

    def use():
        if held.first is None:
            held.first = Node([], np.random.default_rng(0))
            held.second = Node(held.first.visits, held.first.rng, held.first)
        held.first.visits.append(held.second.parent.rng.random())
        return sum(held.second.visits)

    return use


@place
def a_dicts_order(model):
    recent = collections.OrderedDict(a=1, b=2, c=3)

    def use():
        recent.move_to_end(next(iter(recent)))
        return next(iter(recent.values()))

    return use


@place
def iterators(model):
    turn, rest, other = (
        itertools.count(1),
        iter([*range(999)]),
        fl.cycle(fl.loader(range(5), 2, True)),
    )
    plain = fl.cycle(torch.utils.data.DataLoader(range(5), 2, shuffle=True))
    return lambda: next(turn) + next(rest) + int(next(other)[0]) + int(next(plain)[0])


@place
def dates(model):
    held = {"day": datetime.date(2020, 1, 1), "times": [], "window": datetime.timedelta(1)}

    def use():
        held["window"] *= 1.5
        held["day"] += held["window"]
        held["times"].append(datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC) + held["window"])
        return held["day"].day + sum(each.hour for each in held["times"])

    return use


@place
def teacher(model):
    network = nn.BatchNorm1d(2).requires_grad_(False)
    return lambda: float(network(torch.rand(3, 2)).sum() + network.running_mean.sum())


@place
def late_copy_and_optimizer(model):
    held = {"calls": 0, "critic": None}

    def use():
        held["calls"] += 1
        if held["calls"] == 2:
            held["critic"] = critic = copy.deepcopy(model)
            held["optimizer"] = torch.optim.Adam(critic.parameters(), 0.1)
            held["decay"] = torch.optim.lr_scheduler.LambdaLR(held["optimizer"], lambda n: 0.9**n)
        if held["critic"] is None:
            return 0
        held["optimizer"].zero_grad()
        (loss := held["critic"](torch.ones(2, 4)).square().sum()).backward()
        held["optimizer"].step()
        held["decay"].step()
        return float(loss.detach())

    return use


@place
def pruning(model):
    layer, calls = nn.Linear(4, 4), []

    def use():
        calls.append(1)
        if len(calls) in (2, 4):
            prune.l1_unstructured(layer, "weight", 0.3)
        return float(layer(torch.ones(4)).sum().detach())

    return use


@place
def a_hook(model):
    layer, handles = nn.Identity(), []

    def use():
        if len(handles) < 3:
            shift = len(handles) + 1
            handles.append(layer.register_forward_hook(lambda module, x, out: out + shift))
        else:
            handles.pop(0).remove()
        return layer(0)

    return use


@place
def hidden_behind_a_state_dict(model):
    class Stream:
        def __init__(self):
            self.load_state_dict(0)

        def state_dict(self):
            return self.position

        def load_state_dict(self, position):
            self.position, self.items = position, (n for n in range(position, 999))

        def __call__(self):
            self.position += 1
            return next(self.items)

    return Stream()


class Lookahead(torch.optim.Optimizer):
    """Its state has none of an optimizer's usual keys but the groups."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def state_dict(self):
        inner = self.inner.state_dict()
        return {"fast_state": inner["state"], "param_groups": inner["param_groups"]}

    def load_state_dict(self, state):
        self.inner.load_state_dict({"state": state["fast_state"], **state})


@place
def wrapped_optimizer(model):
    temperature = nn.Parameter(torch.ones(()))
    optimizer = Lookahead(torch.optim.Adam([temperature], 0.1))

    def use():
        temperature.grad = temperature.detach() ** 2
        optimizer.inner.step()
        return temperature.item()

    return use
