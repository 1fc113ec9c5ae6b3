"""The entry to `fused` on CUDA, and on any other device that is not the CPU."""

import importlib.util

import torch
from torch import Tensor

from ..contract import Outputs, allocate_outputs
from ..head import Head
from ..scoring import score, spans, store
from ..temperature import Temperature, of_rows, temper_
from . import keys
from .scanning import Scan
from .tiling import KERNEL_K, LAUNCH_ROWS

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
    select = SELECTIONS[name]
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


SELECTIONS = {"blocked sort": _by_sort, "blocked topk": _by_keys}


def _by_kernel(
    hidden: Tensor, head: Head, token_ids: Tensor, k: int, temperature: Temperature
) -> Outputs:
    scan, ids = Scan(hidden, head, k), token_ids.long().contiguous()[:, None]
    values = scan.scored(ids)
    maxima, totals, counts, candidates = scan.partials(ids, values, temperature)
    maximum = maxima.amax(1, keepdim=True)
    log_total = (totals * temper_(maxima - maximum, temperature).exp()).sum(1, keepdim=True).log()
    if k:
        top_values, top_ids = keys.best(candidates, k)
        ids, values = torch.cat([ids, top_ids], 1), torch.cat([values, top_values], 1)
    return ids, temper_(values - maximum, temperature) - log_total, counts.sum(1)
