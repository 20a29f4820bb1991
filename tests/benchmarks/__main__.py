"""`make bench`, or `make bench ONLY="dispatch storage"`."""

import importlib
import platform
import sys
from importlib.metadata import version

import torch

PARTS = [
    "dispatch",
    "loading",
    "resuming",
    "standard_job",
    "storage",
    "saving",
    "state",
    "recovering",
    "agreement",
    "scale",
    "comparison",
]

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no benchmark {unknown}. Choose among {PARTS}.")
    torch.set_num_threads(1)
    packages = (f"{name} {version(name)}" for name in ("torch", "pytorch-ignite", "lightning"))
    print(f"Python {platform.python_version()}", *packages, sep=", ")
    for part in sys.argv[1:] or PARTS:
        importlib.import_module(f"benchmarks.{part}").main()
