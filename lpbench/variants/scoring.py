"""The step that the chunked variants share: from some rows' logits to their results."""

from collections.abc import Callable

import torch
from torch import Tensor

from .contract import Outputs
from .temperature import Temperature, of_rows, temper_

LOWEST = torch.finfo(torch.float32).min  # as a starting maximum, -inf less it is not NaN
CHUNK_ROWS = 1024  # vLLM's chunk
BLOCK_ELEMENTS = 2**26  # vLLM's cap on rows x (k + 1) in one topk

# The normaliser and the rank take up to 9 bytes an element, so a slice costs at most 36 MiB.
# It stands in for vLLM's Triton kernels, which need no temporaries.
SLICE_ELEMENTS = 2**22

Select = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def spans(rows: int, step: int) -> list[slice]:
    """Consecutive row ranges. No rows give one empty range, so results keep their shapes."""
    return [slice(start, min(start + step, rows)) for start in range(0, max(rows, 1), step)]


def score(
    logits: Tensor,
    token_ids: Tensor,
    k: int,
    temperature: Temperature = 1.0,
    select: Select = torch.topk,
) -> Outputs:
    """Results for `logits` [rows, vocab]. The ids are still int64, as `topk` gives them."""
    rows, vocab = logits.shape
    ids = token_ids.long()[:, None]  # [rows, 1]
    values = logits.gather(1, ids)
    maxima, log_totals = logits.new_empty(2, rows, 1, dtype=torch.float32)
    ranks = logits.new_empty(rows, dtype=torch.int64)
    for part in spans(rows, max(1, SLICE_ELEMENTS // vocab)):
        maxima[part] = logits[part].amax(1, keepdim=True)
        shifted = temper_(logits[part] - maxima[part], of_rows(temperature, part))
        log_totals[part] = shifted.exp_().sum(1, keepdim=True).log_()
        del shifted
        ranks[part] = (logits[part] >= values[part]).sum(1)
    if k:
        top_values, top_ids = select(logits, k)
        ids = torch.cat([ids, top_ids], 1)  # [rows, k + 1]
        del top_ids
        values = torch.cat([values, top_values], 1)
        del top_values
    # One after the other: adding them first would round the total away beside a large maximum.
    return ids, temper_(values.float().sub_(maxima), temperature).sub_(log_totals), ranks


def store(outputs: Outputs, part: slice, results: Outputs) -> None:
    for output, result in zip(outputs, results, strict=True):
        output[part] = result
