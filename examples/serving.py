"""Stands for a serving engine's code: like vLLM's, it takes a `logits_fn` and gives int64 ids."""

from collections.abc import Callable

import torch
from torch import Tensor

CHUNK_ROWS = 32


def chunked_prompt_logprobs(
    tokens: Tensor, states: Tensor, logits_fn: Callable[[Tensor], Tensor], top: int
) -> tuple[Tensor, Tensor, Tensor]:
    ids = tokens.new_empty(len(tokens), top + 1)
    logprobs = torch.empty_like(ids, dtype=torch.float32)
    ranks = torch.empty_like(tokens)
    for start in range(0, len(tokens), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        logits = logits_fn(states[rows]).float()
        ids[rows, 0], ids[rows, 1:] = tokens[rows], logits.topk(top).indices
        chosen = logits.gather(1, ids[rows])
        logprobs[rows] = logits.log_softmax(1).gather(1, ids[rows])
        ranks[rows] = logits.ge(chosen[:, :1]).sum(1)
    return ids, logprobs, ranks
