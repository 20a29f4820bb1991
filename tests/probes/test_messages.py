"""Errors and warnings of probes that no other test meets. Each names a remedy."""

import pytest
from kit import STEP, refused, run, warned
from models import linear

import fnloop as fl
from fnloop import probes, sinks


@pytest.mark.parametrize(
    ("mistake", "kind", "remedy"),
    [
        (lambda: probes.optimizer(linear()), TypeError, "For example: probes.optimizer("),
        (lambda: probes.weights(linear(), select=[]), ValueError, "Leave it out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_call(mistake, kind, remedy):
    with refused(kind, remedy):
        mistake()


@pytest.mark.parametrize(
    ("probe", "remedy"),
    [
        (probes.figure("x", lambda moment: "axes"), "use axes.figure"),
        (probes.weights(linear(), select=lambda name, parameter: False), "Check its select="),
        (probes.metrics("val/*"), "Correct the pattern"),
    ],
)
def test_a_probe_with_nothing_to_log(probe, remedy):
    with warned(remedy):
        run(1, fl.log(STEP, sinks.Memory(), probe))


def test_gradient_hooks_that_catch_nothing():
    with warned("Is select= right?"):
        run(1, fl.log_grad_histograms(STEP, sinks.Memory(), linear()))
