"""Quantities as people write and read them."""

import math
import re
from decimal import Decimal
from functools import partial

from .errors import InputError, unknown

ALL = -1  # as k: the whole vocabulary
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

_DTYPES = {
    **{name: name for name in ITEM_BYTES},
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS = {"": 1, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def _quantity(value: object, units: dict[str, float] | dict[str, int], example: str) -> float:
    match = re.fullmatch(r"\s*\+?(\d{1,18}(?:\.\d*)?|\.\d+)\s*(\S*)\s*", str(value).lower())
    if not match or match[2] not in units:
        raise InputError(f"cannot read {value!r}; write it like {example}")
    return float(match[1]) * units[match[2]]


def parse_bytes(value: object) -> int:
    """GB is 10**9 bytes and GiB is 2**30. A bare number is bytes."""
    size = round(_quantity(value, _BYTES, '"512MiB" or "18 GB"'))
    if size < 1:
        raise InputError(f"{value!r} is no memory at all; give a size above zero")
    return size


def parse_seconds(value: object) -> float:
    seconds = _quantity(value, _SECONDS, '"20ms", "90s" or "10m"')
    if not 0 < seconds < 1e8:
        raise InputError(f"{value!r} is out of range; give a time above zero and under a year")
    return seconds


def parse_percent(value: object) -> float:
    """As a fraction. The sign is required, since 5 and 0.05 could each mean either."""
    return _quantity(value, {"%": 1}, '"5%", with the sign') / 100


def parse_count(value: object, least: int = 1, most: int = 10**15 - 1) -> int:
    text = f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value).strip()
    if not re.fullmatch(r"(\d+|\d{1,3}([,_]\d{3})+)(\.0)?", text):
        raise InputError(f"{value!r:.60} is not a whole number of at least {least}")
    count = Decimal(re.sub(r"[,_]", "", text))  # `int` refuses very long ones
    if count < least:
        raise InputError(f"{value!r} is too small; the least is {least}")
    if count > most:
        raise InputError(f"{value!r:.60} is over the limit of {most:,}")
    return int(count)


# Ids are int32, and the bytes of the largest tensor must fit in an int64.
parse_vocab = partial(parse_count, most=2**31 - 1)
parse_rows = parse_hidden = partial(parse_count, most=2**28)
parse_chosen = partial(parse_count, most=2**20)
parse_ranks = partial(parse_count, most=2**12)
parse_padding = partial(parse_count, least=0, most=2**31 - 1)


def parse_k(value: object) -> int:
    if value == ALL or str(value).strip().lower() in ("all", "-1"):
        return ALL
    try:
        return parse_count(value, least=0)
    except InputError:
        raise InputError(f'{value!r} is no k; give 0 up to the vocab, or "all"') from None


def parse_dtype(value: object) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise unknown("dtype", value, ITEM_BYTES)
    return _DTYPES[name]


def parse_positive(value: object) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{value!r} is not a positive number")
    return number


def parse_flag(value: object) -> bool:
    flag = {"true": True, "false": False}.get(str(value).strip().lower())
    if flag is None:
        raise InputError(f"expected true or false, found {value!r:.60}")
    return flag


def parse_choice(what: str, value: object, known: tuple[str, ...]) -> str:
    name = str(value).strip().lower()
    if name not in known:
        raise unknown(what, value, known)
    return name


def format_bytes(size: float) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{_three_digits(size / scale)} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{_three_digits(seconds / scale)} {unit}"
    return f"{_three_digits(seconds * 1e6)} µs"


def format_change(ratio: float) -> str:
    return f"{ratio - 1:+z.1%}" if ratio < 10 else f"x{ratio:,.0f}"


def format_limit(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def format_k(k: int) -> str:
    return "all" if k == ALL else str(k)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _three_digits(value: float) -> str:
    return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"
