"""The exchanges between ranks. Every rank goes on to compute the same loss from the same values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = Any  # a ProcessGroup, which not every build of torch has
Map = Callable[[Tensor], Tensor]


def add_up(values: Tensor, group: Group) -> Tensor:
    """In place."""
    dist.all_reduce(values, group=group)
    return values


def stacked(values: Tensor, group: Group) -> Tensor:
    """[ranks, ...], from each rank's `values` of one shape."""
    whole = values.new_empty(group.size(), *values.shape)
    # torch 2.13 renamed it.
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    gather(whole.view(-1), values.contiguous().view(-1), group=group)
    return whole


def replicated(hidden: Tensor, group: Group) -> Tensor:
    """As it is. Its gradient is the sum of every rank's part."""

    def summed(part: Tensor) -> Tensor:
        wide = part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return add_up(wide, group).to(part.dtype)

    return _linear(hidden, lambda x: x.view_as(x), summed)


def joined(own: Tensor, widths: Sequence[int], group: Group) -> Tensor:
    """Every rank's columns, side by side. A rank's gradient is its own columns of the whole's."""
    start, width = sum(widths[: group.rank()]), widths[group.rank()]

    def join(part: Tensor) -> Tensor:
        if width < max(widths):
            part = torch.nn.functional.pad(part, (0, max(widths) - width))
        parts = zip(stacked(part, group), widths, strict=True)
        return torch.cat([each[..., :count] for each, count in parts], -1)

    return _linear(own, join, lambda whole: whole[..., start : start + width])


def _linear(values: Tensor, forward: Map, transposed: Map) -> Tensor:
    result: Tensor = _Linear.apply(values, forward, transposed)  # type: ignore[no-untyped-call]
    return result


class _Linear(torch.autograd.Function):
    """A linear map and its transpose are each other's backward, to any order."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: Map, transposed: Map) -> Tensor:
        ctx.maps = transposed, forward
        return forward(values)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _linear(upstream, *ctx.maps), None, None
