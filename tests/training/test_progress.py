import fcntl
import io
import itertools
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import nbclient
import nbformat
import pytest
from models import echo
from torch import nn

import fnloop as fl
from fnloop.testing import FakeTimer

NESTED = """
import itertools, torch, fnloop as fl
inner = fl.Loop(float).using(fl.mean("score", float), fl.progress(label="val"))
fl.Loop(float, timer=itertools.count().__next__).run(
    range(6),
    fl.mean("loss", float),
    fl.mean("hidden", float),
    fl.evaluate("val", inner, range(3), model=torch.nn.Identity()),
    fl.progress("loss", "val/score", label="train"),
    epochs=2,
)
"""


def lines_of(data, *plans, metrics=(), seconds=0.0, **limits):
    file, timer = io.StringIO(), FakeTimer()

    def step(batch):
        timer.advance(seconds)
        return batch

    bar = fl.progress(*metrics, label="train", file=file)
    fl.Loop(step, timer=timer).run(data, *plans, bar, **limits)
    assert "\r" not in file.getvalue()
    return file.getvalue().splitlines()


def test_a_file_gets_a_line_for_each_tenth_with_the_time_left():
    lines = lines_of([2.0] * 500, fl.mean("loss", echo), epochs=2, seconds=0.01)
    assert len(lines) == 10
    assert lines[0] == "train epoch 1/2:  10% 100/1000 [00:01<00:09, 100.00it/s, loss=2]"
    assert lines[-1].startswith("train epoch 2/2: 100% 1000/1000")


def test_an_unknown_length_gets_ever_rarer_lines():
    lines = lines_of((1 for _ in range(300)), seconds=1)
    assert [line.split()[1] for line in lines] == ["30it", "60it", "120it", "240it", "100%"]


def test_a_limit_gives_a_stream_its_total():
    assert "100% 20/20" in lines_of(itertools.count(), iterations=20)[-1]


def test_a_short_evaluation_adds_no_lines_to_a_file():
    file = io.StringIO()
    inner = fl.Loop(echo).using(fl.progress(file=file))
    fl.Loop(echo).run([1], fl.evaluate("val", inner, range(50), model=nn.Identity()))
    assert file.getvalue() == ""


def test_a_misspelt_metric_gets_a_warning():
    with pytest.warns(fl.LoopWarning, match="Did you mean 'loss'"):
        lines_of([1.0], fl.mean("loss", echo), metrics=["los"])


def test_a_terminal_gets_one_bar_with_the_evaluation_nested_under_it():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    shown = b""
    with subprocess.Popen([sys.executable, "-c", NESTED], stderr=theirs) as child:
        os.close(theirs)
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # How Linux ends a terminal's output.
            pass
    os.close(ours)
    assert child.returncode == 0
    text = shown.decode()
    assert "\n\rval:   0%|" in text
    assert "\x1b[A" in text
    last = text.rstrip().split("\r")[-1]
    assert last.startswith("train epoch 2/2: 100%|")
    assert "12/12" in last
    assert last.endswith("loss=2.5, val/score=1]")


def test_a_notebook_gets_a_widget_that_ends_full(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NESTED)])
    nbclient.execute(notebook, cwd=str(tmp_path), kernel_name="python3")
    outputs = notebook.cells[0].outputs
    assert {output.output_type for output in outputs} == {"display_data", "execute_result"}
    widgets = notebook.metadata.widgets["application/vnd.jupyter.widget-state+json"]["state"]
    bars = [w["state"] for w in widgets.values() if w["model_name"] == "FloatProgressModel"]
    assert (bars[0]["value"], bars[0]["max"], bars[0]["bar_style"]) == (12, 12, "success")


def on_a_terminal(script, columns):
    """Each line as it was drawn, at this width."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(theirs, "w") as terminal:
        script(terminal)
    return [line.rstrip() for line in re.split("[\r\n]+", os.read(ours, 2**16).decode()) if line]


@pytest.mark.parametrize(("columns", "shown"), [(40, 0), (60, 1), (80, 2), (200, 3)])
def test_a_narrow_bar_drops_whole_fields(columns, shown):
    def script(terminal):
        means = [fl.mean(name, lambda out: 0.905) for name in ("loss", "accuracy", "val/accuracy")]
        fl.Loop(echo).run(range(5), *means, fl.progress(label="train", file=terminal), epochs=2)

    last = on_a_terminal(script, columns)[-1]
    assert last.endswith("]")
    assert re.findall(r"=([^,\]]*)", last) == ["0.905"] * shown
    assert len(last.split("|")[1]) >= 5


@pytest.mark.parametrize(("command", "word"), [(fl.Stop, "Stopped"), (fl.Suspend, "Suspended")])
def test_a_run_that_ends_early_says_why(command, word):
    ending = fl.on(fl.Events.ITERATION_COMPLETED(fl.at(2)), lambda m: command("enough"))
    assert lines_of(range(9), ending)[-1] == f"{word} at iteration 2: enough."


@pytest.mark.parametrize("is_a_terminal", [False, True])
def test_escape_codes_stay_text(is_a_terminal):
    file, code = io.StringIO(), "\x1b]0;title\x07"
    file.isatty = lambda: is_a_terminal
    stop = fl.on(fl.Events.EPOCH_COMPLETED, lambda moment: fl.Stop(code))
    bar = fl.progress(label=code, file=file)
    result = fl.Loop(float).run([1, 2], fl.mean(code, abs), bar, stop, epochs=2)
    assert file.getvalue().count(r"\x1b]0;title") >= 3
    assert "\x1b]" not in file.getvalue() + repr(result) + str(fl.mean(code, abs))
