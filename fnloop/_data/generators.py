"""Finding the random generators that the data, the step and the handlers hold."""

from collections.abc import Iterable
from itertools import count

from fnloop._data import sources
from fnloop._state.traversal import Traversal
from fnloop._torch import randomness
from fnloop._torch.randomness import Generators, PrivateGenerator

IN_DATA = " in the data"
"""The end of the key of a generator in a loader or dataset, which a pass may create anew."""


def generators_of(
    data: object, others: Iterable[tuple[str, object]] = (), without: Iterable[object] = ()
) -> Generators:
    """Those of the data and of other named roots, under keys that an edit seldom changes."""
    generators: dict[str, PrivateGenerator] = {}
    in_data = [] if type(data) in sources.FIXED else [("", data)]
    nodes = Traversal(others, data=in_data, without=without).nodes if in_data or others else {}
    for node in nodes.values():
        if randomness.is_generator_type(type(node.value)) and not randomness.is_global(node.value):
            kind = randomness.kind_of(node.value) + IN_DATA * node.in_data
            keys = (f"{node.name} #{n} {kind}" for n in count(1))
            generators[next(key for key in keys if key not in generators)] = node.value
    return generators
