"""Several checkpoint plans resume together, from one iteration."""

import shutil
import subprocess
import sys

import pytest
from checkpoint.pausing import Tally, assert_resumes
from kit import STEP, raising, refused
from models import echo

import fnloop as fl
from fnloop import at, every


def train(folder, *plans, shared=False):
    one = Tally()
    other = one if shared else Tally()
    result = fl.Loop(one).run(
        range(18),
        fl.on(STEP, other),
        fl.checkpoint(folder / "a", {"one": one}, resume=True, when=STEP(every(2)), keep=1),
        fl.checkpoint(folder / "b", {"other": other}, resume=True, when=STEP(every(5)), keep=1),
        *plans,
    )
    return one.count, other.count, result.iteration


def crashed(folder, iteration, **options):
    with pytest.raises(OSError, match="killed"):
        train(folder, fl.on(STEP(at(iteration)), raising(OSError("killed"))), **options)


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("*/*.pt"))


def test_each_plan_loads_its_objects(tmp_path):
    assert_resumes(train, tmp_path)


def test_plans_with_other_objects_save_together(tmp_path):
    crashed(tmp_path, 9)
    assert names(tmp_path) == ["a/iteration-00000008.pt", "b/iteration-00000008.pt"]
    assert train(tmp_path) == (18, 18, 18)


def test_plans_with_the_same_objects_keep_their_own_pace(tmp_path):
    crashed(tmp_path, 9, shared=True)
    assert names(tmp_path) == ["a/iteration-00000008.pt", "b/iteration-00000005.pt"]
    assert train(tmp_path, shared=True) == (36, 36, 18)


@pytest.mark.parametrize("iteration", [2, 8])
def test_a_kill_between_two_writes(tmp_path, monkeypatch, iteration):
    from fnloop._checkpoint.stores.folder import Folder

    def save(self, name, *arguments, real=Folder.save):
        if (self.path.name, name) == ("b", f"iteration-{iteration:08}.pt"):
            raise OSError("killed")
        real(self, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="killed"):  # noqa: PT012
        patch.setattr(Folder, "save", save)
        train(tmp_path)
    assert f"a/iteration-{iteration:08}.pt" in names(tmp_path)
    assert train(tmp_path) == (18, 18, 18)
    assert names(tmp_path) == ["a/iteration-00000018.pt", "b/iteration-00000018.pt"]


def test_a_plan_whose_files_are_gone_is_refused(tmp_path):
    crashed(tmp_path, 9)
    shutil.rmtree(tmp_path / "b")
    with refused(FileNotFoundError, "has no file of that iteration"):
        train(tmp_path)


def test_copying_the_folder_keeps_its_lock(tmp_path):
    second = (
        "import sys, fnloop as fl\n"
        "fl.Loop(int).run([1], fl.checkpoint(sys.argv[1], {}, resume=True))"
    )
    errors = []

    def back_up(moment):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        command = [sys.executable, "-c", second, tmp_path / "run"]
        errors.append(subprocess.run(command, capture_output=True, text=True, check=False).stderr)

    fl.Loop(echo).run([1], fl.checkpoint(tmp_path / "run", {}, resume=True), fl.on(STEP, back_up))
    assert "Wait for it to end" in errors[0]
