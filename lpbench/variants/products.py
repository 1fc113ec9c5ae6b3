"""Products whose results are wider than their operands, with no wide copy of a whole weight."""

from typing import Any

import torch
from torch import Tensor

TILE_ELEMENTS = 2**20  # of the weight, widened at a time


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)


def operand_dtype(hidden: Tensor, weight: Tensor, result: torch.dtype) -> torch.dtype:
    """Only CUDA gives a float32 product of half-precision operands."""
    is_native = hidden.dtype == weight.dtype and (result == weight.dtype or hidden.is_cuda)
    return weight.dtype if is_native else torch.float32


def product(left: Tensor, right: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    out = left.new_empty(len(left), right.shape[1], dtype=dtype) if out is None else out
    if left.dtype == dtype:
        return torch.mm(left, right, out=out)
    if dtype == torch.float32:
        return torch.mm(left, right, out_dtype=dtype, out=out)
    return out.copy_(left @ right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def float32_projection(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden @ weight.T`, not rounded to either's half precision."""
    with without_autocast(hidden):
        if weight.dtype == torch.float32:
            return hidden.float() @ weight.T
        logits: Tensor = _FromHalf.apply(hidden, weight)  # type: ignore[no-untyped-call]
        return logits


def _tiles(weight: Tensor) -> list[slice]:
    step = max(16, TILE_ELEMENTS // weight.shape[1])
    return [slice(first, first + step) for first in range(0, len(weight), step)]


class _FromHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        rows = hidden.reshape(-1, weight.shape[1]).to(operand_dtype(hidden, weight, torch.float32))
        logits = rows.new_empty(*hidden.shape[:-1], len(weight), dtype=torch.float32)
        flat = logits.view(len(rows), len(weight))
        if rows.dtype == weight.dtype:
            product(rows, weight.T, torch.float32, flat)
            return logits
        for tile in _tiles(weight):
            torch.mm(rows, weight[tile].float().T, out=flat[:, tile])
        return logits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        dtype = operand_dtype(hidden, weight, torch.float32)
        rows = hidden.reshape(-1, weight.shape[1])
        slopes = upstream.reshape(len(rows), len(weight))
        needs_hidden, needs_weight = ctx.needs_input_grad
        with without_autocast(hidden):
            rows, slopes = rows.to(dtype), slopes.to(dtype)
            of_rows = torch.zeros_like(rows) if needs_hidden else None
            of_weight = weight.new_empty(weight.shape) if needs_weight else None
            for tile in [slice(None)] if dtype == weight.dtype else _tiles(weight):
                if of_rows is not None:
                    of_rows.addmm_(slopes[:, tile], weight[tile].to(dtype))
                if of_weight is not None:
                    of_weight[tile] = slopes[:, tile].T @ rows
        return None if of_rows is None else of_rows.reshape(hidden.shape), of_weight
