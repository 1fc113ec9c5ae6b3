"""Logits and ids packed into int64 keys. Descending keys are descending logits, lowest id first."""

import torch
from torch import Tensor

ID_MASK = 0x7FFFFFFF


def _flip(bits: Tensor) -> Tensor:
    """Between a float's bits and an integer with the same order. Its own inverse."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


def pack(logits: Tensor, ids: Tensor | None = None) -> Tensor:
    """Without `ids`, each column is its own."""
    ordered = _flip((logits.float() + 0.0).view(torch.int32))  # adding 0 turns -0 into 0
    ids = torch.arange(logits.shape[1], device=logits.device) if ids is None else ids
    return ordered.long().bitwise_left_shift_(32).bitwise_or_(ID_MASK - ids)


def best(keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The top k of each row, as float32 logits and int64 ids."""
    return unpack(keys.topk(k).values)


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    return _flip((keys >> 32).int()).view(torch.float32), ID_MASK - (keys & ID_MASK)
