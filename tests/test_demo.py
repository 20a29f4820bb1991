"""The demo, run as a user runs it: in the checkout, and installed from a wheel and from git."""

import os
import shutil
import signal
import site
import subprocess
import sys
import venv
from pathlib import Path

from models import curves

ROOT = Path(__file__).parents[1]
# What an editable install or a test runner adds must not leak into the installed copy.
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd, status=0):
    done = subprocess.run([*map(str, command)], cwd=cwd, env=CLEAN, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def demo(*arguments, python=sys.executable, cwd=ROOT, status=0):
    return run(python, "-m", "fnloop.demo", *arguments, cwd=cwd, status=status)


def test_it_reaches_97_percent_and_logs_each_epoch(tmp_path):
    done = demo("--out", tmp_path)
    accuracy = curves(tmp_path)["val/accuracy"]
    assert [step for step, _ in accuracy] == [45 * epoch for epoch in range(1, 11)]
    assert accuracy[-1][1] >= 0.97
    assert done.stdout.count("val/accuracy") == 10
    assert "450/450" in done.stderr


def test_it_has_help_and_refuses_bad_arguments(tmp_path):
    assert "--out DIR" in demo("--help").stdout
    (tmp_path / "file").touch()
    assert "must be a folder" in demo("--out", tmp_path / "file", status=2).stderr
    assert "such as cpu" in demo("--out", tmp_path, "--device", "cuda:99", status=2).stderr


def installed(tmp_path, source):
    """The Python of a new environment that has fnloop, and no copy of its source."""
    project = tmp_path / "project"
    shutil.copytree(ROOT / "fnloop", project / "fnloop", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=project)
        (target,) = (project / "dist").iterdir()
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init"], ["add", "."], [*author, "commit", "--message=Test"]):
            run("git", *command, cwd=project)
        target = f"git+{project.as_uri()}"

    # A new environment that borrows this one's torch, without reading its .pth files.
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    install = ("install", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    run(python, "-m", "pip", *install, cwd=tmp_path)
    shutil.rmtree(project)

    assert (packages / "fnloop" / "py.typed").exists()
    assert str(packages) in run(python, "-c", "print(__import__('fnloop'))", cwd=tmp_path).stdout
    return python


def test_it_runs_when_installed_from_git(tmp_path):
    demo("--out", "out", "--epochs", 1, python=installed(tmp_path, "git"), cwd=tmp_path)
    assert "val/accuracy" in curves(tmp_path / "out")


def test_from_a_wheel_it_resumes_after_ctrl_c_and_says_when_it_is_finished(tmp_path):
    python = installed(tmp_path, "wheel")
    arguments = ("--out", out := tmp_path / "out", "--epochs", 6)
    command = [python, "-u", "-m", "fnloop.demo", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, env=CLEAN, **pipes) as first:
        first.stdout.readline()
        first.send_signal(signal.SIGINT)
        assert b"again to resume" in first.communicate()[1]
    assert first.returncode == 130
    assert "epoch  1" not in demo(*arguments, python=python, cwd=tmp_path).stdout
    assert [step for step, _ in curves(out)["val/accuracy"]] == [45, 90, 135, 180, 225, 270]
    assert "No step was taken" in demo(*arguments, python=python, cwd=tmp_path).stderr
