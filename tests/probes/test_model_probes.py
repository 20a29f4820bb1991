import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import optimizer as optimizers

import fnloop as fl
from fnloop import probes, sinks
from fnloop.probes._binning import _summary


@pytest.fixture
def model():
    """Each gradient is 10 more than its weight, so the two cannot be mistaken."""
    torch.manual_seed(0)
    net = nn.ModuleDict({"body": nn.Linear(30, 20), "fc": nn.Linear(20, 2)})
    for parameter in net.parameters():
        parameter.grad = parameter.detach() + 10
    return net


def arrays(model, part):
    return {
        name.replace(".", "/"): (p.detach() if part == "weights" else p.grad).double().numpy()
        for name, p in model.named_parameters()
    }


def histogram_of(tensor, bins=8):
    return {r.tag: r for r in probes.histogram("h", lambda moment: tensor, bins=bins)(None)}


@pytest.mark.parametrize("part", ["weights", "grads"])
@pytest.mark.parametrize(
    ("reduction", "name", "reference"),
    [(None, "norm", np.linalg.norm), (torch.mean, "mean", np.mean)],
)
def test_reductions_match_numpy(measured, model, part, reduction, name, reference):
    values = arrays(model, part)
    expected = {f"{part}_{name}/{tag}": reference(array) for tag, array in values.items()}
    if part == "grads":
        expected["grads_total_norm"] = math.sqrt(sum((a**2).sum() for a in values.values()))
    assert measured(getattr(probes, part)(model, reduction)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("part", "probe"), [("weights", probes.weight_histograms), ("grads", probes.grad_histograms)]
)
def test_histograms_match_numpy(measured, model, part, probe):
    found = measured(probe(model, bins=7))
    assert len(found) == 4
    for tag, array in arrays(model, part).items():
        counts, edges = np.histogram(array, 7)
        histogram = found[f"{part}/{tag}"]
        assert histogram.counts == tuple(counts)
        assert histogram.edges == pytest.approx(edges)
        assert histogram[3:] == pytest.approx((array.mean(), array.std()), rel=1e-3)


@pytest.mark.parametrize(
    ("select", "tags"),
    [
        ("fc", {"fc/weight", "fc/bias"}),
        (["fc.b", "body.w"], {"fc/bias", "body/weight"}),
        (lambda name, p: p.ndim == 1 and name != "fc.bias", {"body/bias"}),
    ],
)
@pytest.mark.parametrize(
    "probe", [probes.weights, probes.grads, probes.weight_histograms, probes.grad_histograms]
)
def test_selection(measured, model, probe, select, tags):
    found = measured(probe(model, select=select))
    assert {tag.partition("/")[2] for tag in found} - {""} == tags


def test_frozen_weights_are_logged_and_missing_gradients_skipped(measured, model):
    model.body.requires_grad_(False).zero_grad()
    found = measured(probes.weights(model), probes.grads(model))
    assert {tag for tag in found if "body" in tag} == {
        "weights_norm/body/weight",
        "weights_norm/body/bias",
    }


def test_no_gradient_at_all_warns_once(measured, model):
    model.zero_grad()
    with pytest.warns(fl.LoopWarning, match="log_grad_histograms") as caught:
        assert measured(probes.grads(model), probes.grad_histograms(model)) == {}
    assert len(caught) == 1


def test_wrappers_do_not_show_but_a_submodule_called_module_does(measured):
    inner = nn.ModuleDict({"module": torch.compile(nn.Linear(1, 1, bias=False), backend="eager")})
    wrapped = torch.compile(nn.DataParallel(inner), backend="eager")
    assert [*measured(probes.weights(wrapped, select="module.w"))] == ["weights_norm/module/weight"]


