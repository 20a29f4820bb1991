"""Each program in docs/examples, in its small form, does what its docstring says."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from distributed.test_torchrun import torchrun
from models import assert_identical, curves
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import _global_optimizer_pre_hooks, register_optimizer_step_pre_hook

import fnloop as fl
from fnloop import testing

ROOT = Path(__file__).parents[2]


def events(folder):
    return EventAccumulator(folder, size_guidance={"images": 0, "histograms": 0}).Reload()


def test_gpt2_resumes_after_its_time_limit_and_its_perplexity_falls(run):
    small = "--tokens 300 --validate-every 150 --held-out 8 --length 24 --batch-size 2"
    small += " --accumulate 2 --warm-up 2 --device cpu"
    first = run("finetune_gpt2", f"{small} --seconds 1e-6")
    assert first.status is fl.Status.SUSPENDED
    assert 0 < first.samples < 150

    second = run("finetune_gpt2", small)
    assert second.status is fl.Status.FINISHED
    assert 300 <= second.samples < 300 + 4 * 24
    assert second.history["val/perplexity"][0] == first.history["val/perplexity"][0]
    logged = curves("runs/gpt2")
    # Each update is logged once, at its count of tokens, and the warm-up does not start again.
    steps, rates = zip(*logged["lr/group_0"], strict=True)
    assert (steps[0], steps[-1], len(steps)) == (first.samples, second.samples, second.iteration)
    assert rates == pytest.approx([2e-4, 1.1e-3] + [2e-3] * (second.iteration - 2))
    (_, before), (_, midway), (_, after) = logged["val/perplexity"]
    assert before > midway > after
    assert fl.latest_checkpoint("runs/gpt2").stat().st_size < 3e6
    best = torch.load(fl.best_checkpoint("runs/gpt2"))["model"]
    exported = load_file("runs/gpt2/adapter/adapter_model.safetensors")
    assert_identical({key.replace(".default", ""): best[key] for key in best}, exported)


@pytest.mark.slow
def test_gpt2_passes_the_rehearsal(run, tmp_path):
    (tmp_path / "text").write_text("\n\n".join(f"This is passage {n}." for n in range(30)))
    small = "--text text --held-out 2 --batch-size 1 --accumulate 2 --device cpu"
    testing.check_resume(lambda folder: run("finetune_gpt2", small), iterations=2, epochs=2)


def test_gpt2_counts_only_the_tokens_that_are_predicted(example):
    gpt2 = example("finetune_gpt2")
    assert gpt2["tokens"](gpt2["collate"]([{"ids": [1] * 5}, {"ids": [1] * 2}])) == 4 + 1


def test_the_gan_logs_its_samples_and_resumes_bit_for_bit(run):
    whole = run("gan", "--out whole --iterations 60 --sample-every 20")
    run("gan", "--out parts --iterations 33 --sample-every 20")  # In the middle of an epoch.
    updates = []
    with register_optimizer_step_pre_hook(lambda *called: updates.append(called)):
        parts = run("gan", "--out parts --iterations 60 --sample-every 20")
    assert len(updates) == 2 * (60 - 33)
    assert dict(parts.metrics) == dict(whole.metrics)

    ours, theirs = (torch.load(fl.latest_checkpoint(out)) for out in ("parts", "whole"))
    for name in ("generator", "discriminator", "average"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0)
    for name in ("g_optimizer", "d_optimizer"):
        torch.testing.assert_close(ours[name]["state"], theirs[name]["state"], rtol=0, atol=0)
    assert not torch.equal(ours["average"]["0.0.weight"], ours["generator"]["0.0.weight"])

    ours, theirs = (
        [(image.step, image.encoded_image_string) for image in events(out).Images("samples")]
        for out in ("parts", "whole")
    )
    assert ours == theirs
    assert [step for step, _ in ours] == [20, 40, 60]
    assert len({png for _, png in ours}) == 3
    assert Image.open(io.BytesIO(ours[0][1])).size == (80, 80)


def test_a_gpt_that_is_killed_on_two_ranks_resumes_on_one(run):
    script = ROOT / "docs" / "examples" / "pretrain_gpt.py"
    torchrun(script, "--iterations=30", "--kill-at=25", status=1)
    assert fl.latest_checkpoint("runs/pretrain").name == "iteration-00000020.pt"
    with pytest.warns(fl.LoopWarning, match="Each update has the same samples"):
        moved = run("pretrain_gpt", "--iterations 30 --batch-size 16")
    whole = run("pretrain_gpt", "--iterations 30 --batch-size 32 --out whole")
    losses = [[point.value for point in each.history["loss"]] for each in (moved, whole)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert losses[0][-1] < 0.8 * losses[0][0]


def test_reinforce_stops_at_the_reward(run):
    result = run("reinforce", "--reward 80 --window 10 --episodes 500")  # Chance earns about 22.
    assert result.status is fl.Status.STOPPED
    assert result.metrics["reward"] >= 80
    assert "the last 10 episodes earned" in result.reason


def test_optuna_prunes_trials_that_all_use_one_plan(run, monkeypatch):
    plans, loop_run = [], fl.Loop.run

    def recording(loop, data, *given, **options):
        plans.extend(() if options.get("parent") else given[:1])
        return loop_run(loop, data, *given, **options)

    monkeypatch.setattr(fl.Loop, "run", recording)
    study = run("cross_validation", "--trials 8 --folds 2 --epochs 3")
    states = [trial.state.name for trial in study.trials]
    assert set(states) == {"COMPLETE", "PRUNED"}
    reports = [len(trial.intermediate_values) for trial in study.trials]
    assert {n for n, state in zip(reports, states, strict=True) if state == "COMPLETE"} == {6}
    assert min(reports) < 6
    assert len(plans) == sum(-(-n // 3) for n in reports)
    assert all(plan is plans[0] for plan in plans)
    assert study.best_trial.user_attrs["accuracy"] > 0.85

    with pytest.warns(fl.LoopWarning, match="No step was taken"):
        again = run("cross_validation", "--trials 8 --folds 2 --epochs 3")
    assert [t.intermediate_values for t in again.trials] == [
        t.intermediate_values for t in study.trials
    ]


@pytest.mark.parametrize(
    "name", ["cross_validation", "debug_gradients", "gan", "recover", "reinforce"]
)
def test_they_pass_the_rehearsal(run, name):
    testing.check_resume(lambda folder: run(name, "--steps 60" * (name == "debug_gradients")))


def test_recover_trains_through_bad_batches_that_ruin_a_run_without_it(run):
    with pytest.warns(fl.LoopWarning) as caught:
        results = run("recover", "")
    clean, recovered, ruined = (each.metrics["val/accuracy"] for each in results.values())
    assert abs(clean - recovered) < 0.01
    assert (clean > 0.95, ruined < 0.2) == (True, True)
    assert results["with recover"].skipped == (150, 300, 301)
    assert str(caught[0].message).endswith("skips batch 150.")
    assert Image.open("runs/recover/curves.png").format == "PNG"


def test_debugging_suggests_a_rate_that_trains(run, capsys):
    result = run("debug_gradients", "--steps 100 --epochs 2")
    rate = float(capsys.readouterr().out.split("Suggested rate: ")[1].split()[0])
    assert 0.01 < rate < 1
    first, second = result.history["loss"]
    assert second.value < first.value / 2
    assert Image.open("runs/debug/sweep.png").format == "PNG"


def test_debugging_leaves_no_hook(example, tmp_path):
    debug = example("debug_gradients")
    torch.manual_seed(0)
    model = debug["network"]()
    global_hooks = dict(_global_optimizer_pre_hooks)
    assert debug["train"](model, tmp_path, steps=100, epochs=2).iteration == 2 * 57

    # The hooks did their work, in the first epoch only.
    steps = [10, 20, 30, 40, 50]
    assert [each.step for each in events(str(tmp_path)).Histograms("grads/0/weight")] == steps
    for tag in ("silent/1", "silent/3", "grads_total_norm"):
        assert [step for step, _ in curves(tmp_path)[tag]] == steps
    assert not any(module._forward_hooks for module in model.modules())
    assert not any(weight._post_accumulate_grad_hooks for weight in model.parameters())
    assert _global_optimizer_pre_hooks == global_hooks
    assert not torch.is_anomaly_enabled()


def test_they_pass_mypy_without_casts_or_ignores():
    programs = sorted((ROOT / "docs" / "examples").glob("*.py"))
    command = [sys.executable, "-m", "mypy", "--strict", *programs]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert f"no issues found in {len(programs)} source files" in done.stdout, (
        done.stdout + done.stderr
    )
    for program in programs:
        words = program.read_text().replace("(", " ").replace("[", " ").split()
        assert not {"cast", "typing.cast", "type:", "mypy:", "Any"} & set(words), program.name


def test_the_sweep_is_as_its_page_says(run):
    for lr in (0.01, 0.1):
        run("sweep", f"--lr {lr} --out runs/{lr}")
    rows = fl.compare_runs("runs/0.01", "runs/0.1")
    assert [row["settings"] for row in rows] == [{"lr": 0.01}, {"lr": 0.1}]
    scores = [row["metrics"]["val/accuracy"]["best"]["value"] for row in rows]
    assert scores[0] > 0.9 > scores[1]
    losses = fl.load_result("runs/0.1").history["loss"]
    assert next(point.iteration for point in losses if point.value > 10) == 65
    replay = ["replay", "--to", "64", "--blame", ROOT / "docs/examples/sweep.py"]
    command = [sys.executable, "-m", "fnloop", *replay, "--lr", "0.1", "--out", "runs/0.1"]
    done = subprocess.check_output(command, text=True)
    assert done.split("---\n")[1].split()[0] == "1234"
