"""A chunk of rows at a time. It looks like a saving, and autograd keeps every chunk's logprobs."""

from torch import Tensor

from ..contract import require_positive
from ..head import Head
from ..scoring import CHUNK_ROWS
from ..temperature import Temperature
from .rows import Rows, Scores
from .scoring import chunks, join, score


def chunked(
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
    parts = [
        score(chunk, head, ids, own, entropy)
        for chunk, ids, own in chunks(*rows.select(hidden, token_ids, temperature), chunk_rows)
    ]
    return rows.restore(join(parts))
