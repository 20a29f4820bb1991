"""The time to the first resumed step, at positions 100 and 100,000 of each kind of data."""

import importlib.util
import io
import shutil
import tempfile
import time
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

import torch
from benchmarks.measuring import in_turns, median, ratio, report
from torch.utils.data import DataLoader

import fnloop as fl

ROWS = 101_000


class Rows:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index


def kinds(folder):
    yield "fl.loader", lambda: fl.loader(Rows(), shuffle=True)
    yield "fl.loader, global_batch_size", lambda: fl.loader(Rows(), global_batch_size=1)
    yield "fl.draws", lambda: fl.draws(lambda: torch.rand(1))
    if importlib.util.find_spec("datasets"):
        import datasets

        datasets.Dataset.from_dict({"n": range(ROWS)}).save_to_disk(folder / "rows")
        rows = datasets.load_from_disk(folder / "rows")
        yield (
            "fl.shuffled around datasets",
            lambda: DataLoader(fl.shuffled(rows.to_iterable_dataset(100), 1000)),
        )
    if importlib.util.find_spec("torchdata"):
        from torchdata import nodes
        from torchdata.stateful_dataloader import StatefulDataLoader

        yield "StatefulDataLoader", lambda: StatefulDataLoader(Rows(), shuffle=True)
        yield "torchdata's nodes", lambda: nodes.Loader(nodes.SamplerWrapper(range(ROWS)))
    if importlib.util.find_spec("grain"):
        from streams import libraries

        libraries.write(folder, range(ROWS), 1000)
        for name in ("Grain's dataset", "litdata", "MosaicML's loader"):
            yield name, partial(libraries.LIBRARIES[name], folder, 0, size=1)


def first_step(make, saved, position):
    times, folder = [], shutil.copytree(saved, saved.with_name("copy"))
    noting = fl.on(fl.Events.ITERATION_STARTED, lambda moment: times.append(time.perf_counter()))
    data, began = make(), time.perf_counter()
    saving = fl.checkpoint(folder, resume=True, unsaved=[times])
    with redirect_stderr(io.StringIO()):
        fl.Loop(id).run(data, saving, noting, iterations=position + 1)
    shutil.rmtree(folder)
    return times[0] - began


def main():
    with tempfile.TemporaryDirectory() as name:
        for number, (kind, make) in enumerate(kinds(Path(name))):
            ways = {}
            for label, position in {"early": 100, "late": 100_000}.items():
                saved = Path(name, f"{number} {label}")
                fl.Loop(id).run(make(), fl.checkpoint(saved, resume=True), iterations=position)
                ways[label] = partial(first_step, make, saved, position)
            seconds = in_turns(5, **ways)
            late = f"{median(seconds['late']) * 1e3:.0f} ms at 100,000"
            report(kind, f"{late}, {ratio(seconds, 'late', 'early'):.2f}x that at 100")


if __name__ == "__main__":
    main()
