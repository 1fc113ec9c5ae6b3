"""A public function's call on every rank of a head's group."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ..variants.head import Head, agree, is_predicted, is_split, without_dtensors
from ..variants.sharded.agreement import compare
from ..variants.sharded.placement import whole_hidden

T = TypeVar("T")


class Meet(Protocol):
    def __call__(self, head: Head, /, **facts: Any) -> Head:
        """Call it between the checks and the work, with what every rank must have alike.

        `variant` comes with its options.
        """


def on_its_ranks(
    body: Callable[[Tensor, Head, Meet], T], hidden: Tensor, head: Head, plans: bool
) -> T:
    """If `body` raises before it meets the other ranks, they all raise. One that `plans` memory
    must know every shard's size first.
    """
    if getattr(head, "group", None) is None:
        return body(hidden, head, _alone)
    if torch.compiler.is_compiling():  # the ranks compare values, which a graph cannot read
        found: T = torch.compiler.disable(on_its_ranks)(body, hidden, head, plans)
        return found
    if not is_split(head):
        return body(whole_hidden(hidden), without_dtensors(head), _alone)
    if plans:
        rows = agree(head, "planning for a memory_budget")
        head = replace(without_dtensors(head), _shard_rows=rows)
    has_met = False

    def meet(head: Head, /, **facts: Any) -> Head:
        nonlocal has_met
        facts["variant"] = _choice(*facts["variant"])
        digests = {name: _digest(value) for name, value in facts.items()}
        has_met = True
        return replace(head, _shard_rows=agree(head, "scoring", lambda: digests))

    try:
        return body(whole_hidden(hidden), without_dtensors(head), meet)
    except Exception as error:
        if not has_met and not is_predicted(head):
            compare(head.group, {}, error=error)
        raise


def _choice(variant: object, options: dict[str, Any]) -> object:
    """What decides a call's collectives. Whether a rank keeps its logits is its own affair."""
    if callable(variant):
        return getattr(variant, "__qualname__", "a callable")
    return variant, sorted((n, type(x) if n == "keep_logits" else x) for n, x in options.items())


def _alone(head: Head, /, **_: Any) -> Head:
    return head


def _digest(value: object) -> object:
    if not isinstance(value, Tensor) or value.is_meta:
        return value
    data = value.detach().double().cpu().contiguous().numpy().tobytes()
    return f"shape {list(value.shape)} with checksum {zlib.crc32(data):08x}"
