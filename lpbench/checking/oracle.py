"""The right answer in float64, and how far from it a correct variant may be.

It shares no code with the variants. docs/checking.md derives the bounds.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..workloads.inputs import Inputs

UNIT = 2.0**-24  # float32's relative rounding error
BLOCK_ELEMENTS = 2**23  # logits at a time
KEPT_BYTES = 2**28
_TILE_TOKENS = 2048
_SUM_LANES = 8  # torch adds a row's exponentials in this many running sums, or more


@dataclass(frozen=True)
class Truth:
    """The oracle's answer for some rows."""

    rows: slice
    logits: Tensor  # [rows, vocab] float32
    radius: Tensor | None  # how far off each logit may be; None if it must be exact
    normaliser: Tensor  # [rows, 1] float64, NaN where the row has no distribution
    normaliser_radius: Tensor  # what `radius` allows the normaliser
    summing_error: Tensor  # [rows, 1], of adding the exponentials in float32
    rounded_scored: Tensor | None  # [rows, 1], from correctly rounded logits, where that differs


class Oracle:
    """Iterates over blocks of rows, and keeps `kept_bytes` of them for the next variant.

    `exact=False` gives bounds even for inputs on the grid.
    """

    def __init__(self, inputs: Inputs, exact: bool = True, kept_bytes: int = KEPT_BYTES) -> None:
        self.inputs, self.kept_bytes = inputs, kept_bytes
        self.exact = exact and has_exact_logits(inputs)
        self._kept: dict[int, Truth] = {}

    def __iter__(self) -> Iterator[Truth]:
        count, vocab = len(self.inputs.hidden), self.inputs.head.vocab
        step = max(1, BLOCK_ELEMENTS // vocab)
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            truth = self._kept.get(start) or self._solve(rows)
            if rows.stop * vocab * (4 if self.exact else 8) <= self.kept_bytes:
                self._kept[start] = truth
            yield truth

    def _solve(self, rows: slice) -> Truth:
        hidden, vocab = self.inputs.hidden[rows].double(), self.inputs.head.vocab
        logits = hidden.new_empty(len(hidden), vocab, dtype=torch.float32)
        radius = None if self.exact else torch.empty_like(logits)
        middles, highs, rounded = [], [], []
        is_rounded = not self.exact and self.inputs.head.weight.dtype != torch.float32
        scored = self.inputs.token_ids[rows, None].long()
        chosen = torch.zeros_like(scored, dtype=torch.float64)
        for first in range(0, vocab, _TILE_TOKENS):
            tokens = slice(first, min(first + _TILE_TOKENS, vocab))
            weight = self.inputs.head.weight[tokens].double()
            product = hidden @ weight.T
            if is_rounded:
                tile = self._rounded_logits(product, tokens)
                rounded.append(tile.logsumexp(1))
                found = tile.gather(1, (scored - first).clamp_(0, tile.shape[1] - 1))
                chosen = found.where(scored >= first, chosen)
            if radius is None:
                tile = high = self._rounded_logits(product, tokens)
            else:
                tile, spread = self._bounded_logits(product, hidden.abs() @ weight.abs().T, tokens)
                radius[:, tokens], high = spread, tile + spread
            logits[:, tokens] = tile
            middles.append(tile.logsumexp(1))
            highs.append(middles[-1] if radius is None else high.logsumexp(1))
        normaliser = torch.stack(middles, 1).logsumexp(1, keepdim=True)
        # log-sum-exp is convex, so it can rise by at least as much as it can fall.
        rise = torch.stack(highs, 1).logsumexp(1, keepdim=True) - normaliser
        normaliser[~normaliser.isfinite()] = math.nan
        from_rounded = chosen - torch.stack(rounded, 1).logsumexp(1, True) if rounded else None
        summing = _summing_error(logits, normaliser)
        return Truth(rows, logits, radius, normaliser, rise, summing, from_rounded)

    def _rounded_logits(self, product: Tensor, tokens: slice) -> Tensor:
        """With each step rounded to the head's dtype."""
        head = self.inputs.head

        def rounded(value: Tensor) -> Tensor:
            return value.to(head.weight.dtype).double()

        logits = rounded(product)
        if head.bias is not None:
            logits = rounded(logits + head.bias[tokens])
        if head.softcap is not None:
            logits = rounded(rounded(rounded(logits / head.softcap).tanh()) * head.softcap)
        return logits if head.scale == 1 else rounded(logits * head.scale)

    def _bounded_logits(self, logits: Tensor, size: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        """From the product, and the product of the absolute values."""
        head = self.inputs.head
        limits = torch.finfo(head.weight.dtype)

        def rounded(value: Tensor, spread: Tensor, float32_units: int) -> Tensor:
            relative = limits.eps / 2 + float32_units * UNIT
            return spread + relative * (value.abs() + spread) + limits.smallest_normal * limits.eps

        if head.bias is not None:
            size += head.bias[tokens].abs()  # a fused product may start its sum from the bias
        # The worst case, a unit for each term, is wide enough to hide a downcast. Errors of
        # either sign grow as the root of their number, and twice that is many deviations.
        spread = rounded(logits, size * (2 * math.sqrt(head.weight.shape[1]) * UNIT), 1)
        if head.bias is not None:
            logits += head.bias[tokens]
            spread = rounded(logits, spread, 1)
        if head.softcap is not None:
            logits /= head.softcap
            spread = rounded(logits, spread.nan_to_num(0, 0, 0) / head.softcap, 2).nan_to_num(
                0, 0, 0
            )
            steepest = 1 - (logits.abs() - spread).clamp(min=0).tanh() ** 2
            logits = logits.tanh()
            spread = rounded(logits, spread * steepest, 8)
            logits *= head.softcap
            spread = rounded(logits, spread * head.softcap, 2)
        if head.scale != 1:
            logits *= head.scale
            spread = rounded(logits, spread * head.scale, 2)
        return logits, spread.nan_to_num(0, 0, 0)  # an infinite logit is exact


def has_exact_logits(inputs: Inputs) -> bool:
    """Whether every order of summation gives the same logits, bit for bit."""
    head = inputs.head
    if head.softcap is not None or math.frexp(head.scale)[0] != 0.5:
        return False
    if head.bias is not None and head.bias.dtype != torch.float32:
        return False  # a fused product rounds once where `Head.logits` rounds twice
    return _is_on_grid(inputs, 16, 128) or _is_on_grid(inputs, 1, 1)


def _is_on_grid(inputs: Inputs, hidden_steps: int, weight_steps: int) -> bool:
    """Whether every partial sum is a multiple of one step that float32 holds."""
    head, steps = inputs.head, hidden_steps * weight_steps
    largest = _grid_norm(inputs.hidden, hidden_steps)
    if largest < math.inf:
        largest *= _grid_norm(head.weight[: head.vocab], weight_steps)
    if head.bias is not None:
        largest += _grid_norm(head.bias[: head.vocab, None], steps)
    return largest * steps < 2**24


def _grid_norm(matrix: Tensor, steps: int) -> float:
    """The largest norm of a row, or infinity if a value is no multiple of 1 / `steps`."""
    largest = 0.0
    for part in matrix.split(max(1, 2**18 // matrix.shape[1])) if len(matrix) else ():
        values = part.float().nan_to_num(0, 0, 0)
        if (values * steps).frac().any():
            return math.inf
        largest = max(largest, float(values.norm(dim=1).max()))
    return largest


def _summing_error(logits: Tensor, normaliser: Tensor) -> Tensor:
    """The relative error that a float32 sum of the row's exponentials may have."""
    vocab = logits.shape[1]
    # Equal terms round the same way every time, so ties turn the root into a sum. Half precision
    # makes ties of logits that differ here, and neighbours are a fair sample of all pairs.
    coarse = logits.bfloat16()
    ties = ((coarse[:, 1:] == coarse[:, :-1]) & coarse[:, 1:].isfinite()).sum(1, keepdim=True)
    alike = vocab / _SUM_LANES * (ties / vocab).sqrt()
    # Terms under half a unit of the sum are lost in the lane that holds the largest.
    shares = (logits - normaliser.float()).exp_()
    lane = shares.amax(1, keepdim=True) + 1 / _SUM_LANES
    lost = shares.masked_fill_(shares > UNIT * lane, 0).sum(1, keepdim=True) / _SUM_LANES
    return (UNIT * (8 + math.sqrt(vocab) / 2 + alike) + lost).double()
