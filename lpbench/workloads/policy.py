"""A suite's limits and waivers."""

import datetime
from typing import Any

from ..basics.errors import InputError
from ..basics.units import parse_bytes, parse_choice, parse_percent, parse_seconds
from ..runs.schema import METRICS, Waiver
from .tables import Table, parse_flag, parse_text

_LIMITS = {
    "latency": parse_percent,
    "memory": parse_percent,
    "peak": parse_bytes,
    "time": parse_seconds,
}
_FIELDS = {"peak": "peak_bytes", "time": "seconds"}


def parse_limits(value: object) -> dict[str, Any]:
    """The fields of `Limits` that this table sets."""
    given = Table(value, tuple(_LIMITS)).present(dict(_LIMITS))
    return {_FIELDS.get(key, key): limit for key, limit in given.items()}


def parse_waiver(value: object) -> Waiver:
    table = Table(value, tuple(Waiver.__dataclass_fields__))
    return Waiver(
        case=table.need("case", parse_text),
        metric=table.need("metric", lambda name: parse_choice("metric", name, METRICS)),
        reason=table.need("reason", parse_text),
        up_to=table.get("up_to", parse_percent, None),
        expires=table.get("expires", _parse_date, None),
        once=table.get("once", parse_flag, False),
    )


def _parse_date(value: object) -> str:
    try:
        return datetime.datetime.fromisoformat(str(value).strip()).date().isoformat()
    except ValueError:
        raise InputError(f"{value!r} is not a date; write it like 2027-01-31") from None
