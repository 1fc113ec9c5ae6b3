"""What a built-in variant can tell the harness about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
_ATTRIBUTE = "_lpbench_traits"


@dataclass(frozen=True)
class Traits:
    # Compiles what it needs on CPU, so that no call's timeout pays for it.
    prepare: Callable[[], None] | None = None
    # From the device's type, the vocab and k, names the way that a call takes off the CPU.
    route: Callable[[str, int, int], str] | None = None
    # What to trace for a prediction on CPU, if `meta` tensors would take another way.
    on_cpu: Callable[..., Any] | None = None
    # From k and the options, the rows in a chunk and in a block. For one that projects chunks,
    # and passes each block through `score` into outputs that it allocated first.
    blocks: Callable[..., tuple[int, int]] | None = None
    uses_topk: bool = True


def declare(traits: Traits) -> Callable[[Function], Function]:
    def attach(function: Function) -> Function:
        setattr(function, _ATTRIBUTE, vars(traits))
        return function

    return attach


def traits_of(function: Callable[..., Any]) -> Traits:
    """Another revision's variant may have other traits than today's harness knows."""
    declared = getattr(function, _ATTRIBUTE, {})
    return Traits(**{name: declared[name] for name in vars(Traits()) if name in declared})
