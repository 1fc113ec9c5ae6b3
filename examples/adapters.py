"""Adapters from two common signatures to lpbench's. lpbench.toml beside this declares the rest."""

from serving import chunked_prompt_logprobs
from torch import Tensor
from trainer import token_logprobs

from lpbench import Head


def serving(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """The function projects through a callback, so `head.logits` is that callback."""
    return chunked_prompt_logprobs(token_ids, hidden, head.logits, k)


def trainer(logits: Tensor, token_ids: Tensor, k: int) -> Tensor:
    """The function wants a batch dimension, and gives no top k."""
    return token_logprobs(logits[None], token_ids[None])[0]
