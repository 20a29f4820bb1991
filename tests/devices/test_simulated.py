"""Device handling without a GPU, on the accelerator of `simulated.py`."""

import copy
import importlib
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import pytest
import torch
from devices.usual_job import EACH, pause, train
from models import assert_identical, batches, forward_of, linear, noisy
from torch import nn
from torch.utils import backend_registration

import fnloop as fl
from fnloop import Events, probes, sinks

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot have a device that is written in Python",
)


def call(name, *arguments):
    simulated = importlib.import_module("devices.simulated")
    warnings.simplefilter("error", fl.LoopWarning)
    torch.set_num_threads(1)
    simulated.to_host.clear()
    return globals()[name](simulated, *arguments)


@pytest.fixture(scope="module")
def on_sim():
    """Calls a function of this file in a process that has the accelerator."""
    remote = importlib.import_module("devices.test_simulated").call
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *given: pool.submit(remote, function.__name__, *given).result()


def broken_and_whole(simulated, root, first, second, group):
    train(root / "broken", first, pause(8), group=group)
    return train(root / "broken", second, group=group), train(root / "whole", first, group=group)


@pytest.mark.parametrize(
    ("first", "second", "group"),
    [("sim:1", "sim:1", 1), ("sim:1", "sim:1", 2), ("sim:1", "sim:0", 1)],
)
def test_the_usual_job_resumes_exactly_where_its_model_is(on_sim, tmp_path, first, second, group):
    assert_identical(*on_sim(broken_and_whole, tmp_path, first, second, group))


def test_a_run_follows_its_model_to_the_host(on_sim, tmp_path):
    resumed, whole = on_sim(broken_and_whole, tmp_path, "sim:1", "cpu", 1)
    assert resumed[3]["loss"][0] == whole[3]["loss"][0]
    assert [point[1] for point in resumed[3]["loss"]] == [6, 12, 18]


def begin(simulated, folder):
    train(folder, "sim:1", pause(8))


def test_a_file_from_an_accelerator_resumes_where_there_is_none(on_sim, tmp_path):
    on_sim(begin, tmp_path)
    assert len(train(tmp_path, "cpu")[3]["val/loss"]) == 3


def without_indices(value):
    if isinstance(value, dict):
        kept = {key: without_indices(each) for key, each in value.items() if key != "devices"}
        return value if kept == {} else kept
    if isinstance(value, list | tuple):
        return type(value)(map(without_indices, value))
    return "sim" if isinstance(value, str) and value == "sim:1" else value


def from_a_file_without_indices(simulated, root):
    train(root / "broken", "sim:1", pause(8))
    contents = torch.load(path := fl.latest_checkpoint(root / "broken"))
    torch.save(
        contents | {"__fnloop__": without_indices(contents["__fnloop__"]) | {"format": 1}}, path
    )
    return train(root / "broken", "sim:1"), train(root / "whole", "sim:1")


def test_a_file_that_names_only_the_device_type_resumes_beside_its_model(on_sim, tmp_path):
    assert_identical(*on_sim(from_a_file_without_indices, tmp_path))


def with_a_default_device(simulated, root):
    with torch.device("sim:1"):
        train(root / "broken", "sim:1", pause(8))
        resumed = train(root / "broken", "sim:1")
    return resumed, train(root / "whole", "sim:1")


def test_a_default_device_changes_nothing(on_sim, tmp_path):
    assert_identical(*on_sim(with_a_default_device, tmp_path))


def transfers(simulated, folder):
    totals = []

    def count(moment):
        totals.append(simulated.to_host.total())

    train(folder, "sim:1", fl.on(Events.ITERATION_STARTED, count))
    files = [torch.load(path) for path in folder.glob("iteration-*")]
    tensors = [t for t in torch.utils._pytree.tree_leaves(files[0]) if isinstance(t, torch.Tensor)]
    return [after - before for before, after in pairwise(totals)], len(tensors)


