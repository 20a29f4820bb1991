"""A run that rolled back equals a fresh one that skips the same batches."""

import copy
import math
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from checkpoint.job import DATA, Augmented, Job, poisoned
from distributed.cluster import rank, weights, wrapped
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import EPOCH, STEP, raising, refused, warned
from models import assert_identical, batches, curves, echo, forward_of, linear, noisy

import fnloop as fl
from fnloop import Events, at, every, probes, sinks, testing
from fnloop._checkpoint.stores.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore:At iteration .* went back to iteration [^.]*\\.$")


def train(
    folder, data, bad, *plans, skipped=None, limits=None, kind=math.nan, best="val/loss", **saving
):
    job = Job(data)
    poison = poisoned(job.model[0] if math.isnan(kind) else job.model[4], bad, kind, skipped or ())
    result = job.loop.run(
        job.data,
        fl.during(fl.always, poison),
        fl.recover(window=4, limit=5, factor=20) if skipped is None else fl.skip_batches(*skipped),
        fl.checkpoint(folder, job.state, resume=True, **saving),
        fl.keep_best(folder, {"model": job.model}, best, mode="min"),
        fl.log(STEP, sinks.TensorBoard(folder), probes.metrics()),
        *plans,
        **(limits or {"epochs": 3}),
    )
    files = sorted(path.name for path in Path(folder).glob("best-*"))
    return result, [job.outcome(result), curves(folder), files, result.clock[:3], result.samples]


def assert_equals_a_fresh_run(root, data, bad, *plans, **options):
    result, outcome = train(root / "rolled", data, bad, *plans, **options)
    fresh, expected = train(root / "fresh", data, bad, *plans, skipped=result.skipped, **options)
    assert_identical(outcome, expected)
    assert fresh.skipped == result.skipped
    return result


@pytest.mark.parametrize("data", [*DATA, "workers", "persistent loader"])
def test_each_kind_of_data(tmp_path, data):
    assert assert_equals_a_fresh_run(tmp_path, data, {2, 5}).skipped == (2, 5)


@pytest.mark.filterwarnings("ignore:.*the trigger cannot fire")
@settings(max_examples=settings.default.max_examples // 8)
@given(
    data=st.sampled_from([*DATA]),
    bad=st.sets(st.integers(1, 18), max_size=3),
    when=testing.triggers(count_only=True, max_count=5),
    evaluations=st.integers(1, 5),
    limits=st.fixed_dictionaries(
        {"epochs": st.integers(2, 3)},
        optional={"iterations": st.integers(4, 14), "epoch_length": st.integers(2, 5)},
    ),
    ends_early=st.booleans(),
)
def test_any_plan_with_any_bad_batches(data, bad, when, evaluations, limits, ends_early):
    scores = fl.on(
        STEP(every(evaluations)), lambda m: fl.Publish({"score": math.sin(m.metrics["loss"])})
    )
    ending = [fl.on(STEP(fl.per_epoch(at(3))), lambda m: fl.EndEpoch())] * ends_early
    options = {"when": when, "keep": None, "limits": limits, "best": "score"}
    with tempfile.TemporaryDirectory() as root:
        assert_equals_a_fresh_run(Path(root), data, bad, scores, *ending, **options)


def test_a_spike_is_rolled_back_and_reported(tmp_path):
    with warned("At iteration 9, the loss spiked to"):
        result = assert_equals_a_fresh_run(tmp_path, "loader", {9}, kind=1e4)
    (rollback,) = result.rollbacks
    assert rollback[1:4] == (9, 6, (9,))


@pytest.mark.parametrize("call", ["save", "remove"])
def test_a_kill_at_any_call_to_the_store(tmp_path, monkeypatch, call):
    rising = fl.on(STEP, lambda m: fl.Publish({"score": -m.iteration}))
    options = {"limits": {"iterations": 8}, "when": STEP(every(3)), "best": "score"}
    _, expected = train(tmp_path / "whole", "loader", {5}, rising, **options)
    # Before the very first save there is no run to resume, and a sink leaves earlier points alone.
    for count in range(2 if call == "save" else 1, 99):
        calls, real = [], getattr(Folder, call)

        def dying(*arguments, calls=calls, real=real, count=count):
            calls += [arguments] * (arguments[1] != "run.json")
            return real(*arguments) if len(calls) < count else raising(OSError("killed"))()

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Folder, call, dying)
                train(tmp_path / str(count), "loader", {5}, rising, **options)
            break
        except OSError:
            pass
        latest = [*(tmp_path / str(count)).glob("iteration-00000008.pt")]
        if not latest:  # Otherwise only the removals after the run's last save were cut short.
            outcome = train(tmp_path / str(count), "loader", {5}, rising, **options)[1]
            assert_identical(outcome, expected)
    assert count > 8


