"""`fused` as a pair of custom operators, which `torch.compile` takes whole.

Their results' shapes may not depend on the ids, so the sums get a row for each ignored one too.
"""

from typing import Any

import torch
from torch import Tensor

from ..head import Head
from ..products import without_autocast
from . import passes
from .records import Needs, Sums
from .rows import Rows, as_columns

_LIBRARY = __name__.partition(".")[0]  # another revision of this package has another name


def as_operator(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    inverse: Tensor,
    takes_direction: bool,
    is_invariant: bool,
) -> tuple[Tensor, Tensor]:
    tensors = hidden, head.weight, head.bias, token_ids, inverse
    settings = head.vocab, head.softcap, float(head.scale), head.logits_dtype
    logprobs, entropy, *_ = _forward(*tensors, *settings, is_invariant, takes_direction)
    return logprobs, entropy


@torch.library.custom_op(f"{_LIBRARY}::token_logprobs", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token_ids: Tensor,
    inverse: Tensor,
    vocab: int,
    softcap: float | None,
    scale: float,
    logits_dtype: torch.dtype | None,
    is_invariant: bool,
    takes_direction: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    head, rows = Head(weight, bias, vocab, softcap, scale, logits_dtype), Rows.of(token_ids)
    with without_autocast(hidden):
        batch = passes.batch_of(hidden, head, token_ids, inverse, rows)
        *scores, sums = passes.forward(
            passes.route_for(hidden), batch, takes_direction, False, is_invariant
        )
    direction = rows.spread(sums.direction) if takes_direction else sums.direction
    return (*scores, *map(rows.spread, sums[:4]), direction)  # type: ignore[return-value]


@_forward.register_fake
def _(hidden: Tensor, _: Tensor, __: Any, token_ids: Tensor, inverse: Tensor, *more: Any) -> Any:
    each, chosen = hidden.shape[:1], as_columns(token_ids).shape
    direction = hidden.shape if more[-1] else (0, hidden.shape[1])
    return tuple(map(inverse.new_empty, (chosen, each, each, each, each, chosen, direction)))


@torch.library.custom_op(f"{_LIBRARY}::token_logprobs_backward", mutates_args=())
def _backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token_ids: Tensor,
    inverse: Tensor,
    saved: list[Tensor],
    upstream: list[Tensor],
    needs: list[bool],
    vocab: int,
    softcap: float | None,
    scale: float,
    logits_dtype: torch.dtype | None,
) -> list[Tensor]:
    head, rows = Head(weight, bias, vocab, softcap, scale, logits_dtype), Rows.of(token_ids)
    sums = Sums._make([*(rows.take(x) if len(x) else x for x in saved), inverse.new_empty(0)])
    with without_autocast(hidden):
        batch = passes.batch_of(hidden, head, token_ids, inverse, rows)
        route, given = passes.route_for(hidden), (upstream[0], upstream[1])
        found = passes.backward(route, batch, sums, given, Needs(*needs))
    return [each for each in found if each is not None]


@_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    pairs = zip(arguments[:3], arguments[7], strict=True)
    return [each.new_empty(each.shape) for each, is_needed in pairs if is_needed]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], *output[2:])
    ctx.settings = inputs[5:9]


def _gradients(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
    tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    found = iter(_backward(*tensors[:5], [*tensors[5:]], [*upstream[:2]], needs, *ctx.settings))
    return *(next(found) if each else None for each in needs), *[None] * 8


_forward.register_autograd(_gradients, setup_context=_save)
