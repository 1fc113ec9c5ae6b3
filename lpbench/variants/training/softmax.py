"""Each row's softmax, from its sums. In float64, which costs nothing at one value a row."""

import torch
from torch import Tensor

from .records import Batch, Slopes, Sums
from .rows import IGNORED
from .scoring import LOWEST_LOGPROB


class Softmax:
    def __init__(self, batch: Batch, sums: Sums) -> None:
        self._batch, self._sums = batch, sums
        self._is_anchor = batch.tokens == batch.anchors[:, None]
        self.anchor_logit = sums.chosen.masked_fill(~self._is_anchor, -torch.inf).amax(1)
        self._maximum = torch.maximum(sums.maximum, self.anchor_logit)
        self._others_shift, own = self._shifted(sums.maximum), self._shifted(self.anchor_logit)
        others = sums.total * self._others_shift.exp()
        # A row of only -inf has no distribution: that gives log1p(-1), and then NaN.
        self._log_total = (others + own.expm1()).log1p()
        self._anchor_logprob = (own - self._log_total).clamp(min=LOWEST_LOGPROB)
        self.share = (self._others_shift - self._log_total).exp()  # turns exp(x) into p

    def logprobs(self) -> Tensor:
        shifted = (self._sums.chosen.double() - self._maximum[:, None]).mul_(
            self._batch.inverse[:, None]
        )
        logprobs = shifted.sub_(self._log_total[:, None]).float()
        return logprobs.masked_fill_(self._batch.tokens == IGNORED, 0)

    def entropy(self) -> Tensor:
        offset = (self._others_shift - self._log_total).clamp(min=LOWEST_LOGPROB)
        others = self.share * (self._sums.weighted + offset * self._sums.total)
        return 0 - (others + self._anchor_logprob.exp() * self._anchor_logprob)

    def slopes(self, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Slopes:
        """From the upstream gradients, [rows, K] and [rows]."""
        batch = self._batch
        factor = batch.inverse.double() * batch.head.scale
        upstream = torch.zeros_like(self._sums.chosen) if of_logprobs is None else of_logprobs
        added = upstream.masked_fill(batch.tokens == IGNORED, 0) * factor[:, None]
        own = added.masked_fill(~self._is_anchor, 0).sum(1)
        rest = added.masked_fill_(self._is_anchor, 0).sum(1)
        probability = self._anchor_logprob.exp()
        anchor = own * (self.share * self._sums.total) - rest * probability  # with no 1 - p
        constant, linear = -(own + rest), torch.zeros_like(own)
        if of_entropy is not None:
            linear, entropy = -of_entropy * factor, self.entropy()
            constant += linear * entropy
            anchor += linear * probability * (self._anchor_logprob + entropy)
        columns = self._maximum, self._log_total, constant, linear, anchor, added
        return Slopes(*(each.float().contiguous() for each in columns))

    def _shifted(self, logits: Tensor) -> Tensor:
        return (logits.double() - self._maximum) * self._batch.inverse
