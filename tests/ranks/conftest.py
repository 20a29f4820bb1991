import pytest
import torch
from ranks.cluster import Cluster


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
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield from clustered(min(torch.cuda.device_count(), 2), "nccl")


@pytest.fixture(params=["two", "three", "gpus"])
def cluster(request):
    return request.getfixturevalue(request.param)
