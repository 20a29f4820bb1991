"""With its defaults, a run loses neither its own work nor another run's."""

import errno
import itertools
import math
import os
import shutil
import stat

import pytest
import torch
from checkpoint.pausing import fit, pause
from kit import EPOCH, STEP, Stream, raising, refused, run, warned
from models import assert_identical, echo, linear, noisy, scripted
from torch import nn

import fnloop as fl
from fnloop import at, every
from fnloop._checkpoint.stores import folder as folders
from fnloop._checkpoint.stores import leases
from fnloop._cli.main import main


def saved(folder):
    return sorted(int(path.stem.rpartition("-")[2]) for path in folder.glob("iteration-*.pt"))


def saving(folder, state=None, **options):
    return fl.checkpoint(folder, state or {}, resume=True, **options)


def by_the_minute(data, plan, **limits):
    minutes = []
    return fl.Loop(minutes.append, timer=lambda: 60 * len(minutes)).run(data, plan, **limits)


def test_it_saves_ten_minutes_after_the_last_save(tmp_path):
    by_the_minute(range(25), saving(tmp_path, keep=None), epochs=2)
    assert saved(tmp_path) == [10, 20, 25, 35, 45, 50]


def test_an_endless_stream_is_saved_without_a_warning(tmp_path):
    by_the_minute(Stream(itertools.count()), saving(tmp_path, keep=None), iterations=25)
    assert saved(tmp_path) == [10, 20, 25]


def test_a_trigger_of_ones_own_replaces_the_default(tmp_path):
    by_the_minute(range(25), saving(tmp_path, keep=None, when=EPOCH))
    assert saved(tmp_path) == [25]


def test_milestones_cause_their_saves(tmp_path):
    run(7, saving(tmp_path, also_keep=every(10)), epochs=5)
    assert saved(tmp_path) == [10, 20, 30, 35]


def spoiling(tensor, iteration, value=math.nan):
    return fl.on(STEP(at(iteration)), lambda moment: tensor.data.fill_(value) is None or None)


@pytest.mark.parametrize(("iteration", "newest"), [(8, 6), (18, 12)])
def test_weights_that_are_not_finite_end_the_run(tmp_path, iteration, newest):
    model = noisy()
    with refused(FloatingPointError, f"still iteration-{newest:08}.pt"):
        fit(tmp_path, model, spoiling(model[0].weight, iteration))
    assert saved(tmp_path)[-1] == newest


def test_statistics_that_are_nan_end_the_run_even_beside_recover(tmp_path):
    model = noisy()
    with refused(FloatingPointError, "iteration 12, model/1.running_mean is not finite"):
        fit(tmp_path, model, spoiling(model[1].running_mean, 2), fl.recover(), epochs=5)


@pytest.mark.parametrize("trained", [False, True])
def test_a_constant_may_be_infinite(tmp_path, trained):
    def masked():
        model = linear()
        model.mask = nn.Parameter(torch.tensor([0, 0, 0, -math.inf]), requires_grad=trained)
        model.register_buffer("unknown", torch.tensor(math.nan))
        return model

    fit(tmp_path, masked(), pause(8))
    fit(tmp_path, masked())
    model = masked()
    with refused(FloatingPointError, "model/mask is not finite"):
        fit(tmp_path, model, spoiling(model.mask, 20, math.inf), epochs=4)


def test_an_earlier_releases_file_that_is_not_finite_is_passed_over(tmp_path):
    fit(tmp_path, linear())
    contents = torch.load(newest := fl.latest_checkpoint(tmp_path))
    contents["__fnloop__"]["not_finite"] = "model/weight"
    torch.save(contents, newest)
    with warned("model/weight is not finite. Going on from iteration-00000012.pt"):
        assert fl.latest_checkpoint(tmp_path).name == "iteration-00000012.pt"


def experiment(folder, *plans, seed=1, rate=0.1, epochs=2, config=None, **options):
    torch.manual_seed(seed) if seed else torch.seed()
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(rate))
    plan = saving(folder, {"model": model}, config=config, **options)
    return run(3, plan, *plans, epochs=epochs)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 2}, "the seed was 1 and is now 2"),
        ({"rate": 0.5}, "model.1 was Dropout(p=0.1, inplace=False) and is now Dropout(p=0.5"),
    ],
)
def test_a_finished_run_does_not_pass_for_another_experiment(tmp_path, other, message):
    experiment(tmp_path)
    with refused(ValueError, message):
        experiment(tmp_path, **other)
    for same in ({}, {"seed": None}, other | {"changes": "ignore"}, other | {"changes": "apply"}):
        with warned("No step was taken"):
            experiment(tmp_path, **same)
    assert experiment(tmp_path, epochs=3, **other).iteration == 9


def test_what_the_run_itself_changed_is_no_other_experiment(tmp_path):
    model = nn.Dropout(0.1)
    change = fl.on(EPOCH, lambda m: [setattr(model, "p", 0.2), torch.manual_seed(m.epoch)])
    torch.manual_seed(7)
    run(3, saving(tmp_path, {"model": model}), change)
    with warned("No step was taken"):
        run(3, saving(tmp_path, {"model": model}), change)


def test_another_config_is_refused_unless_only_a_limit_changed(tmp_path):
    experiment(tmp_path, pause(4), config={"drop": 0.1, "epochs": 2, "depth": 2})
    with refused(ValueError, "in the config, drop was 0.1 and is now 0.5"):
        experiment(tmp_path, config={"drop": 0.5, "epochs": 2, "depth": 2})
    with refused(ValueError, "depth was 2 and is now 5"):
        experiment(tmp_path, config={"drop": 0.1, "epochs": 5, "depth": 5}, epochs=5)
    assert experiment(tmp_path, config={"drop": 0.1, "epochs": 5, "depth": 2}, epochs=5).epoch == 5


