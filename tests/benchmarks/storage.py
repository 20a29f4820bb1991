"""Checkpoints, probes of a whole model, resuming a loader, and importing."""

import compileall
import itertools
import random
import subprocess
import sys
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

import psutil
import torch
from benchmarks.measuring import in_turns, median, ratio, report, timed
from ignite.engine import Engine
from ignite.engine import Events as Ignite
from ignite.handlers import tensorboard_logger as theirs
from torch import Tensor, nn

import fnloop as fl
from fnloop import Events, probes, sinks


def checkpoint_pause():
    model = nn.Sequential(*(nn.Linear(1000, 1000, bias=False) for _ in range(100)))
    marks, plain, grown = [], [], []
    with tempfile.TemporaryDirectory() as folder:

        def between_saves(moment):
            """Stands for the steps in between, during which the write ends."""
            while moment.iteration > 1 and f"{moment.iteration - 1:08}" not in str(files()):
                time.sleep(0.05)
            time.sleep(0.5)
            grown.append(psutil.Process().memory_info().rss)
            plain.append(timed(lambda: torch.save(model.state_dict(), Path(folder, "plain"))))
            Path(folder, "plain").unlink()

        def files():
            return [path.name for path in Path(folder).glob("iteration-*")]

        def mark(moment):
            marks.append(time.perf_counter())

        fl.Loop(lambda batch: None).run(
            range(9),
            fl.on(Events.ITERATION_STARTED, mark),
            fl.on(Events.ITERATION_STARTED, between_saves),
            fl.on(Events.ITERATION_COMPLETED, mark),
            fl.checkpoint(folder, {"model": model}, resume=False, when=Events.ITERATION_COMPLETED),
        )
    first, *pauses = (
        after - before for before, after in zip(marks[1::2], marks[2::2], strict=False)
    )
    seconds = {"pause": pauses, "save": plain[2:]}
    report(
        "The pause for a 400 MB checkpoint",
        f"1/{ratio(seconds, 'save', 'pause'):.1f} of torch.save: {median(pauses):.3f} s "
        f"(the first {first:.3f} s) against {median(plain):.3f} s; "
        f"{(max(grown) - grown[0]) / 1e6:.0f} MB more",
    )


def resnet_sized():
    """ResNet-18's 62 tensors and 11.7 million weights, with gradients."""
    shapes = [(3, 64, 7), *[(64, 64, 3)] * 4]
    for narrow, wide in itertools.pairwise((64, 128, 256, 512)):
        shapes += [(narrow, wide, 3), (narrow, wide, 1), *[(wide, wide, 3)] * 3]
    layers = [m for s in shapes for m in (nn.Conv2d(*s, bias=False), nn.BatchNorm2d(s[1]))]
    model = nn.Sequential(*layers, nn.Linear(512, 1000))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


def model_probes():
    model = resnet_sized()

    def ours(folder):
        kinds = (probes.weights, probes.grads, probes.weight_histograms, probes.grad_histograms)
        board = sinks.TensorBoard(folder)
        fl.Loop(str).run(
            range(3), fl.log(Events.ITERATION_COMPLETED, board, *(k(model) for k in kinds))
        )

    def ignites(folder):
        engine = Engine(lambda engine, batch: None)
        with theirs.TensorboardLogger(folder) as board:
            for kind in ("WeightsScalar", "GradsScalar", "WeightsHist", "GradsHist"):
                handler = getattr(theirs, f"{kind}Handler")(model)
                board.attach(engine, handler, Ignite.ITERATION_COMPLETED)
            engine.run(range(3))

    def once(way):
        with tempfile.TemporaryDirectory() as folder:
            return timed(lambda: way(folder)) / 3

    seconds = in_turns(3, ours=lambda: once(ours), ignite=lambda: once(ignites))
    each = ", ".join(f"{name} {median(values):.3f} s" for name, values in seconds.items())
    less = ratio(seconds, "ignite", "ours")
    report("Norms and histograms of a ResNet-18", f"{less:.1f}x less than ignite: {each}")


