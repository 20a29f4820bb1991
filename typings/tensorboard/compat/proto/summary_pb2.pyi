from typing import type_check_only

class Summary:
    class Value:
        tag: str
        simple_value: float

    @property
    def value(self) -> _Values: ...

@type_check_only
class _Values:
    def add(self, *, tag: str = ..., simple_value: float = ...) -> Summary.Value: ...
