"""The step that the variants under autograd share: from some rows to their scores."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..head import Head
from ..temperature import Temperature, tempered
from .rows import IGNORED, Scores, as_columns

LOWEST_LOGPROB = -200.0  # its probability is 0 in float32, and 0 times it is not NaN


def score(
    hidden: Tensor, head: Head, token_ids: Tensor, temperature: Temperature, entropy: bool
) -> Scores:
    logprobs = tempered(head.logits(hidden), temperature).log_softmax(1, dtype=torch.float32)
    ids = as_columns(token_ids).long()  # [rows, K]
    chosen = logprobs.gather(1, ids.clamp(min=0)).masked_fill(ids == IGNORED, 0)
    if not entropy:
        return chosen.view(token_ids.shape), None
    logprobs = logprobs.clamp(min=LOWEST_LOGPROB)
    return chosen.view(token_ids.shape), -(logprobs.exp() * logprobs).sum(1)


def chunks(
    hidden: Tensor, token_ids: Tensor, temperature: Temperature, rows: int
) -> Iterator[tuple[Tensor, Tensor, Temperature]]:
    """By `split`: the gradient of each slice would be as large as all of `hidden`."""
    parts = hidden.split(rows)
    each = (
        temperature.split(rows) if isinstance(temperature, Tensor) else [temperature] * len(parts)
    )
    return zip(parts, token_ids.split(rows), each, strict=True)


def join(parts: Sequence[Scores]) -> Scores:
    entropies = [entropy for _, entropy in parts if entropy is not None]
    return torch.cat([each for each, _ in parts]), torch.cat(entropies) if entropies else None
