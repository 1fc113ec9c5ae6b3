"""The product for a few rows: dot products straight from the weights, which are read once.

Four tokens go together, as four streams are what keeps memory busy.
"""

from .arithmetic import element, read
from .compiling import helper
from .layout import LANES, Block, Floats, Layer, Share
from .vectors import HAS_AVX512, Vector, lane_sum, load, multiply_add, prefetch, save, splat

DOT_ROWS = 12 if HAS_AVX512 else 3  # up to here, this beats a partly empty panel
_AHEAD = 1024  # bytes

Tokens = tuple[int, int, int, int]
Four = tuple[Vector, Vector, Vector, Vector]


@helper
def _weight(layer: Layer, token: int, column: int, kind: int) -> Vector:
    weight = layer.weight
    address = weight.address + token * weight.row_step + column * weight.column_step
    prefetch(address + _AHEAD)
    return read(address, kind)


@helper
def _weights(layer: Layer, tokens: Tokens, column: int) -> Four:
    kind = layer.weight.kind
    return (
        _weight(layer, tokens[0], column, kind),
        _weight(layer, tokens[1], column, kind),
        _weight(layer, tokens[2], column, kind),
        _weight(layer, tokens[3], column, kind),
    )


@helper
def _add(sums: Four, x: Vector, weights: Four) -> Four:
    return (
        multiply_add(x, weights[0], sums[0]),
        multiply_add(x, weights[1], sums[1]),
        multiply_add(x, weights[2], sums[2]),
        multiply_add(x, weights[3], sums[3]),
    )


@helper
def _finish(
    sums: Four, layer: Layer, hidden: Floats, tokens: Tokens, first: int, out: Floats
) -> None:
    for i in range(4):
        total = lane_sum(sums[i])
        for column in range(layer.width - layer.width % LANES, layer.width):
            total += hidden[column] * element(layer.weight, tokens[i], column)
        out[(tokens[i] - first) * LANES] = total


@helper
def by_dots(layer: Layer, block: Block, share: Share, first: int, count: int) -> None:
    """Every sum runs in one order, so a logit does not depend on the rows beside it."""
    width, quarter, last = layer.width, (count + 3) // 4, first + count - 1
    zero = (splat(0.0), splat(0.0), splat(0.0), splat(0.0))
    for token in range(count):
        save(share.tile, token * LANES, splat(0.0))
    for t in range(first, first + quarter):
        tokens = (t, min(t + quarter, last), min(t + 2 * quarter, last), min(t + 3 * quarter, last))
        if HAS_AVX512 and block.rows > 1:  # the registers hold four rows' sums
            for row in range(0, block.rows, 4):
                # Rows past the block's last repeat it, into lanes that are ignored.
                h0, end = block.hidden[row * width :], block.rows - 1 - row
                h1, h2, h3 = (
                    h0[min(1, end) * width :],
                    h0[min(2, end) * width :],
                    h0[min(3, end) * width :],
                )
                s0 = s1 = s2 = s3 = zero
                for column in range(0, width - LANES + 1, LANES):
                    weights = _weights(layer, tokens, column)
                    s0 = _add(s0, load(h0, column), weights)
                    s1 = _add(s1, load(h1, column), weights)
                    s2 = _add(s2, load(h2, column), weights)
                    s3 = _add(s3, load(h3, column), weights)
                _finish(s0, layer, h0, tokens, first, share.tile[row:])
                _finish(s1, layer, h1, tokens, first, share.tile[row + 1 :])
                _finish(s2, layer, h2, tokens, first, share.tile[row + 2 :])
                _finish(s3, layer, h3, tokens, first, share.tile[row + 3 :])
        else:
            for row in range(block.rows):
                hidden, sums = block.hidden[row * width :], zero
                for column in range(0, width - LANES + 1, LANES):
                    sums = _add(sums, load(hidden, column), _weights(layer, tokens, column))
                _finish(sums, layer, hidden, tokens, first, share.tile[row:])
