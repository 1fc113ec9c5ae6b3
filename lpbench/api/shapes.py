"""A head and a request, as a case."""

import torch

from ..variants.head import Head
from ..workloads.cases import Case


def case_of(head: Head, rows: int, k: int, hidden_dtype: torch.dtype | None = None) -> Case:
    padded, hidden = head.weight.shape
    has_bias, padding = head.bias is not None, padded - head.vocab
    return Case(
        *(head.vocab, hidden, rows, k, _name(head.weight.dtype)),
        *(has_bias, padding, head.softcap, head.scale),
        logits_dtype=_name(head.logits_dtype),
        hidden_dtype="" if hidden_dtype == head.weight.dtype else _name(hidden_dtype),
    )


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype or "").removeprefix("torch.")