def test_only_logs_and_saves_transfer_to_the_host(on_sim, tmp_path):
    counts, tensors_in_a_file = on_sim(transfers, tmp_path)
    by_iteration = dict(enumerate(counts, 1))
    at_epoch_ends = [by_iteration.pop(6), by_iteration.pop(12)]
    del by_iteration[1]  # The check that the state can be saved.
    assert by_iteration == {n: int(n % 4 == 0) for n in by_iteration}
    assert max(at_epoch_ends) <= tensors_in_a_file + 5


def probe_transfers(simulated):
    model = noisy().to("sim:1")
    step = fl.train_step(forward_of(model), model, torch.optim.SGD(model.parameters()))
    counts = []
    for probe in (probes.weights, probes.grads, probes.weight_histograms):
        simulated.to_host.clear()
        fl.Loop(step).run(batches(4), fl.log(EACH, memory := sinks.Memory(), probe(model)))
        counts.append((len(memory.records), simulated.to_host.total()))
    return counts


def test_a_probe_of_all_parameters_takes_one_transfer(on_sim):
    assert on_sim(probe_transfers) == [(6, 1), (7, 1), (6, 1)]


def allocated_by_resuming(simulated, folder):
    for epochs in (1, 2):
        model = nn.Linear(100, 100).to("sim:1")
        simulated.allocated.clear()
        fl.Loop(str).run([0], fl.checkpoint(folder, {"model": model}, resume=True), epochs=epochs)
    return sum(simulated.allocated)


def test_resuming_puts_no_second_copy_of_a_model_on_its_device(on_sim, tmp_path):
    assert on_sim(allocated_by_resuming, tmp_path) < 100  # The model has 40,400 bytes.


def averaged_in_half_precision(simulated):
    model = linear(1).to("sim:1", torch.bfloat16)
    average = linear(2).to("sim:1")
    expected = copy.deepcopy(average).weight.detach().lerp(model.weight.detach().float(), 0.19)
    clearing = fl.on(fl.Events.STARTED, lambda moment: simulated.allocated.clear())
    fl.Loop(str).run(range(2), fl.ema(model, average, decay=0.9), clearing)
    return sum(simulated.allocated), average.weight.detach().cpu(), expected.cpu()


def test_an_average_of_a_half_precision_model_makes_no_copy_of_it(on_sim):
    allocated, average, expected = on_sim(averaged_in_half_precision)
    assert allocated == 0
    torch.testing.assert_close(average, expected)


def generators_set_by_an_evaluation(simulated):
    model, calls = noisy().to("sim:1"), []
    torch.sim.set_rng_state = lambda *called: calls.append(called)
    try:
        fl.Loop(forward_of(model)).run(batches(4), fl.eval_mode(model))
        quiet = len(calls)
        fl.Loop(lambda batch: torch.rand(1, device="sim:1")).run([0], fl.eval_mode(model))
    finally:
        del torch.sim.set_rng_state
    return quiet, [index for _, index in calls]


def test_a_generator_that_did_not_move_is_left_alone(on_sim):
    """Setting a CUDA generator's state makes cuDNN seed its RNN dropout anew."""
    assert on_sim(generators_set_by_an_evaluation) == (0, [1])


def with_padded_targets(simulated, device):
    model, transfers = linear().to(device), []
    data = [(x, y.masked_fill(x[:, 2] > n - 1, -100)) for n, (x, y) in enumerate(batches(*[6] * 4))]
    step = fl.train_step(forward_of(model), model, torch.optim.SGD(model.parameters(), 0.5))
    result = fl.Loop(step).run(
        fl.grouped(data, 2),
        fl.mean("loss", lambda out: out.loss),
        fl.mean("other", lambda out: out.prediction.mean()),
        fl.on(EACH, lambda moment: transfers.append(simulated.to_host.total())),
    )
    return transfers, model.weight.detach().cpu(), dict(result.metrics)


def test_the_denominator_of_a_loss_is_found_without_waiting_for_the_device(on_sim):
    found, expected = (on_sim(with_padded_targets, device) for device in ("sim:1", "cpu"))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
