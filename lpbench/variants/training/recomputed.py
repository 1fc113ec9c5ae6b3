"""A chunk of rows at a time, with nothing kept: backward projects each chunk again."""

import functools
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..contract import require_positive
from ..head import Head
from ..scoring import CHUNK_ROWS
from ..temperature import Temperature
from .rows import Rows, Scores
from .scoring import chunks, join, score


def recomputed(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: Temperature,
    entropy: bool,
    *,
    chunk_rows: int = CHUNK_ROWS,
) -> Scores:
    require_positive("chunk_rows", chunk_rows)
    rows = Rows.of(token_ids)
    saving = functools.partial(checkpoint, _score, use_reentrant=False, preserve_rng_state=False)
    parts = [
        saving(head.weight, head.bias, chunk, head, ids, own, entropy)
        for chunk, ids, own in chunks(*rows.select(hidden, token_ids, temperature), chunk_rows)
    ]
    return rows.restore(join(parts))


def _score(_weight: Tensor, _bias: Tensor | None, *arguments: Any) -> Scores:
    """Only as arguments are the head's tensors checked for changes before backward."""
    return score(*arguments)
