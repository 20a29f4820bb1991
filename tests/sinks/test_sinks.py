import base64
import html
import io
import json
import pickle
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from models import curves
from tensorboard import plugin_util
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import fnloop as fl
from fnloop import Events, probes, sinks, testing
from fnloop.probes import Histogram, Image, Parameter, Scalar, Text

STEP = Events.ITERATION_COMPLETED
OUTPUT = probes.output(lambda out: out)


def decoded(png):
    return np.array(PIL.Image.open(io.BytesIO(png)))


def read_board(sink):
    everything = dict.fromkeys(("scalars", "histograms", "images", "tensors"), 0)
    board = EventAccumulator(sink.directory, size_guidance=everything).Reload()
    tags = board.Tags()
    for tag in tags["scalars"]:
        yield from ((event.step, Scalar(tag, event.value)) for event in board.Scalars(tag))
    for tag in tags["histograms"]:
        for event in board.Histograms(tag):
            found = event.histogram_value
            edges = (found.min, *found.bucket_limit)
            yield event.step, Histogram(tag, edges, found.bucket, found.sum / found.num, 0)
    for tag in tags["images"]:
        yield from (
            (e.step, Image(tag, decoded(e.encoded_image_string))) for e in board.Images(tag)
        )
    for tag in tags["tensors"]:
        for event in board.Tensors(tag):
            page = plugin_util.markdown_to_safe_html(event.tensor_proto.string_val[0])
            text = html.unescape(re.fullmatch("<pre><code>([^<]*)\n</code></pre>", page)[1])
            listed = tag == "fnloop/parameters"
            yield event.step, Parameter(*text.split(" = ")) if listed else Text(tag, text)


def read_lines(sink):
    for line in Path(sink.path).read_text().splitlines():
        row = json.loads(line, parse_constant=pytest.fail)
        step, kind, _, _ = map(row.pop, ("step", "kind", "run", "time"))
        if kind == "image":
            row["pixels"] = decoded(base64.b64decode(row.pop("png")))
        elif kind == "scalar":
            row["value"] = float(row["value"])
        yield step, getattr(probes, kind.title())(**row)


def read_console(sink):
    for line in sink.file.getvalue().splitlines():
        step, tag, value = re.fullmatch(r" *(\d+)  (.*?)  +(.*)", line).groups()
        if re.fullmatch(r"[-.\d]+|nan|-?inf", value):
            yield int(step), Scalar(tag, float(value))


def curve(stored, tag="output"):
    return [(step, record.value) for step, record in stored if record.tag == tag]


ON_DISK = pytest.mark.parametrize(
    ("make", "read"),
    [(sinks.TensorBoard, read_board), (sinks.JsonLines, read_lines)],
    ids=["TensorBoard", "JsonLines"],
)


@ON_DISK
def test_contract_on_disk(make, read, tmp_path):
    testing.check_sink(lambda name: make(tmp_path / name), read)


def test_contract_of_the_callers_summary_writer(tmp_path):
    testing.check_sink(
        lambda name: sinks.TensorBoard(writer=SummaryWriter(tmp_path / name)), read_board
    )


def test_contract_of_memory():
    testing.check_sink(
        lambda name: sinks.Memory(), lambda sink: sink.records, outcome=lambda s: s.outcomes[-1]
    )


