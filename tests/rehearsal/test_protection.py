"""A rehearsal leaves the user's files as they are, and the script sees its own writes."""

import os
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path
from shutil import rmtree

import numpy as np
import pytest
import torch
from checkpoint.pausing import fit
from models import linear
from safetensors.torch import load_file, save_file

import fnloop as fl
from fnloop import testing
from fnloop._debug.rehearsal.protection import protected

ONES = torch.ones(2)


def files_in(folder):
    return {
        str(path.relative_to(folder)): (path.is_file() and path.read_bytes(), path.lstat().st_mode)
        for path in folder.rglob("*")
    }


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project" / "out" / "deep").mkdir(parents=True)
    monkeypatch.chdir(folder.parents[1])
    for name in ("a.txt", "b.txt", "a.npy", "final.pt", "a.safetensors", "out/deep/c.txt"):
        Path(name).write_text(name)
    os.symlink("a.txt", "latest")
    with closing(sqlite3.connect("a.db")) as database:
        database.execute("create table points (x)")
    return Path.cwd()


def text():
    with open("a.txt", "a") as file:
        file.write("+")
    Path("b.txt").write_text("new")
    return file.name, Path("latest").read_text(), Path("b.txt").stat().st_size


def removal():
    Path("a.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"'a\.txt'"):
        Path("a.txt").read_text()
    gone = sorted(map(str, Path().glob("*.txt"))), os.path.exists("a.txt")
    with open("a.txt", "x") as file:
        file.write("again")
    return gone, Path("a.txt").read_text()


def folders():
    rmtree("out")
    was_gone = not os.path.isdir("out")
    os.makedirs("out/deep")
    Path("out/deep/d.txt").touch()
    return was_gone, [*os.walk("out")]


def renames():
    Path("new.tmp").write_text("new")
    os.replace("new.tmp", "a.txt")
    shutil.move("b.txt", "out/deep")
    Path("out").rename("moved")
    shutil.copy("final.pt", "a.npy")
    return sorted(os.listdir()), sorted(os.listdir("moved/deep")), Path("a.npy").read_text()


def links():
    os.remove("latest")
    os.symlink("b.txt", "latest")
    Path("latest").write_text("through")
    os.link("a.txt", "hard")
    Path("hard").write_text("other")
    os.chmod("a.txt", 0o600)
    return os.readlink("latest"), Path("b.txt").read_text(), os.stat("a.txt").st_mode


def libraries():
    np.save("a.npy", np.arange(2))
    save_file({"w": ONES}, "a.safetensors")
    torch.save(ONES, "final.pt")
    loaded = [torch.load("final.pt", mmap=True), load_file("a.safetensors")["w"], np.load("a.npy")]
    torch.jit.trace(torch.nn.ReLU(), ONES).save("b.txt")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (ONES,)), "out/deep/c.txt")
    with tarfile.open("a.txt", "w") as archive:
        archive.add("final.pt")
    with closing(sqlite3.connect("a.db")) as database, database:
        rows = database.execute("insert into points values (1) returning x").fetchall()
    return [each.tolist() for each in (*loaded, torch.jit.load("b.txt")(ONES))], rows


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("script", [text, removal, folders, renames, links, libraries])
def test_the_script_sees_what_it_would_have_and_changes_nothing(project, tmp_path, script):
    before = files_in(project)
    shutil.copytree(project, tmp_path / "real", symlinks=True)
    with protected(tmp_path / "rehearsal" / "first"):
        seen = script()
    assert files_in(project).items() >= before.items()
    os.chdir(tmp_path / "real")
    assert seen == script()


def test_only_what_was_written_before_training_stays(project):
    def train(folder):
        Path("download").write_text("data")
        model = linear()
        each_epoch = fl.on(fl.Events.EPOCH_COMPLETED, lambda m: torch.save(ONES, "final.pt"))
        fit("runs/a", model, each_epoch)
        fl.export_checkpoint("runs/a", "a.safetensors", force=True)
        fl.export_checkpoint("runs/a", "exports/new.safetensors")
        fl.load_checkpoint("a.safetensors", model)

    before = files_in(project)
    testing.check_resume(train)
    after = files_in(project)
    assert (after.pop("download")[0], after) == (b"data", before)


def test_a_process_that_the_script_starts_is_covered_once_it_imports_fnloop(project):
    Path("child.py").write_text("import fnloop\nopen('a.txt', 'w').write('child')")
    Path("train.py").write_text(
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, 'child.py'], check=True)\n"
        "assert open('a.txt').read() == 'child'"
    )
    report = testing.rehearse("train.py").report
    assert ("ended without any fnloop run" in report, report[-1]) == (True, "\n")
    assert Path("a.txt").read_text() == "a.txt"
