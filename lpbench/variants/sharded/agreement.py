"""Ranks compare their arguments before they compute, so that a bad one leaves none waiting."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from .collectives import Group

Facts = dict[str, object]  # what must be equal on every rank, by its name in an error
_FOR_FSDP = ". If the ranks are data-parallel, as under FSDP, pass the whole weight"


def compare(
    group: Group, facts: Facts, own: Any = None, error: Exception | None = None
) -> list[Any]:
    """Each rank's `own`. Every rank raises if any has an `error`, or if their facts differ."""
    said = error and (str(error) if isinstance(error, ValueError) else repr(error))
    reports: list[Any] = [None] * group.size()
    dist.all_gather_object(reports, (said, {n: repr(x) for n, x in facts.items()}, own), group)
    errors, all_facts, owns = zip(*reports, strict=True)
    if error and len(set(errors)) == 1:
        raise error
    for rank, words in enumerate(errors):
        if words is not None:
            raise ValueError(f"rank {rank}: {words}") from error
    _require_equal(all_facts)
    return list(owns)


def _require_equal(all_facts: Sequence[dict[str, str]]) -> None:
    for rank, theirs in enumerate(all_facts):
        for name, value in all_facts[0].items():
            if theirs.get(name) != value:
                raise ValueError(
                    f"{name} is {value} on rank 0 and {theirs.get(name)} on rank {rank}; "
                    "every rank must make the same call, with only its own shard of the head"
                    + _FOR_FSDP
                    * (name == "token_ids")
                )
