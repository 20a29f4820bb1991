"""A search is repeated when it could find something else, and only then."""

from functools import partial
from types import SimpleNamespace

import pytest
from torch import nn

from fnloop._state.searches import Search
from fnloop._state.traversal import Traversal, reached


@pytest.mark.parametrize("make", [list, tuple, lambda items: dict(enumerate(items))])
def test_new_plain_values_cause_no_search_and_a_module_among_them_does(make):
    holder, search, traversals = SimpleNamespace(latest=make([0.1])), Search(), []

    def modules():
        def traverse():
            traversals.append(None)
            return Traversal([("", holder)])

        return search.found(
            traverse, lambda nodes: [n.value for n in nodes if isinstance(n.value, nn.Module)]
        )

    for rate in range(5):
        holder.latest = make([rate / 10])
        assert modules() == []
    assert len(traversals) == 1
    holder.latest = make([0.1, added := nn.ReLU()])
    assert modules() == [added]


def test_a_module_that_is_put_into_a_newer_list_is_found():
    holder, search = SimpleNamespace(latest=[0.1]), Search()

    def values():
        return search.found(lambda: Traversal([("", holder)]), lambda ns: [n.value for n in ns])

    values()
    holder.latest = [0.2]
    values()
    holder.latest.append(added := nn.ReLU())
    assert any(value is added for value in values())


EMPTY = {}


def with_a_default(held={}):  # noqa: B006 - the default is what holds the module
    return held


@pytest.mark.parametrize("root", [lambda: EMPTY, with_a_default, partial(lambda held: held, {})])
def test_a_module_that_is_put_into_an_empty_container_is_found(root, monkeypatch):
    search = Search()

    def values():
        return search.found(lambda: Traversal([("", root)]), lambda ns: [n.value for n in ns])

    values()
    monkeypatch.setitem(root(), "average", added := nn.ReLU())
    assert any(value is added for value in values())


@pytest.mark.parametrize("item", [None, 0.5, {"loss": 0.5}])
@pytest.mark.parametrize("length", [100, 6_000])
def test_a_module_among_many_plain_items_is_found(item, length):
    items = [*[item] * length, added := nn.ReLU()]
    assert reached(nn.Module, items) == reached(nn.Module, dict(enumerate(items))) == [added]


@pytest.mark.parametrize("make", [dict, SimpleNamespace])
def test_a_module_that_is_put_into_one_record_of_many_is_found(make):
    records, search = [make(loss=0.5) for _ in range(100)], Search()

    def values():
        return search.found(lambda: Traversal([("", records)]), lambda ns: [n.value for n in ns])

    values()
    getattr(records[50], "__dict__", records[50])["model"] = added = nn.ReLU()
    assert any(value is added for value in values())
