"""The rehearsal passes what resumes, and names where and why the rest does not."""

import itertools
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch
from checkpoint.job import DATA, Job
from rehearsal.scripts import LEAKS, SAVED, written

import fnloop as fl
from fnloop import testing
from fnloop._debug.rehearsal import driver, preloading
from fnloop._debug.rehearsal.records import Size
from fnloop._torch.randomness import RandomState
from fnloop.testing._rehearsing import _attempt


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.chdir(tmp_path)


def checked(script):
    """Rehearse a script in this process. Each attempt has new globals."""
    testing.check_resume(lambda folder: runpy.run_path(str(script)))


def report_on(script):
    with pytest.raises(AssertionError) as caught:
        checked(script)
    return " ".join(str(caught.value).split())


def command(*arguments):
    return [sys.executable, "-m", "fnloop", "rehearse", *map(str, arguments)]


def leftovers(folder):
    ours = [path for path in folder.rglob("*") if "torchinductor" not in str(path)]
    return sorted(str(path.relative_to(folder)) for path in ours)


@pytest.mark.parametrize("leak", LEAKS)
def test_each_leak_is_found_at_its_iteration(tmp_path, leak):
    code, iteration, pattern = LEAKS[leak]
    report = report_on(written(tmp_path, code))
    assert "does not resume exactly" in report
    assert min(map(int, re.findall(r"iteration (\d+)", report.split("Differs:")[1]))) == iteration
    assert re.search(pattern, report), report


@pytest.mark.parametrize("place", SAVED)
def test_state_that_nobody_listed_passes(tmp_path, place):
    checked(written(tmp_path, SAVED[place]))


@pytest.mark.parametrize("data", DATA)
def test_each_kind_of_data_passes(data):
    def train(folder, *plans):
        job = Job(data)
        job.loop.run(job.data, fl.checkpoint(folder, job.state, resume=True), *plans, epochs=50)

    testing.check_resume(train)


@pytest.mark.parametrize(
    "setup",
    [
        "limits = {'epochs': 1}",
        "limits = {'samples': 10**9}",
        "limits = {'iterations': 10**6, 'epoch_length': 100}",
        "data = [dataset[:]]",
        "data, limits = itertools.repeat(dataset[:8]), {'until_stopped': True}",
        "options['resume'] = False",
        "plans += [fl.throughput(), fl.fingerprint('runs/a', {'model': model})]",
        "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: fl.Publish({'t': time.time()})))",
        "board = sinks.connect(sinks.TensorBoard('tb'))\n"
        "plans += [board, fl.on(Events.STARTED, lambda m: board.client(m).add_text('a', 'b'))]",
    ],
)
def test_scripts_that_resume_pass_and_leave_no_file(tmp_path, setup):
    checked(written(tmp_path, setup))
    assert leftovers(tmp_path) == ["temporary", "train.py"]


def test_it_notices_when_generators_are_not_saved(tmp_path, monkeypatch):
    setup = "rng = np.random.default_rng(0)\nscale = lambda b: rng.random()"
    assert "first in the output" in report_on(
        written(tmp_path, f"{setup}\noptions['unsaved'] = [rng]")
    )
    checked(script := written(tmp_path, setup))
    monkeypatch.setattr(RandomState, "restore", lambda *called, **named: [])
    assert "first in random/torch" in report_on(script)


def test_the_users_own_checkpoints_stay_as_they_are(tmp_path):
    script = written(tmp_path, "limits = {'iterations': 5000}\ndata = [dataset[:2]] * 2500")
    (folder := tmp_path / "runs/a").mkdir(parents=True)
    fl.Loop(int).run([1], fl.checkpoint(folder, {}, resume=True))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    checked(script)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_script_may_write_into_the_runs_folder_itself(tmp_path):
    checked(written(tmp_path, after="torch.save(model.state_dict(), 'runs/a/final.pt')"))
    assert not os.path.exists("runs")


@pytest.mark.parametrize(
    ("setup", "pattern"),
    [
        (
            "rng = np.random.default_rng()\nscale = lambda batch: rng.random()",
            "differs between two unbroken runs.*after iteration 1 .*rng began with other",
        ),
        (
            "plans.append(fl.on(Events.EPOCH_COMPLETED, lambda m: m.metrics['acc']))",
            r"failed.*after iteration 5.*train.py\", line \d+, in <lambda>.*KeyError",
        ),
        (
            "seen = []\nplans.append(fl.on(Events.STARTED, lambda m: seen.append(1)))\n"
            "scale = lambda batch: seen[0]\noptions['unsaved'] = [seen]",
            "fails when it is resumed.*Cut: after iteration 2.*in iteration 3.*IndexError",
        ),
        ("limits = {'iterations': 1}", "too short to be cut"),
        ("fl.checkpoint = lambda *a, **k: fl.plan()", "no checkpoint plan.*Add fl.checkpoint"),
    ],
)
def test_other_verdicts(tmp_path, monkeypatch, setup, pattern):
    monkeypatch.setattr(fl, "checkpoint", fl.checkpoint)  # A script above replaces it.
    assert re.search(pattern, report := report_on(written(tmp_path, setup))), report


