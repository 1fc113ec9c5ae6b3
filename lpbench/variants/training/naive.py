"""All logits at once, under autograd."""

from torch import Tensor

from ..head import Head
from ..temperature import Temperature
from .rows import Rows, Scores
from .scoring import score


def naive(
    hidden: Tensor, head: Head, token_ids: Tensor, temperature: Temperature, entropy: bool
) -> Scores:
    rows = Rows.of(token_ids)
    hidden, token_ids, temperature = rows.select(hidden, token_ids, temperature)
    return rows.restore(score(hidden, head, token_ids, temperature, entropy))
