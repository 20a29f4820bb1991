"""Each page's Python blocks run, in order. A text block right after one is what it prints."""

import doctest
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import fnloop as fl
from fnloop import ignite, probes, sinks, testing

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code, printed in BLOCK.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), vars(module))
        output = capsys.readouterr().out
        if printed:
            assert output == printed
    for name, value in vars(module).items():
        if name.startswith("test_"):
            value()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:|#)([^)#]+)", re.sub("`.*?`", "", BLOCK.sub("", page.read_text()))
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


MODULES = (fl, probes, sinks, testing, ignite)
FUNCTIONS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_public_function_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    function = FUNCTIONS[name]
    text = inspect.getdoc(function)
    assert "Example:" in text

    known = {"fl": fl, "torch": torch, "nn": torch.nn, "Events": fl.Events}
    known |= {"probes": probes, "sinks": sinks, "testing": testing}
    example, report = doctest.DocTestParser().get_doctest(text, known, name, None, 0), []
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_the_reference_has_each_public_name_once():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    names = {f"fnloop.{name}" for name in (*fl.__all__, "testing", "ignite")}
    assert sorted(listed) == sorted(names)
