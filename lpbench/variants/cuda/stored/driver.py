"""One chunk of rows. torch takes the product, and a step reads the logits."""

import math
from typing import Protocol

import torch
from torch import Tensor

from ...contract import Outputs
from ...head import Head, dtype_of_logits
from ...scoring import CHUNK_ROWS, spans
from ...temperature import Temperature

CHUNK_BYTES = 300 * 2**20  # of logits: 1,024 rows of half precision at a vocab of 151,936
BLOCK_ROWS = 256  # ranked at a time: a sort needs a row or two for each multiprocessor
LEAST_GROUP = 4  # tokens; smaller groups would leave out too few


class Step(Protocol):
    def add_up(
        self, logits: Tensor, scored: Tensor, temperature: Temperature, sums: Tensor, ranks: Tensor
    ) -> None:
        """`sums` gets [rows, (maximum, sum of exponentials)]."""

    def best(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Each row's k highest and their places, in order. Equal ones come lowest place first."""

    def most_rows(self, length: int, k: int) -> int:
        """That `best` should be given at a time."""


def chunk_rows(head: Head) -> int:
    """The weights are read once a chunk. It is never larger than `row_capped`'s."""
    rows = min(CHUNK_ROWS, CHUNK_BYTES // (len(head.weight) * dtype_of_logits(head).itemsize))
    return rows - rows % 128 or max(1, rows)  # whole tiles of the product


def scan_chunk(
    step: Step,
    hidden: Tensor,
    head: Head,
    ids: Tensor,
    scored: Tensor | None,
    temperature: Temperature,
    sums: Tensor,
    out: Outputs,
) -> None:
    logits, ids, k = head.logits(hidden), ids[:, None], out[0].shape[1] - 1
    if scored is None:
        scored = logits.gather(1, ids)[:, 0]
    else:  # its sums ran in another order, and a token must equal itself
        scored, places = scored.to(logits.dtype), ids.clamp(min=0)
        logits.scatter_(1, places, scored[:, None].where(ids >= 0, logits.gather(1, places)))
    out[1][:, 0] = scored
    step.add_up(logits, scored, temperature, sums, out[2])
    if not k:
        return
    group = 1 << math.isqrt(head.vocab // k).bit_length() - 1
    group = group if group >= LEAST_GROUP else 1
    for part in spans(len(ids), max(1, min(BLOCK_ROWS, step.most_rows(head.vocab // group, k)))):
        out[1][part, 1:], out[0][part, 1:] = _best(step, logits[part], k, group)


def _best(step: Step, logits: Tensor, k: int, group: int) -> tuple[Tensor, Tensor]:
    """The k best tokens lie in the k groups with the highest maxima, or after the last group."""
    if group == 1:
        return step.best(logits, k)
    groups = logits.shape[1] // group
    grouped = logits[:, : groups * group].unflatten(1, (groups, group))
    chosen = step.best(grouped.amax(2), k)[1].sort().values.long()  # so that ids stay in order
    near = grouped.gather(1, chosen[:, :, None].expand(-1, -1, group)).flatten(1)
    if logits.shape[1] % group:
        near = torch.cat([near, logits[:, groups * group :]], 1)
        chosen = torch.nn.functional.pad(chosen, (0, 1), value=groups)
    values, places = step.best(near, k)
    shift = group.bit_length() - 1
    return values, chosen.gather(1, places.long() >> shift).mul_(group).add_(places % group)
