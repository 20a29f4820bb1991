import math

import pytest
import torch
from models import echo, linear, scripted

import fnloop as fl
from fnloop import Events


def run(folder, scores, *plans, mode="max", keep=2, resume=True, **limits):
    model = linear()
    state = {"model": model}
    return fl.Loop.with_clock(lambda batch, clock: model.bias.data.fill_(clock.epoch)).run(
        [0],
        scripted("val/score", *scores),
        fl.keep_best(folder, state, "val/score", mode=mode, keep=keep),
        *[fl.checkpoint(folder, state, resume=True)] * resume,
        *plans,
        **{"epochs": len(scores), **limits},
    )


def kept(folder):
    """The epochs whose weights the best files hold."""
    return sorted(torch.load(path)["model"]["bias"][0].item() for path in folder.glob("best-*"))


@pytest.mark.parametrize(
    ("scores", "mode", "epochs", "best"),
    [
        ([math.nan, 0.1, 0.5, 0.9, 0.95], "max", [4, 5], "0.95-iteration-00000005"),
        ([-1e-7, 3, -math.inf, 1e20], "min", [1, 3], "-inf-iteration-00000003"),
        ([1, 1, 1], "min", [1, 2], "1-iteration-00000001"),
    ],
)
def test_the_best_are_kept_and_named(tmp_path, scores, mode, epochs, best):
    run(tmp_path, scores, mode=mode)
    assert kept(tmp_path) == epochs
    assert fl.best_checkpoint(tmp_path).name == f"best-{mode}-val_score={best}.pt"


def test_the_list_survives_a_resumption(tmp_path):
    run(tmp_path, [0.9, 0.8])
    run(tmp_path, [0.9, 0.8, 0.7])
    assert kept(tmp_path) == [1, 2]


def test_a_best_file_that_a_kill_cut_off_is_written_on_resuming(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, [0.9, 0.1], fl.on(Events.EPOCH_STARTED(fl.at(2)), lambda m: 1 / 0))
    fl.best_checkpoint(tmp_path).unlink()
    run(tmp_path, [0.9, 0.1], keep=1)
    assert kept(tmp_path) == [1]


def test_a_score_at_the_very_end_counts(tmp_path):
    late = fl.on(Events.COMPLETED, lambda m: fl.Publish({"x": 1}))
    fl.Loop(echo).run([1], late, fl.keep_best(tmp_path, {}, "x", mode="min"))
    assert fl.best_checkpoint(tmp_path).name == "best-min-x=1-iteration-00000001.pt"


def test_a_new_run_does_not_touch_anothers_best(tmp_path):
    run(tmp_path, [0.1], resume=False)
    with pytest.raises(FileExistsError, match="might delete"):
        run(tmp_path, [0.9], resume=False, keep=1)


def test_a_run_can_start_from_a_best_file(tmp_path):
    run(tmp_path / "a", [0.1, 0.9, 0.2])
    result = run(tmp_path / "b", [0, 0, 0.5], start=fl.best_checkpoint(tmp_path / "a"))
    assert fl.best_checkpoint(tmp_path / "b").name == fl.best_checkpoint(tmp_path / "a").name
    assert [point.value for point in result.history["val/score"]] == [0.1, 0.9, 0.5]


def test_a_metrics_name_stays_a_name(tmp_path):
    plans = [
        part
        for name in ("../a b*", "x")
        for part in (scripted(name, 1), fl.keep_best(tmp_path / "in", {}, name, mode="min"))
    ]
    fl.Loop(echo).run([1], *plans)
    assert fl.best_checkpoint(tmp_path / "in", "../a b*").parent == tmp_path / "in"
    with pytest.raises(ValueError, match="several metrics"):
        fl.best_checkpoint(tmp_path / "in")
    for find in (fl.best_checkpoint, fl.latest_checkpoint):
        with pytest.raises(FileNotFoundError, match="holds no"):
            find(tmp_path / "nowhere")


@pytest.mark.parametrize("word", [b"OrderedDict", b"__fnloop__", b"PK\x05\x06"])
def test_a_damaged_best_file_warns_and_gives_up_its_place(tmp_path, word):
    run(tmp_path, [9, 0], keep=1)
    path = fl.best_checkpoint(tmp_path)
    path.write_bytes(path.read_bytes().replace(word, word[::-1]))
    with pytest.warns(fl.LoopWarning, match="is damaged.*takes its place"):
        run(tmp_path, [9, 0, 2, 1], keep=1)
    assert kept(tmp_path) == [3]


def warmed_up(folder, *, best, saves=True, **options):
    """The loss depends on a count that nothing lists, and the gradients of two steps add up."""
    model, count = linear(), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        nonlocal count
        count += 1
        (model(x).square().mean() * count / 10).backward()
        if count % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    state = {"model": model, "optimizer": optimizer}
    plans = [
        scripted("score", 0.9, 0.1, 0.2),
        fl.keep_best(folder, {key: state[key] for key in best}, "score", mode="max"),
        *[fl.checkpoint(folder, state, resume=True)] * saves,
    ]
    fl.Loop(step).run([torch.ones(2, 4)] * 3, *plans, epochs=3, **options)
    return count, model.weight.tolist()


def test_a_best_file_with_all_the_objects_has_all_else_that_the_run_changed(tmp_path):
    best = ["model", "optimizer"]
    whole = warmed_up(tmp_path / "a", best=best)
    assert warmed_up(tmp_path / "b", best=best, start=fl.best_checkpoint(tmp_path / "a")) == whole


def test_a_best_file_of_the_model_alone_stays_small_and_cannot_be_resumed(tmp_path):
    warmed_up(tmp_path / "a", best=["model"])
    start = fl.best_checkpoint(tmp_path / "a")
    assert torch.load(start)["__fnloop__"]["ranks"][0]["changes"] is None
    with pytest.raises(ValueError, match="'optimizer' is not in the file"):
        warmed_up(tmp_path / "b", best=["model"], start=start)


def test_keep_best_does_not_stand_in_for_a_checkpoint_plan(tmp_path):
    warmed_up(tmp_path / "a", best=["model"])
    start = fl.latest_checkpoint(tmp_path / "a")
    with pytest.raises(ValueError, match=r"Add fl\.checkpoint"):
        warmed_up(tmp_path / "b", best=["model"], saves=False, start=start)


def test_a_file_of_variables_alone_needs_a_checkpoint_plan_too(tmp_path):
    seen = []
    loop = fl.Loop(seen.append)
    loop.run([1], fl.checkpoint(tmp_path, resume=True))
    with pytest.raises(ValueError, match="which objects take its variables"):
        loop.run([1], epochs=2, start=fl.latest_checkpoint(tmp_path))
