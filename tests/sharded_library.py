"""Functions for a sharded head, as users write them. Tests copy this file into their folder."""

import os
import time

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from lpbench.variants import VARIANTS


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part, group):
        dist.all_reduce(total := part.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx, upstream):
        return upstream, None


def _outside_autograd(part, group):
    dist.all_reduce(total := part.detach().clone(), group=group)
    return total


def scored(logits, token_ids, group, add=_Sum.apply):
    logits = logits.float()
    dist.all_reduce(maximum := logits.detach().amax(1), dist.ReduceOp.MAX, group)
    shifted, ids = logits - maximum[:, None], token_ids - group.rank() * logits.shape[1]
    is_here = (ids >= 0) & (ids < logits.shape[1])
    chosen = shifted.gather(1, ids.where(is_here, 0)[:, None])[:, 0].where(is_here, 0)
    return _Sum.apply(chosen, group) - add(shifted.exp().sum(1), group).log()


def detached(logits, token_ids, group):
    return scored(logits, token_ids, group, _outside_autograd)


def unreduced(hidden, weight, token_ids, group):
    """Each rank keeps its own part of the hidden states' gradient."""
    return scored(hidden @ weight.T, token_ids, group)


def gathered(logits, token_ids, group):
    parts = functional.all_gather_tensor(logits, 0, group).chunk(group.size())
    return torch.cat(parts, 1).log_softmax(1).gather(1, token_ids[:, None])[:, 0]


@torch.library.custom_op("sharded_library::gather", mutates_args=())
def _gather(logits: torch.Tensor) -> torch.Tensor:
    dist.all_gather(parts := [torch.empty_like(logits) for _ in range(2)], logits)
    return torch.cat(parts, 1)


@_gather.register_fake
def _(logits):
    return logits.repeat(1, 2)


def lopsided(logits, token_ids, group):
    """Each rank passes 4,000 bytes to the other, and then the first sends 8,000 more."""
    rank, given = group.rank(), logits.new_zeros(2000)
    waits = [dist.isend(given[:1000], 1 - rank), dist.irecv(given[1000:], 1 - rank)]
    for each in waits:
        each.wait()
    taken, sizes = given.new_empty(2000 * rank), [0, 2000 * (1 - rank)]
    dist.all_to_all_single(taken, given[: sizes[1]], [len(taken), 0], sizes)
    return scored(logits, token_ids, group)


def in_an_operator(logits, token_ids, group):
    return _gather(logits).log_softmax(1).gather(1, token_ids[:, None])[:, 0]


KEPT = []


def served(hidden, head, token_ids, k, slip="", rank=1, by="fused"):
    slip = slip if head.group.rank() == rank else ""
    if slip == "raises":
        raise KeyError("mine")
    if slip == "hangs":
        time.sleep(999)
    if slip == "dies":
        os.kill(os.getpid(), 9)
    if slip == "leaks":
        KEPT.append(torch.ones(2**16))
    if slip == "skips":
        return torch.zeros(len(hidden), k + 1).int(), torch.zeros(len(hidden), k + 1), token_ids
    spare = torch.ones(2**20 * (slip == "grows"))
    ids, logprobs, ranks = VARIANTS[by](hidden, head, token_ids, k)
    del spare
    return ids, logprobs + 0.01 * (slip == "errs"), ranks
