import gc
import os
import signal
from pathlib import Path

import pytest
import torch
from distributed.cluster import Cluster
from hypothesis import HealthCheck, settings

import fnloop as fl
from fnloop import Events, sinks

pytest.register_assert_rewrite("data.resuming")

untimed = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", untimed, max_examples=100, derandomize=True)
settings.register_profile("long", untimed, max_examples=2_000, derandomize=False, print_blob=True)
settings.load_profile("quick")  # --hypothesis-profile is applied later, and wins.

# cuBLAS reads this once, and deterministic mode refuses to run without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


# Collecting garbage takes a third of the time of importing torch, here and in every child process.
gc.set_threshold(100_000)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)

# A shell's background job ignores Ctrl-C, and so would the children that the tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def clustered(size, backend="gloo"):
    cluster = Cluster(size, backend)
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def two():
    yield from clustered(2)


@pytest.fixture(scope="session")
def three():
    yield from clustered(3)


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def four(request):
    if request.param == "nccl" and torch.cuda.device_count() < 4:
        pytest.skip("needs four GPUs")
    yield from clustered(4, request.param)


@pytest.fixture(scope="session")
def gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    yield from clustered(min(torch.cuda.device_count(), 3), "nccl")


@pytest.fixture(params=["two", "three", pytest.param("gpus", marks=pytest.mark.gpu)])
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def measured():
    """What probes give at the last of three steps, by tag."""

    def measure(*probes, step=float, plans=(), **keywords):
        memory = sinks.Memory()
        log = fl.log(Events.ITERATION_COMPLETED, memory, *probes, **keywords)
        fl.Loop(step).run([1, 2, 3], *plans, log)
        return {
            record.tag: record[1] if len(record) == 2 else record for _, record in memory.records
        }

    return measure
