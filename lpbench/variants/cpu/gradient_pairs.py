"""Round the logits' gradient G to pairs of bfloat16, for a head that `uses_gradient_pairs`.

The products in `training_products.py` then add two terms with each instruction. The weight's
gradient sums over rows, so it pairs rows. The hidden states' gradient sums over tokens, so it pairs
tokens.

Autograd rounds G in the same way. But a row's anchor often has by far its largest gradient, so here
its *remainder*, which is what the rounding drops, is multiplied separately.
"""

from .arithmetic import ceil_div, read_element, round_up
from .compiling import kernel, kernel_helper
from .layout import (
    GROUP_COLUMNS,
    GROUP_PANEL_STRIDE,
    LANES,
    TILE_PANEL_STRIDE,
    UNROLL,
    Float32Array,
    RawHead,
    TrainingBlock,
    TrainingWorkspace,
    VocabSpan,
)
from .vectors import (
    Vector,
    broadcast,
    get_lane,
    load,
    multiply_add_pairs,
    pack_pairs,
    round_to_bfloat16,
    store,
    take_next,
)


@kernel_helper
def _round_and_pack(first: Vector, second: Vector) -> Vector:
    return pack_pairs(round_to_bfloat16(first), round_to_bfloat16(second))


@kernel_helper
def _remainder(gradient: float) -> float:
    return gradient - get_lane(round_to_bfloat16(broadcast(gradient)), 0)


# For the weight's gradient


@kernel_helper
def pair_rows(
    tile: Float32Array,
    block: TrainingBlock,
    first_token: int,
    token_count: int,
    remainders: Float32Array,
) -> None:
    """Pack panels 2i and 2i + 1 of a tile of G into panel i, and fill `remainders` [row].

    A row whose anchor lies in another tile gets a remainder of 0.
    """
    for row in range(block.rows):
        anchor = block.anchors[row] - first_token
        remainders[row] = 0
        if 0 <= anchor < token_count:
            panel, lane = divmod(row, LANES)
            remainders[row] = _remainder(tile[panel * TILE_PANEL_STRIDE + anchor * LANES + lane])

    panels = ceil_div(block.rows, LANES)
    for panel in range(0, panels, 2):
        for offset in range(0, token_count * LANES, LANES):
            first = load(tile, panel * TILE_PANEL_STRIDE + offset)
            second = broadcast(0.0)
            if panel + 1 < panels:
                second = load(tile, (panel + 1) * TILE_PANEL_STRIDE + offset)
            store(tile, panel // 2 * TILE_PANEL_STRIDE + offset, _round_and_pack(first, second))


@kernel_helper
def add_remainders_times_hidden(
    remainders: Float32Array,
    block: TrainingBlock,
    slots: int,
    first_token: int,
    first_column: int,
    column_count: int,
    out: Float32Array,
) -> None:
    """Add each row's remainder, times its hidden state, to its anchor's gradient in `out`.

    `out` is [panel of columns, token, lane], and starts at `first_column` and `first_token`.
    Each column of the block's hidden states fills `slots` slots.
    """
    zeros = broadcast(0.0)
    for row in range(block.rows):
        if remainders[row] == 0:
            continue
        # The row shares its slot with a partner, which gets a factor of 0.
        panel, lane = divmod(row, LANES)
        slot = panel // 2 * LANES + lane
        factor = broadcast(remainders[row])
        factors = _round_and_pack(zeros, factor) if panel % 2 else _round_and_pack(factor, zeros)
        anchor = block.anchors[row] - first_token
        for column in range(0, column_count, LANES):
            hidden = load(block.hidden_by_column, (first_column + column) * slots + slot * LANES)
            offset = column // LANES * TILE_PANEL_STRIDE + anchor * LANES
            store(out, offset, multiply_add_pairs(factors, hidden, load(out, offset)))


# For the hidden states' gradient


@kernel
def pair_tokens(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    span: VocabSpan,
    sums: Float32Array,
) -> None:
    """Pack the values of a span's tokens 2i and 2i + 1 into slot i, with zeros as padding.

    The remainders, times their anchors' weights, are added to `sums` [group, panel, column, lane].
    The threads take one panel at a time.
    """
    panel = take_next(workspace.counter_address)
    while panel < ceil_div(block.rows, LANES):
        values = span.values[panel * span.panel_stride :]
        for row in range(panel * LANES, min((panel + 1) * LANES, block.rows)):
            anchor = block.anchors[row] - span.first_token
            if 0 <= anchor < span.token_count:
                remainder = _remainder(values[anchor * LANES + row % LANES])
                _add_remainder_times_weight(remainder, head, block, row, sums)

        for token in range(0, round_up(span.token_count, 2 * UNROLL), 2):
            first = second = broadcast(0.0)
            if token < span.token_count:
                first = load(values, token * LANES)
            if token + 1 < span.token_count:
                second = load(values, (token + 1) * LANES)
            store(values, token // 2 * LANES, _round_and_pack(first, second))
        panel = take_next(workspace.counter_address)


@kernel_helper
def _add_remainder_times_weight(
    remainder: float, head: RawHead, block: TrainingBlock, row: int, sums: Float32Array
) -> None:
    panels = ceil_div(block.rows, LANES)
    panel, lane = divmod(row, LANES)
    for column in range(head.width):
        group, group_column = divmod(column, GROUP_COLUMNS)
        offset = (group * panels + panel) * GROUP_PANEL_STRIDE + group_column * LANES + lane
        sums[offset] += remainder * read_element(head.weight, block.anchors[row], column)