def test_numbers_that_follow_from_a_limit_may_change_with_it(tmp_path):
    experiment(tmp_path, config={"max_steps": 6, "last_epoch": 1, "resume": False})
    longer = {"max_steps": 12, "last_epoch": 3, "resume": True}
    assert experiment(tmp_path, config=longer, epochs=4).epoch == 4


@pytest.mark.parametrize(("changes", "kept"), [("ignore", 1), ("apply", 2)])
def test_going_on_with_another_config(tmp_path, changes, kept):
    experiment(tmp_path, pause(4), config={"size": 1})
    experiment(tmp_path, config={"size": 2}, changes=changes)
    assert fl.inspect_checkpoints(tmp_path)["config"] == {"size": kept}


@pytest.fixture(params=["with locks", "without locks", "at a URL"])
def place(request, tmp_path, monkeypatch):
    """Where to save, and a function that deletes it all and may begin another run there."""
    import fsspec

    if request.param == "without locks":
        monkeypatch.setattr(folders, "_lock_or_fail", raising(OSError(errno.ENOLCK, "No locks")))
    url = f"memory:/{tmp_path}" if request.param == "at a URL" else str(tmp_path / "a")
    files, root = fsspec.url_to_fs(url)
    return url, files, root


@pytest.mark.parametrize("other_is_live", [False, True])
def test_a_run_leaves_a_folder_alone_that_was_deleted_and_used_again(
    place, tmp_path, other_is_live
):
    url, files, root = place
    run(9, saving(tmp_path / "other"))
    theirs = {"iteration-00000009.pt": fl.latest_checkpoint(tmp_path / "other").read_bytes()}
    theirs |= {".iteration-lock": b'{"run": "other"}'} if other_is_live else {}

    def replace(state, clock):
        if clock.iteration == 2:
            files.rm(root, recursive=True)
            files.mkdirs(root)
            files.pipe({f"{root}/{name}": content for name, content in theirs.items()})

    with pytest.raises((RuntimeError, FileNotFoundError), match=r"taken over|was deleted"):
        run(12, saving(url, when=STEP), fl.before_save(replace))
    assert {path.rpartition("/")[2]: files.cat(path) for path in files.find(root)} == theirs


def test_without_locks_a_second_run_is_refused_and_the_first_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_lock_or_fail", raising(OSError(errno.ENOLCK, "No locks")))
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 0.2)

    def second(moment):
        monkeypatch.setattr(leases.Lease, "_live", set())  # It is as if in another process.
        with refused(RuntimeError, "Another live run"):
            run(1, saving(tmp_path))

    run(3, saving(tmp_path), fl.on(STEP(at(1)), second))
    assert saved(tmp_path) == [3]


def deleting(folder, iteration):
    def delete(state, clock):
        for path in folder.glob("*.pt") if clock.iteration == iteration else ():
            path.unlink()

    return fl.before_save(delete)


def test_files_that_vanish_are_reported(tmp_path):
    with warned("iteration-00000002.pt has vanished"):
        run(4, saving(tmp_path, when=STEP), deleting(tmp_path, 3))
    assert saved(tmp_path) == [3, 4]


def test_a_rollback_says_that_its_files_have_vanished(tmp_path):
    plans = saving(tmp_path, when=STEP(at(2))), deleting(tmp_path, 2)
    back = fl.on(STEP(at(3)), lambda m: fl.Rollback(skip=3), rolls_back=True)
    with refused(FileNotFoundError, "its checkpoints have vanished"):
        run(4, *plans, back)


def test_an_export_replaces_a_file_only_if_forced(tmp_path, capsys):
    fit(tmp_path, linear())
    (out := tmp_path / "model.safetensors").write_bytes(b"another model")
    with refused(FileExistsError, "force=True"):
        fl.export_checkpoint(tmp_path, out)
    assert (main(["export", str(tmp_path), str(out)]), out.read_bytes()) == (2, b"another model")
    before = os.umask(0o027)
    try:
        assert main(["export", "--force", str(tmp_path), str(out)]) == 0
    finally:
        os.umask(before)
    assert stat.S_IMODE(out.stat().st_mode) == 0o640
    fl.load_checkpoint(out, linear())


def scored(folder, scores, epochs, start=None):
    model = nn.Linear(1, 1)
    state = {"model": model}
    return fl.Loop(echo).run(
        [1],
        fl.on(STEP, lambda moment: model.bias.data.fill_(moment.iteration) is None or None),
        scripted("score", *scores),
        fl.keep_best(folder, state, "score", mode="min"),
        saving(folder, state, keep=None),
        epochs=epochs,
        start=start,
    )


@pytest.mark.parametrize(
    ("parents", "best"),
    [
        pytest.param([1, 2, 3, 4], 1, id="the parent still has the file"),
        pytest.param([2, 1, 0, 0], 2, id="the fork begins at the best"),
        pytest.param([1, 2, 0, 0], 4, id="the parent has replaced the file"),
    ],
)
def test_a_forks_best_file_is_its_best_score(tmp_path, parents, best):
    scored(tmp_path / "parent", parents, 4)
    start = tmp_path / "parent" / "iteration-00000002.pt"
    scored(tmp_path / "fork", [0, 0, 7, 6, 8], 4, start)
    shutil.rmtree(tmp_path / "parent")
    result = scored(tmp_path / "fork", [0, 0, 7, 6, 8], 5)
    assert result.best("score", mode="min").iteration == best
    weights = torch.load(fl.best_checkpoint(tmp_path / "fork"))["model"]
    assert_identical(weights["bias"], torch.tensor([float(best)]))
