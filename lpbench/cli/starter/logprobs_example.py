"""An example variant for lpbench. Replace its body with a call to your own code."""

import torch
from torch import Tensor

from lpbench import Head


def logprobs(
    hidden: Tensor, head: Head, token_ids: Tensor, k: int, chunk_rows: int = 1024
) -> tuple[Tensor, Tensor, Tensor]:
    """Ids and logprobs [rows, k + 1], the scored token first, and its rank [rows]."""
    ids, values, ranks = [], [], []
    for rows, tokens in zip(hidden.split(chunk_rows), token_ids.split(chunk_rows), strict=True):
        logits = head.logits(rows)  # [chunk_rows, vocab]
        scored = tokens[:, None]
        chosen = torch.cat([scored, logits.topk(k).indices], dim=1)
        ids.append(chosen.int())
        values.append(logits.log_softmax(dim=1, dtype=torch.float32).gather(1, chosen))
        ranks.append((logits >= logits.gather(1, scored)).sum(dim=1))
    return torch.cat(ids), torch.cat(values), torch.cat(ranks)
