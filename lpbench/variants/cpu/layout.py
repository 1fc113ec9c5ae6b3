"""The sizes and records that the driver and the kernels share.

No size here depends on the CPU model, so neither does the peak.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 16  # rows in a panel: one AVX-512 vector, two of AVX2, four of NEON
TILE_TOKENS = 96  # staged weights (96 KiB) and a tile of logits (96 KiB at most) share L2
DEPTH = 256  # hidden values multiplied at a time: a panel of them is 16 KiB, half of L1
PART_TOKENS = 16 * TILE_TOKENS  # summed apart with `batch_invariant`, whoever takes them
RADIX_BITS = 11  # three digits cover a float32, two cover a half-precision value

FLOAT32, FLOAT16, BFLOAT16 = range(3)

Floats = NDArray[np.float32]
Integers = NDArray[np.int64]


class Matrix(NamedTuple):
    """A strided tensor's memory. Steps are in bytes, and address 0 means absent."""

    address: int
    row_step: int
    column_step: int
    kind: int


class Layer(NamedTuple):
    """A `Head` as the kernels see it."""

    weight: Matrix
    bias: Matrix
    width: int
    softcap: float  # 0 for none
    scale: float
    rounding: int  # the logits' kind
    in_pairs: bool  # panels and staged weights hold two bfloat16 in the place of each float32


class Block(NamedTuple):
    """The rows being scored. Every thread reads it."""

    rows: int
    by_dot: bool
    hidden: Floats  # [panel, padded width, lane], or [row, width] when by_dot
    tokens: Integers
    scored: Floats  # the scored tokens' logits
    inverse: Floats  # of the temperatures


class Share(NamedTuple):
    """One thread's buffers, and its running results over the parts that it takes."""

    staging: Floats  # [token, DEPTH]
    tile: Floats  # [panel, token, lane]
    ranks: Integers  # [row]
    threshold: Floats  # [row], a logit must beat this to be a candidate; NaN admits all
    filled: Integers  # [row], candidates held
    candidates: Integers  # packed keys, laid out by `Selection`


class Parts(NamedTuple):
    """Of the vocabulary. Each has its own sums, so results do not depend on who takes it."""

    edges: Integers
    maxima: Floats  # [part, row]
    totals: NDArray[np.float64]  # [part, row], the sum of exp(logit - maximum)
    counter: Integers  # [1], the next part to take


class Selection(NamedTuple):
    k: int
    capacity: int  # candidates that a thread may hold for a row
    row_step: int  # from one row's candidates to the next one's
