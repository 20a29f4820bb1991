"""Values that a release pickled, or saved in a fold, come back as they were."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from release import values
from release.stored import RELEASES, assert_same, unpack

import fnloop as fl
from fnloop import sinks


@pytest.fixture(scope="module", params=RELEASES)
def pickled(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pickles")
    return folder, unpack(request.param, "pickles", folder)


def load(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", values.comparable())
def test_a_pickled_value_equals_a_new_one(pickled, name):
    assert_same(load(pickled[0], name), values.comparable()[name])


@pytest.mark.parametrize("name", values.usable())
def test_a_pickled_object_does_what_it_did(pickled, name):
    folder, expected = pickled
    assert values.use(name, load(folder, name)) == expected["uses"][name]


def test_pickled_filters_triggers_and_sinks_hash_as_new_ones(pickled):
    new = values.filters_and_triggers() | values.all_sinks()
    assert {load(pickled[0], name) for name in new} == {*new.values()}


def test_pickled_filters_hold_where_new_ones_do(pickled):
    clocks = [fl.Clock(n, 1 + n // 4, 1 + n % 4, 4, n * 0.75, n * 6) for n in range(13)]
    ticks = [fl.Tick(n, clocks[n], clocks[n - 1], 1 + n % 4) for n in range(1, 13)]
    for name, new in values.filters().items():
        assert [*map(load(pickled[0], name), ticks)] == [*map(new, ticks)], name


def test_filters_and_triggers_print_as_they_did(pickled):
    """The default name of a `since` has its trigger's text, and keys its saved state."""
    printed = {name: repr(each) for name, each in values.filters_and_triggers().items()}
    assert printed == pickled[1]["printed"]


def test_sinks_have_the_names_and_places_by_which_they_find_their_state(pickled):
    folder, expected = pickled
    for name, place in expected["places"].items():
        sink = load(folder, name)
        assert [type(sink).__name__, [*getattr(sink, "place", ())]] == [name.split()[0], place]


def test_every_shipped_sink_is_among_the_values():
    public = [getattr(sinks, name) for name in sinks.__all__ if name != "Sink"]
    shipped = {each for each in public if hasattr(each, "open")}
    assert shipped == {sinks.Memory, *map(type, values.all_sinks().values())}


FRESH = """
import json, pathlib, pickle, sys

paths = sorted(pathlib.Path(sys.argv[1]).glob("*.pickle"))
kinds = {path.stem: type(pickle.loads(path.read_bytes())).__name__ for path in paths}
clients = {"clearml", "mlflow", "polyaxon", "traceml", "visdom", "wandb"} & {*sys.modules}
print(json.dumps([kinds, [*clients]]))
"""


def test_pickles_load_before_fnloop_is_imported_and_load_no_client(pickled):
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", FRESH, pickled[0]]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    new = values.comparable() | values.usable()
    assert json.loads(said) == [{name: type(each).__name__ for name, each in new.items()}, []]


@pytest.mark.parametrize("release", RELEASES)
def test_a_fold_gets_its_values_back(tmp_path, release):
    names = unpack(release, "fold", tmp_path)
    new = values.in_a_fold()
    state = values.keep_values(tmp_path, None, epochs=2)
    assert [*state] == names
    for name in names:
        if name in values.built_in_triggers():
            # The release gives back copies of the built-in events, which equal only themselves.
            assert (type(state[name]), repr(state[name])) == (type(new[name]), repr(new[name]))
        else:
            assert_same(state[name], new[name])
