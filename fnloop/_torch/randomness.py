"""Capturing and restoring every random generator that a run may draw from."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, NamedTuple, Self, TypeAlias

import attrs
import numpy as np
import torch
from torch import Tensor

from fnloop._torch import compat

PrivateGenerator: TypeAlias = (
    torch.Generator | random.Random | np.random.Generator | np.random.RandomState
)


Generators: TypeAlias = Mapping[str, PrivateGenerator]
"""Generators by key. A key ends with ` #<number> <kind>`, and one kind may swap states."""


@attrs.frozen(eq=False)
class RandomState:
    python: tuple[Any, ...]
    numpy: dict[str, Any]
    cpu: Tensor
    accelerators: dict[str, list[Tensor]]
    private: dict[str, Any]
    """The states of other generators than the global ones."""

    @classmethod
    def capture(
        cls, generators: Generators | None = None, *, watch: "GlobalsWatch | None" = None
    ) -> Self:
        """A `watch` makes it quick, if NumPy's generator has not moved since its last use."""
        host = (watch or GlobalsWatch()).begin()
        private = {key: state_of(each) for key, each in (generators or {}).items()}
        return cls(*host, _accelerator_states(), private)

    def restore(self, generators: Generators | None = None, *, host: bool = True) -> list[str]:
        """Set the global generators and the given ones. It returns the keys that found none."""
        if not self.python:
            return []
        if host:
            random.setstate(self.python)
            np.random.set_state(_with_lists(self.numpy))  # noqa: NPY002 - as above
            torch.set_rng_state(self.cpu)
        for kind, states in self.accelerators.items():
            module: Any = getattr(torch, kind, None)
            now = _states_of(module)
            for index, state in enumerate(states[: module.device_count() if module else 0]):
                # Setting even an equal state would make cuDNN seed its RNN dropout anew.
                if index >= len(now) or not torch.equal(state, now[index]):
                    module.set_rng_state(state, index)
        return [] if generators is None else self._restore_private(generators)

    def _restore_private(self, generators: Generators) -> list[str]:
        missing = [key for key in self.private if key not in generators]
        spare = [key for key in generators if key not in self.private]
        renamed: dict[str, str] = {}
        for kind in {*map(_kind_in, missing)}:
            # A variable may have been renamed, which leaves as many of its kind on either side.
            before, now = ([k for k in keys if _kind_in(k) == kind] for keys in (missing, spare))
            renamed |= dict(zip(before, now, strict=True)) if len(before) == len(now) else {}
        for key, state in self.private.items():
            if (found := generators.get(renamed.get(key, key))) is not None:
                set_state(found, state)
        return [key for key in missing if key not in renamed]

    def moved(self, devices: Mapping[str, torch.device]) -> Self:
        """This state, for a run whose models are on other devices of the same type."""
        accelerators = {}
        for kind, states in self.accelerators.items():
            placed = dict(enumerate(states))
            for index, state in enumerate(states):
                if (now := devices.get(f"{kind}:{index}")) and now.type == kind:
                    placed[now.index] = state
            accelerators[kind] = [placed.get(n, states[0]) for n in range(max(placed) + 1)]
        return attrs.evolve(self, accelerators=accelerators)

    def shares_draws(self, before: Self, truly: Self) -> bool:
        """Whether a global generator has moved since `before`, but not to where it `truly` went."""
        if not before.python:
            return False
        triples = zip(self._globals(), before._globals(), truly._globals(), strict=True)
        return any(now != earlier and now != true for now, earlier, true in triples)

    def _globals(self) -> tuple[object, ...]:
        return self.python, _with_lists(self.numpy)["state"], self.cpu.tolist()


def _with_lists(numpy: dict[str, Any]) -> dict[str, Any]:
    """NumPy reads a state item by item, which is many times faster from a list than an array."""
    inner = numpy["state"].items()
    return numpy | {"state": {k: v.tolist() if type(v) is np.ndarray else v for k, v in inner}}


NO_DRAWS: Final = RandomState((), {}, torch.empty(0, dtype=torch.uint8, device="cpu"), {}, {})
"""Stands for the state before work that draws nothing."""


class Hosts(NamedTuple):
    """A choice among the host's global generators."""

    torch: bool
    python: bool
    numpy: bool


ALL: Final = Hosts(True, True, True)
NONE: Final = Hosts(False, False, False)


def seed_globals(seed: int, accelerators: Iterable[str] = (), hosts: Hosts = ALL) -> None:
    """Seed the host's generators, and these. `torch.manual_seed` is slow, and seeds them all."""
    for kind in accelerators:
        module = getattr(torch, kind)
        (module.manual_seed if kind == "mps" else module.manual_seed_all)(seed)
    if hosts.torch:
        torch.default_generator.manual_seed(seed)
    if hosts.python:
        random.seed(seed)
    if hosts.numpy:  # It is the same kind as torch's, and must not draw the same numbers.
        np.random.seed(seed ^ 0x9E3779B9)  # noqa: NPY002 - users draw from the global one


