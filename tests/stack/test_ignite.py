"""ignite's metrics and handlers, side by side under its own engine and under fnloop."""

import re
from pathlib import Path
from types import SimpleNamespace

import ignite.handlers as handlers
import ignite.metrics as metrics
import pytest
import torch
from checkpoint.pausing import pause
from ignite.engine import Engine, Events
from ignite.metrics import clustering, regression
from kit import refused, run
from models import assert_identical, batches, curves, echo, forward_of, linear
from torch import nn

import fnloop as fl
from fnloop.ignite import adapt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:ignite")
PAGE = (Path(__file__).parents[2] / "docs" / "ignite.md").read_text()


def rand(*shape):
    return torch.rand(shape) + 0.1


def words():
    return ["abcd"[n] for n in torch.randint(4, (9,))]


OUTPUTS = {
    "classes": lambda: (rand(9, 3), torch.arange(9) % 3),
    "scores": lambda: (rand(8) / 2, torch.arange(8) % 2),
    "bits": lambda: (torch.randint(2, (8,)), torch.arange(8) % 2),
    "labels": lambda: (torch.randint(2, (8, 3)), torch.randint(2, (8, 3))),
    "ranking": lambda: (rand(8, 3), torch.eye(3)[torch.arange(8) % 3]),
    "numbers": lambda: (rand(8), rand(8)),
    "vectors": lambda: (rand(8, 3), rand(8, 3)),
    "images": lambda: (rand(2, 1, 12, 12), rand(2, 1, 12, 12)),
    "features": lambda: rand(8, 3),
    "number": lambda: rand(),
    "words": lambda: ([words()], [[words()]]),
    "texts": lambda: (["".join(words())], ["".join(words())]),
    "tokens": lambda: (rand(2, 3, 4), torch.randint(3, (2, 4))),
}
PLAIN = {
    "classes": "Accuracy Precision Recall Entropy MutualInformation "
    "ClassificationReport MeanAveragePrecision",
    "scores": "AveragePrecision ROC_AUC RocCurve PrecisionRecallCurve",
    "bits": "CohenKappa MatthewsCorrCoef",
    "numbers": "MeanAbsoluteError MeanSquaredError RootMeanSquaredError",
    "vectors": "MeanPairwiseDistance CosineSimilarity JSDivergence KLDivergence HSIC "
    "MaximumMeanDiscrepancy",
    "number": "Average GeometricAverage",
    "words": "Bleu Rouge RougeN RougeL",
    "texts": "CharacterErrorRate",
    "tokens": "Perplexity",
}
EXTRACTING = {"num_features": 3, "feature_extractor": nn.Identity()}
METRICS = {
    **{n: (kind, getattr(metrics, n)) for kind, names in PLAIN.items() for n in names.split()},
    **{n: ("numbers", getattr(regression, n)) for n in dir(regression) if n[0].isupper()},
    **{n: ("classes", getattr(clustering, n)) for n in dir(clustering) if n[0].isupper()},
    **{
        name: ("classes", lambda name=name: getattr(metrics, name)(metrics.ConfusionMatrix(3)))
        for name in ("IoU", "mIoU", "DiceCoefficient", "JaccardIndex")
    },
    "ConfusionMatrix": ("classes", lambda: metrics.ConfusionMatrix(3)),
    "MultiLabelConfusionMatrix": ("labels", lambda: metrics.MultiLabelConfusionMatrix(3)),
    "TopKCategoricalAccuracy": ("classes", lambda: metrics.TopKCategoricalAccuracy(2)),
    "Fbeta": ("classes", lambda: metrics.Fbeta(1)),
    "Loss": ("classes", lambda: metrics.Loss(nn.CrossEntropyLoss())),
    "MetricGroup": ("classes", lambda: metrics.MetricGroup({"a": metrics.Accuracy()})),
    "RunningAverage": ("classes", lambda: metrics.RunningAverage(metrics.Accuracy())),
    "EpochMetric": ("numbers", lambda: metrics.EpochMetric(lambda a, b: (a * b).sum())),
    "MetricsLambda": (
        "numbers",
        lambda: metrics.Average(lambda out: out[0].sum()) / metrics.Average(lambda o: o[1].max()),
    ),
    "VariableAccumulation": ("number", lambda: metrics.VariableAccumulation(lambda a, x: a + x)),
    "PSNR": ("images", lambda: metrics.PSNR(1.0)),
    "SSIM": ("images", lambda: metrics.SSIM(1.0)),
    "FID": ("vectors", lambda: metrics.FID(**EXTRACTING)),
    "InceptionScore": ("features", lambda: metrics.InceptionScore(**EXTRACTING)),
    "HitRate": ("ranking", lambda: metrics.HitRate([1, 2])),
    "NDCG": ("ranking", lambda: metrics.NDCG([1, 2])),
}


