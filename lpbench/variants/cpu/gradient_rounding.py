"""Round the logits' gradient G to bfloat16 before it is multiplied, if the head `rounds_gradients`.

Autograd rounds G in the same way. Where the head `uses_gradient_pairs`, the CPU can then add two
terms with each instruction. Other CPUs round too, so that a baseline's accuracy holds on them all.

Unlike autograd, this code does not round the *large* terms of a sum, which would cause most of its
error. A pair cannot hold such a term whole, so its *remainder*, which is what the rounding drops,
is multiplied separately.

The weight's gradient sums over rows, so it pairs rows. The hidden states' gradient sums over
tokens, so it pairs tokens.
"""

from .arithmetic import ceil_div, hidden_sums_offset, read_element, round_up
from .compiling import kernel_helper
from .layout import (
    GROUP_COLUMNS,
    LANES,
    MAX_LARGE_TERMS,
    TILE_PANEL_STRIDE,
    UNROLL,
    Float32Array,
    HiddenGradientSums,
    RawHead,
    RemainderList,
    TrainingWorkspace,
    VocabSpan,
)
from .projection import STRIP_PANELS
from .tasks import first_task, next_task
from .vectors import (
    Vector,
    absolute,
    broadcast,
    count_trailing_zeros,
    get_lane,
    load,
    mask_of_greater,
    multiply_add_pairs,
    pack_pairs,
    round_to_bfloat16,
    store,
    sum_lanes,
    where_less,
)


@kernel_helper
def _round_small_terms(terms: Vector, total_magnitude: Vector) -> Vector:
    """Round the terms that are not large, given the total magnitude of each one's sum."""
    scaled_magnitudes = absolute(terms) * broadcast(MAX_LARGE_TERMS)
    return where_less(total_magnitude, scaled_magnitudes, terms, round_to_bfloat16(terms))


@kernel_helper
def _remainders(terms: Vector) -> tuple[Vector, int]:
    """Return what rounding would drop from each term, and a bit for each lane where it is not 0."""
    differences = terms - round_to_bfloat16(terms)
    zeros = broadcast(0.0)
    # An infinite term needs no remainder. Its difference is NaN, which `mask_of_greater` would take
    # for greater, so it is replaced with 0.
    magnitudes = where_less(zeros, absolute(differences), absolute(differences), zeros)
    return differences, mask_of_greater(magnitudes, zeros)


@kernel_helper
def _round_and_pack(first: Vector, second: Vector) -> Vector:
    return pack_pairs(round_to_bfloat16(first), round_to_bfloat16(second))


# For the weight's gradient


@kernel_helper
def round_tile(tile: Float32Array, panels: int, token_count: int) -> None:
    """Round a tile of G, apart from the rows that are large for a token."""
    for token in range(token_count):
        offsets = range(token * LANES, panels * TILE_PANEL_STRIDE, TILE_PANEL_STRIDE)
        magnitudes = broadcast(0.0)
        for offset in offsets:
            magnitudes = magnitudes + absolute(load(tile, offset))
        total_magnitude = broadcast(sum_lanes(magnitudes))
        for offset in offsets:
            store(tile, offset, _round_small_terms(load(tile, offset), total_magnitude))


