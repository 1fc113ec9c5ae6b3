"""The built-in variants. Each is the function of its name, in the file of its name.

Only relative imports here: a paired gate loads another revision of this package under an alias,
and asks it for `VARIANTS` and `Head`. Those load on first use, so that the names need no torch.
"""

import importlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any


@dataclass(frozen=True)
class Family:
    """The built-in variants of one operation."""

    names: tuple[str, ...]
    default: str
    reference: str  # the usual method in plain torch, which can be made to fit any budget
    planned: tuple[str, ...]  # what a plan tries, in order
    table: str  # the attribute of this package that holds their functions
    folder: str = ""  # that holds their files, within this package
    imports: dict[str, tuple[str, ...]] = field(default_factory=dict)  # slow ones, by variant


PROMPT = Family(
    names=("naive", "chunked", "preallocated", "row_capped", "fused"),
    default="fused",
    reference="row_capped",
    planned=("fused", "row_capped"),
    table="VARIANTS",
    imports={"fused": ("numba",)},
)
TRAINING = Family(
    names=("naive", "chunked", "recomputed", "fused"),
    default="fused",
    reference="recomputed",
    planned=("fused",),  # the others hold the weight's gradient twice
    table="TRAINING_VARIANTS",
    folder=".training",
    imports={"fused": ("numba",), "recomputed": ("torch._dynamo",)},
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from .contract import Variant
    from .head import Head as Head
    from .training.rows import Scores

    VARIANTS: dict[str, Variant]
    TRAINING_VARIANTS: dict[str, Callable[..., Scores]]
else:

    def __getattr__(name: str) -> Any:
        if name == "Head":
            return importlib.import_module(".head", __name__).Head
        if name == TRAINING.table:
            globals()[name] = _load(TRAINING)
        elif name in (PROMPT.table, *PROMPT.names):
            functions = _load(PROMPT)
            globals().update(functions, **{PROMPT.table: functions})
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def _load(family: Family) -> dict[str, Any]:
        return {
            name: getattr(importlib.import_module(f"{family.folder}.{name}", __name__), name)
            for name in family.names
        }
