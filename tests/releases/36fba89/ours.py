import time

import torch

SPARE = 0
SECONDS = 0.01


def logprobs(hidden, head, token_ids, k, spare=0):
    held = torch.empty(SPARE + spare, device=hidden.device)
    time.sleep(SECONDS)
    logits = head.logits(hidden)
    ids = torch.cat([token_ids[:, None], logits.topk(k).indices], 1)
    ranks = (logits >= logits.gather(1, ids[:, :1])).sum(1)
    del held
    return ids, logits.log_softmax(1, dtype=torch.float32).gather(1, ids), ranks


def scored(logits, token_ids, k):
    logits = logits.float()
    logits -= logits.amax(1, keepdim=True)
    return logits.log_softmax(1).gather(1, token_ids[:, None])[:, 0].bfloat16()
