"""Finding the random generators that the data, the step and the handlers hold."""

from collections.abc import Iterable
from itertools import count

from fnloop._data import sources
from fnloop._torch import find_state, randomness
from fnloop._torch.randomness import Generators

IN_DATA = " in the data"
"""The end of the key of a generator in a loader or dataset, which a pass may create anew."""


def generators_of(data: object, others: Iterable[tuple[str, object]] = ()) -> Generators:
    """Those of the data and of other named roots, under keys that an edit seldom changes."""
    generators = Generators()
    in_data = [] if type(data) in sources.FIXED else [("", data)]
    seen = set()
    for roots, suffix in ((in_data, IN_DATA), ([*others], "")):
        if roots:
            found, complete = find_state.search(roots, randomness.is_generator_type)
            generators.complete &= complete
            for name, generator, in_a_loader in found:
                if id(generator) not in seen and not randomness.is_global(generator):
                    seen.add(id(generator))
                    kind = randomness.kind_of(generator) + (IN_DATA if in_a_loader else suffix)
                    keys = (f"{name} #{n} {kind}" for n in count(1))
                    generators[next(key for key in keys if key not in generators)] = generator
    return generators