def losses(folder, values, *plans, period=4):
    saving = fl.checkpoint(folder, {}, resume=True, when=STEP(every(period)))
    return fl.Loop(echo).run(values, saving, *plans)


@given(bad=st.sets(st.integers(1, 60)), stretch=st.integers(0, 20))
@settings(max_examples=10)
def test_it_skips_exactly_the_batches_that_are_not_finite(bad, stretch):
    bad = bad | {*range(30, 30 + stretch)}
    values = [[math.nan, math.inf][n % 2] if n in bad else 1.0 for n in range(1, 62)]
    with tempfile.TemporaryDirectory() as folder:
        assert losses(folder, values, fl.recover(limit=60), period=50).skipped == (*sorted(bad),)


def test_a_run_whose_every_batch_is_bad_ends_with_the_cause(tmp_path):
    with refused(FloatingPointError, "the loss is nan, as with the 2 batch(es) before it"):
        losses(tmp_path / "long", [*[1.0] * 7, *[math.nan] * 9], fl.recover(limit=2))
    with refused(FloatingPointError, "Every batch was skipped, as the loss is nan"):
        losses(tmp_path / "short", [math.nan] * 9, fl.recover())


def test_the_repeated_steps_are_at_most_those_of_the_run(tmp_path):
    steps = []
    saving = fl.checkpoint(tmp_path, {}, resume=True, unsaved=[steps])
    values = [math.nan if n % 20 == 19 else 1.0 for n in range(200)]
    fl.Loop(lambda loss: steps.append(loss) or loss).run(values, saving, fl.recover())
    assert 200 < len(steps) <= 400


def test_a_loss_that_grows_steadily_ends_the_run_and_a_healthy_file_stays(tmp_path):
    with refused(FloatingPointError, "The last checkpoint up to iteration 115 is kept"):
        losses(
            tmp_path, [0.5 * 1.05 ** max(n - 100, 0) for n in range(700)], fl.recover(), period=20
        )
    assert (tmp_path / "iteration-00000100.pt").exists()
    assert len([*tmp_path.glob("*.pt")]) == 3


