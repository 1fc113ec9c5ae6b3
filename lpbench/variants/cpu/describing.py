"""Tensors and heads as the kernels see them."""

import torch
from torch import Tensor

from ..head import Head, dtype_of_logits
from .layout import BFLOAT16, FLOAT16, FLOAT32, Layer, Matrix
from .vectors import MULTIPLIES_PAIRS

_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
ABSENT = Matrix(0, 0, 0, FLOAT32)


def matrix_of(tensor: Tensor | None) -> Matrix:
    if tensor is None:
        return ABSENT
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError(f"a {type(tensor).__name__} has no memory to read; pass a plain tensor")
    size = tensor.element_size()
    steps = tensor.stride(0) * size, tensor.stride(-1) * size
    return Matrix(tensor.data_ptr(), *steps, _KINDS[tensor.dtype])


def layer_of(head: Head, hidden: Tensor) -> Layer:
    return Layer(
        matrix_of(head.weight),
        matrix_of(head.bias),
        head.weight.shape[1],
        float(head.softcap or 0),
        float(head.scale),
        _KINDS[dtype_of_logits(head)],
        MULTIPLIES_PAIRS and hidden.dtype == head.weight.dtype == torch.bfloat16,
    )
