"""A suite's limits and waivers."""

import datetime
from typing import Any

from ..basics.errors import InputError
from ..basics.units import parse_choice, parse_percent
from ..metrics import GAUGES, METRICS
from ..runs.schema import Limits, Waiver
from .tables import Table, parse_flag, parse_text

_BUDGETS = {gauge.budget: gauge.unit for gauge in GAUGES.values() if gauge.budget}
DEFAULT_LIMITS: Limits = {name: gauge.default_limit for name, gauge in GAUGES.items()}
DEFAULT_LIMITS |= {budget.field: None for budget in _BUDGETS}


def parse_limits(value: object) -> Limits:
    """Only those that this table sets."""
    parsers: dict[str, Any] = dict.fromkeys(GAUGES, parse_percent)
    parsers |= {budget.key: unit.parse for budget, unit in _BUDGETS.items()}
    fields = {budget.key: budget.field for budget in _BUDGETS}
    given = Table(value, tuple(parsers)).present(parsers)
    return {fields.get(key, key): limit for key, limit in given.items()}


def parse_waiver(value: object) -> Waiver:
    table = Table(value, tuple(Waiver.__dataclass_fields__))
    return Waiver(
        case=table.need("case", parse_text),
        metric=table.need("metric", lambda name: parse_choice("metric", name, tuple(METRICS))),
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