def test_unusual_parameters(measured):
    net = nn.Embedding(5, 2, sparse=True)
    net(torch.tensor([1, 1])).sum().backward()
    net.half_precision = nn.Parameter(torch.full((4,), 6e4, dtype=torch.float16))
    net.whole = nn.Parameter(torch.tensor([3, 4]), requires_grad=False)
    net.empty = nn.Parameter(torch.zeros(0))
    net.lazy = nn.LazyLinear(2)
    kinds = probes.weights, probes.grads, probes.weight_histograms, probes.grad_histograms
    found = measured(*(probe(net) for probe in kinds))
    assert found["grads_norm/weight"] == pytest.approx(math.sqrt(8))
    assert (found["weights_norm/half_precision"], found["weights_norm/whole"]) == (12e4, 5)
    assert found["grads/weight"].counts[::63] == (8, 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"reduction": torch.abs}, "one number"),
        ({"reduction": "fc"}, "use select="),
        ({"select": "head"}, r"start with \['body', 'fc'\]"),
        ({"select": lambda name: True}, r"\(name, parameter\)"),
    ],
)
def test_mistakes_are_refused_at_construction(model, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        probes.weights(model, **keywords)


def test_a_histogram_of_bf16_near_a_million_has_the_right_range():
    values = torch.tensor([0.99e6, 1e6, 1.01e6], dtype=torch.bfloat16)
    found = histogram_of(values)["h"]
    assert (found.edges[0], found.edges[-1]) == (values[0].item(), values[2].item())
    assert sum(found.counts) == 3


def test_a_histogram_of_an_empty_tensor_is_skipped():
    assert histogram_of(torch.zeros(0, 3)) == {}


def test_a_histogram_has_finite_values_only_and_counts_the_rest():
    assert histogram_of(torch.tensor([1, math.nan, 3, math.inf, 3]), bins=2) == {
        "h": ("h", (1, 2, 3), (1, 2), pytest.approx(7 / 3), pytest.approx(math.sqrt(8 / 9))),
        "h/non_finite": ("h/non_finite", 2),
    }
    assert histogram_of(torch.full((3,), math.nan)) == {"h/non_finite": ("h/non_finite", 3)}


@pytest.mark.parametrize("extra", [[], [math.nan]])
def test_a_histogram_of_several_chunks(extra):
    values = torch.cat([torch.arange(400_000.0), torch.tensor(extra)])
    assert histogram_of(values, bins=4)["h"].counts == (100_000,) * 4


def test_binning_off_the_cpu_reads_no_value():
    # A meta tensor has no values, so anything that would wait for a device raises.
    assert _summary(torch.empty(100, device="meta"), bins=4).shape == (10,)


@given(st.lists(st.floats(width=32), min_size=1))
def test_a_histogram_accounts_for_every_value(values):
    found = histogram_of(torch.tensor(values))
    finite = [value for value in values if math.isfinite(value)]
    assert found.get("h/non_finite", (0, 0))[1] == len(values) - len(finite)
    if finite:
        _, edges, counts, mean, std = found["h"]
        assert (edges[0], edges[-1], sum(counts)) == (min(finite), max(finite), len(finite))
        assert math.isfinite(mean + std)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_hooks_catch_gradients_that_the_step_zeroes(set_to_none, with_optimizer):
    net, memory, hooked = nn.Linear(2, 1), sinks.Memory(), []
    net.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters())

    def step(n):
        hooked.append(bool(net.weight._post_accumulate_grad_hooks))
        for _ in range(2):
            net(torch.tensor([n, -n], dtype=torch.float32)).backward()
        if with_optimizer:
            net.weight.grad /= 2  # As unscaling and clipping do.
            optimizer.step()
        net.zero_grad(set_to_none)

    fl.Loop(step).run(range(1, 8), fl.log_grad_histograms(fl.every(3), memory, net, prefix="p"))
    scale = 1 if with_optimizer else 2
    assert [(step, r.tag, r.edges[0], r.edges[-1]) for step, r in memory.records] == [
        (n, "p/grads/weight", -n * scale, n * scale) for n in (3, 6)
    ]
    assert hooked == [n % 3 == 0 for n in range(1, 8)]


def test_hooks_are_removed_when_the_step_raises(model):
    with pytest.raises(ZeroDivisionError):
        fl.Loop(lambda n: 1 / n).run([0], fl.log_grad_histograms(fl.always, sinks.Memory(), model))
    assert not model.fc.weight._post_accumulate_grad_hooks
    assert not optimizers._global_optimizer_pre_hooks


def test_one_outlier_leaves_the_deviation_right():
    values = torch.randn(2_000_000, generator=torch.Generator().manual_seed(0)) * 1e-3
    values[0] = -100
    assert histogram_of(values)["h"].std == pytest.approx(values.double().std().item(), rel=1e-4)


def test_a_tied_weight_is_logged_once_and_can_be_chosen_by_either_name(measured):
    net = nn.ModuleDict({"embedding": nn.Embedding(2, 2), "head": nn.Linear(2, 2, bias=False)})
    net.head.weight = net.embedding.weight
    assert [*measured(probes.weights(net))] == ["weights_norm/embedding/weight"]
    assert [*measured(probes.weights(net, select="head"))] == ["weights_norm/head/weight"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_quantised_weights_are_measured(measured, dtype):
    net = nn.ParameterList([nn.Parameter(torch.tensor([3.0, 4.0]).to(dtype), requires_grad=False)])
    assert measured(probes.weights(net)) == {"weights_norm/0": 5}
    assert histogram_of(net[0], bins=2)["h"].edges == (3, 3.5, 4)


@pytest.mark.parametrize("way", ["closure", "fused under a scaler"])
def test_hooked_gradients_are_those_that_the_update_uses(way):
    net, memory = nn.Linear(1, 1, bias=False), sinks.Memory()
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=way != "closure")

    def step(x):
        def closure():
            optimizer.zero_grad()
            scaler.scale(net(torch.tensor([x])).sum()).backward()

        if way == "closure":
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()

    fl.Loop(step).run([1.0, 2.0, 3.0, 4.0], fl.log_grad_histograms(fl.every(2), memory, net))
    assert [(at, record.mean) for at, record in memory.records] == [(2, 2), (4, 4)]


@pytest.mark.parametrize("by_name", [False, True])
def test_hooked_gradients_are_taken_after_a_closures_clipping(by_name):
    net, memory = nn.Linear(1, 1, bias=False), sinks.Memory()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

    def closure():
        net(torch.tensor([8.0])).sum().backward()
        nn.utils.clip_grad_value_(net.parameters(), 0.5)
        return 7.0

    def step(batch):
        assert (optimizer.step(closure=closure) if by_name else optimizer.step(closure)) == 7

    fl.Loop(step).run([1], fl.log_grad_histograms(fl.every(1), memory, net))
    assert [record.mean for _, record in memory.records] == [0.5]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_hooked_gradients_where_the_optimizer_calls_backward(set_to_none):
    class LineSearch(torch.optim.Optimizer):
        def step(self, closure):
            closure().backward()

    net, memory = nn.Linear(1, 1, bias=False), sinks.Memory()
    optimizer = LineSearch(net.parameters(), {})

    def step(x):
        optimizer.zero_grad(set_to_none)
        optimizer.step(lambda: net(torch.tensor([x])).sum())

    fl.Loop(step).run([1.0, 2.0, 3.0], fl.log_grad_histograms(fl.every(1), memory, net))
    assert [record.mean for _, record in memory.records] == [1, 2, 3]
