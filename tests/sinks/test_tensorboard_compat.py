"""Each of these fails if torch or TensorBoard drops an undocumented name that fnloop uses."""

from unittest.mock import Mock

from models import curves
from torch.utils.tensorboard import SummaryWriter

from fnloop.sinks import _events as events
from fnloop.sinks import _tensorboard_compat as compat


def test_adding_events_and_watching_summaries(tmp_path):
    seen = []
    with SummaryWriter(tmp_path) as client:
        compat.watch_summaries(client, seen.append)
        client.add_scalar("x", 1, 7)
        value = events.scalar_start("x") + events.pack_float(2)
        compat.add_events(client, [events.summary(0, 8, value)])
        assert (seen, curves(tmp_path)) == ([7], {"x": [(7, 1), (8, 2)]})


def test_redirecting_a_writer():
    target = Mock(get_logdir=lambda: "elsewhere")
    client = compat.redirected(SummaryWriter, target)
    client.add_scalar("x", 1, 7)
    client.close()
    [added, flushed, closed] = target.method_calls
    assert (added.args[0].step, flushed[0], closed[0]) == (7, "flush", "close")
    assert client.get_logdir() == "elsewhere"


def test_file_access(tmp_path):
    compat.make_folder(folder := f"file://{tmp_path}/new")
    assert compat.read_file(f"{folder}/a") == b""
    for content in (b"first", b"new"):
        compat.write_file(f"{folder}/a", content)
        assert compat.read_file(f"{folder}/a") == content
