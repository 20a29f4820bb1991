"""fnloop's own process group, beside the user's."""

import datetime
import os
import time

import pytest
import torch
import torch.distributed as dist
from distributed.cluster import Cluster, rank, weights, wrapped
from models import assert_identical, batches, forward_of, linear

import fnloop as fl


def with_device_ids(folder, device_ids):
    model = wrapped(linear(), "ddp")
    # DDP refuses device_ids on the CPU. This is how they leave it on a GPU.
    model.device_ids, model.use_side_stream_for_tensor_copies = device_ids, False
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    step = fl.train_step(forward_of(model), *state.values())
    fl.Loop(step).run(batches(4, 4, seed=rank()), fl.checkpoint(folder, state, resume=True))
    return weights(model)


def test_ddp_with_device_ids_trains_on_three_ranks(three, tmp_path):
    expected = three(with_device_ids, tmp_path / "without", None)
    assert_identical(three(with_device_ids, tmp_path / "with", [0]), expected)


def start_again(store, seconds):
    own, size = rank(), dist.get_world_size()
    dist.destroy_process_group()
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gloo", f"file://{store}", timeout, size, own)


def beside_a_hung_rank(folder):
    start_again(folder / "store", 3)

    def hang(moment):
        while moment.rank and not (folder / "noticed").exists():
            time.sleep(0.05)

    with pytest.raises(RuntimeError) as raised:
        fl.Loop(float).run(range(3), fl.on(fl.Events.EPOCH_COMPLETED, hang), epochs=2)
    (folder / "noticed").touch()
    return str(raised.value)


def on_a_missing_interface(folder):
    start_again(folder / "store", 30)
    os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with pytest.raises(RuntimeError) as raised:
        fl.Loop(float).run(range(3))
    return str(raised.value)


def test_the_users_timeout_applies_and_a_failure_to_connect_names_the_setting(tmp_path_factory):
    cluster = Cluster(2)  # It is left unusable, so the other tests' ranks cannot serve.
    try:
        hung = cluster(beside_a_hung_rank, tmp_path_factory.mktemp("hung"))
        missing = cluster(on_a_missing_interface, tmp_path_factory.mktemp("missing"))
    finally:
        cluster.close()
    assert "raise init_process_group's timeout" in hung[0]
    assert all("GLOO_SOCKET_IFNAME=eth0" in each for each in missing)
