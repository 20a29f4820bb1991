"""mypy and pyright on the programs in `typing/`: each flags the lines marked `# error`, only."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "typing"


def run(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def readme(tmp_path):
    """The README's programs, as files."""
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    paths = [tmp_path / f"readme_{number}.py" for number in range(len(blocks))]
    for path, block in zip(paths, blocks, strict=True):
        path.write_text(block)
    assert paths
    return paths


def mypy_errors(others):
    report = run("mypy", "--strict", "--output=json", *CASES.glob("*.py"), *others)
    errors = [json.loads(line) for line in report.splitlines() if line]
    return {
        (Path(error["file"]).name, error["line"]): error["message"]
        for error in errors
        if error["severity"] == "error"
    }


def pyright_errors(others):
    report = run("pyright", "--outputjson", "--pythonpath", sys.executable, CASES, *others)
    return {
        (Path(error["file"]).name, error["range"]["start"]["line"] + 1): error["message"]
        for error in json.loads(report)["generalDiagnostics"]
        if error["severity"] == "error"
    }


@pytest.mark.parametrize("checker", [mypy_errors, pyright_errors])
def test_exactly_the_marked_lines_are_flagged(checker, readme):
    marked = {
        (path.name, number): line
        for path in CASES.glob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.endswith("# error")
    }
    found = checker(readme)
    assert marked
    assert {place: found[place] for place in found.keys() - marked} == {}
    assert {place: marked[place] for place in marked.keys() - found} == {}


def test_pyright_finds_the_public_types_complete(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    report = run("pyright", "--verifytypes", "fnloop", "--ignoreexternal")
    assert re.search(r"Type completeness score: 100%", report), report
