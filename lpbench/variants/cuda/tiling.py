"""How a call may be cut up for the kernel that stores no logits.

A head has three shapes of tile on a card, so no run of row counts compiles more than three kernels.
"""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..head import Head, dtype_of_logits

LAUNCH_ROWS = 2048  # bounds the partial results
LEAST_WAVES = 2  # programs for each multiprocessor, with the tallest tile
SPLIT_TOKENS = 2**13  # the most, since a float16 leaves 13 bits of a float32 free for a place
H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132)  # where there is no card
ROOMY = ((8, 0), (9, 0), (10, 0), (10, 3))  # with 163 KiB or more of shared memory; others have 99


class Tile(NamedTuple):
    """It has no fewer tokens than rows, since the scored logits are the diagonal of one."""

    rows: int
    tokens: int
    depth: int
    warps: int


# Each is as large as the registers allow. A test compiles them.
LARGE = Tile(16, 128, 64, 4), Tile(64, 128, 64, 4), Tile(128, 128, 64, 8)
MEDIUM = Tile(16, 128, 64, 4), Tile(32, 128, 64, 4), Tile(64, 128, 64, 8)
FOR_FLOAT32 = Tile(16, 64, 16, 4), Tile(32, 64, 16, 4), Tile(64, 64, 16, 8)


@dataclass(frozen=True)
class Tiling:
    tile: Tile
    stages: int  # of loads in flight
    splits: int  # of the vocabulary
    slots: int  # candidates a row and split: k up to a power of two


def choose_tilings(hidden: Tensor, head: Head, k: int) -> list[Tiling]:
    card = torch.cuda.get_device_properties(hidden.device) if hidden.is_cuda else H100
    return tilings_on(card, hidden, head, k)


def tilings_on(card: Any, hidden: Tensor, head: Head, k: int) -> list[Tiling]:
    """The likeliest to be fastest comes first. They differ only in the tile, so not in memory."""
    tiles = _tiles(card, hidden, head, k)
    tallest, rows = tiles[-1], len(hidden)
    blocks, steps = -(-rows // tallest.rows), -(-head.vocab // tallest.tokens)
    fewest = -(-steps // (SPLIT_TOKENS // tallest.tokens)) if k else 1
    waves = max(LEAST_WAVES, -(-blocks * fewest // card.multi_processor_count))
    splits = min(steps, waves * card.multi_processor_count // blocks)
    slots = max(2, 1 << (k - 1).bit_length()) if k else 0
    stages = 4 if (card.major, card.minor) in ROOMY else 3
    fitting = sum(tile.rows < rows for tile in tiles[:-1])
    return [Tiling(tile, stages, splits, slots) for tile in tiles[fitting::-1][:2]]


def _tiles(card: Any, hidden: Tensor, head: Head, k: int) -> tuple[Tile, ...]:
    if hidden.dtype == torch.float32:  # with no tensor cores, the operands take registers too
        return FOR_FLOAT32
    # Only Hopper spreads a large tile so that its keys fit, and only those of half precision.
    is_lean = not k or (card.major == 9 and dtype_of_logits(head) != torch.float32)
    return LARGE if is_lean else MEDIUM
