"""The CUDA routes of `fused` as a variant for CPU tensors. Needs TRITON_INTERPRET=1."""

from lpbench.variants.contract import resolve_k
from lpbench.variants.cuda import tiling
from lpbench.variants.cuda.driver import route, run_route

tiling.PROGRAMS = 8  # so that small vocabularies give a program several tiles too


def logprobs(hidden, head, token_ids, k):
    tiling.BLOCK_TOKENS = 4096 if head.vocab > 50_000 else 128  # a tile takes 20 ms here
    k = resolve_k(k, head.vocab)
    return run_route(route("meta", head.vocab, k), hidden, head, token_ids, k)
