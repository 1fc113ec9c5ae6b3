"""The entry to `fused` on CUDA, and on any other device that is not the CPU."""

import importlib.util

import torch
from torch import Tensor

from ..contract import Outputs, allocate_outputs
from ..head import Head
from ..scoring import score, spans, store
from ..temperature import Temperature, inverses, is_one, of_rows, temper_
from . import keys
from .tiling import KERNEL_K, LAUNCH_ROWS, choose_tiling
from .work import declare_launch, kernel_work

CHUNK_ELEMENTS = 2**26  # logits at a time on the blocked route: 441 rows at a vocab of 151,936
BLOCK_ELEMENTS = 2**23  # logits ranked at a time: at up to 40 bytes each, 320 MiB
SORT_SHARE = 4  # from this share of the vocab on, topk would sort most of the row anyway


def route(device_type: str, vocab: int, k: int) -> str:
    """Which of "triton", "blocked topk" and "blocked sort" serves a call."""
    has_kernel = device_type == "meta" or (
        device_type == "cuda" and importlib.util.find_spec("triton") is not None
    )
    if k <= KERNEL_K and has_kernel:
        return "triton"
    return "blocked sort" if k * SORT_SHARE > vocab else "blocked topk"


def fused_cuda(
    hidden: Tensor, head: Head, token_ids: Tensor, k: int, temperature: Temperature = 1.0
) -> Outputs:
    name = route("meta" if hidden.is_meta else hidden.device.type, head.vocab, k)
    return run_route(name, hidden, head, token_ids, k, temperature)


def run_route(
    name: str, hidden: Tensor, head: Head, token_ids: Tensor, k: int, temperature: Temperature = 1.0
) -> Outputs:
    outputs = allocate_outputs(len(hidden), k, hidden.device)
    if not len(hidden):
        return outputs
    if name == "triton":
        for part in spans(len(hidden), LAUNCH_ROWS):
            own = of_rows(temperature, part)
            store(outputs, part, _by_kernel(hidden[part], head, token_ids[part], k, own))
        return outputs
    select = _by_sort if name == "blocked sort" else _by_keys
    for chunk in spans(len(hidden), max(1, CHUNK_ELEMENTS // head.vocab)):
        logits = head.logits(hidden[chunk])
        for block in spans(len(logits), max(1, BLOCK_ELEMENTS // head.vocab)):
            rows = slice(chunk.start + block.start, chunk.start + block.stop)
            own = of_rows(temperature, rows)
            store(outputs, rows, score(logits[block], token_ids[rows], k, own, select))
        del logits
    return outputs


def _by_sort(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, ids = logits.sort(dim=1, descending=True, stable=True)
    return values[:, :k], ids[:, :k]


def _by_keys(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return keys.best(keys.pack(logits), k)


def _by_kernel(
    hidden: Tensor, head: Head, token_ids: Tensor, k: int, temperature: Temperature
) -> Outputs:
    rows = len(hidden)
    if hidden.dtype != head.weight.dtype:  # the kernels then widen each tile of the weight
        hidden = hidden.float()
    inverse = None if is_one(temperature) else inverses(temperature, rows, hidden.device)
    tiling = choose_tiling(rows, head.vocab, k, hidden.element_size())
    ids = token_ids.long().contiguous()[:, None]
    values = hidden.new_empty(rows, 1, dtype=torch.float32)
    maxima = hidden.new_empty(rows, tiling.splits, dtype=torch.float32)
    totals = torch.empty_like(maxima)
    counts = torch.empty_like(maxima, dtype=torch.int32)
    candidates = hidden.new_empty(rows, max(1, tiling.splits * tiling.slots), dtype=torch.int64)
    if hidden.is_meta:  # a prediction needs the buffers and the work, not Triton
        for work in kernel_work(hidden, head, tiling, inverse is not None):
            declare_launch(hidden, work)
    else:
        from .launch import launch

        launch(hidden, head, tiling, ids, values, inverse, maxima, totals, counts, candidates)
    maximum = maxima.amax(1, keepdim=True)
    log_total = (totals * temper_(maxima - maximum, temperature).exp()).sum(1, keepdim=True).log()
    if k:
        top_values, top_ids = keys.best(candidates, k)
        ids, values = torch.cat([ids, top_ids], 1), torch.cat([values, top_values], 1)
    return ids, temper_(values - maximum, temperature) - log_total, counts.sum(1)
