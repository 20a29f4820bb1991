"""The one rule that keeps passwords, tokens and keys out of checkpoints and trackers."""

import re
from typing import Any, Final, TypeVar, cast

T = TypeVar("T")

HIDDEN: Final = "***"

_SECRET_NAME: Final = re.compile(
    r"(pass(word|wd|phrase)|(^|_)(pwd|auth|sig|signature|cookie)|secret|credential|authorization"
    r"|(db|database|smtp|mail|ftp|redis|mysql|pg|proxy|user|admin)_?pass|webhook(_url)?"
    r"|(api|access|secret|private|auth|account|license|licence|encryption|signing|subscription"
    r"|wandb|comet|openai|anthropic|hf|kaggle|aws)_?key(_id)?)s?(_\d+)?$"
)
_TOKEN_NAME: Final = re.compile(r"token(_\d+)?$|(api|access|auth|hub|hf)_tokens$")
_ACCESS_TOKEN_NAME: Final = re.compile(
    r"(^|api|access|auth|bearer|refresh|session|secret|user|bot|hub|hf|face|git|lab|wandb|slack"
    r"|discord|telegram|neptune|mlflow|databricks|kaggle|aws|jwt)_?tokens?(_\d+)?$"
)
_LOOKS_RANDOM: Final = re.compile(r"(?=.*\d)[\w.=+/:-]{8,}|[\w.=+/:-]{20,}")
"""Under any other name, a token is as a rule one of a vocabulary."""

_IN_A_URL: Final = re.compile(
    r"(://?[^\s/:@]*:)(?!\d+/)[^\s'\"]+(?=@)|(https?://)[^\s/:@]{16,}(?=@)"
)
_NAMED: Final = re.compile(
    r"""(?<![\w-])(?:(?P<flag>--[\w-]+)(?:\ +|['"],\ ?)|(?P<name>[\w-]+)(?:=|['"]:\ ))
        ['"]?(?P<value>(?<=')[^']*|(?<=")[^"]*|[^\s&;,'"(){}\[\]?=]+=*(?![^\s&;,'")}\]]))""",
    re.VERBOSE,
)
"""As in a query, a connection string, a command line or a `repr`."""
_KNOWN_FORM: Final = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|AKIA[A-Z0-9]{16}"
    r"|xox[abps]-[\w-]{20,})|(?<=\bBearer )\S{8,}"
)


def hidden(value: T, name: str = "") -> T:
    """A copy of plain data without its secrets. `name` has the keys above it, joined by slashes."""
    return cast("T", _hidden(value, name))


def _hidden(value: Any, name: str) -> object:
    if isinstance(value, dict):
        return {key: _hidden(item, f"{name}/{key}") for key, item in value.items()}
    if isinstance(value, list):
        # In a command line, an option names the item after it.
        names = [each if str(each).startswith("--") else name for each in [name, *value]]
        return [_hidden(item, each) for item, each in zip(value, names, strict=False)]
    if _is_a_secret(name, value):
        return HIDDEN
    if not isinstance(value, str):
        return value
    text = _IN_A_URL.sub(lambda found: f"{found[1] or found[2]}{HIDDEN}", value)
    return _NAMED.sub(_without_the_value, _KNOWN_FORM.sub(HIDDEN, text))


def _without_the_value(found: re.Match[str]) -> str:
    name, value = found["flag"] or found["name"], found["value"]
    return found[0].removesuffix(value) + str(_hidden(value, name))


def _is_a_secret(name: str, value: object) -> bool:
    keys = [_snake_case(key) for key in name.split("/")]
    if isinstance(value, str) and value:
        if _TOKEN_NAME.search(keys[-1]):
            is_special = value[0] + value[-1] in ("<>", "[]")
            named = _ACCESS_TOKEN_NAME.search(keys[-1])
            return not is_special and bool(named or _LOOKS_RANDOM.fullmatch(value))
        return any(map(_SECRET_NAME.search, keys))
    return type(value) is int and keys[-1].endswith(("password", "passwd"))


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", key).lower().strip("_")