def test_a_gradient_that_is_nan_on_the_last_step(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    step = fl.train_step(lambda x: (model.weight.abs() * x).sqrt().sum(), model, optimizer)
    data = [*torch.tensor([[1.0], [1.0], [0.0]])]
    result = fl.Loop(step).run(data, fl.checkpoint(tmp_path, resume=True), fl.recover())
    assert (result.skipped, bool(model.weight.isfinite())) == ((3,), True)


def test_healthy_losses_are_left_alone(tmp_path):
    generator = torch.Generator().manual_seed(0)
    falling = torch.logspace(0, -4, 3000) * torch.empty(3000).exponential_(generator=generator)
    for name, values in {
        "falling": falling,
        "signed": torch.randn(3000, generator=generator),
    }.items():
        saving = fl.checkpoint(tmp_path / name, {}, resume=True)
        assert fl.Loop(echo).run(values.tolist(), fl.recover(), saving).rollbacks == ()


def test_without_a_checkpoint_plan():
    steps = []
    with refused(ValueError, "The plan recover may roll the run back. Add fl.checkpoint"):
        fl.Loop(steps.append).run([1], fl.recover())
    assert steps == []
    with refused(ValueError, "cannot roll back. Add fl.checkpoint"):
        fl.Loop(echo).run([1], fl.on(STEP, lambda m: fl.Rollback()))


@pytest.mark.parametrize("when", [STEP, EPOCH, Events.COMPLETED])
def test_a_handler_of_ones_own_wins_over_the_limit(tmp_path, when):
    total = fl.fold("total", STEP, 0, lambda total, m: total + m.batch)
    undo = fl.on(when, lambda m: fl.Rollback("too much", 2) if m.state(total) == 6 else None)
    result = losses(tmp_path, [1, 2, 3], total, undo, period=3)
    assert (result.state(total), result.skipped, result.status) == (1, (2, 3), fl.Status.FINISHED)


def test_a_checkpoint_that_is_gone(tmp_path):
    with refused(ValueError, "no checkpoint from before its last 12 batch(es). Raise keep="):
        losses(tmp_path, range(20), fl.on(STEP(at(13)), lambda m: fl.Rollback(skip=12)))


def test_a_rollback_gives_no_more_time(tmp_path):
    timer = testing.FakeTimer()
    loop = fl.Loop(lambda loss: timer.advance(1) or loss, timer=timer)
    saving = fl.checkpoint(tmp_path, {}, resume=True)
    result = loop.run([1, 1, 1, math.nan, *[1] * 9], saving, fl.recover(), fl.time_limit(9))
    assert (result.iteration, timer()) == (5, 9)


def test_unfreezing_and_a_non_persistent_buffer_are_undone(tmp_path):
    def train(folder, plan):
        model = torch.nn.Sequential(linear().requires_grad_(False), torch.nn.Linear(3, 1))
        model.register_buffer("seen", torch.zeros(()), persistent=False)
        optimizer = torch.optim.Adam(model[1].parameters())

        def unfreeze():
            optimizer.add_param_group({"params": model[0].requires_grad_(True).parameters()})

        step = fl.train_step(lambda x: model(x + model.seen.add_(1)).sum(), model, optimizer)
        data = [torch.full([4], math.nan if n == 4 else n) for n in range(8)]
        saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
        fl.Loop(step).run(data, fl.since(STEP(at(3)), unfreeze), saving, plan)
        return model.state_dict()

    with warned("The run went back to iteration 0"):
        rolled = train(tmp_path / "a", fl.recover())
    assert_identical(rolled, train(tmp_path / "b", fl.skip_batches(5)))


def on_ranks(folder, kind, skipped):
    plain = noisy()
    poison = poisoned(plain[2], {2, 7} if rank() == 1 else (), skipped=skipped or ())
    model = wrapped(plain, kind)
    torch.manual_seed(rank())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "At iteration")
        result = fl.Loop(fl.train_step(forward_of(model), model, optimizer)).run(
            fl.grouped(fl.loader(Augmented(), 2, shuffle=True, drop_last=True), 2),
            fl.during(fl.always, poison),
            fl.mean("loss", lambda out: out.loss),
            fl.recover() if skipped is None else fl.skip_batches(*skipped),
            fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True),
            epochs=3,
        )
    return result.skipped, weights(model), copy.deepcopy(dict(result.history))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_one_ranks_bad_batch_rolls_all_back(cluster, tmp_path, kind):
    rolled = cluster(on_ranks, tmp_path / "rolled", kind, None)
    assert_identical(rolled, cluster(on_ranks, tmp_path / "fresh", kind, (2, 7)))


@pytest.mark.parametrize("factor", [math.nan, 1e3, 1e20])
def test_a_scaler_and_batch_norms_statistics_come_through_a_bad_input(tmp_path, factor):
    def train(folder, plan):
        model = noisy()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
        step = fl.train_step(forward_of(model), model, optimizer, scaler=scaler)
        data = [
            (x * (factor if n == 26 else 1), y) for n, (x, y) in enumerate(batches(*[8] * 40), 1)
        ]
        fl.Loop(step).run(data, fl.checkpoint(folder, resume=True, when=STEP(every(5))), plan)
        return model.state_dict()

    assert_identical(
        train(tmp_path / "a", fl.recover()), train(tmp_path / "b", fl.skip_batches(26))
    )
