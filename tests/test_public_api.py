"""The public names and signatures are a promise. Run this file to record additions to them."""

import ast
import enum
import inspect
import re
import textwrap
import typing
from pathlib import Path

import fnloop
import fnloop.ignite
import fnloop.testing

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = (fnloop, fnloop.probes, fnloop.sinks, fnloop.testing, fnloop.ignite)
BUILT_FOR_USERS = (fnloop.Moment, fnloop.Trainer, fnloop.Profile)
SPECIAL = {"__call__", "__and__", "__or__", "__invert__", "__enter__", "__iter__", "__len__"}


def signatures(function):
    """As the source has them, which does not vary with the versions of Python and torch."""
    overloads = typing.get_overloads(function)
    for node in map(parsed, overloads or [function]):
        yield f"({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
    if overloads:  # Those show no defaults.
        for name, parameter in inspect.signature(function).parameters.items():
            if isinstance(parameter.default, int | float | str):
                yield f" has the default {name}={parameter.default!r}"


def parsed(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("fnloop")]
    if issubclass(kind, enum.Enum):
        return [f".{member.name} = {member.value!r}" for member in kind]
    fields = getattr(kind, "_fields", ()) or [f.name for f in getattr(kind, "__attrs_attrs__", ())]
    lines = [f" has the fields {[n for n in fields if n[0] != '_']}"] if fields else []
    seen = set()
    if issubclass(kind, BUILT_FOR_USERS):
        seen = {"__init__", "with_clock"}
    if issubclass(kind, fnloop.Fold | fnloop.Resource):  # Their fields are the interpreter's.
        return []
    for base in ours:
        for name, value in {
            **dict.fromkeys(vars(base).get("__annotations__", ())),
            **vars(base),
        }.items():
            if (
                name in seen
                or name in fields
                or not (name[0] != "_" or name in {*SPECIAL, "__init__"})
            ):
                continue
            seen.add(name)
            value = getattr(value, "__func__", value)
            written = inspect.isfunction(value) and value.__code__.co_filename.endswith(".py")
            if written and value.__module__.startswith("fnloop"):
                lines += [f".{name}{signature}" for signature in signatures(value)]
            elif name[0] != "_":
                lines.append(f".{name}")
    return lines


def surface():
    lines = []
    for module in MODULES:
        for name in sorted(module.__all__):
            value, title = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                lines += [title + signature for signature in signatures(value)]
            else:
                lines += [
                    title,
                    *(title + m for m in (members(value) if inspect.isclass(value) else ())),
                ]
    return lines


def test_the_surface_is_as_recorded():
    pinned, now = PINNED.read_text().splitlines(), surface()
    assert [line for line in pinned if line not in now] == [], "This may break users' programs."
    assert [line for line in now if line not in pinned] == [], f"Record it: python {__file__}"


def test_the_demos_flags_stay():
    flags = re.findall(r'"(--\w+)"', Path(fnloop.__file__).with_name("demo.py").read_text())
    assert {"--out", "--epochs", "--seed", "--device"} <= set(flags)


def test_every_public_function_and_class_is_documented():
    values = [getattr(module, name) for module in MODULES for name in module.__all__]
    defined = [each for each in values if inspect.isfunction(each) or inspect.isclass(each)]
    assert [each for each in defined if not each.__doc__] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
