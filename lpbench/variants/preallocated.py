"""`chunked` with outputs allocated up front. It looks like a saving and raises the peak."""

from torch import Tensor

from .contract import Outputs, allocate_outputs, require_positive, resolve_k
from .head import Head
from .scoring import CHUNK_ROWS, score, spans, store
from .temperature import Temperature, of_rows


def preallocated(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int,
    temperature: Temperature = 1.0,
    *,
    chunk_rows: int = CHUNK_ROWS,
) -> Outputs:
    require_positive("chunk_rows", chunk_rows)
    k = resolve_k(k, head.vocab)
    for chunk in spans(len(hidden), chunk_rows):
        logits = head.logits(hidden[chunk])  # [chunk_rows, vocab]
        # The regression, kept on purpose: while this runs, `results` still holds the previous
        # chunk, on top of the whole outputs.
        results = score(logits, token_ids[chunk], k, of_rows(temperature, chunk))
        del logits
        if chunk.start == 0:
            outputs = allocate_outputs(len(hidden), k, hidden.device)
        store(outputs, chunk, results)
    return outputs
