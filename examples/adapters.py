"""An adapter from a serving engine's signature to lpbench's."""

from serving import chunked_prompt_logprobs
from torch import Tensor

from lpbench import Head


def serving(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The function projects through a callback, so `head.logits` is that callback."""
    return chunked_prompt_logprobs(token_ids, hidden, head.logits, k)
