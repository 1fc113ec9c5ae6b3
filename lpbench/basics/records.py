"""Dataclasses to and from the values of a JSON or TOML file.

msgspec checks them. What is here lets people spell things their own way, and words the errors.
Workers must not import this, since their environment need not have msgspec.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from .errors import InputError, unknown

T = TypeVar("T")

_PLAIN_WORDS = {
    r"Object missing required field `(.*)`": r"\1 is missing; add it",
    r"Expected `float` >= 0.0": "expected a finite number that is not negative",
    r"Expected `float` .*": "expected a finite number above zero",
    r"Expected `int` [<>].*": "a size is negative or absurdly large",
    r" \| null`": "`",
    r"`object`": "a table",
    r"`array`": "a list",
    r"`str`": "text",
    r"`int`": "a whole number",
    r"`(int \| )?float`": "a number",
    r"`bool`": "true or false",
    r"`": "",
    r"^Expected": "expected",
}
_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def read_by(parse: Callable[[Any], Any]) -> msgspec.Meta:
    """An annotation: `parse` reads the value as it was written, before its type is checked."""
    return msgspec.Meta(extra={"parse": parse})


def encode(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)


def decode(kind: type[T], value: Any, by_hand: bool = False) -> T:
    """Nothing decoded is ever executed.

    What a program wrote may have nulls for defaults, and keys from a later version. What is
    written `by_hand` may have keys in any letter case and a scalar for a list, but no unknown key.
    """
    tidy = _tidy(_type_info(kind), value, by_hand)
    try:
        return msgspec.convert(tidy, kind, strict=False, dec_hook=lambda named, text: named(text))
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InputError(_in_plain_words(str(error), tidy)) from None


def _in_plain_words(message: str, value: Any) -> str:
    problem, _, path = message.partition(" - at `$")
    places = []
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        places.append(key or f"entry {int(index) + 1}")
        value = value[key or int(index)]
    problem, is_mistyped, _ = problem.partition(", got `")
    for pattern, words in _PLAIN_WORDS.items():
        problem = re.sub(pattern, words, problem)
    return ": ".join([*places, problem]) + f", found {value!r:.60}" * bool(is_mistyped)


def _tidy(info: inspect.Type, value: Any, by_hand: bool) -> Any:
    if isinstance(value, str):  # JSON can spell a lone surrogate, which no output can encode
        value = value.encode(errors="replace").decode()
    match info:
        case inspect.DataclassType() if isinstance(value, dict):
            return _tidy_record(info.cls, value, by_hand)
        case inspect.Metadata(extra={"parse": parse}):
            return parse(value)
        case inspect.UnionType(types=(present, *_)):
            return _tidy(present, value, by_hand)
        case inspect.VarTupleType(item_type=inspect.DataclassType() as item) if type(value) is list:
            return [_at(f"entry {n}", item, each, by_hand) for n, each in enumerate(value, 1)]
        case inspect.VarTupleType(item_type=item) if by_hand:
            if value == []:
                raise InputError("the list is empty; give at least one value")
            values = value if isinstance(value, list) else [value]
            return [_tidy(item, each, by_hand) for each in values]
    return value


def _tidy_record(kind: type, table: dict[str, Any], by_hand: bool) -> dict[str, Any]:
    types, parsed, defaults = _fields(kind)
    record = dict(defaults)  # msgspec would leave them on the class, where `vars` misses them
    for key, value in (_known_keys(table, types) if by_hand else table).items():
        if key in types and value is not None:
            is_plain = type(value) in (int, float, bool) or (type(value) is str and value.isascii())
            as_it_is = is_plain and not by_hand and key not in parsed
            record[key] = value if as_it_is else _at(key, types[key], value, by_hand)
    return record


@functools.cache
def _fields(kind: type) -> tuple[dict[str, inspect.Type], set[str], dict[str, Any]]:
    """Each field's type, the names of those that are `read_by` a parser, and the defaults."""
    info = _type_info(kind)
    assert isinstance(info, inspect.DataclassType)
    return (
        {field.name: field.type for field in info.fields},
        {field.name for field in info.fields if isinstance(field.type, inspect.Metadata)},
        {f.name: f.default for f in info.fields if f.default is not msgspec.NODEFAULT},
    )


def _at(place: str, info: inspect.Type, value: Any, by_hand: bool) -> Any:
    try:  # not `located`, which is slow for the millions of values in a history
        return _tidy(info, value, by_hand)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _known_keys(table: dict[str, Any], known: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key, value in table.items():
        name = key.strip().lower().replace("-", "_")
        if name not in known:
            raise unknown("key", key, known)
        if name in found:
            raise InputError(f"{name} is given twice; remove one")
        found[name] = value
    return found
