"""Values that a release saved in a fold come back, and what keys saved state has its name."""

import pytest
from release import values
from release.stored import RELEASES, assert_same, unpack

from fnloop import sinks


@pytest.fixture(params=RELEASES)
def names(request, tmp_path):
    return unpack(request.param, "pickles" if request.param == "ff1b9d0" else "names", tmp_path)


def test_filters_and_triggers_print_as_they_did(names):
    """The default name of a `since` has its trigger's text, and keys its saved state."""
    printed = {name: repr(each) for name, each in values.filters_and_triggers().items()}
    assert printed == names["printed"]


def test_sinks_have_the_names_and_places_by_which_they_find_their_state(names):
    for name, place in names["places"].items():
        sink = values.all_sinks()[name]
        assert [type(sink).__name__, [*getattr(sink, "place", ())]] == [name.split()[0], place]


def test_every_shipped_sink_is_among_the_values():
    public = [getattr(sinks, name) for name in sinks.__all__ if name != "Sink"]
    shipped = {each for each in public if hasattr(each, "open")}
    assert shipped == {sinks.Memory, *map(type, values.all_sinks().values())}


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
