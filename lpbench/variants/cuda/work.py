"""What the Triton kernels do, for a prediction, which cannot see into them.

A test holds these figures to the products, loads and stores that Triton's interpreter counts.
"""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from ..head import Head
from .tiling import Tiling


@dataclass(frozen=True)
class Declared:
    name: str
    flops: int
    loaded_bytes: int
    distinct_bytes: int  # of those; programs that run together find the rest in the cache
    stored_bytes: int
    programs: int
    file: str = str(Path(__file__).with_name("kernels.py"))
    elements: int = 0  # that it handles one at a time, at the rate of torch's plain kernels


def scoring_work(tiling: Tiling, hidden: Tensor, head: Head) -> Declared:
    """Each block of rows takes one tile, of its own scored tokens."""
    rows, blocks = len(hidden), -(-len(hidden) // tiling.tile.rows)
    flops, loaded = _one_tile(tiling, hidden, head)
    loaded += 8 * blocks * (tiling.tile.tokens + tiling.tile.rows)
    distinct = hidden.nbytes + rows * (_token_bytes(head) + 8)
    return Declared("scan_vocabulary", flops, loaded, distinct, 4 * rows, blocks)


def scanning_work(tiling: Tiling, hidden: Tensor, head: Head) -> Declared:
    rows, blocks = len(hidden), -(-len(hidden) // tiling.tile.rows)
    (flops, loaded), tiles = _one_tile(tiling, hidden, head), -(-head.vocab // tiling.tile.tokens)
    return Declared(
        "scan_vocabulary",
        tiles * flops,
        tiles * loaded + 16 * blocks * tiling.tile.rows * tiling.splits,
        hidden.nbytes + 16 * rows + head.vocab * _token_bytes(head),
        rows * tiling.splits * (12 + 8 * tiling.slots),
        blocks * tiling.splits,
    )


def _one_tile(tiling: Tiling, hidden: Tensor, head: Head) -> tuple[int, int]:
    """The FLOPs and the loads, for all rows."""
    (rows, width), tile = hidden.shape, tiling.tile
    blocks, depth = -(-rows // tile.rows), width + -width % tile.depth
    loaded = tile.rows * width * hidden.element_size() + tile.tokens * _token_bytes(head)
    return 2 * blocks * tile.rows * tile.tokens * depth, blocks * loaded


def _token_bytes(head: Head) -> int:
    return (head.weight.shape[1] + (head.bias is not None)) * head.weight.element_size()


def declare_launch(operand: Tensor, work: Declared) -> None:
    """A prediction hears this as it hears a torch function. Otherwise it does nothing."""
    if has_torch_function((operand,)):
        handle_torch_function(declare_launch, (operand,), operand, work)