def least_of_a_fingerprint(state, arrays):
    return (
        [each.state_dict() for each in state.values()],
        [*map(zlib.crc32, arrays), zlib.crc32(torch.get_rng_state().numpy())],
        hash(random.getstate()[1]),
    )


def fingerprints():
    for name, model in {"a ResNet-18": resnet_sized(), "a 64-128-10 net": small_net()}.items():
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.step()
        state = {"model": model, "optimizer": optimizer}
        tensors = [*model.state_dict().values()]
        tensors += [each for own in optimizer.state.values() for each in own.values()]
        copies = [each.clone() for each in tensors]
        least = partial(least_of_a_fingerprint, state, [each.numpy() for each in copies])
        with tempfile.TemporaryDirectory() as folder:
            loop = fl.Loop(lambda batch: None).using(fl.fingerprint(folder, state))
            seconds = in_turns(
                15,
                ours=lambda loop=loop: timed(lambda: loop.run(range(10))) / 10,
                copy=lambda t=tensors, c=copies: (
                    timed(lambda: [*map(Tensor.copy_, c * 9, t * 9)]) / 9
                ),
                least=lambda least=least: timed(lambda: [least() for _ in range(9)]) / 9,
            )
        figures = f"{ratio(seconds, 'ours', 'copy'):.1f}x a copy: {median(seconds['ours']):.5f} s"
        report(f"A fingerprint of {name} and Adam", figures)
        report("  its states and checksums by hand", f"{ratio(seconds, 'least', 'copy'):.1f}x")
    with tempfile.TemporaryDirectory() as folder:
        loop, rarely = fl.Loop(lambda batch: None), fl.fingerprint(folder, {}, fl.every(10**6))
        seconds = in_turns(
            15,
            ours=lambda: lambda: loop.run(range(10**6), rarely),
            bare=lambda: lambda: loop.run(range(10**6)),
        )
    report("The iterations without one", f"{ratio(seconds, 'ours', 'bare'):.2f}x an empty loop's")


def small_net():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    model(torch.ones(64)).sum().backward()
    return model


def loader_resumption():
    def run(folder, iterations):
        data = fl.loader(torch.utils.data.TensorDataset(torch.arange(1_000_000)), 8, shuffle=True)
        saving = fl.checkpoint(folder, {}, resume=True, when=Events.COMPLETED)
        return lambda: fl.Loop(len).run(data, saving, iterations=iterations)

    with tempfile.TemporaryDirectory() as near, tempfile.TemporaryDirectory() as far:
        run(near, 10)(), run(far, 100_000)()
        ends = itertools.count(11), itertools.count(100_001)
        seconds = in_turns(
            9, near=lambda: run(near, next(ends[0])), far=lambda: run(far, next(ends[1]))
        )
    figures = (
        f"{ratio(seconds, 'far', 'near'):.2f}x that at batch 10: {median(seconds['far']):.3f} s"
    )
    report("Resuming fl.loader at batch 100,000", figures)


def importing():
    statements = {
        "fnloop": "import fnloop",
        "with the standard job's names": "from fnloop import Loop, smoothed, mean, evaluate, log, "
        "progress, probes; from fnloop.sinks import TensorBoard",
        "with every name loaded": "from fnloop import *; from fnloop.sinks import *",
        "ignite": "import ignite",
        "Lightning": "import lightning",
    }

    def once(statement):
        code = f"import torch, time; t = time.time(); {statement}; print(time.time() - t)"
        return float(subprocess.run([sys.executable, "-c", code], capture_output=True).stdout)

    compileall.compile_dir(Path(fl.__file__).parent, quiet=1)  # As pip does on installing.
    seconds = in_turns(5, **{name: lambda s=s: once(s) for name, s in statements.items()})
    each = ", ".join(f"{name} {median(values):.3f} s" for name, values in seconds.items())
    report("Importing after torch", each)


def main():
    checkpoint_pause()
    model_probes()
    fingerprints()
    loader_resumption()
    importing()
