"""What a function's code names, read without running it."""

import dis
import functools
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fnloop._state.libraries import Role, is_ours, role_of


class Global(NamedTuple):
    """A module's variable, which may not exist yet."""

    namespace: dict[str, Any]
    name: str


class Names(NamedTuple):
    variables: tuple[str, ...]
    """The globals that the code reads or writes."""
    imports: tuple[str, ...]
    mentioned: tuple[str, ...]
    """All its globals and attributes."""


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> Names:
    """Those of the code, and of the functions that are defined in it."""
    steps = [step for each in codes_in(code) for step in dis.get_instructions(each)]
    return Names(
        tuple(dict.fromkeys(step.argval for step in steps if step.opname.endswith("_GLOBAL"))),
        tuple(dict.fromkeys(step.argval for step in steps if step.opname == "IMPORT_NAME")),
        tuple(dict.fromkeys(name for each in codes_in(code) for name in each.co_names)),
    )


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from codes_in(inner)


def module_of(namespace: dict[str, Any]) -> str:
    """A script has the same name in the processes that it spawns."""
    return str(namespace.get("__name__", "__main__")).replace("__mp_main__", "__main__")


def in_function(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Its closure, defaults and globals. Only the user's variables are named, and can be state."""
    code, module = function.__code__, module_of(function.__globals__)
    is_users = role_of(module) is Role.USER
    scope = f"{module}.{code.co_qualname.partition('.<locals>.')[0]}"
    held = []
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents)
        if is_users:
            yield f"{scope}:{name}", cell
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = [*zip(positional, reversed(function.__defaults__ or ()), strict=False)]
    for name, value in [*defaults, *(function.__kwdefaults__ or {}).items()]:
        yield f"{module}.{code.co_qualname}:{name}" * is_users, value
    if is_users:
        yield from _globals_of(code, function.__globals__, held)
    else:
        yield from (("", each) for each in [*held, vars(function).get("__wrapped__")])


def in_generator(generator: Any) -> Iterator[tuple[str, object]]:
    frame = generator.gi_frame
    if frame and role_of(module_of(frame.f_globals)) is Role.USER:
        held = dict(frame.f_locals)
        if hasattr(type(held.get(".0")), "__length_hint__"):
            del held[".0"]  # A generator expression's own position cannot be set without it.
        yield from ((f".{name}", value) for name, value in held.items())
        yield from _globals_of(frame.f_code, frame.f_globals, [*held.values()])


def _globals_of(
    code: CodeType, namespace: dict[str, Any], held: list[object]
) -> Iterator[tuple[str, object]]:
    names = names_in(code)
    for name in names.variables:
        yield f"{module_of(namespace)}:{name}", Global(namespace, name)
    held = [*held, *map(namespace.get, names.variables), *map(sys.modules.get, names.imports)]
    modules = [each for each in held if issubclass(type(each), ModuleType)]
    for module in modules:  # The list grows, for a name such as `package.utils.counter`.
        inside: dict[str, Any] = object.__getattribute__(module, "__dict__")
        title = module_of(inside)
        for name in names.mentioned:
            value = inside.get(name)
            if title == "fnloop" or is_ours(title):  # Its public names load lazily.
                value = getattr(module, name, None) if name[0].isupper() else None
            if issubclass(type(value), ModuleType):
                modules += [value] * all(value is not each for each in modules)
            elif role_of(title) is Role.USER and name in inside:
                yield f"{title}:{name}", Global(inside, name)
            elif callable(value):
                yield "", value
