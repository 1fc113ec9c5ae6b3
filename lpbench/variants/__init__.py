"""The operation and its implementations.

Only relative imports here: a paired gate loads another revision of this package under an alias.
"""

from .chunked import chunked
from .contract import Variant
from .fused import fused
from .head import Head
from .naive import naive
from .preallocated import preallocated
from .row_capped import row_capped

VARIANTS: dict[str, Variant] = {
    "naive": naive,
    "chunked": chunked,
    "preallocated": preallocated,
    "row_capped": row_capped,
    "fused": fused,
}

__all__ = ["VARIANTS", "Head"]
