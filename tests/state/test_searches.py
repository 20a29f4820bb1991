"""A search is repeated when it could find something else, and only then."""

from types import SimpleNamespace

import pytest
from torch import nn

from fnloop._state.searches import Search
from fnloop._state.traversal import Traversal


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
