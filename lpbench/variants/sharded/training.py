"""Training's `fused` on a shard. Ranks exchange three sums a row and the chosen tokens' logits."""

from dataclasses import replace

import torch
from torch import Tensor

from ..training.records import Batch, Route, Sums
from ..training.scoring import LOWEST_LOGPROB
from .collectives import stacked
from .shard import ELSEWHERE, Shard


def on_shard(batch: Batch, shard: Shard) -> Batch | None:
    """As if this rank's tokens were the whole vocabulary. None if it has none."""
    if shard.head is None:
        return None
    tokens, anchors = shard.own_ids(batch.tokens), shard.own_ids(batch.anchors)
    return replace(batch, head=shard.head, tokens=tokens, anchors=anchors)


def forward_over_shards(route: Route, batch: Batch, sums: Sums, keeps_logits: bool) -> Tensor:
    """As `route.forward` on the whole head, but that the direction is this rank's part of it."""
    shard = Shard.of(batch.head)
    own = on_shard(batch, shard)
    logits = route.forward(own, sums, keeps_logits) if own else sums.logits
    chosen = sums.chosen.masked_fill(shard.own_ids(batch.tokens) == ELSEWHERE, 0)
    every = stacked(torch.cat([torch.stack(sums[:3], 1), chosen], 1), shard.group)
    maxima, totals, weighted = every[..., :3].double().unbind(2)  # each [ranks, rows]
    sums.maximum.copy_(maxima.amax(0))
    shifts = ((maxima - sums.maximum) * batch.inverse).clamp_(min=LOWEST_LOGPROB)
    falls = shifts.exp()
    sums.total.copy_((falls * totals).sum(0))
    sums.weighted.copy_((falls * (weighted + shifts * totals)).sum(0))
    sums.chosen.copy_(every[..., 3:].sum(0))
    if own and len(sums.direction):
        sums.direction.mul_(falls[shard.group.rank(), :, None].float())
    return logits