def test_contract_of_the_console():
    testing.check_sink(
        lambda name: sinks.Console(io.StringIO()), read_console, kinds=[Scalar], repeats=True
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: r._replace(tag=r.tag.replace(".", "-")), "merged"),
        (lambda r: Scalar(r.tag, np.nan_to_num(r.value)) if type(r) is Scalar else r, "NaN"),
        (lambda r: Text(r.tag, html.escape(r.text)) if type(r) is Text else r, "Expected Text"),
    ],
)
def test_the_contract_finds_faults(spoil, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_sink(
            lambda name: sinks.Memory(), lambda sink: [(s, spoil(r)) for s, r in sink.records]
        )


def logging_loop(sink):
    """At step 100, `output` is logged before a save at that iteration and `late` after it."""
    return fl.Loop(float).using(
        fl.log(STEP, sink, OUTPUT),
        fl.log(Events.EPOCH_COMPLETED, sink, lambda moment: [Scalar("late", moment.epoch)]),
    )


def saved_at_100(loop):
    return loop.run(range(50), fl.on(STEP(fl.at(100)), lambda moment: fl.Suspend()), epochs=4)


@ON_DISK
def test_logged_to_150_and_resumed_from_100_equals_an_unbroken_run(make, read, tmp_path):
    unbroken, broken = make(tmp_path / "unbroken"), make(tmp_path / "broken")
    logging_loop(unbroken).run(range(50), epochs=4)
    loop = logging_loop(broken)
    saved = saved_at_100(loop)
    loop.run(range(50), start=saved, iterations=150)
    loop.run(range(50), start=saved, epochs=4)
    assert list(read(broken)) == list(read(unbroken))
    assert [step for step, _ in curve(read(broken), "late")] == [50, 100, 150, 200]


def test_the_pages_own_reader_shows_one_value_for_each_step(tmp_path):
    loop = logging_loop(sinks.TensorBoard(tmp_path))
    saved = saved_at_100(loop)
    loop.run(range(50), start=saved, iterations=150)
    loop.run(range(50), start=saved, iterations=120)
    page = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in page.Tensors("output")] == [*range(1, 121)]


@ON_DISK
def test_a_moved_folder_resumes_and_namesakes_stay_apart(make, read, tmp_path):
    def loop(root):
        one, two = make(root / "one" / "log"), make(root / "two" / "log")
        return logging_loop(one).using(fl.log(STEP(fl.every(60)), two, OUTPUT)), one, two

    first, _, _ = loop(tmp_path / "here")
    saved = saved_at_100(first)
    first.run(range(50), start=saved, iterations=150)
    second, one, two = loop((tmp_path / "here").rename(tmp_path / "there"))
    second.run(range(50), start=saved, epochs=4)
    assert [step for step, _ in curve(read(one))] == [*range(1, 201)]
    assert [step for step, _ in curve(read(two))] == [60, 120, 180]


@ON_DISK
def test_a_fresh_run_hides_nothing_of_an_earlier_one(make, read, tmp_path):
    sink = make(tmp_path / "log")
    for prefix in "ab":
        fl.Loop(float).run([5], fl.log(STEP, sink, OUTPUT, prefix=prefix))
    assert [record.tag for _, record in read(sink)] == ["a/output", "b/output"]


def test_resuming_does_not_cut_another_file_of_the_same_name(tmp_path):
    saved = saved_at_100(logging_loop(sinks.JsonLines(tmp_path / "a" / "log")))
    other = sinks.JsonLines(tmp_path / "log")
    fl.Loop(float).run(range(500), fl.log(STEP, other, OUTPUT, prefix="other"))
    logging_loop(other).run(range(50), start=saved, epochs=4)
    assert len(curve(read_lines(other), "other/output")) == 500


def test_a_line_torn_by_a_kill_is_removed_on_resumption(tmp_path):
    sink = sinks.JsonLines(tmp_path / "log")
    saved = saved_at_100(logging_loop(sink))
    with open(sink.path, "a") as file:
        file.write('{"ru')
    logging_loop(sink).run(range(50), start=saved, epochs=4)
    assert len(curve(read_lines(sink))) == 200


def test_the_saved_state_loads_safely(tmp_path):
    every_sink = [sinks.TensorBoard(tmp_path), sinks.JsonLines(tmp_path / "log"), sinks.Memory()]
    chosen = OUTPUT, probes.hyperparameters({}, versions=True), probes.text("a", "b")
    state = fl.Loop(float).run([1], fl.log(STEP, every_sink, *chosen))._snapshot.scopes
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == state


