"""A head and a request, as a case."""

from ..variants.head import Head
from ..workloads.cases import Case


def case_of(head: Head, rows: int, k: int) -> Case:
    padded, hidden = head.weight.shape
    dtype = str(head.weight.dtype).removeprefix("torch.")
    has_bias, padding = head.bias is not None, padded - head.vocab
    return Case(head.vocab, hidden, rows, k, dtype, has_bias, padding, head.softcap, head.scale)
