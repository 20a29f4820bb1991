"""Finding the random generators that the data, the step and the handlers hold."""

import re
from collections.abc import Iterable
from itertools import count
from typing import Final

from fnloop._data import sources
from fnloop._state.libraries import Role, role_of_class
from fnloop._state.traversal import Node, Traversal, names_in_reach
from fnloop._torch import randomness
from fnloop._torch.randomness import Generators, PrivateGenerator

IN_DATA = " in the data"
"""The end of the key of a generator in a loader or dataset, which a pass may create anew."""
_RANDOM: Final = re.compile(
    "rand|rng|choice|shuffle$|^sample$|normal_?$|uniform|gauss|bernoulli|nomial|poisson|"
    "dropout|augment",
    re.IGNORECASE,
)


def generators_of(data: object) -> Generators:
    return {} if type(data) in sources.FIXED else generators_in(around(data).nodes.values())


def around(
    data: object, others: Iterable[tuple[str, object]] = (), without: Iterable[object] = ()
) -> Traversal:
    """The traversal of the data, and of other named roots."""
    in_data = [] if type(data) in sources.FIXED else [("", data)]
    return Traversal(others, data=in_data, without=without)


def generators_in(nodes: Iterable[Node]) -> Generators:
    """Their keys are such as an edit of the script seldom changes."""
    generators: dict[str, PrivateGenerator] = {}
    for node in nodes:
        if randomness.is_generator_type(type(node.value)) and not randomness.is_global(node.value):
            kind = randomness.kind_of(node.value) + IN_DATA * node.in_data
            keys = (f"{node.name} #{n} {kind}" for n in count(1))
            generators[next(key for key in keys if key not in generators)] = node.value
    return generators


def may_draw(data: object) -> bool:
    """Whether the data holds a library's transform, or code that names a random function."""
    held = (type(node.value) for node in Traversal([("", data)]).nodes.values())
    transforms = (each for each in held if role_of_class(each) is Role.FRAMEWORK)
    return any("__call__" in dir(each) for each in transforms) or any(
        _RANDOM.search(name) for name in names_in_reach(data)
    )