def test_large_steps_and_values_reach_tensorboard(tmp_path):
    sink, steps = sinks.TensorBoard(tmp_path), [0, 127, 128, 2**14, 2**21, 2**40]
    log = fl.log(STEP, sink, OUTPUT, axis=lambda moment: moment.batch)
    with pytest.warns(fl.LoopWarning, match="beyond float32"):
        fl.Loop(lambda n: 1e39 if n == 2**41 else n).run([*steps, 2**41], log)
    assert curve(read_board(sink)) == [(step, step) for step in steps]


def test_tensorboards_client_and_options(tmp_path):
    for sink in sinks.TensorBoard(tmp_path / "a"), sinks.TensorBoard(tmp_path, filename_suffix="!"):
        link = sinks.connect(sink)
        own = fl.on(STEP(fl.at(2)), lambda m, link=link: link.client(m).add_scalar("own", 7, 2))
        fl.Loop(float).run([1, 2, 3], link, own, fl.log(STEP, sink, OUTPUT))
        assert curve(read_board(sink), "own") == [(2, 7)]
        assert curve(read_board(sink)) == [(1, 1), (2, 2), (3, 3)]
    assert len([*tmp_path.glob("*!")]) == 1


def test_the_console_is_aligned_and_prints_no_control_codes(capsys):
    records = [Scalar("loss", 0.123456789), Scalar("samples", 2e7), Text("note", "a\n\x1b[2J")]
    fl.Loop(float).run([1], fl.log(STEP, sinks.Console(), lambda moment: records))
    assert capsys.readouterr().out.splitlines() == [
        "       1  loss                  0.123457",
        "       1  samples               20000000",
        r"       1  note                  'a\n\x1b[2J'",
    ]


def test_the_console_does_not_tear_a_bar():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    stream = Terminal()
    fl.Loop(float).run(
        [1, 2], fl.progress(file=stream), fl.log(STEP, sinks.Console(stream), OUTPUT)
    )
    shown = [line.rpartition("\r")[2] for line in stream.getvalue().split("\n")]
    assert [line.split() for line in shown[:2]] == [["1", "output", "1"], ["2", "output", "2"]]
    assert "2/2" in shown[2]


def test_clearml_can_be_disabled_without_being_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "clearml", None)
    link = sinks.connect(sink := sinks.ClearML("tests", mode="disabled"))
    result = fl.Loop(float).run([1], link, fl.log(STEP, sink, OUTPUT))
    with pytest.raises(LookupError, match="disabled"):
        link.client(result)


@pytest.mark.parametrize(
    "make",
    [
        lambda secret: sinks.TensorBoard("runs/a/", filename_suffix=secret),
        lambda secret: sinks.ClearML("project", tags=[secret]),
        lambda secret: sinks.MLflow(f"postgresql://me:{secret}@host/db"),
        lambda secret: sinks.MLflow(f"https://host?token={secret}"),
        lambda secret: sinks.Polyaxon("project", tags=[secret]),
        lambda secret: sinks.Visdom(password=secret),
        lambda secret: sinks.WandB(settings={"api_key": secret}),
    ],
)
def test_sinks_are_values_that_show_no_secret(make):
    sink = make("hunter2")
    assert {sink, make("hunter2"), pickle.loads(pickle.dumps(sink))} == {sink}
    assert sink != make("other")
    assert "hunter2" not in f"{sink} {sink.place} {fl.log(STEP, sink, OUTPUT)}"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (sinks.TensorBoard, "The folder must be"),
        (lambda: sinks.JsonLines("s3://bucket/log"), "not a URL"),
        (lambda: sinks.Console("log.txt"), "open text stream"),
        (lambda: sinks.ClearML(mode="off"), "mode must be"),
        (lambda: sinks.WandB(run="abc123"), "tracker's own object"),
        (lambda: sinks.MLflow(run_id="abc", experiment="x"), "would be ignored"),
        (lambda: sinks.connect(sinks.Memory), "must be a sink"),
    ],
)
def test_mistakes_are_refused_at_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_importing_fnloop_imports_no_client():
    heavy = "clearml google_crc32c matplotlib mlflow PIL tensorboard traceml visdom wandb"
    code = f"import sys, fnloop; print(*sys.modules.keys() & {heavy.split()})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


