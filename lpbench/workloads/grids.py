"""A grid: lists of values whose product is a set of cases."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..basics.errors import InputError
from ..basics.units import parse_choice, parse_count, parse_dtype, parse_k
from .cases import Case
from .policy import parse_limits
from .presets import preset
from .tables import Table, each, parse_flag, parse_path, parse_positive, parse_text

_AXES: dict[str, Any] = {  # in the order that lets neighbouring cases share their inputs
    "head": preset,
    "vocab": parse_count,
    "hidden": parse_count,
    "dtype": parse_dtype,
    "bias": parse_flag,
    "padding": lambda value: parse_count(value, least=0),
    "softcap": parse_positive,
    "scale": parse_positive,
    "seed": lambda value: parse_count(value, least=0),
    "values": lambda value: parse_choice("kind of values", value, ("exact", "full")),
    "rows": parse_count,
    "k": parse_k,
}
_GENERATED_ONLY = ("head", "vocab", "hidden", "bias", "padding", "seed", "values")


@dataclass(frozen=True)
class Source:
    """Real inputs: a capture, or a model with a text."""

    capture: str = ""
    model: str = ""
    text: str = ""


@dataclass(frozen=True)
class Grid:
    axes: dict[str, tuple[Any, ...]]
    source: Source | None
    variants: tuple[str, ...]  # empty for all
    limits: dict[str, Any]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values()))

    def cases(self, whole: Case | None = None) -> Iterator[Case]:
        """`whole` is the source with all its rows, for a grid that has one."""
        for values in itertools.product(*self.axes.values()):
            fields = dict(zip(self.axes, values, strict=True))
            if "head" in fields:
                fields = vars(fields.pop("head")) | fields
            if whole is None:
                yield Case(**fields)
            elif fields.get("rows", 0) > whole.rows:
                raise InputError(f"rows = {fields['rows']}, but the source has only {whole.rows}")
            else:
                yield dataclasses.replace(whole, **fields)


def parse_grid(value: object, folder: Path) -> Grid:
    table = Table(value, (*_AXES, "model", "text", "capture", "variants", "limits"))
    axes = table.present({key: each(parse) for key, parse in _AXES.items()})
    source = _parse_source(table, folder)
    if source:
        _forbid(table, _GENERATED_ONLY, "the model or capture")
    elif "head" in table:
        _forbid(table, ("vocab", "hidden"), "head")
    elif "vocab" not in table or "hidden" not in table:
        raise InputError("give vocab and hidden, or head, or model and text, or capture")
    for key in ("k",) if source else ("rows", "k"):
        table.need(key, each(_AXES[key]))
    if not source:  # the smallest vocab with the largest k, before anything is expanded
        vocabs = axes.get("vocab") or [head.vocab for head in axes["head"]]
        Case(vocab=min(vocabs), hidden=1, rows=1, k=max(axes["k"]))
    variants: tuple[str, ...] = table.get("variants", each(parse_text), ())
    return Grid(axes, source, variants, table.get("limits", parse_limits, {}))


def _parse_source(table: Table, folder: Path) -> Source | None:
    def path(value: object) -> str:
        return str(parse_path(folder, value))

    if "capture" in table:
        _forbid(table, ("model", "text"), "the capture")
        return Source(capture=table.need("capture", path))
    if "model" not in table and "text" not in table:
        return None
    name, local = table.need("model", parse_text), table.need("model", path)
    is_folder = Path(local).is_dir() or name.startswith((".", "/", "~"))
    return Source(model=local if is_folder else name, text=table.need("text", path))


def _forbid(table: Table, keys: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if key in table:
            raise InputError(f"{key} is decided by {owner}; remove one of the two")
