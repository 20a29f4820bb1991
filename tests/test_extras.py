"""An optional dependency that is missing is named, with the way to install it."""

import sys
from functools import partial

import pytest
from kit import refused

import fnloop as fl
from fnloop import demo


@pytest.mark.parametrize(
    ("module", "use", "kind", "remedy"),
    [
        ("matplotlib", fl.Sweep((), (), "").plot, ModuleNotFoundError, "pip install matplotlib"),
        ("sklearn.datasets", demo.digits, SystemExit, 'pip install ".[demo]"'),
        ("clearml", partial(fl.ClearMLStore, "id"), ModuleNotFoundError, '"fnloop[clearml]"'),
    ],
    ids=["plot", "demo", "clearml"],
)
def test_a_missing_extra(monkeypatch, module, use, kind, remedy):
    monkeypatch.setitem(sys.modules, module, None)
    with refused(kind, remedy):
        use()
