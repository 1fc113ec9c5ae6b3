"""The sizes and records that the training kernels share with their driver.

The vocabulary goes by in spans, and the rows in blocks. A span of a block has one value for each
token and row: first its logit, and then its weight in a product.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..layout import TILE_TOKENS, Floats, Integers

NEGLIGIBLE = -69.0  # a term below e**-69 counts as 0, which keeps products clear of denormals
BLOCK_ROWS = 1024
SPAN_ELEMENTS = 3 * 2**19  # 6 MiB, which stays in the last cache
SPAN_TOKENS = 32 * TILE_TOKENS
GROUP = TILE_TOKENS  # columns of the hidden states' gradient that one thread takes at a time
STAGED_TOKENS = 256  # and the weight's rows that it copies for them at a time
WRITTEN = 4 * GROUP  # columns of the weight's gradient at a time, so that they stay in L2


class Span(NamedTuple):
    first: int
    tokens: int
    values: Floats  # [panel, token, lane]
    panel_step: int


class Block(NamedTuple):
    """Some of the kept rows. Every thread reads it."""

    rows: int
    places: Integers  # [row], among all rows
    tokens: NDArray[np.int64]  # [row, K]
    anchors: Integers
    inverse: Floats  # [row], padded to whole panels
    by_row: Floats  # the hidden states, as [panel of rows, padded width, lane]
    by_column: Floats  # and as [panel of columns, row, lane]; or empty


class Own(NamedTuple):
    """One thread's buffers, and the address of the counter that hands out the work."""

    counter: int
    staging: Floats
    tile: Floats  # [panel of rows, token, lane]
    product: Floats  # [panel of columns, token, lane]


class Running(NamedTuple):
    """A block's part of `Sums`."""

    maximum: Floats
    total: NDArray[np.float64]
    weighted: NDArray[np.float64]
    chosen: NDArray[np.float32]
    fall: Floats  # by which the last span's maximum has scaled what came before


class Slopes(NamedTuple):
    """A block's part of the `Slopes` of tensors, padded to whole panels."""

    maximum: Floats
    log_total: Floats
    constant: Floats
    linear: Floats
    anchor: Floats
    added: NDArray[np.float32]
