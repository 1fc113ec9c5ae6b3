"""Which tokens a rank holds, and what a `DTensor` says about that."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .collectives import Group


def even_shards(rows: int, ranks: int) -> tuple[int, ...]:
    """Each rank's share of a weight's rows, as a `DTensor` has them. The last may get none."""
    most = -(-rows // ranks)
    return tuple(min(most, max(0, rows - rank * most)) for rank in range(ranks))


def real_tokens(shard_rows: tuple[int, ...], vocab: int) -> tuple[int, ...]:
    """Of each rank's rows, those that are not padding."""
    starts = (sum(shard_rows[:rank]) for rank in range(len(shard_rows)))
    return tuple(min(n, max(0, vocab - at)) for n, at in zip(shard_rows, starts, strict=True))


def check_group(group: Group) -> None:
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise ValueError(
            f"group is a {type(group).__name__}; give a process group that this rank is in, "
            "such as dist.group.WORLD or mesh.get_group()"
        )


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and then there are none
    return module is not None and isinstance(value, module.DTensor)


def is_sharded(value: Any) -> bool:
    return is_dtensor(value) and not all(each.is_replicate() for each in value.placements)


def is_pretended(group: Group) -> bool:
    """Under a trace, or with torch's fake process group."""
    return bool(torch._C._len_torch_dispatch_stack()) or dist.get_backend(group) == "fake"


def group_of(name: str, tensor: Any) -> Group:
    """That a `DTensor`'s first dimension is sharded over."""
    split = [n for n, each in enumerate(tensor.placements) if not each.is_replicate()]
    if len(split) != 1 or not _shards_rows(tensor.placements[split[0]]):
        raise ValueError(
            f"{name} is a DTensor placed as {tensor.placements}; it must be Shard(0) on one "
            "dimension of its mesh. Redistribute it, or pass its .full_tensor()"
        )
    return tensor.device_mesh.get_group(split[0])


def own_part(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def whole_hidden(hidden: Any) -> Tensor:
    if is_sharded(hidden):
        raise ValueError(
            f"hidden is a DTensor placed as {hidden.placements}, and every rank needs all of it; "
            "pass its .full_tensor()"
        )
    whole: Tensor = own_part(hidden)
    return whole


def _shards_rows(placement: Any) -> bool:
    return type(placement).__name__ == "Shard" and placement.dim == 0
