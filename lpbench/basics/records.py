"""Dataclasses to and from JSON values, checked against their annotations.

Run files and the messages between processes both use this. Nothing decoded is ever executed.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from .devices import Device
from .errors import InputError
from .units import parse_choice

T = TypeVar("T")
_NAMES = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: encode(item) for name, item in vars(value).items()}
    if isinstance(value, dict):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], value: Any) -> T:
    """Fields that `kind` does not have are ignored."""
    return typing.cast(T, _decoder(typing.cast(Any, kind))(value))


def expect(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise InputError(f"expected {_NAMES[kind]}, found {value!r:.60}")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not -1e300 < value < 1e300:
        raise InputError(f"expected a finite number, found {value!r:.60}")
    return float(value)


def _whole(value: Any) -> int:
    return int(value) if type(value) is float and value.is_integer() else expect(int, value)


def _text(value: Any) -> str:
    text = expect(str, value)  # JSON can spell a lone surrogate, which no output can encode
    return text if text.isascii() else text.encode(errors="replace").decode()


def _sequence(kind: Any, item: Callable[[Any], Any], value: Any) -> tuple[Any, ...]:
    values = expect(list, value)
    # Samples are most of a run file, so a clean list of numbers is checked in one go.
    is_clean = (
        kind in (int, float) and set(map(type, values)) == {kind} and abs(sum(values)) < 1e300
    )
    return tuple(values if is_clean else map(item, values))


@functools.cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or kind is type(None):
        return lambda value: value
    if origin in (types.UnionType, typing.Union):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin is typing.Literal:
        return lambda value: parse_choice("value", value, arguments)
    if origin is tuple:
        item = _decoder(arguments[0])
        return functools.partial(_sequence, arguments[0], item)
    if origin is dict:
        entry = _decoder(arguments[1])
        return lambda value: {key: entry(each) for key, each in expect(dict, value).items()}
    if dataclasses.is_dataclass(kind):
        return _record_decoder(kind)
    simple: dict[Any, Callable[[Any], Any]] = {float: _number, int: _whole, str: _text}
    simple[Device] = lambda value: Device(_text(value))
    return simple.get(kind) or functools.partial(expect, kind)


def _record_decoder(kind: Any) -> Callable[[Any], Any]:
    decoders = {name: _decoder(hint) for name, hint in typing.get_type_hints(kind).items()}
    required = {
        field.name
        for field in dataclasses.fields(kind)
        if field.default is field.default_factory is dataclasses.MISSING
    }

    def decode_record(value: Any) -> Any:
        fields = {}
        for name, item in expect(dict, value).items():
            if name in decoders and (item is not None or name in required):
                try:
                    fields[name] = decoders[name](item)
                except InputError as error:
                    raise InputError(f"{name}: {error}") from None
        if missing := required - fields.keys():
            raise InputError(f"lacks {', '.join(sorted(missing))}")
        return kind(**fields)

    return decode_record
