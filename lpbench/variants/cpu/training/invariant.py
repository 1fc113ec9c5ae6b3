"""The kernels that give training's results with `batch_invariant`. Each span is one part."""

import math

from ..compiling import kernel
from ..layout import LANES, TILE_TOKENS, Floats
from ..normalising import Doubles, add_exponentials
from ..vectors import claim, load, where_less
from .layout import Block, Own, Running, Span


@kernel
def add_part(own: Own, block: Block, span: Span, maximum: Floats, total: Doubles) -> None:
    """Sum the span as `prompt_logprobs` would: in tiles, with every token."""
    base = claim(own.counter) * LANES
    while base < block.rows:
        for start in range(0, span.tokens, TILE_TOKENS):
            logits = span.values[base // LANES * span.panel_step + start * LANES :]
            count, highest = min(TILE_TOKENS, span.tokens - start), load(maximum, base)
            for at in range(0, count * LANES, LANES):
                x = load(logits, at)
                highest = where_less(highest, x, x, highest)
            add_exponentials(logits, count, base, highest, block.inverse, maximum, total)
        base = claim(own.counter) * LANES


@kernel
def write_entropy(sums: Running, anchors: Doubles, normaliser: Doubles, out: Floats) -> None:
    """`anchors` has the logprob of the one token that each row's `sums` leave out."""
    for row in range(len(out)):
        maximum, inverse, log_total = normaliser[row, 0], normaliser[row, 1], normaliser[row, 2]
        shift = (sums.maximum[row] - maximum) * inverse - log_total
        others = math.exp(shift) * (sums.weighted[row] + shift * sums.total[row])
        own = 0.0 if anchors[row] == -math.inf else math.exp(anchors[row]) * anchors[row]
        out[row] = 0.0 - own - others
