"""Trainers' functions that a suite cannot declare by itself. A peer is imported when called.

They need a projection charged to them, an argument that depends on the case, or an object.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..variants.head import Head
from ..variants.temperature import Temperature, is_one
from ..variants.training.rows import IGNORED
from .adapters import plain_weight


def trl(
    hidden: Tensor, head: Head, token_ids: Tensor, temperature: Temperature, entropy: bool
) -> Any:
    """Over all the logits at once."""
    from trl.trainer import utils

    logits, ids = head.logits(hidden), token_ids.clamp(min=0)
    settings = {"temperature": _number(temperature), "row_mask": token_ids != IGNORED}
    if entropy:
        return utils.selective_log_softmax_and_entropy(logits, _one_a_row(ids), **settings)
    return utils.selective_log_softmax(logits, ids, **settings), None


def trl_chunked(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: Temperature,
    entropy: bool,
    *,
    chunk_tokens: int = 32768,
) -> Any:
    """Over tiles of the vocabulary. Ignored rows are masked afterwards."""
    from trl.kernels.chunked_logprob import ChunkedLogProbFunction as Function

    tensors = hidden, _uncapped(head), None, _one_a_row(token_ids).clamp(min=0)
    settings = _number(temperature), chunk_tokens, None, 1.0, ("entropy",) * entropy
    scores = Function.apply(*tensors, *settings)[:2]
    return [each if each is None else each.masked_fill(token_ids == IGNORED, 0) for each in scores]


def cut_cross_entropy(
    hidden: Tensor, head: Head, token_ids: Tensor, temperature: Temperature, entropy: bool
) -> Any:
    from . import adapters

    _require_one(temperature)
    return adapters.cut_cross_entropy(hidden, head, _one_a_row(token_ids), 0)


def linear_cross_entropy(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: Temperature,
    entropy: bool,
    *,
    chunk_rows: int = 0,
) -> Any:
    """torch's own, in chunks of that many rows, or of its own choice if 0."""
    _require_one(temperature)
    sizes = {"batch_chunk_size": chunk_rows, "chunking_method": None} if chunk_rows else {}
    options = torch.nn.LinearCrossEntropyOptions(**sizes)  # type: ignore[arg-type]
    tensors = hidden, _uncapped(head), _one_a_row(token_ids)
    return -functional.linear_cross_entropy(*tensors, reduction="none", options=options)


def _uncapped(head: Head) -> Tensor:
    if head.softcap is not None:
        raise ValueError("this adapter takes no soft cap; leave it out of that grid")
    return plain_weight(head)


def _one_a_row(token_ids: Tensor) -> Tensor:
    if token_ids.dim() > 1:
        raise ValueError("this adapter takes one token a row; leave it out of that grid")
    return token_ids


def _number(temperature: Temperature) -> float:
    if isinstance(temperature, Tensor):
        raise ValueError(
            "this adapter takes one temperature for all rows; leave it out of that grid"
        )
    return temperature


def _require_one(temperature: Temperature) -> None:
    if not is_one(temperature):
        raise ValueError("this adapter takes no temperature; leave it out of that grid")
