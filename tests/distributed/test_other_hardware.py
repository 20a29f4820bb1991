"""`global_batch_size`: the same updates on any number of ranks, and with any batch size."""

import warnings

import pytest
import torch
from distributed.cluster import weights, wrapped
from kit import refused
from torch import nn
from torch.utils.data import DistributedSampler
from torchmetrics.classification import MulticlassAccuracy

import fnloop as fl
from fnloop import Events

TOTAL = 12


def tokens(rows):
    """Each row has its number first, and another count of targets."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randint(5, (2, rows, 6), generator=generator)
    y[torch.arange(6) > torch.randint(6, (rows, 1), generator=generator)] = -100
    return torch.utils.data.TensorDataset(torch.arange(rows), x, y)


def parts(kind):
    torch.manual_seed(0)
    model = wrapped(nn.Sequential(nn.Embedding(5, 8), nn.Tanh(), nn.Linear(8, 5)).double(), kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

    def forward(batch):
        logits, y = model(batch[1]).flatten(0, 1), batch[2].flatten()
        return fl.Supervised(nn.functional.cross_entropy(logits, y), logits, y)

    return model, optimizer, forward


def train(folder, kind, rows, size, pause_at=None, micro_batch=None):
    model, optimizer, forward = parts(kind)
    data = fl.loader(tokens(rows), size, shuffle=True, seed=0, global_batch_size=TOTAL)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(data))
    step = fl.train_step(forward, model, optimizer, scheduler=schedule, micro_batch=micro_batch)
    accuracy = MulticlassAccuracy(5, average="micro", ignore_index=-100)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Each update has the same samples as before")
        result = fl.Loop(step).run(
            data,
            fl.mean("loss", lambda out: out.loss),
            fl.metric("accuracy", accuracy, lambda out: (out.prediction, out.target)),
            fl.collect("rows", lambda batch, out: batch[0], with_batch=True),
            fl.checkpoint(folder, resume=True),
            fl.on(
                Events.ITERATION_COMPLETED,
                lambda m: fl.Suspend() if m.iteration == pause_at else None,
            ),
            epochs=2,
        )
    history = {name: [*map(list, points)] for name, points in result.history.items()}
    seen = result.results.get("rows", [torch.empty(0)])
    return weights(model), history, result.clock._replace(seconds=0), torch.cat(seen).sort()[0]


def by_hand(rows):
    model, optimizer, forward = parts(None)
    data = fl.loader(tokens(rows), TOTAL, shuffle=True, seed=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2 * len(data))
    for batch in (*data, *data):
        optimizer.zero_grad()
        forward(batch).loss.backward()
        optimizer.step()
        schedule.step()
    return weights(model)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("rows", [37, 43], ids=["a rank is left out", "unequal batches"])
def test_a_run_moves_between_ranks_and_batch_sizes(two, four, tmp_path, kind, rows):
    whole = train(tmp_path / "whole", kind, rows, 4)
    torch.testing.assert_close(whole[0], by_hand(rows))
    two(train, tmp_path / "moved", kind, rows, 2, 2)
    four(train, tmp_path / "moved", kind, rows, 1, 5)
    train(tmp_path / "moved", kind, rows, 6, 6)
    train(tmp_path / "moved", kind, rows, 3, 7)
    for each in two(train, tmp_path / "moved", kind, rows, 6, None, 2):
        torch.testing.assert_close(each, whole)


def updates(rows, size, **options):
    data = fl.loader(range(rows), size, global_batch_size=TOTAL, **options)
    groups = [[batch.tolist() for batch in group] for group in data]
    assert len(groups) == len(data)
    return groups


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"sampler": range(25, -1, -1)}])
def test_each_update_has_the_same_samples_on_any_ranks(three, options):
    def joined(shares):
        return [
            sorted(n for g in groups for b in g for n in b) for groups in zip(*shares, strict=True)
        ]

    plain = [sorted(batch.tolist()) for batch in fl.loader(range(26), TOTAL, **options)]
    assert joined([updates(26, 3, num_workers=1, **options)]) == plain
    assert joined(three(with_options, 26, 2, options)) == plain


def with_options(rows, size, options):
    return updates(rows, size, **options)


def refusals():
    with refused(
        ValueError, "batch_size=3, batch_size=6, global_batch_size=8, global_batch_size=16"
    ):
        fl.Loop(len).run(fl.loader(range(24), 4, global_batch_size=TOTAL))
    with refused(ValueError, "Pass drop_last=True"):
        fl.Loop(len).run(fl.loader(range(13), 3, global_batch_size=TOTAL))
    with refused(ValueError, "a sampler that gives all ranks' indices"):
        fl.loader(range(24), 3, sampler=DistributedSampler(range(24)), global_batch_size=TOTAL)


def test_what_cannot_be_shared_out_is_refused(two, tmp_path):
    two(refusals)
    with refused(
        ValueError, "batch_size=4, batch_size=6, global_batch_size=10, global_batch_size=15"
    ):
        fl.loader(range(24), 5, global_batch_size=TOTAL)
    with refused(TypeError, "Drop fl.grouped"):
        fl.grouped(fl.loader(range(24), 4, global_batch_size=TOTAL), 2)
    saving = fl.checkpoint(tmp_path, resume=True)
    fl.Loop(len).run(fl.loader(range(24), 2, global_batch_size=TOTAL), saving, iterations=1)
    with refused(ValueError, "global_batch_size was 12 and is now 14"):
        fl.Loop(len).run(fl.loader(range(24), 2, global_batch_size=14), saving, iterations=2)