@pytest.mark.parametrize("logs_too", [False, True])
def test_points_written_through_the_client_survive_a_resumption(tmp_path, logs_too):
    link = sinks.connect(board := sinks.TensorBoard(tmp_path / "tb"))
    own = fl.on(STEP, lambda m: link.client(m).add_scalar("mine", 1, m.iteration))
    logs = [fl.log(STEP(fl.at(2, 6)), board, OUTPUT)] * logs_too
    loop = fl.Loop(float).using(link, own, *logs)
    saving = fl.checkpoint(tmp_path / "saves", {}, resume=True, when=STEP(fl.at(4)))
    with pytest.raises(ZeroDivisionError):
        loop.run(range(8), saving, fl.on(STEP(fl.at(7)), lambda m: 1 / 0))
    loop.run(range(8), saving)
    steps = steps_in(tmp_path / "tb")
    assert steps == {"mine": [*range(1, 9)]} | ({"output": [2, 6]} if logs_too else {})


def test_carrying_a_run_on_spares_other_runs_records(tmp_path):
    lines, memory = sinks.JsonLines(tmp_path / "all.jsonl"), sinks.Memory()
    loop = fl.Loop(float).using(fl.log(STEP, [lines, memory], OUTPUT))
    first = loop.run([1])
    loop.run([7, 8])
    loop.run([2], start=first, epochs=2)
    for records in (read_lines(lines), memory.records):
        assert [record.value for _, record in records] == [1, 7, 8, 2]


def crash_at(iteration):
    return fl.on(STEP(fl.at(iteration)), lambda moment: 1 / 0)


def steps_in(folder):
    return {tag: [step for step, _ in points] for tag, points in curves(folder).items()}


def test_the_clients_points_survive_on_any_axis(tmp_path):
    link = sinks.connect(board := sinks.TensorBoard(tmp_path / "tb"))
    loop = fl.Loop(float).using(
        link,
        fl.on(STEP, lambda m: link.client(m).add_scalar("mine", 1, 32 * m.iteration)),
        fl.log(STEP(fl.every(3)), board, OUTPUT, axis=lambda m: 32 * m.iteration),
        fl.checkpoint(tmp_path / "saves", {}, resume=True, when=STEP(fl.at(5))),
    )
    with pytest.raises(ZeroDivisionError):
        loop.run(range(8), crash_at(7))
    loop.run(range(8))
    assert steps_in(tmp_path / "tb") == {"mine": [*range(32, 257, 32)], "output": [96, 192]}


def test_points_by_epoch_are_replaced_in_the_callers_writer(tmp_path):
    def run(*plans):
        with SummaryWriter(tmp_path / "tb") as writer:
            board, each = sinks.TensorBoard(writer=writer), Events.EPOCH_COMPLETED
            log = fl.log(each, board, probes.clock("epoch"), axis="epochs")
            saving = fl.checkpoint(tmp_path / "saves", {}, resume=True, when=each(fl.at(2)))
            fl.Loop(float).run(range(10), log, saving, *plans, epochs=6)

    with pytest.raises(ZeroDivisionError):
        run(crash_at(45))
    time.sleep(1)  # The caller's two files would otherwise have no certain order.
    run()
    assert [*steps_in(tmp_path / "tb").values()] == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_runs_that_crash_in_turn_each_replace_their_own_records(tmp_path, order):
    lines, memory = sinks.JsonLines(tmp_path / "all.jsonl"), sinks.Memory()

    def run(name, *plans):
        log = fl.log(STEP, [lines, memory], probes.output(lambda out: {name: out}))
        saving = fl.checkpoint(tmp_path / name, {}, resume=True, when=STEP(fl.at(2)))
        fl.Loop(float).run(range(6), log, saving, *plans)

    for name in "ab" + order:
        with pytest.raises(ZeroDivisionError):
            run(name, crash_at(5))
    for name in order:
        run(name)
    for records in ([*read_lines(lines)], memory.records):
        for name in "ab":
            assert [step for step, record in records if record.tag == name] == [*range(1, 7)]


