"""How a call is cut up for the Triton kernels. It depends on shapes alone, so it is predictable."""

from dataclasses import dataclass

KERNEL_K = 32  # the most candidates that a program keeps in registers
PROGRAMS = 512  # a few waves on the 108 to 148 multiprocessors of an A100, H100 or B200
BLOCK_TOKENS = 128
LAUNCH_ROWS = 4096  # bounds the partial results


@dataclass(frozen=True)
class Tiling:
    block_rows: int
    block_tokens: int
    block_depth: int
    splits: int  # of the vocabulary
    split_tiles: int
    slots: int  # candidates a row and split: k up to a power of two


def choose_tiling(rows: int, vocab: int, k: int, item_bytes: int) -> Tiling:
    block_rows, block_tokens = (16 if rows <= 16 else 64), BLOCK_TOKENS
    tiles = -(-vocab // block_tokens)
    wanted = max(1, PROGRAMS // -(-rows // block_rows))
    split_tiles = -(-tiles // wanted)
    slots = max(2, 1 << (k - 1).bit_length()) if k else 0
    splits = -(-tiles // split_tiles)
    return Tiling(block_rows, block_tokens, 128 // item_bytes, splits, split_tiles, slots)
