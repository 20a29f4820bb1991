"""Checkpoints and TensorBoard's files at a URL, against moto's S3 server."""

import json
import os
import random
import signal
import subprocess
import sys
import uuid

import fsspec
import pytest
import s3fs
from models import assert_identical, curves
from trackers.common import ROOT, at_step, train
from trackers.services import Server, free_port
from trackers.stored import BEST, job, latest, suspend_at, weights_in

import fnloop as fl
from fnloop._checkpoint.stores import leases

HOLDER = """
import sys
import fnloop as fl
from fnloop._checkpoint.stores import leases
from trackers.common import at_step
from trackers.stored import job

leases.HEARTBEAT_SECONDS = 0.1
job(sys.argv[1], at_step(12, lambda: (print("waiting", flush=True), sys.stdin.read())[0]))
"""


@pytest.fixture(scope="module")
def moto(tmp_path_factory):
    command = (sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", "{port}")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "made-up")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setattr(fsspec.config, "conf", {})
        with Server(tmp_path_factory.mktemp("moto"), *command) as server:
            patch.setenv("AWS_ENDPOINT_URL", server.url)
            yield server


@pytest.fixture(scope="module")
def s3(moto):
    # Its own instance, so that the store's cache of listings cannot hide anything.
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    name = uuid.uuid4().hex
    s3.mkdir(name)
    return name


@pytest.fixture
def url(bucket):
    return f"s3://{bucket}/runs/a"


@pytest.fixture(scope="module")
def unbroken():
    return job(None)[0]


def names(s3, url):
    return sorted({path.rpartition("/")[2] for path in s3.ls(url)} - {"run.json"})


def test_resumes_bit_for_bit_and_keeps_only_what_it_should(s3, url, unbroken):
    s3.pipe_file(f"{url}/notes.txt", b"mine")
    job(url, suspend_at(7))
    state, steps = job(url)
    assert steps == [*range(8, 21)]
    assert_identical(state, unbroken)
    assert names(s3, url) == [*BEST, *latest(15, 20), "notes.txt"]


def test_loading(url, unbroken):
    job(url)
    assert fl.best_checkpoint(url).name == BEST[0]
    for path in (fl.best_checkpoint(url), fl.latest_checkpoint(f"{url}/"), f"{url}/{BEST[0]}"):
        assert_identical(weights_in(path), unbroken[0])
    assert_identical(weights_in(url), unbroken[0])
    assert fl.inspect_checkpoints(url)["record"]["starts"][-1]["end"]["status"] == "finished"
    with pytest.raises(FileNotFoundError, match=f"{url}/missing.pt is not a file. Choose one"):
        weights_in(f"{url}/missing.pt")


def test_the_top_of_a_bucket(s3, bucket):
    job(f"s3://{bucket}")
    assert names(s3, bucket) == [*BEST, *latest(15, 20)]
    with pytest.raises(FileExistsError, match="of another run"):
        job(f"s3://{bucket}", resume=False)


def test_a_damaged_newest_file_gives_the_one_before(s3, url, unbroken):
    job(url, suspend_at(7))
    newest = f"{url}/{latest(7)[0]}"
    s3.pipe_file(newest, s3.cat_file(newest)[:-100])
    with pytest.warns(fl.LoopWarning, match=f"damaged.*Going on from {latest(5)[0]}"):
        state, steps = job(url)
    assert steps[0] == 6
    assert_identical(state, unbroken)


def test_a_live_run_is_left_alone_and_a_killed_one_is_resumed(s3, url, unbroken, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_SECONDS", 2.0)
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, url], env=environment, **pipes) as first:
        try:
            assert first.stdout.readline() == "waiting\n"
            with pytest.raises(RuntimeError, match=f"Another live run.*{url}"):
                job(url)
        finally:
            first.kill()
    assert first.returncode == -signal.SIGKILL
    assert ".iteration-lock" in names(s3, url)
    state, steps = job(url)
    assert steps[0] in (6, 11)  # The write of the second epoch may have been under way.
    assert_identical(state, unbroken)
    assert names(s3, url) == [*BEST, *latest(15, 20)]


def test_a_failed_upload_raises_and_loses_nothing(s3, bucket, url, unbroken):
    refusal = {
        "Effect": "Deny",
        "Principal": "*",
        "Action": "s3:PutObject",
        "Resource": f"arn:aws:s3:::{bucket}/runs/a/{latest(15)[0]}",
    }
    reading = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": "*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [refusal, reading]})
    s3.call_s3("put_bucket_policy", Bucket=bucket, Policy=policy)
    with pytest.raises(PermissionError, match=f"while writing {latest(15)[0]} to {url}"):
        job(url)
    s3.call_s3("delete_bucket_policy", Bucket=bucket)
    assert [name for name in names(s3, url) if "best" not in name] == latest(5, 10)
    assert_identical(job(url)[0], unbroken)


@pytest.mark.parametrize("mode", ["legacy", "standard"])
def test_retries_leave_the_runs_generator_alone(moto, mode, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_RETRY_MODE", mode)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    before = random.getstate()
    with pytest.raises(Exception, match="Could not connect"):
        fl.latest_checkpoint("s3://bucket/runs/a")
    assert random.getstate() == before


def test_a_missing_bucket_is_refused_before_the_first_step(s3):
    with pytest.raises(FileNotFoundError, match="s3://missing/a cannot hold checkpoints"):
        job("s3://missing/a", at_step(1, pytest.fail))


# TensorBoard reaches s3:// through boto3 if that is installed, and s3a:// always through s3fs.
@pytest.mark.parametrize("scheme", ["s3", "s3a"])
def test_tensorboard_uploads_seldom_and_resumes(moto, bucket, scheme):
    board = fl.sinks.TensorBoard(f"{scheme}://{bucket}/board")
    saving = fl.checkpoint("saves", {}, resume=True, when=fl.Events.ITERATION_COMPLETED(fl.at(100)))
    with pytest.raises(ZeroDivisionError):
        train(board, saving, at_step(150, lambda: 1 / 0), steps=200)
    train(board, saving, steps=200)
    assert curves(board.directory) == {"loss": [(step, step / 2) for step in range(1, 201)]}
    assert (moto.folder / "server.log").read_text().count(f"PUT /{bucket}/board/events") == 4
