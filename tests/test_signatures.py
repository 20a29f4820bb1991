"""No `Any` in a public signature. A function with overloads has those as its signature."""

import inspect
import re
import typing

import fnloop
import fnloop.testing


def signatures(name, value):
    """The annotations of a public function, or of all that a public class offers."""
    value = getattr(value, "fget", getattr(value, "__func__", value))
    if inspect.isfunction(value):
        for form in typing.get_overloads(value) or [value]:
            yield name, form.__annotations__
    elif inspect.isclass(value):
        for owner in (each for each in value.__mro__ if each.__module__.startswith("fnloop")):
            fields = inspect.get_annotations(owner)
            yield name, {key: fields[key] for key in fields if not key.startswith("_")}
            for key, member in vars(owner).items():
                if key.endswith("__") or not key.startswith("_"):
                    yield from (
                        () if inspect.isclass(member) else signatures(f"{name}.{key}", member)
                    )


def leaks(name, value):
    return [place for place, hints in signatures(name, value) if re.search(r"\bAny\b", str(hints))]


def test_no_public_signature_has_any():
    modules = (fnloop, fnloop.probes, fnloop.sinks, fnloop.testing)
    public = [(name, getattr(module, name)) for module in modules for name in module.__all__]
    found = [place for export in public for place in leaks(*export)]
    # A result's type depends on its name, and the alternative is a cast at each use.
    # The same holds for the rows of compare_runs, which are as in its JSON.
    assert [place for place in found if not place.endswith(".results")] == ["compare_runs"]


def test_the_search_finds_any_where_there_is_some():
    class Leaky:
        __module__ = "fnloop.example"
        field: "list[typing.Any]"

        def __call__(self, value: dict[str, typing.Any]) -> None: ...

        @property
        def value(self) -> typing.Any: ...

    assert leaks("Leaky", Leaky) == ["Leaky", "Leaky.__call__", "Leaky.value"]