def flattened(value):
    return run(1, fl.on(fl.Events.COMPLETED, lambda m: fl.Publish({"m": value})))


@pytest.mark.parametrize("name", METRICS)
def test_a_metric_gives_ignites_own_value_after_resuming(tmp_path, name):
    torch.manual_seed(0)
    kind, build = METRICS[name]
    data, engine = [OUTPUTS[kind]() for _ in range(3)], Engine(lambda engine, batch: batch)
    build().attach(engine, "m")
    expected = flattened(engine.run(data, max_epochs=2).metrics["m"])
    for folder, plan in {
        "metric": lambda: fl.metric("m", build(), lambda out: (out,)),
        "adapt": lambda: adapt(lambda engine: build().attach(engine, "m")),
    }.items():
        saving = fl.checkpoint(tmp_path / folder, {}, resume=True)
        run(data, plan(), saving, pause(5), epochs=2)
        result = run(data, plan(), saving, epochs=2)
        assert {k: result.metrics[k] for k in expected.metrics} == dict(expected.metrics)
        assert repr({k: result.results[k] for k in expected.results}) == repr(
            dict(expected.results)
        )


def test_a_transform_that_does_not_fit_the_function_is_left_out():
    error = metrics.MeanAbsoluteError(output_transform=lambda out: (out["prediction"], out["y"]))
    result = run([(torch.ones(2), torch.zeros(2))], fl.metric("m", error, lambda out: (out,)))
    assert result.metrics["m"] == 1


def scheduling(build):
    return lambda engine, job: engine.add_event_handler(
        Events.ITERATION_STARTED, build(job.optimizer)
    )


def of_the_state(kind, **options):
    def setup(engine, job):
        kind(param_name="weight", create_new=True, **options).attach(
            engine, Events.ITERATION_STARTED
        )

    return setup


def cyclical(kind):
    return lambda optimizer: kind(optimizer, "lr", 0.1, 0.01, 4, cycle_mult=2)


def stepped(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


def early_stopping(engine, job):
    evaluator = Engine(lambda evaluator, batch: None)
    stopping = handlers.EarlyStopping(4, lambda evaluator: -engine.state.iteration, engine)
    evaluator.add_event_handler(Events.COMPLETED, stopping)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: evaluator.run([0]))


def averaging(engine, job):
    ema = handlers.EMAHandler(job.model, momentum=0.3)
    ema.attach(engine)
    engine.add_event_handler(Events.COMPLETED, lambda: job.seen.append(ema.ema_model.bias.tolist()))


def plateau(engine, job):
    metrics.Average(lambda loss: -loss).attach(engine, "loss")
    scheduler = handlers.ReduceLROnPlateauScheduler(job.optimizer, "loss", patience=0)
    engine.add_event_handler(Events.EPOCH_COMPLETED, scheduler)


def saving(build):
    def setup(engine, job):
        engine.add_event_handler(Events.ITERATION_COMPLETED, *build(job.folder, {"a": job.model}))

    return setup


def tensorboard(engine, job):
    logger = handlers.TensorboardLogger(job.folder / "curves")
    logger.attach_output_handler(engine, Events.ITERATION_COMPLETED, "a", output_transform=echo)
    engine.add_event_handler(Events.ITERATION_COMPLETED, logger.writer.flush)