def seeder(hosts: Hosts) -> Callable[[int], object]:
    """`seed_globals` for a loop over samples, where one more call for each counts."""
    if hosts.torch and not (hosts.python or hosts.numpy):
        return torch.default_generator.manual_seed
    return lambda seed: seed_globals(seed, (), hosts)


def drawn_seed() -> int:
    return int(torch.randint(2**32, (), device="cpu"))


def seed_private(generator: PrivateGenerator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


class GlobalsWatch:
    """Tells whether the host's global generators have moved, at a fraction of a capture's cost."""

    def __init__(self) -> None:
        self._numpy: dict[str, Any] = {}
        self._numpy_bytes: bytes | None = None

    def begin(self) -> tuple[tuple[Any, ...], dict[str, Any], Tensor]:
        self._python, self._cpu = random.getstate(), torch.get_rng_state()
        if not self._numpy_is_as_noted():
            self._numpy = np.random.get_state(legacy=False)  # noqa: NPY002 - the global one
            # Using up the spare normal value would not show in the bytes.
            self._numpy_bytes = None if self._numpy["has_gauss"] else compat.numpy_state_bytes()
        return self._python, self._numpy, self._cpu

    def has_moved(self) -> bool:
        return any(self.moved())

    def moved(self, *, but: Hosts = NONE) -> Hosts:
        """Those in `but` count as having moved."""
        return Hosts(
            but.torch or not torch.equal(torch.get_rng_state(), self._cpu),
            but.python or random.getstate() != self._python,
            but.numpy or self._numpy_has_moved(),
        )

    def _numpy_has_moved(self) -> bool:
        if self._numpy_is_as_noted():
            return False
        now = np.random.get_state(legacy=False)  # noqa: NPY002 - the global one
        return _with_lists(now) != _with_lists(self._numpy)

    def undo(self, which: Hosts = ALL) -> None:
        if which.torch:
            torch.set_rng_state(self._cpu)
        if which.python:
            random.setstate(self._python)
        if which.numpy:
            np.random.set_state(_with_lists(self._numpy))  # noqa: NPY002 - the global one

    def _numpy_is_as_noted(self) -> bool:
        return self._numpy_bytes is not None and compat.numpy_state_bytes() == self._numpy_bytes


def is_generator_type(kind: type) -> bool:
    return issubclass(kind, PrivateGenerator) and not issubclass(kind, random.SystemRandom)


def is_global(generator: PrivateGenerator) -> bool:
    methods = (random.random, np.random.random)
    hosts = [torch.default_generator, *(getattr(method, "__self__", None) for method in methods)]
    return any(generator is each for each in (*hosts, *torch.cuda.default_generators))


def kind_of(generator: PrivateGenerator) -> str:
    """Generators of one kind can take each other's state."""
    if isinstance(generator, np.random.Generator):
        return f"numpy-{type(generator.bit_generator).__name__}"
    if isinstance(generator, torch.Generator):
        return f"torch-{generator.device.type}"
    return "python" if isinstance(generator, random.Random) else "numpy-legacy"


def _kind_in(key: str) -> str:
    return key.rpartition(" #")[2].partition(" ")[2]


@attrs.frozen(eq=False)
class ListedGenerator:
    """Gives a generator in a checkpoint's state the usual two methods."""

    generator: PrivateGenerator

    def state_dict(self) -> dict[str, object]:
        return {"state": state_of(self.generator)}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        set_state(self.generator, state["state"])


def state_of(generator: PrivateGenerator) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state()


def set_state(generator: PrivateGenerator, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _accelerator_states() -> dict[str, list[Tensor]]:
    # The last is a backend such as "npu".
    kinds = ("cuda", "xpu", "mps", torch.device("privateuseone").type)
    # torch's own lookup of a name that it lacks is slow.
    return {kind: states for kind in kinds if (states := _states_of(vars(torch).get(kind)))}


def _states_of(module: Any) -> list[Tensor]:
    """The random state of each device of a module such as `torch.cuda`, if it is in use."""
    if not hasattr(module, "get_rng_state"):
        return []
    # Asking an unused device for its state would start it up. `torch.mps` cannot tell.
    in_use = getattr(module, "is_initialized", module.is_available)()
    return [module.get_rng_state(index) for index in range(module.device_count() if in_use else 0)]


@contextmanager
def kept_random_state(
    generators: Generators | None = None, watch: GlobalsWatch | None = None, seed: int | None = None
) -> Iterator[None]:
    """A caller that does this often keeps a `watch`. With `seed`, the draws inside follow that."""
    state = RandomState.capture(generators, watch=watch)
    try:
        if seed is not None:
            seed_globals(seed, state.accelerators)
        yield
    finally:
        state.restore(generators, host=watch is None or seed is not None or watch.has_moved())
