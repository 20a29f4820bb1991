import os

import pytest
import torch
from distributed.cluster import Cluster
from hypothesis import HealthCheck, settings

untimed = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", untimed, max_examples=100, derandomize=True)
settings.register_profile("long", untimed, max_examples=2_000, derandomize=False, print_blob=True)
settings.load_profile("quick")  # --hypothesis-profile is applied later, and wins.

# cuBLAS reads this once, and deterministic mode refuses to run without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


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


@pytest.fixture(scope="session")
def gpus():
    yield from clustered(min(torch.cuda.device_count(), 3), "nccl")


@pytest.fixture(params=["two", "three", pytest.param("gpus", marks=pytest.mark.gpu)])
def cluster(request):
    return request.getfixturevalue(request.param)
