"""A tile's softmax and gradient steps in plain torch."""

import torch
from torch import Tensor

from ...head import Head, cap_and_scale
from ...training.records import Batch, Slopes, Sums

NEGLIGIBLE = -69.0  # a term below e**-69 counts as 0


class TorchStep:
    def fold(
        self, batch: Batch, products: Tensor, tokens: slice, sums: Sums, out: Tensor | None
    ) -> Tensor:
        logits = _logits(batch.head, products, tokens)
        columns, is_here = _locate(batch.tokens, tokens)
        sums.chosen.copy_(logits.gather(1, columns).where(is_here, sums.chosen))
        slope = None if out is None else _cap_slope(batch.head, logits)
        _set_anchors(batch, logits, tokens, -torch.inf)
        maximum = torch.maximum(sums.maximum, logits.amax(1))
        shift = ((sums.maximum - maximum) * batch.inverse).clamp(min=2 * NEGLIGIBLE)
        terms, x = _exp_or_zero(logits.sub_(maximum[:, None]).mul_(batch.inverse[:, None]))
        fall = shift.exp()
        sums.weighted.addcmul_(shift, sums.total).mul_(fall).add_(x.mul_(terms).sum(1))
        sums.total.mul_(fall).add_(terms.sum(1))
        sums.maximum.copy_(maximum)
        if out is not None:
            out.copy_(terms if slope is None else terms.mul_(slope))
        return fall

    def differentiate(
        self, batch: Batch, products: Tensor, tokens: slice, slopes: Slopes, out: Tensor
    ) -> None:
        logits = _logits(batch.head, products, tokens)
        slope = _cap_slope(batch.head, logits)
        logits.sub_(slopes.maximum[:, None]).mul_(batch.inverse[:, None])
        gradients, logprobs = _exp_or_zero(logits.sub_(slopes.log_total[:, None]))
        gradients *= logprobs.mul_(slopes.linear[:, None]).add_(slopes.constant[:, None])
        _set_anchors(batch, gradients, tokens, slopes.anchor[:, None])
        columns, is_here = _locate(batch.tokens, tokens)
        gradients.scatter_add_(1, columns, slopes.added.where(is_here, 0))
        out.copy_(gradients if slope is None else gradients.mul_(slope))


def _logits(head: Head, products: Tensor, tokens: slice) -> Tensor:
    """A float32 copy, rounded as `Head.logits` does."""
    if head.bias is None and head.softcap is None and head.scale == 1:
        return products.to(torch.float32, copy=True)
    logits = products.clone() if head.bias is None else products + head.bias[tokens]
    return cap_and_scale(head, logits).float()


def _cap_slope(head: Head, logits: Tensor) -> Tensor | None:
    if head.softcap is None:
        return None
    return (logits / (head.softcap * head.scale)).square_().neg_().add_(1)


def _exp_or_zero(x: Tensor) -> tuple[Tensor, Tensor]:
    """Also `x`, kept finite so that the two can be multiplied."""
    return x.clamp_(min=NEGLIGIBLE).exp().masked_fill_(x == NEGLIGIBLE, 0), x


def _locate(ids: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
    columns = (ids - tokens.start).clamp_(0, tokens.stop - tokens.start - 1)
    return columns, columns == ids - tokens.start


def _set_anchors(batch: Batch, tile: Tensor, tokens: slice, value: Tensor | float) -> None:
    columns, is_here = _locate(batch.anchors[:, None], tokens)
    tile.scatter_(1, columns, tile.gather(1, columns).where(~is_here, value))
