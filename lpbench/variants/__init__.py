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
    table: str  # the attribute of this package that holds their functions
    imports: dict[str, tuple[str, ...]] = field(default_factory=dict)  # slow ones, by variant


PROMPT = Family(
    names=("naive", "chunked", "preallocated", "row_capped", "fused"),
    default="fused",
    reference="row_capped",
    table="VARIANTS",
    imports={"fused": ("numba",)},
)

if TYPE_CHECKING:
    from .contract import Variant
    from .head import Head as Head

    VARIANTS: dict[str, Variant]
else:

    def __getattr__(name: str) -> Any:
        if name == "Head":
            return importlib.import_module(".head", __name__).Head
        if name not in (PROMPT.table, *PROMPT.names):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = {each: importlib.import_module(f".{each}", __name__) for each in PROMPT.names}
        functions = {each: getattr(module, each) for each, module in modules.items()}
        globals().update(functions, **{PROMPT.table: functions})
        return globals()[name]