@kernel_helper
def pair_rows(workspace: TrainingWorkspace, panels: int, token_count: int) -> int:
    """Pack panels 2i and 2i + 1 of the workspace's rounded tile into panel i.

    The remainders are listed in the workspace. Return how many there are.
    """
    tile = workspace.tile
    listed = workspace.remainders
    zeros = broadcast(0.0)
    count = 0
    for panel in range(panels):
        for token in range(token_count):
            terms = load(tile, panel * TILE_PANEL_STRIDE + token * LANES)
            remainders, lane_mask = _remainders(terms)
            while lane_mask:
                lane = count_trailing_zeros(lane_mask)
                lane_mask &= lane_mask - 1  # This clears that lane's bit.
                # The row shares its slot with a partner, which gets a factor of 0.
                if panel % 2 == 0:
                    factors = _round_and_pack(remainders, zeros)
                else:
                    factors = _round_and_pack(zeros, remainders)
                listed.factors[count] = get_lane(factors, lane)
                listed.slots[count] = panel // 2 * LANES + lane
                listed.tokens[count] = token
                count += 1

    for panel in range(0, panels, 2):
        for offset in range(0, token_count * LANES, LANES):
            first = load(tile, panel * TILE_PANEL_STRIDE + offset)
            second = zeros
            if panel + 1 < panels:
                second = load(tile, (panel + 1) * TILE_PANEL_STRIDE + offset)
            store(tile, panel // 2 * TILE_PANEL_STRIDE + offset, _round_and_pack(first, second))
    return count


@kernel_helper
def add_remainders_times_hidden(
    listed: RemainderList, count: int, hidden: Float32Array, slots: int, out: Float32Array
) -> None:
    """Add each listed remainder, times its row's hidden state, to its token's gradient.

    This covers `STRIP_PANELS` panels of columns. `hidden` is [panel of columns, slot, lane], and
    `out` is [panel of columns, token, lane].
    """
    for i in range(count):
        factors = broadcast(listed.factors[i])
        slot = listed.slots[i]
        token = listed.tokens[i]
        for panel in range(STRIP_PANELS):
            pairs = load(hidden, (panel * slots + slot) * LANES)
            offset = panel * TILE_PANEL_STRIDE + token * LANES
            store(out, offset, multiply_add_pairs(factors, pairs, load(out, offset)))


# For the hidden states' gradient


@kernel_helper
def round_span(
    workspace: TrainingWorkspace,
    head: RawHead,
    rows: int,
    span: VocabSpan,
    sums: HiddenGradientSums,
) -> None:
    """Round a span's values, apart from the tokens that are large for a row.

    With pairs, tokens 2i and 2i + 1 are then packed into slot i, and the remainders times their
    tokens' weights are added to `sums`. The threads take one panel at a time.
    """
    panels = ceil_div(rows, LANES)
    panel = first_task(workspace.queue, panels)
    while panel < panels:
        values = span.values[panel * span.panel_stride :]
        offsets = range(0, span.token_count * LANES, LANES)
        magnitudes = load(sums.magnitudes, panel * LANES)
        for offset in offsets:
            magnitudes = magnitudes + absolute(load(values, offset))
        store(sums.magnitudes, panel * LANES, magnitudes)
        for offset in offsets:
            store(values, offset, _round_small_terms(load(values, offset), magnitudes))
        if head.uses_gradient_pairs:
            _add_remainders_times_weights(head, rows, span, panel, sums.values)
            _pair_tokens(values, span.token_count)
        panel = next_task(workspace.queue, panels)


@kernel_helper
def _add_remainders_times_weights(
    head: RawHead, rows: int, span: VocabSpan, panel: int, sums: Float32Array
) -> None:
    panels = ceil_div(rows, LANES)
    row_count = min(LANES, rows - panel * LANES)
    for token in range(span.token_count):
        terms = load(span.values, panel * span.panel_stride + token * LANES)
        remainders, lane_mask = _remainders(terms)
        lane_mask &= (1 << row_count) - 1  # The other lanes are padding.
        while lane_mask:
            lane = count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - 1
            remainder = get_lane(remainders, lane)
            for column in range(head.width):
                group, group_column = divmod(column, GROUP_COLUMNS)
                offset = hidden_sums_offset(group, panel, panels) + group_column * LANES
                weight = read_element(head.weight, span.first_token + token, column)
                sums[offset + lane] += remainder * weight


@kernel_helper
def _pair_tokens(values: Float32Array, token_count: int) -> None:
    """Pack one panel's `values` [token, lane] in place, with zeros as padding."""
    for token in range(0, round_up(token_count, 2 * UNROLL), 2):
        first = second = broadcast(0.0)
        if token < token_count:
            first = load(values, token * LANES)
        if token + 1 < token_count:
            second = load(values, (token + 1) * LANES)
        store(values, token // 2 * LANES, _round_and_pack(first, second))
