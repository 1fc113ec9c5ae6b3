"""The innermost matrix product, with its sums held in registers."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils

from .layout import DEPTH, LANES, TILE_TOKENS
from .vectors import (
    FLOATS,
    HAS_AVX512,
    I64,
    MULTIPLIES_PAIRS,
    Builder,
    Value,
    array,
    integer,
    load,
    multiply_add,
    multiply_add_pairs,
    prefetch,
    primitive,
    save,
    splat,
)

# Sums fill 12 of AVX2's 16 registers, or 24 of the 32 that AVX-512 and NEON have.
STRIP_TOKENS = 12 if HAS_AVX512 else 6
STRIP_PANELS = 2 if HAS_AVX512 else 1
UNROLL = 2


def strip_product(
    panels: int,
    token_step: int = DEPTH,
    step: int = 1,
    unroll: int = UNROLL,
    jump: int = UNROLL,
    add: Callable[..., Value] = multiply_add,
) -> Any:
    """`tile += staging @ hidden` for `STRIP_TOKENS` tokens and `panels` panels of rows.

    In `staging`, tokens are `token_step` apart and a token's values `step`. Each run of `unroll`
    values starts `jump` after the last. Gradients are this product with other things in the roles.

    Every sum takes the hidden values in one order, so a logit does not depend on the tiling.
    Meanwhile it prefetches from `ahead` on, `pace` bytes a step, so that the next tile's weights
    arrive behind the arithmetic.
    """

    @primitive(types.void(array, array, array, integer, integer, integer, integer))
    def product(
        b: Builder,
        tile: Value,
        staging: Value,
        hidden: Value,
        panel_step: Value,
        depth: Value,
        ahead: Value,
        pace: Value,
    ) -> None:
        places = {
            (panel, token): I64((panel * TILE_TOKENS + token) * LANES)
            for panel in range(panels)
            for token in range(STRIP_TOKENS)
        }
        sums = {key: cgutils.alloca_once(b, FLOATS) for key in places}
        for total in sums.values():
            b.store(FLOATS(None), total)  # summing each stretch apart loses less to rounding
        with cgutils.for_range(b, b.sdiv(depth, I64(unroll))) as loop:
            wanted = b.add(ahead, b.mul(loop.index, pace))
            prefetch(b, wanted)
            if panels < STRIP_PANELS:  # alone in its block, it must fetch more than a line a step
                prefetch(b, b.add(wanted, I64(64)))
            run = b.gep(staging, [b.mul(loop.index, I64(jump))])
            for turn in range(unroll):
                column = b.add(b.mul(loop.index, I64(unroll)), I64(turn))
                start = b.mul(column, I64(LANES))
                rows = [
                    load(b, hidden, b.add(start, b.mul(panel_step, I64(panel))))
                    for panel in range(panels)
                ]
                for token in range(STRIP_TOKENS):
                    weight = splat(b, b.load(b.gep(run, [I64(token * token_step + turn * step)])))
                    for panel in range(panels):
                        total = sums[panel, token]
                        b.store(add(b, weight, rows[panel], b.load(total)), total)
        for key, place in places.items():
            save(b, tile, place, b.fadd(load(b, tile, place), b.load(sums[key])))

    return product


wide_product = strip_product(STRIP_PANELS)
narrow_product = strip_product(1)
_FOR_PAIRS = multiply_add_pairs if MULTIPLIES_PAIRS else multiply_add  # which is then never run
wide_pairs, narrow_pairs = (strip_product(each, add=_FOR_PAIRS) for each in (STRIP_PANELS, 1))