def test_a_function_without_a_run():
    with pytest.raises(AssertionError, match="ended without any fnloop run"):
        testing.check_resume(lambda folder: None)


def test_each_of_several_runs_is_cut_and_the_rest_are_left_out():
    seen = []

    def folds(leaky, folder):
        for fold in range(100):
            seen.append(fold)
            calls = []
            loop = fl.Loop(lambda b, c=calls, f=fold: c.append(b) or len(c) * (f == leaky))
            saving = fl.checkpoint(folder / str(fold), {}, resume=True, unsaved=[calls])
            loop.run(range(99), saving, epochs=9)

    testing.check_resume(lambda folder: folds(None, folder))
    assert max(seen) == 5
    with pytest.raises(AssertionError, match=r"(?s)Differs: .* 9 .* in run 3.*first 5 runs"):
        testing.check_resume(lambda folder: folds(2, folder))


def test_the_command_passes_its_arguments_on_and_lists_what_never_fired(tmp_path):
    setup = "assert sys.argv[1:] == ['--epochs', '7']\n"
    setup += "plans.append(fl.on(Events.EPOCH_COMPLETED(every(50)), print))"
    done = subprocess.run(
        command("--iterations", 1, "--epochs", 2, written(tmp_path, setup), "--epochs", 7),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "train.py resumes exactly" in done.stdout
    assert re.findall("Never fired: +(.*)", done.stdout) == [
        "on(Events.EPOCH_COMPLETED(every(50)), print)"
    ]
    assert "copies of the files that it changes" in done.stderr
    assert leftovers(tmp_path) == ["temporary", "train.py"]


@pytest.mark.slow
def test_a_leak_on_one_of_two_ranks(tmp_path):
    setup = """
torch.distributed.init_process_group("gloo")
model, seen = nn.parallel.DistributedDataParallel(model), []
scale = lambda batch: seen.append(1) or 1 + len(seen) * torch.distributed.get_rank()
options["unsaved"] = [seen]
"""
    script = written(tmp_path, setup, "torch.distributed.destroy_process_group()")
    result = testing.rehearse(script, nproc=2)
    assert (result.status, result.iteration) == (1, 3), result.report
    assert "on rank 1, first in the output" in result.report
    assert leftovers(tmp_path) == ["temporary", "train.py"]


@pytest.mark.skipif(sys.platform == "win32", reason="It sends signals.")
@pytest.mark.xfail(torch.__version__ < "2.7", reason="That torch leaves a temporary folder.")
def test_ctrl_c_leaves_nothing_behind(tmp_path):
    setup = (
        "import os\ndef scale(batch):\n open('pid', 'w').write(str(os.getpid()))\n time.sleep(99)"
    )
    with subprocess.Popen(command(written(tmp_path, setup)), stderr=subprocess.PIPE) as process:
        while not (os.path.exists("pid") and (pid := (tmp_path / "pid").read_text())):
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
    assert leftovers(tmp_path) == ["temporary", "train.py"]


def test_a_pass_notes_what_a_real_restart_may_still_lose(tmp_path):
    starts = itertools.count()

    def train(folder):
        out, best = tmp_path / str(next(starts)), {"score": 0}

        def keep(moment):
            best["score"] = max(best["score"], moment.iteration)

        saving = fl.checkpoint(out, {}, resume=True, unsaved=[best])
        fl.Loop(abs).run(range(9), saving, fl.on(fl.Events.EPOCH_COMPLETED, keep), epochs=3)
        (out / "final.txt").write_text("")

    result = driver.rehearse("train", partial(_attempt, train), Size(), print)
    report = " ".join(result.report.split())
    assert result.status == 0
    assert "Not restored: best['score'] was 5 at the cut, and is 0 after it." in report
    assert "folder has another name at each start" in report
    assert result.report.endswith("\n")
    assert [*tmp_path.rglob("final.txt")] == []


def test_an_unseeded_split_fails_when_it_is_resumed(tmp_path):
    report = report_on(
        written(tmp_path, "data = fl.loader(random_split(dataset, [0.9, 0.1])[0], 8)")
    )
    assert re.search(r"fails when it is resumed.*Subset.indices.*seed that", report), report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "report"),
    [
        (
            "order = [*{'no', 'yes'}]\nscale = lambda batch: len(order[0])",
            "does not resume exactly",
        ),
        ("import sklearn.datasets\nscale = lambda batch: random.random()", "resumes exactly"),
    ],
)
def test_processes_that_start_early_find_what_others_would(tmp_path, setup, report):
    """Importing scikit-learn draws from Python's generator."""
    assert report in testing.rehearse(written(tmp_path, setup)).report


def test_a_library_is_imported_ahead_only_if_no_variable_was_set_before_it(tmp_path, monkeypatch):
    with preloading.noting_imports(tmp_path):
        monkeypatch.setitem(sys.modules, "transformers.early", sys)
        monkeypatch.setitem(sys.modules, "of_the_script", sys)
        monkeypatch.setenv("HF_HOME", "elsewhere")
        monkeypatch.setitem(sys.modules, "transformers.late", sys)
    noted = {*json.loads((tmp_path / preloading.MODULES).read_text())}
    assert noted & {"transformers.early", "transformers.late", "of_the_script"} == {
        "transformers.early"
    }