def test_a_users_unfinished_line_is_kept(tmp_path):
    loop = fl.Loop(float).using(fl.log(STEP, sinks.JsonLines(path := tmp_path / "log"), OUTPUT))
    first = loop.run([1])
    with path.open("a") as file:
        file.write('{"mine": 1}')
    loop.run([2], start=first, epochs=2)
    assert path.read_text().splitlines()[1] == '{"mine": 1}'


def test_quick_resumptions_keep_their_files_in_order(tmp_path):
    board = sinks.TensorBoard(tmp_path, flush_secs=5)
    loop = fl.Loop(float).using(fl.log(STEP, board, OUTPUT))
    loop.run([3], start=loop.run([2], start=loop.run([1]), epochs=2), epochs=3)
    assert len({path.name.split(".")[3] for path in tmp_path.iterdir()}) == 3


@pytest.mark.parametrize("closing", [False, True])
def test_the_callers_points_between_runs_survive(tmp_path, closing):
    with SummaryWriter(tmp_path) as writer:
        log = fl.log(STEP(fl.every(4)), sinks.TensorBoard(writer=writer), OUTPUT)
        result = None
        for epochs in (1, 2):
            result = fl.Loop(float).run(range(5), log, epochs=epochs, start=result)
            if closing:
                writer.close()
                time.sleep(1)  # Its files would otherwise have no certain order.
            writer.add_scalar("mine", 1, result.iteration)
    assert steps_in(tmp_path) == {"mine": [5, 10], "output": [4, 8]}


def test_two_resumptions_into_an_empty_log_repeat_nothing(tmp_path):
    def run(name, memory, *plans):
        log = fl.log(STEP, [sinks.JsonLines(tmp_path / name / "log"), memory], OUTPUT)
        saving = fl.checkpoint(tmp_path / "saves", {}, resume=True, when=STEP(fl.at(3)))
        fl.Loop(float).run(range(8), log, saving, *plans)

    memory = sinks.Memory()
    for name, kept, crash in [("old", sinks.Memory(), 5), ("new", memory, 8)]:
        with pytest.raises(ZeroDivisionError):
            run(name, kept, crash_at(crash))
    run("new", memory)
    for records in (read_lines(sinks.JsonLines(tmp_path / "new" / "log")), memory.records):
        assert [step for step, _ in records] == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("kind", ["plain", "with options", "a writer"])
def test_a_curve_goes_on_where_the_clock_is_behind(tmp_path, kind):
    def train(iterations):
        sink = {
            "plain": lambda: sinks.TensorBoard(tmp_path),
            "with options": lambda: sinks.TensorBoard(tmp_path, flush_secs=5),
            "a writer": lambda: sinks.TensorBoard(writer=SummaryWriter(tmp_path)),
        }[kind]()
        saving = fl.checkpoint(tmp_path, {}, resume=True)
        fl.Loop(float).run(range(9), fl.log(STEP, sink, OUTPUT), saving, iterations=iterations)

    train(3)
    for path in tmp_path.glob("events.*"):
        seconds = path.name.split(".")[3]
        path.rename(path.with_name(path.name.replace(seconds, str(int(seconds) + 3600))))
    train(6)
    assert [*curves(tmp_path).values()] == [[(n + 1, n) for n in range(6)]]