def storing(engine, job):
    handlers.EpochOutputStore().attach(engine, "outputs")
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: job.seen.append(engine.state.outputs))


def functions(engine, job):
    def count(engine):
        engine.state.weight += 1
        if engine.state.iteration == 3:
            engine.remove_event_handler(count, Events.ITERATION_COMPLETED)

    engine.add_event_handler(Events.STARTED, lambda: setattr(engine.state, "weight", 0))
    engine.add_event_handler(Events.ITERATION_COMPLETED, count)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=10), engine.terminate_epoch)
    for event in Events.EPOCH_STARTED | Events.EPOCH_COMPLETED | Events.TERMINATE_SINGLE_EPOCH:
        engine.add_event_handler(event, lambda e, iter_counter=0: job.seen.append(iter_counter))


def each_step(handler):
    return lambda engine, job: engine.add_event_handler(Events.ITERATION_COMPLETED, handler())


HANDLERS = {
    "LinearCyclicalScheduler": scheduling(cyclical(handlers.LinearCyclicalScheduler)),
    "CosineAnnealingScheduler": scheduling(cyclical(handlers.CosineAnnealingScheduler)),
    "PiecewiseLinear": scheduling(lambda o: handlers.PiecewiseLinear(o, "lr", [(0, 0), (9, 0.1)])),
    "LRScheduler": scheduling(lambda o: handlers.LRScheduler(stepped(o))),
    "create_lr_scheduler_with_warmup": scheduling(
        lambda o: handlers.create_lr_scheduler_with_warmup(stepped(o), 0.0, 3)
    ),
    "ConcatScheduler": scheduling(
        lambda o: handlers.ConcatScheduler(
            [cyclical(handlers.CosineAnnealingScheduler)(o), handlers.LRScheduler(stepped(o))], [3]
        )
    ),
    "ParamGroupScheduler": scheduling(
        lambda o: handlers.ParamGroupScheduler([cyclical(handlers.CosineAnnealingScheduler)(o)])
    ),
    "ReduceLROnPlateauScheduler": plateau,
    "LambdaStateScheduler": of_the_state(handlers.LambdaStateScheduler, lambda_obj=abs),
    "PiecewiseLinearStateScheduler": of_the_state(
        handlers.PiecewiseLinearStateScheduler, milestones_values=[(0, 0), (9, 1)]
    ),
    "ExpStateScheduler": of_the_state(handlers.ExpStateScheduler, initial_value=1, gamma=0.5),
    "StepStateScheduler": of_the_state(
        handlers.StepStateScheduler, initial_value=1, gamma=0.5, step_size=2
    ),
    "MultiStepStateScheduler": of_the_state(
        handlers.MultiStepStateScheduler, initial_value=1, gamma=0.5, milestones=[2, 7]
    ),
    "EarlyStopping": early_stopping,
    "EMAHandler": averaging,
    "Checkpoint": saving(
        lambda folder, state: [
            handlers.Checkpoint(state, handlers.DiskSaver(folder, require_empty=False), n_saved=2)
        ]
    ),
    "ModelCheckpoint": saving(
        lambda folder, state: [handlers.ModelCheckpoint(folder, require_empty=False), state]
    ),
    "TensorboardLogger": tensorboard,
    "EpochOutputStore": storing,
    "TerminateOnNan": each_step(lambda: handlers.TerminateOnNan(lambda loss: loss * torch.nan)),
    "TimeLimit": each_step(lambda: handlers.TimeLimit(999)),
    "Timer": lambda engine, job: handlers.Timer().attach(engine, step=Events.ITERATION_COMPLETED),
    "ProgressBar": lambda engine, job: handlers.ProgressBar().attach(engine),
    "functions": functions,
}
REFUSED = {
    "BasicTimeProfiler": lambda engine: handlers.BasicTimeProfiler().attach(engine),
    "HandlersTimeProfiler": lambda engine: handlers.HandlersTimeProfiler().attach(engine),
    "FastaiLRFinder": lambda engine: engine.run([1]),
    "set_data": lambda engine: engine.set_data([1]),
    "another batch": lambda engine: engine.add_event_handler(
        Events.GET_BATCH_COMPLETED, lambda: setattr(engine.state, "batch", 0)
    ),
}


