"""Going back to a step of a real run, in fresh processes."""

import re
import subprocess
import sys

import pytest
import torch
from kit import STEP, run, warned

import fnloop as fl
from fnloop._debug.replay import blame

SCRIPT = """
import argparse, pathlib, torch, fnloop as fl
from fnloop import Events, sinks

STEP = Events.ITERATION_COMPLETED
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--out", default="run")
parser.add_argument("--by-hand", action="store_true")
args = parser.parse_args()

generator = torch.Generator().manual_seed(0)
x = torch.randn(80, 4, generator=generator)
x[37, 1] = float("nan")
data = fl.loader([*zip(x, x.argmax(1))], 8, shuffle=True, seed=1)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4))
optimizer = torch.optim.Adam(model.parameters(), args.lr)

def forward(pair):
    return torch.nn.functional.cross_entropy(model(pair[0]), pair[1])

def by_hand(pair):
    optimizer.zero_grad()
    (loss := forward(pair)).backward()
    optimizer.step()
    return loss.detach()

step = by_hand if args.by_hand else fl.train_step(forward, model, optimizer)
result = fl.Loop(step).run(
    data,
    fl.mean("loss"),
    fl.log(Events.ITERATION_COMPLETED, sinks.TensorBoard(args.out)),
    fl.on(STEP, lambda m: pathlib.Path("note").write_text(str(m.iteration)) and None),
    fl.checkpoint(args.out, resume=True, when=STEP(fl.every(4)), keep=None),
    fl.recover(),
    epochs=3,
)
"""


def python(folder, *words, typed=None):
    options = {"capture_output": True, "text": True, "input": typed, "timeout": 200}
    return subprocess.run([sys.executable, *map(str, words)], cwd=folder, **options)


def replay(folder, words, typed=None):
    done = python(folder, "-m", "fnloop", "replay", *words.split(), typed=typed)
    return done.returncode, done.stdout + done.stderr


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """The script sets no seed."""
    (folder := tmp_path_factory.mktemp("real")).joinpath("train.py").write_text(SCRIPT)
    done = python(folder, "train.py")
    assert re.search(
        r"skips batch \d+ \(rows [\d, ]*\b37\b[\d, ]* of the dataset\)", done.stderr
    ), done.stderr
    return folder


def test_it_reaches_a_skipped_batch_and_blames_its_row(real):
    before, rollback = files_in(real), fl.load_result(real / "run").rollbacks[1]
    assert (len(rollback.rows), 37 in rollback.rows) == (8, True)
    status, said = replay(real, f"--to {rollback.iteration} --blame train.py")
    assert (status, files_in(real)) == (0, before), said
    assert f"It took batch {rollback.skipped[0]}, which the run skipped as the loss is nan" in said
    rows = re.findall(r"^(\d+) +(\S+)$", said, re.MULTILINE)
    assert (rows[0], {int(row) for row, _ in rows}) == (("37", "nan"), {*rollback.rows})


def test_from_the_start_it_writes_the_checkpoint_that_the_run_wrote(real, tmp_path):
    (kept := real / "run").rename(whole := tmp_path / "whole")
    try:
        kept.mkdir()
        for path in [*whole.glob("events*"), whole / "run.json", fl.latest_checkpoint(whole)]:
            (kept / path.name).write_bytes(path.read_bytes())
        status, said = replay(real, f"--to 21 --out {tmp_path}/a.pt train.py")
    finally:
        kept.rename(tmp_path / "pruned")
        whole.rename(kept)
    assert (status, "from the start" in said, "logged losses agree" in said) == (0, True, True), (
        said
    )
    assert fl.diff_checkpoints(tmp_path / "a.pt", kept / "iteration-00000020.pt") == {}


def test_the_debugger_stops_in_the_users_code_and_another_course_is_reported(real):
    (real / "other.py").write_text(SCRIPT.replace("return torch.nn.f", "return 2 * torch.nn.f"))
    status, said = replay(
        real, "--to 23 --pdb --blame other.py --by-hand", "p ('got', len(pair[0]))\nc\n"
    )
    assert (status, "('got', 8)" in said, "went another way" in said) == (1, True, True), said
    assert len(re.findall(r"^\d+ +\S+$", said, re.MULTILINE)) == 8


@pytest.mark.slow
def test_a_step_beyond_the_end_and_fingerprints_that_differ(real, tmp_path):
    assert replay(real, "--to 99 train.py")[0] == 1
    script = SCRIPT.replace("fl.recover(),", "fl.recover(), fl.fingerprint(args.out, {}),")
    (tmp_path / "train.py").write_text(script)
    python(tmp_path, "train.py")
    assert "fingerprints and logged losses agree" in replay(tmp_path, "--to 23 train.py")[1]
    (tmp_path / "train.py").write_text(
        script.replace("def forward(pair):", "def forward(pair):\n    torch.rand(1)")
    )
    assert "its fingerprints differ at iteration" in replay(tmp_path, "--to 23 train.py")[1]


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: fl.grouped(data, 2)])
def test_a_rollback_names_the_rows_of_an_earlier_epoch_too(tmp_path, wrap):
    seen = []

    def back(moment):
        seen.append(
            torch.cat([*moment.batch] if type(moment.batch) is fl.Group else [moment.batch])
        )
        return fl.Rollback(skip=2) if moment.epoch == 2 and not moment.rollbacks else None

    data = wrap(fl.loader(range(12), 3, shuffle=True))
    saving = fl.checkpoint(tmp_path, resume=True, unsaved=[seen])
    with warned("of the dataset"):
        (rollback,) = run(data, saving, fl.on(STEP, back, rolls_back=True), epochs=2).rollbacks
    assert [*rollback.rows] == torch.cat(seen[rollback.iteration - 2 : rollback.iteration]).tolist()


def test_a_wrong_path(tmp_path, capsys):
    from fnloop._cli.main import main

    assert main(["replay", "--to", "1", str(tmp_path / "absent.py")]) == 2
    assert "absent.py is not a file" in capsys.readouterr().err


def test_blaming_undoes_what_the_forward_function_changes():
    model, calls, carried = torch.nn.Linear(1, 1, bias=False), [], torch.zeros(())
    torch.nn.init.ones_(model.weight)

    def forward(x):
        calls.append(x)
        return model(x).mean() * len(calls) + carried.add_(1)

    step = fl.train_step(forward, model, torch.optim.SGD(model.parameters()))
    found = blame.losses_by_row(step, step, torch.tensor([[1.0], [5.0]]), None)
    assert (found, calls, carried) == ([(1, 6.0), (0, 2.0)], [], 0)


PLAIN = """
import sys, torch, fnloop as fl
torch.manual_seed(0)
data = torch.utils.data.DataLoader(range(8), 2, num_workers=1)
saving = fl.checkpoint(sys.argv[1], resume=True, config={"scale": sys.argv[2]})
fl.Loop(lambda batch: {"error": batch.sum()}).run(data, saving)
"""


def test_another_config_a_folder_without_a_run_and_a_step_without_a_loss(tmp_path):
    (tmp_path / "train.py").write_text(PLAIN)
    python(tmp_path, "train.py", "run", "1")
    status, said = replay(tmp_path, "--to 2 train.py run 2")
    assert (status, "scale was '1' and is now '2'" in said, "Traceback" in said) == (1, True, False)
    status, said = replay(tmp_path, "--to 2 --blame train.py typo 1")
    assert (status, "typo holds no run" in said, "--blame needs a step" in said) == (1, True, True)
