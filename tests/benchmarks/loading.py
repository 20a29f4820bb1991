"""`fl.loader` against torch's `DataLoader`, on samples that cost almost nothing."""

import torch
from benchmarks.measuring import in_turns, median, ratio, report
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

import fnloop as fl

X, Y = torch.randn(32_000, 16), torch.arange(32_000) % 10


class Rows(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index], Y[index]


class Noisy(Rows):
    def __getitem__(self, index):
        return X[index] + torch.randn(16), Y[index]


def main():
    for work, dataset in {
        "Samples that draw nothing": Rows(),
        "Plain numbers": range(len(X)),
        "A random_split of a TensorDataset": random_split(TensorDataset(X, Y), [0.9, 0.1])[0],
        "Samples that draw": Noisy(),
    }.items():
        ours, theirs = (make(dataset, 64, shuffle=True) for make in (fl.loader, DataLoader))
        seconds = in_turns(
            21,
            ours=lambda d=ours: lambda: sum(1 for _ in d),
            torch=lambda d=theirs: lambda: sum(1 for _ in d),
        )
        each = f"{median(seconds['ours']) / len(ours) * 1e6:.0f} us for a batch of 64"
        report(work, f"{ratio(seconds, 'ours', 'torch'):.2f}x DataLoader's time: {each}")
