"""Each peer's own function, behind the variant contract. A peer is imported when it is called."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..variants.contract import Outputs
from ..variants.head import Head


def compiled(
    hidden: Tensor, head: Head, token_ids: Tensor, k: int, *, chunk_rows: int = 1024
) -> Outputs:
    """The chunked method, written plainly and left to `torch.compile`."""
    chunks = zip(hidden.split(chunk_rows), token_ids.split(chunk_rows), strict=True)
    results = [_compiled_chunk()(rows, head, tokens, k) for rows, tokens in chunks]
    ids, logprobs, ranks = zip(*results, strict=True)
    return torch.cat(ids), torch.cat(logprobs), torch.cat(ranks)


@functools.cache
def _compiled_chunk() -> Callable[..., Outputs]:
    def chunk(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> Outputs:
        logits, ids = head.logits(hidden), token_ids[:, None]
        ranks = (logits >= logits.gather(1, ids)).sum(1)
        if k:
            ids = torch.cat([ids, logits.topk(k).indices], 1)
        return ids.int(), logits.log_softmax(1, dtype=torch.float32).gather(1, ids), ranks

    torch._dynamo.config.recompile_limit = (
        256  # past it, a suite's later cases would run uncompiled
    )
    return torch.compile(chunk, dynamic=False)


def trl(hidden: Tensor, head: Head, token_ids: Tensor, k: int, *, chunk_rows: int = 1024) -> Tensor:
    """`selective_log_softmax` over chunked logits."""
    from trl.trainer.utils import selective_log_softmax

    chunks = zip(hidden.split(chunk_rows), token_ids.split(chunk_rows), strict=True)
    scored = [selective_log_softmax(head.logits(rows), tokens) for rows, tokens in chunks]
    return torch.cat(scored).float()


def cut_cross_entropy(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> Any:
    from cut_cross_entropy import linear_cross_entropy

    # Its own kernel takes only half precision, on CUDA.
    method = "cce" if hidden.is_cuda and hidden.dtype != torch.float32 else "torch_compile"
    settings = {"softcap": head.softcap, "reduction": "none", "impl": method}
    return -linear_cross_entropy(hidden, plain_weight(head), token_ids, **settings)


def liger(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> Any:
    """For stored suites that name it."""
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    settings = {"softcap": head.softcap, "reduction": "none"}
    return -liger_fused_linear_cross_entropy(hidden, plain_weight(head), token_ids, **settings)


def vllm(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> Any:
    from vllm.v1.worker.gpu.sample.prompt_logprob import compute_prompt_logprobs_with_chunking

    return compute_prompt_logprobs_with_chunking(token_ids, hidden, head.logits, k)


def plain_weight(head: Head) -> Tensor:
    if head.bias is not None or head.scale != 1:
        raise ValueError("this adapter takes no bias or scale; leave it out of that grid")
    # The gradient of a slice would be copied into one of the whole.
    return head.weight[: head.vocab] if head.vocab < len(head.weight) else head.weight
