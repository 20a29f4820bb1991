"""`sinks.TensorBoard` at a URL, on a file system that cannot append and sometimes fails."""

import io
import time
import uuid
from contextlib import contextmanager

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem
from models import curves
from tensorboard.backend.event_processing import plugin_event_accumulator
from torch.utils.tensorboard import SummaryWriter

import fnloop as fl
from fnloop import Events, probes, sinks
from fnloop.sinks import _tensorboard_uploads as uploads

STEP = Events.ITERATION_COMPLETED
OUTPUT = probes.output(lambda out: out)


@pytest.fixture
def bucket(monkeypatch):
    class Bucket(MemoryFileSystem):
        """Like gcsfs, it overwrites a file that is opened for appending."""

        protocol = "bucket"
        url = f"bucket://{uuid.uuid4().hex}/run"
        sizes = []  # noqa: RUF012 - each test has a class of its own
        tries = 0
        fails = staticmethod(lambda number: False)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.replace("bucket://", "/"))

        def _open(self, path, mode="rb", **options):
            if "r" in mode:
                return super()._open(path, mode, **options)
            Bucket.tries += 1
            if Bucket.fails(Bucket.tries):
                raise ValueError("Bad Gateway")
            return self._replacing(self._strip_protocol(path))

        @contextmanager
        def _replacing(self, path):
            yield (buffer := io.BytesIO())
            Bucket.sizes.append(buffer.tell())
            MemoryFile(self, path, buffer.getvalue()).commit()

    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(uploads, "PAUSES_AT_THE_START", (0, 0))
    monkeypatch.setattr(uploads, "PAUSES_AT_THE_END", (0, 0))
    monkeypatch.setattr(uploads, "SHORTEST_INTERVAL", 0)
    return Bucket


def logged(sink):
    link = sinks.connect(sink)
    return fl.Loop(float).using(link, fl.log(STEP, sink, OUTPUT)), link


def steps_in(url):
    return {tag: [step for step, _ in points] for tag, points in curves(url).items()}


def page_reader(url):
    return plugin_event_accumulator.EventAccumulator(url, size_guidance={"tensors": 0})


def shown(page):
    page.Reload()
    return [event.step for event in page.Tensors("output")] if page.Tags()["tensors"] else []


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("failing", [(), (1,), (2, 3)])
def test_every_point_arrives_in_few_uploads_through_passing_errors(bucket, failing):
    bucket.fails = failing.__contains__
    loop, link = logged(sinks.TensorBoard(bucket.url))
    loop.run(range(1000), fl.on(STEP(fl.every(10)), link.flush))
    assert curves(bucket.url) == {"output": [(n + 1, n) for n in range(1000)]}
    assert len(bucket.sizes) == 2


def test_a_reader_follows_a_live_run_across_files_and_a_resumption(bucket, monkeypatch):
    def follow(moment):
        link.flush(moment)
        wait_until(lambda: shown(page) == [*range(1, moment.iteration + 1)])

    monkeypatch.setattr(uploads, "FILE_BYTES", 1000)
    loop, link = logged(sinks.TensorBoard(bucket.url, flush_secs=0.01))
    page, following = (
        page_reader(bucket.url),
        fl.on(STEP(fl.every(10)), follow, stage=fl.Stage.REPORT),
    )
    saved = loop.run(range(200), following, iterations=50)
    loop.run(range(200), following, start=saved, iterations=100)
    loop.run(range(200), following, start=saved, iterations=70)
    assert shown(page) == shown(page_reader(bucket.url)) == [*range(1, 71)]
    assert len(bucket().ls(bucket.url)) > 3
    assert max(bucket.sizes) < 2000


def test_a_checkpoint_holds_the_points_that_were_never_uploaded(bucket, tmp_path, monkeypatch):
    def crash(moment):
        if moment.iteration == 70:
            raise ZeroDivisionError

    monkeypatch.setattr(uploads, "FILE_BYTES", 1000)
    loop, link = logged(sinks.TensorBoard(bucket.url))
    loop = loop.using(
        fl.on(STEP, lambda m: link.client(m).add_scalar("mine", 1, m.iteration)),
        fl.checkpoint(tmp_path, {}, resume=True, when=STEP(fl.at(50))),
    )
    bucket.fails = lambda number: number > 1
    with pytest.warns(fl.LoopWarning, match="Resuming sends"), pytest.raises(ZeroDivisionError):
        loop.run(range(100), fl.on(STEP, crash))
    assert steps_in(bucket.url) == {}
    bucket.fails = lambda number: False
    with pytest.raises(ZeroDivisionError):  # So the same checkpoint is used twice.
        loop.run(range(100), fl.on(STEP, crash))
    loop.run(range(100))
    assert steps_in(bucket.url) == {"mine": [*range(1, 101)], "output": [*range(1, 101)]}


@pytest.mark.parametrize("timed", [True, False], ids=["on the timer", "when much is unsent"])
def test_an_outage_gives_one_warning_and_loses_nothing(bucket, monkeypatch, timed):
    def outage(moment):
        link.flush(moment)
        wait_until(lambda: bucket.tries > 3)

    if not timed:
        monkeypatch.setattr(uploads, "UNSENT_BYTES", 100)
    bucket.fails = (2, 3).__contains__
    loop, link = logged(sinks.TensorBoard(bucket.url, flush_secs=0.01 if timed else 600))
    with pytest.warns(fl.LoopWarning, match="Bad Gateway.*Training goes on") as caught:
        loop.run(range(30), fl.on(STEP(fl.at(10)), link.flush), fl.on(STEP(fl.at(20)), outage))
    assert len([each for each in caught if each.category is fl.LoopWarning]) == 1
    assert steps_in(bucket.url) == {"output": [*range(1, 31)]}


def test_the_client_shares_the_file_also_after_its_close_and_after_the_run(bucket):
    def write(moment):
        link.client(moment).add_scalar("mine", 1, moment.iteration)
        if moment.iteration == 50:
            link.client(moment).close()

    loop, link = logged(sinks.TensorBoard(bucket.url, filename_suffix=".mine"))
    client = link.client(loop.run(range(100), fl.on(STEP, write)))
    client.add_scalar("mine", 1, 101)
    assert steps_in(bucket.url) == {"mine": [*range(1, 102)], "output": [*range(1, 101)]}
    [name] = bucket().ls(bucket.url, detail=False)
    assert name.endswith(".mine")
    assert (client.get_logdir(), len(bucket.sizes)) == (bucket.url, 4)


def test_purge_step_hides_an_earlier_runs_later_points(bucket):
    logged(sinks.TensorBoard(bucket.url))[0].run(range(5))
    fl.Loop(float).run([1], sinks.connect(sinks.TensorBoard(bucket.url, purge_step=3)))
    assert steps_in(bucket.url) == {"output": [1, 2]}


def test_mistakes_fail_before_the_first_step(bucket):
    never = fl.on(STEP, lambda moment: pytest.fail("The run began."))
    with pytest.raises(TypeError, match="flush_seconds"):
        logged(sinks.TensorBoard(bucket.url, flush_seconds=1))[0].run([1], never)
    bucket.fails = lambda number: True
    with pytest.raises(OSError, match="Check the address and the credentials"):
        logged(sinks.TensorBoard(bucket.url))[0].run([1], never)


def test_the_callers_writer_at_a_url_gives_a_warning():
    url = f"memory://{uuid.uuid4().hex}"
    with SummaryWriter(url) as writer, pytest.warns(fl.LoopWarning, match="Give the sink the URL"):
        logged(sinks.TensorBoard(writer=writer))[0].run([1])
    assert steps_in(url) == {"output": [1]}