def train(folder, setup, seen, *plans):
    model = linear()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    job = SimpleNamespace(model=model, optimizer=optimizer, folder=folder / "theirs", seen=seen)
    step = fl.train_step(forward_of(model), model, optimizer)

    def attach(engine):
        setup(engine, job)
        engine.add_event_handler(
            Events.ITERATION_COMPLETED,
            lambda: seen.append((engine.state.output, getattr(engine.state, "weight", None))),
        )

    if plans:
        saving = fl.checkpoint(folder, {"model": model, "optimizer": optimizer}, resume=True)
        loop = fl.Loop(lambda batch: step(batch).loss.item())
        result = loop.run(batches(4, 4, 4, 4), adapt(attach), saving, *plans, epochs=3)
        if result.status is fl.Status.SUSPENDED:
            return train(folder, setup, seen, *plans)
    else:
        attach(engine := Engine(lambda engine, batch: step(batch).loss.item()))
        engine.run(batches(4, 4, 4, 4), max_epochs=3)
    logged = (job.folder / "curves").exists() and curves(job.folder / "curves")
    return seen, model.state_dict(), sorted(path.name for path in job.folder.glob("*")), logged


@pytest.mark.parametrize("name", HANDLERS)
def test_a_handler_does_what_it_does_in_ignite_across_resumptions(tmp_path, name):
    ours = train(tmp_path / "ours", HANDLERS[name], [], pause(5), pause(8))
    assert_identical(ours, train(tmp_path / "ignite", HANDLERS[name], []))


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_loop_cannot_honour_raises(name):
    with pytest.raises(NotImplementedError):
        run(2, adapt(REFUSED[name]))


def test_handlers_see_the_loops_metrics_and_its_errors():
    seen = []

    def setup(engine):
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(engine.state.metrics))
        engine.add_event_handler(Events.EXCEPTION_RAISED, lambda e, error: seen.append(type(error)))

    with pytest.raises(ZeroDivisionError):
        run(3, fl.mean("a", echo), adapt(setup), fl.on(fl.Events.COMPLETED, lambda m: 1 / 0))
    assert seen == [{"a": 2}, ZeroDivisionError]


def test_the_page_has_these_counts():
    counts = re.search(r"(\d+) metrics and (\d+) handlers", PAGE).groups()
    assert [*map(int, counts)] == [len(METRICS), len(HANDLERS) - 1]


def test_habits_get_a_hint():
    with refused(TypeError, "Write epochs=2"):
        run(1, max_epochs=2)
    with refused(TypeError, "That is ignite's"):
        fl.on(Events.EPOCH_COMPLETED(every=2), print)
    with refused(AttributeError, "fnloop.ignite.adapt"):
        metrics.Accuracy().attach(fl.Loop(echo), "accuracy")
    with pytest.raises(AttributeError) as caught:
        run(1, fl.on(fl.Events.STARTED, lambda engine: engine.state.epoch))
    assert "read moment.epoch" in caught.value.__notes__[-1]


def test_variables_of_the_setup_function_resume(tmp_path):
    def setup(engine):
        seen, total = [], 0

        @engine.on(Events.ITERATION_COMPLETED)
        def count(engine):
            nonlocal total
            seen.append(engine.state.output)
            total += engine.state.output
            engine.state.metrics.update(count=len(seen), total=total)

    def train(*plans):
        saving = fl.checkpoint(tmp_path, resume=True)
        return fl.Loop(float).run(range(6), adapt(setup), saving, *plans).metrics

    for stop in (2, 4):
        train(fl.on(fl.Events.ITERATION_COMPLETED(fl.at(stop)), lambda moment: fl.Suspend()))
    assert train() == {"count": 6, "total": 15}
