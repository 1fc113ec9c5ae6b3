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


def kernel_work(
    hidden: Tensor, head: Head, tiling: Tiling, is_tempered: bool
) -> tuple[Declared, Declared]:
    (rows, width), item, row_bytes = hidden.shape, hidden.element_size(), 12 + 4 * is_tempered
    blocks, tiles = -(-rows // tiling.block_rows), -(-head.vocab // tiling.block_tokens)
    padded_rows, depth = blocks * tiling.block_rows, width + -width % tiling.block_depth
    token_bytes = (width + (head.bias is not None)) * head.weight.element_size()

    def product(tokens: int) -> tuple[int, int]:
        """The FLOPs and the loads for all rows against that many tokens."""
        return 2 * padded_rows * tokens * depth, (
            padded_rows * width * item + blocks * tokens * token_bytes
        )

    flops, loaded = product(tiling.block_rows)
    distinct = rows * (width * item + token_bytes + 8)
    scoring = Declared("score_tokens", flops, loaded + 8 * padded_rows, distinct, 4 * rows, blocks)
    flops, loaded = product(tiling.block_tokens)
    return scoring, Declared(
        "scan_vocabulary",
        tiles * flops,
        tiles * loaded + row_bytes * padded_rows * tiling.splits,
        rows * (width * item + row_bytes) + head.vocab * token_bytes,
        rows * tiling.splits * (12 + 8 * tiling.slots),
        blocks * tiling.splits,
    )


def declare_launch(operand: Tensor, work: Declared) -> None:
    """A prediction hears this as it hears a torch function. Otherwise it does nothing."""
    if has_torch_function((operand,)):
        handle_torch_function(declare_launch, (operand,), operand, work)
