"""`fused` on a shard. Ranks exchange the scored logit, three sums a row and their best k."""

from typing import Protocol

import torch
from torch import Tensor

from ..contract import Outputs, allocate_outputs
from ..cuda import keys
from ..head import Head
from ..scoring import LOWEST, spans
from ..temperature import Temperature, inverses
from .collectives import add_up, stacked
from .shard import ELSEWHERE, Shard

BLOCK_KEYS = 2**21  # candidates that are merged at a time: 16 MiB
_NO_KEY = torch.iinfo(torch.int64).min


class Scanner(Protocol):
    """One device's passes over a shard, for some rows. An id may be `ELSEWHERE`."""

    def __init__(self, hidden: Tensor, head: Head, k: int) -> None: ...

    def scored(self, ids: Tensor) -> Tensor:
        """Those tokens' logits, [rows] in float32."""

    def scan(self, ids: Tensor, scored: Tensor, temperature: Temperature, out: Outputs) -> Tensor:
        """Fill `out` with the shard's own top k and ranks, and logits in place of logprobs.

        Returns [rows, (maximum, sum of exponentials)] in float64.
        """

    @staticmethod
    def best(candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """As `keys.best` does. It may reorder them."""


def fused_sharded(
    scanner: type[Scanner],
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int,
    temperature: Temperature,
) -> Outputs:
    shard, rows = Shard.of(head), len(hidden)
    outputs = ids, logprobs, ranks = allocate_outputs(rows, k, hidden.device)
    if not rows:
        return outputs
    own_ids, own_k = shard.own_ids(token_ids), min(k, shard.tokens)
    own = outputs if own_k == k else allocate_outputs(rows, own_k, hidden.device)
    scan = scanner(hidden, shard.head, own_k) if shard.head else None
    # A rank is a count of the logits at or above the scored one, so that one must come first.
    scored = scan.scored(own_ids) if scan else logprobs.new_empty(rows)
    add_up(scored.masked_fill_(own_ids == ELSEWHERE, 0), shard.group)
    sums = logprobs.new_zeros(rows, 3, dtype=torch.float64)
    sums[:, 0] = LOWEST
    if scan:
        sums[:, :2] = scan.scan(own_ids, scored, temperature, own)
        sums[:, 2] = own[2]
    del scan  # with its buffers
    maxima, totals, counts = stacked(sums, shard.group).unbind(2)  # each [ranks, rows]
    inverse = inverses(temperature, rows, hidden.device)
    maximum, total = merged(maxima, totals, inverse)
    log_total = total.log().masked_fill_(maximum == LOWEST, torch.nan)  # no logit is above -inf

    def normalised(logits: Tensor, part: slice) -> Tensor:
        shifted = logits.double().sub_(maximum[part, None]).mul_(inverse[part, None])
        return shifted.sub_(log_total[part, None])

    width = min(k, max(shard.widths))
    for part in spans(rows, max(1, BLOCK_KEYS // (width * len(shard.widths)))) if k else ():
        logits, ids[part, 1:] = scanner.best(_candidates(shard, own, part, width), k)
        logprobs[part, 1:] = normalised(logits, part)
    ids[:, 0], ranks[:] = token_ids, counts.sum(0)
    logprobs[:, :1] = normalised(scored[:, None], slice(None))
    return outputs


def merged(maxima: Tensor, totals: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """From those of parts of the vocabulary, [parts, rows]."""
    maximum = maxima.amax(0)
    return maximum, (totals * ((maxima - maximum) * inverse).exp()).sum(0)


def _candidates(shard: Shard, own: Outputs, part: slice, width: int) -> Tensor:
    """Every rank's, as keys [rows, ranks x width]."""
    found = keys.pack(own[1][part, 1:], own[0][part, 1:] + shard.start)
    if found.shape[1] < width:
        found = torch.nn.functional.pad(found, (0, width - found.shape[1]), value=_NO_KEY)
    return stacked(found, shard.group).transpose(0, 1).flatten(1)
