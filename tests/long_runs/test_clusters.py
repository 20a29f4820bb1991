"""Launchers, hardware and file systems that differ from a workstation's."""

import errno
import os
import signal
import weakref
from contextlib import nullcontext

import pytest
import torch
from checkpoint.pausing import fit, pause
from kit import STEP, refused, run, warned
from models import assert_identical, batches, forward_of, linear, noisy
from torchmetrics import CatMetric

import fnloop as fl
from fnloop import testing
from fnloop._checkpoint.saving.pinned import Blocks
from fnloop._torch import compat


def test_submitit_requeues_after_the_step_and_the_save(tmp_path):
    submitit = pytest.importorskip("submitit")

    class Job(submitit.helpers.Checkpointable):
        def __call__(self, folder):
            def step(number):
                if number == 3:
                    os.kill(os.getpid(), signal.SIGUSR2)
                with open(folder / "steps", "a") as steps:
                    print(number, os.getpid(), file=steps)

            return fl.Loop(step).run(range(1, 7), fl.checkpoint(folder, resume=True)).iteration

    executor = submitit.LocalExecutor(tmp_path / "jobs")
    executor.update_parameters(timeout_min=2)
    assert executor.submit(Job(), tmp_path).result() == 6
    rows = (line.split() for line in (tmp_path / "steps").read_text().splitlines())
    numbers, processes = zip(*rows, strict=True)
    assert "".join(numbers) == "123456"
    assert processes[0] == processes[2] != processes[3]


def test_another_number_of_threads_is_told(tmp_path):
    before = torch.get_num_threads()
    fit(tmp_path, linear(), pause(2))
    torch.set_num_threads(before + 1)
    try:
        with warned(f"torch.set_num_threads({before})"):
            fit(tmp_path, linear())
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_kernels_that_a_short_batch_has_changed_are_told(tmp_path, dynamic):
    if dynamic is False and torch.__version__ < "2.7":
        pytest.skip("torch 2.6 notes sizes as dynamic even then, so the warning is given too")

    def train(*plans):
        torch.compiler.reset()  # A new process has compiled nothing.
        torch._dynamo.utils.guard_failures.clear()
        model = torch.compile(linear(), backend="eager", dynamic=dynamic)
        fit(tmp_path, model, *plans, data=batches(6, 6, 5))

    try:
        train(pause(4))
        with warned("dynamic=False") if dynamic is None else nullcontext():
            train()
    finally:
        torch.compiler.reset()


def test_a_folder_that_cannot_rename_is_refused_before_the_first_step(tmp_path, monkeypatch):
    def replace(*given):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", replace)
    with refused(OSError, "s3://bucket"):
        fl.Loop(pytest.fail).run(["a step"], fl.checkpoint(tmp_path, resume=True))
    assert [*tmp_path.iterdir()] == []


def test_pinned_buffers_take_little_more_than_the_state():
    sizes = []
    blocks = Blocks(lambda size: sizes.append(size) or torch.empty(size, dtype=torch.uint8))
    layer = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072, 768), (768,)]
    shapes = [(50257, 768), *layer * 12] * 3  # GPT-2 and its Adam, of which no page is touched.
    needed = sum(blocks.empty_like(torch.empty(each, device="meta")).nbytes for each in shapes)
    assert all(size.bit_count() == 1 for size in sizes)
    assert sum(sizes) < 1.2 * needed


def test_pinned_buffers_hold_their_own_values(tmp_path):
    blocks = Blocks(lambda size: torch.empty(size, dtype=torch.uint8))
    tensors = [torch.rand(3, 5).T, torch.tensor(True), torch.ones(0), torch.rand(7).bfloat16()]
    copies = [blocks.empty_like(each).copy_(each) for each in tensors]
    torch.save(copies, tmp_path / "copies.pt")
    assert_identical(torch.load(tmp_path / "copies.pt"), tensors)
    assert (tmp_path / "copies.pt").stat().st_size < 5000


def test_outputs_that_the_next_step_overwrites_are_copied(monkeypatch):
    monkeypatch.setattr(compat, "uses_cuda_graphs", lambda: True)
    reused, model, outputs = torch.zeros(1), linear(), []
    kept = fl.metric("all", CatMetric(nan_strategy="disable"), lambda out: (out,))
    assert [*fl.Loop(reused.fill_).run([1, 2], kept).metrics.values()] == [1, 2]

    def forward(n):
        return {"loss": model.bias.sum(), "n": reused.fill_(n)}

    step = fl.train_step(forward, model, torch.optim.SGD(model.parameters()))
    fl.Loop(step).run([1, 2], fl.on(STEP, lambda moment: outputs.append(moment.output["n"])))
    assert outputs == [1, 2]


@pytest.mark.parametrize(
    "wrap", [torch.nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_a_hugging_face_file_loads_into_a_wrapped_model(tmp_path, wrap):
    library = pytest.importorskip("transformers")
    config = library.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=2)
    saved, model = library.GPT2LMHeadModel(config), library.GPT2LMHeadModel(config)
    saved.save_pretrained(tmp_path)
    fl.load_checkpoint(tmp_path, {"model": wrap(model)})
    assert_identical(model.state_dict(), saved.state_dict())


@pytest.mark.filterwarnings("ignore:At iteration")
def test_a_rollback_frees_the_optimizers_state_before_it_loads_another(tmp_path):
    model, alive, old = noisy(), [], []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_load_state_dict_pre_hook(lambda *given: alive.append(old[-1]() is not None))
    noting = fl.on(
        STEP, lambda m: old.append(weakref.ref(optimizer.state[model[0].bias]["exp_avg"]))
    )
    data = [(x / (n != 3), y) for n, (x, y) in enumerate(batches(*[4] * 5))]
    saving = fl.checkpoint(tmp_path, resume=True, when=STEP(fl.at(2)), unsaved=[alive, old])
    fl.Loop(fl.train_step(forward_of(model), model, optimizer)).run(
        data, saving, noting, fl.recover()
    )
    assert alive == [False]


def test_a_rehearsal_turns_on_deterministic_mode():
    def train(folder):
        assert torch.are_deterministic_algorithms_enabled()
        run(4, fl.checkpoint(folder, resume=True), epochs=2)

    testing.check_resume(train)
    assert not torch.are_deterministic_algorithms_enabled()
