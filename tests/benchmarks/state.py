"""What it costs to follow all that a run can reach."""

import tempfile
import time
import tracemalloc

import torch
from benchmarks.measuring import in_turns, median, ratio, report, timed
from torch.utils.data import Dataset

import fnloop as fl


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return index


def start_and_save(step, data, **options):
    """The seconds until the first step, and those for which the third save holds the run up."""
    times = {}

    def note(moment):
        times[moment.event.name, moment.iteration] = time.perf_counter()

    events = fl.Events.ITERATION_STARTED | fl.Events.ITERATION_COMPLETED
    with tempfile.TemporaryDirectory() as folder:
        when = fl.Events.ITERATION_COMPLETED
        saving = fl.checkpoint(folder, resume=True, when=when, **options)
        began = time.perf_counter()
        fl.Loop(step).run(data, saving, fl.on(events, note), iterations=4)
    return times["ITERATION_STARTED", 1] - began, times["ITERATION_STARTED", 4] - times[
        "ITERATION_COMPLETED", 3
    ]


def compared(title, step, data, left_out):
    for index, name in enumerate(("the start", "a save")):
        seconds = in_turns(
            3,
            found=lambda n=index: start_and_save(step, data, state={})[n],
            unsaved=lambda n=index: start_and_save(step, data, state={}, unsaved=left_out)[n],
        )
        found, unsaved = (median(each) for each in seconds.values())
        report(f"{title}: {name}", f"{found:.3f} s, and {unsaved:.3f} s with unsaved=")


def transitions(count):
    return [tuple(torch.randn(n) for n in (4, 1, 4, 1)) for _ in range(count)]


def replay_buffer():
    rows = transitions(5_000)

    def ours(listed):
        held, marks = [], []
        with tempfile.TemporaryDirectory() as folder:
            saving = fl.checkpoint(
                folder, {"rows": held} if listed else {}, resume=True, when=fl.Events.COMPLETED
            )
            note = fl.on(fl.Events.COMPLETED, lambda m: marks.append(time.perf_counter()))
            fl.Loop(lambda n: held.extend(transitions(n))).run([0, 5_000], saving, note)
            return time.perf_counter() - marks[0]

    with tempfile.TemporaryDirectory() as folder:
        seconds = in_turns(
            5,
            listed=lambda: ours(True),
            unlisted=lambda: ours(False),
            torch=lambda: lambda: torch.save(rows, f"{folder}/a.pt"),
        )
    for way in ("listed", "unlisted"):
        report(f"20,000 small tensors, {way}", f"{ratio(seconds, way, 'torch'):.2f}x torch.save")


def main():
    replay_buffer()
    text = Rows("ab" * 50_000_000)
    compared("A text of 100 MB", torch.sum, fl.loader(text), [text])
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).requires_grad_(False)
    words = {f"word {n}": n for n in range(50_000)}
    paths = Rows([f"images/{n}.jpg" for n in range(10**6)])
    compared(
        "GPT-2, words and paths", lambda b: (model, words), fl.loader(paths), [model, words, paths]
    )

    pairs = Rows([*zip(torch.zeros(60_000, 8), torch.zeros(60_000), strict=True)])
    compared("60,000 pairs of tensors", torch.sum, fl.loader(pairs), [pairs])

    made = []
    seconds = timed(lambda: made.extend({"text": str(n), "tags": [n]} for n in range(10**6)))
    report("Making a million records", f"{seconds:.3f} s")
    compared("A million records", torch.sum, fl.loader(records := Rows(made)), [records])
    tracemalloc.start()
    start_and_save(torch.sum, fl.loader(records))
    report("A million records: peak memory", f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
    tracemalloc.stop()
