"""Reading one TOML table strictly, with errors that name the key."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ..basics.errors import InputError, located, unknown
from ..basics.records import expect

T = TypeVar("T")


class Table:
    """Keys are read in any letter case, and one that is not in `known` is an error."""

    def __init__(self, value: object, known: tuple[str, ...]) -> None:
        self._values: dict[str, Any] = {}
        for key, item in expect(dict, value).items():
            name = key.strip().lower().replace("-", "_")
            if name not in known:
                raise unknown("key", key, known)
            if name in self._values:
                raise InputError(f"{name} is given twice; remove one")
            self._values[name] = item

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, parse: Callable[[Any], T], default: T) -> T:
        return self.need(key, parse) if key in self else default

    def need(self, key: str, parse: Callable[[Any], T]) -> T:
        if key not in self:
            raise InputError(f"{key} is missing; add it")
        with located(key):
            return parse(self._values[key])

    def present(self, parsers: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
        return {key: self.need(key, parse) for key, parse in parsers.items() if key in self}


def each(parse: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    """A parser of lists. A scalar is a list of one, and repeats count once."""

    def parse_list(value: Any) -> tuple[T, ...]:
        if value == []:
            raise InputError("the list is empty; give at least one value")
        return tuple(dict.fromkeys(map(parse, value if isinstance(value, list) else [value])))

    return parse_list


def numbered(parse: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    """A parser of `[[tables]]`, or of a single `[table]`."""

    def parse_tables(value: Any) -> tuple[T, ...]:
        found = []
        for number, table in enumerate(value if isinstance(value, list) else [value], 1):
            with located(f"entry {number}"):
                found.append(parse(table))
        return tuple(found)

    return parse_tables


def parse_text(value: object) -> str:
    text = expect(str, value).strip()
    if not text or "\0" in text:
        raise InputError("the text is empty or holds a null character")
    return text


def parse_flag(value: object) -> bool:
    spelled = {"true": True, "false": False}.get(str(value).strip().lower(), value)
    return expect(bool, spelled)


def parse_positive(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{value!r} is not a positive number")
    return number


def parse_path(folder: Path, value: object) -> Path:
    return (folder / Path(parse_text(value).replace("\\", "/")).expanduser()).resolve()
