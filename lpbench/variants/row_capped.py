"""Preallocated outputs, with each chunk ranked in blocks that cap `topk`'s scratch."""

from torch import Tensor

from .contract import Outputs, allocate_outputs, require_positive, resolve_k
from .head import Head
from .scoring import BLOCK_ELEMENTS, CHUNK_ROWS, score, spans, store
from .temperature import Temperature, of_rows
from .traits import Traits, declare


def _blocks(
    k: int, chunk_rows: int = CHUNK_ROWS, block_elements: int = BLOCK_ELEMENTS
) -> tuple[int, int]:
    return chunk_rows, max(1, block_elements // (k + 1))


@declare(Traits(blocks=_blocks))
def row_capped(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int,
    temperature: Temperature = 1.0,
    *,
    chunk_rows: int = CHUNK_ROWS,
    block_elements: int = BLOCK_ELEMENTS,
) -> Outputs:
    require_positive("chunk_rows", chunk_rows)
    require_positive("block_elements", block_elements)
    k = resolve_k(k, head.vocab)
    outputs = allocate_outputs(len(hidden), k, hidden.device)
    for chunk in spans(len(hidden), chunk_rows):
        logits = head.logits(hidden[chunk])  # [chunk_rows, vocab]
        for block in spans(len(logits), max(1, block_elements // (k + 1))):
            rows = slice(chunk.start + block.start, chunk.start + block.stop)
            # Never bound to a name, so a block's results are freed before the next one's topk.
            store(
                outputs, rows, score(logits[block], token_ids[rows], k, of_rows(temperature, rows))
            )
        del logits
    return outputs
