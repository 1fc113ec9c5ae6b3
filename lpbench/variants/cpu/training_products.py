"""The two matrix products that give training's gradients on CPU.

With G [row, token] as the gradient of the logits, the weight's gradient is G.T @ hidden, and the
hidden states' gradient is G @ weight. Both products use the projection's microkernel with other
matrices as its operands. This file also has the copies into and out of the layouts that they need.

`layout.py` defines block, span, tile and panel. A *strip* is the piece of a result that one call to
the microkernel computes, and a *group* is `GROUP_COLUMNS` consecutive columns of the hidden states.

The operands are made of 32-bit *slots*. A slot holds one of the terms that are summed, or two if
the head `uses_gradient_pairs`. `gradient_rounding.py` rounds and packs G.
"""

from .arithmetic import (
    address_of,
    ceil_div,
    copy_to_float32,
    element_bytes,
    hidden_sums_offset,
    read_element,
    read_vector,
    round_up,
    write_element,
    write_vector,
)
from .compiling import kernel, kernel_helper
from .gradient_rounding import add_remainders_times_hidden, pair_rows, round_span, round_tile
from .layout import (
    CACHE_LINE_BYTES,
    GROUP_COLUMNS,
    GROUP_PANEL_STRIDE,
    LANES,
    NO_MATRIX,
    TILE_PANEL_STRIDE,
    TILE_TOKENS,
    UNROLL,
    WEIGHT_GRADIENT_COLUMNS,
    Float32Array,
    GradientTarget,
    HiddenGradientSums,
    Int64Array,
    RawHead,
    RawMatrix,
    TrainingBlock,
    TrainingWorkspace,
    VocabSpan,
)
from .projection import (
    STRIP_PANELS,
    STRIP_TOKENS,
    make_microkernel,
    pack_bfloat16_pair,
    slots_per_row,
)
from .tasks import first_task, next_task
from .vectors import Vector, broadcast, load, pack_pairs, prefetch, read_bfloat16, store

_FLOAT32_BYTES = 4
_VECTOR_BYTES = LANES * _FLOAT32_BYTES


@kernel
def pack_block_by_row(
    workspace: TrainingWorkspace, hidden: RawMatrix, head: RawHead, block: TrainingBlock
) -> None:
    """Copy a block's hidden states to `block.hidden_by_row`, one panel to a thread at a time."""
    padded_slots = round_up(slots_per_row(head), UNROLL)
    row_values = workspace.scratch
    panels = ceil_div(block.rows, LANES)
    panel = first_task(workspace.queue, panels)
    while panel < panels:
        for lane in range(LANES):
            _read_padded_row(hidden, head.width, block, panel * LANES + lane, row_values)
            for slot in range(padded_slots):
                if head.uses_bfloat16_pairs:
                    value = pack_bfloat16_pair(row_values[2 * slot], row_values[2 * slot + 1])
                else:
                    value = row_values[slot]
                block.hidden_by_row[(panel * padded_slots + slot) * LANES + lane] = value
        panel = next_task(workspace.queue, panels)


@kernel
def pack_block_by_column(
    workspace: TrainingWorkspace, hidden: RawMatrix, head: RawHead, block: TrainingBlock
) -> None:
    """Copy a block's hidden states to `block.hidden_by_column` [panel of columns, slot, lane].

    A slot holds one row, or a pair of rows: one from an even panel, and the same lane of the next.
    """
    padded_width = round_up(head.width, GROUP_COLUMNS)
    slots = _slots_per_column(head, block)
    row_values = workspace.scratch
    slot = first_task(workspace.queue, slots)
    while slot < slots:
        out = block.hidden_by_column[slot * LANES :]
        panel, lane = divmod(slot, LANES)
        row = panel * _terms_per_slot(head) * LANES + lane
        _read_padded_row(hidden, head.width, block, row, row_values)
        for column in range(0, padded_width, LANES):
            store(out, column * slots, load(row_values, column))
        if head.uses_gradient_pairs:
            _read_padded_row(hidden, head.width, block, row + LANES, row_values)
            for column in range(0, padded_width, LANES):
                pairs = pack_pairs(load(out, column * slots), load(row_values, column))
                store(out, column * slots, pairs)
        slot = next_task(workspace.queue, slots)


@kernel_helper
def _read_padded_row(
    hidden: RawMatrix, width: int, block: TrainingBlock, row: int, out: Float32Array
) -> None:
    """Copy one of the block's rows to `out`. Rows and columns of padding become zero."""
    copied_columns = 0
    if row < block.rows:
        copy_to_float32(hidden, block.row_indices[row], 0, width, out)
        copied_columns = width
    for column in range(copied_columns, round_up(width, GROUP_COLUMNS)):
        out[column] = 0


@kernel_helper
def _terms_per_slot(head: RawHead) -> int:
    return 2 if head.uses_gradient_pairs else 1


@kernel_helper
def _slots_per_column(head: RawHead, block: TrainingBlock) -> int:
    """Return the number of slots that a column of the block's hidden states fills, with padding."""
    return ceil_div(block.rows, _terms_per_slot(head) * LANES) * LANES


# The weight's gradient

# The sums run over rows. The microkernel's scalars are a tile of G, and the lanes of its vectors
# are columns of the hidden states.
_multiply_strip_over_rows = make_microkernel(
    STRIP_PANELS, token_stride=LANES, run_stride=TILE_PANEL_STRIDE
)


@kernel_helper
def add_to_weight_gradient(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    target_row: int,
    token_count: int,
    target: GradientTarget,
) -> None:
    """Add G.T @ hidden to the weight's gradient, for the tile of G that is in `workspace.tile`.

    The tile's first token is row `target_row` of `target`. The tile may be overwritten.
    """
    panels = ceil_div(block.rows, LANES)
    if head.rounds_gradients:
        round_tile(workspace.tile, panels, token_count)
    remainder_count = pair_rows(workspace, panels, token_count) if head.uses_gradient_pairs else 0
    for first_column in range(0, head.width, WEIGHT_GRADIENT_COLUMNS):
        column_count = min(WEIGHT_GRADIENT_COLUMNS, head.width - first_column)
        previous = _submatrix(target.previous, target_row, first_column)
        out = _submatrix(target.out, target_row, first_column)
        _multiply_over_rows(
            workspace, head, block, first_column, column_count, token_count, remainder_count, out
        )
        for token in range(token_count):
            product = workspace.scratch[token * LANES :]
            _write_row(product, TILE_PANEL_STRIDE, column_count, previous, out, token)


@kernel_helper
def _multiply_over_rows(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    first_column: int,
    column_count: int,
    token_count: int,
    remainder_count: int,
    destination: RawMatrix,
) -> None:
    """Fill `workspace.scratch` [panel of columns, token, lane] with columns of G.T @ hidden.

    Meanwhile, prefetch the memory of `destination` [token, column], where they will be written.
    """
    slots = _slots_per_column(head, block)
    # The hidden states of the next panels are prefetched, a little during each strip of the tile.
    prefetch_step = STRIP_PANELS * UNROLL * _VECTOR_BYTES * STRIP_TOKENS // TILE_TOKENS
    for panel in range(0, ceil_div(column_count, LANES), STRIP_PANELS):
        hidden = block.hidden_by_column[(first_column + panel * LANES) * slots :]
        out = workspace.scratch[panel * TILE_PANEL_STRIDE :]
        for offset in range(0, STRIP_PANELS * TILE_PANEL_STRIDE, LANES):
            store(out, offset, broadcast(0.0))
        prefetch_address = hidden.ctypes.data + STRIP_PANELS * slots * _VECTOR_BYTES
        for token in range(0, token_count, STRIP_TOKENS):
            for row in range(token, token + STRIP_TOKENS):
                for column in range(panel * LANES, (panel + STRIP_PANELS) * LANES, LANES):
                    prefetch(address_of(destination, row, column))
            strip = out[token * LANES :]
            gradients = workspace.tile[token * LANES :]
            operands = (strip, gradients, hidden, slots * LANES, slots, head.uses_gradient_pairs)
            _multiply_strip_over_rows(*operands, prefetch_address, prefetch_step)
            prefetch_address += prefetch_step * slots // UNROLL
        add_remainders_times_hidden(workspace.remainders, remainder_count, hidden, slots, out)


@kernel_helper
def _submatrix(matrix: RawMatrix, first_row: int, first_column: int) -> RawMatrix:
    """Return `matrix[first_row:, first_column:]`. `NO_MATRIX` stays as it is."""
    if not matrix.address:
        return matrix
    address = address_of(matrix, first_row, first_column)
    return RawMatrix(
        address, matrix.row_stride_bytes, matrix.column_stride_bytes, matrix.dtype_code
    )


@kernel_helper
def _write_row(
    source: Float32Array,
    vector_stride: int,
    column_count: int,
    previous: RawMatrix,
    out: RawMatrix,
    row: int,
) -> None:
    """Set `out[row, :column_count]` to the values in `source`, plus `previous[row]` if given.

    `source` holds the row as vectors of `LANES` columns, which start `vector_stride` floats apart.
    The rows of `previous` and `out` must be contiguous.
    """
    out_address = out.address + row * out.row_stride_bytes
    column_bytes = element_bytes(out.dtype_code)
    full_vectors = column_count // LANES
    for vector in range(full_vectors):
        column = vector * LANES
        values = load(source, vector * vector_stride)
        if previous.address:
            values = values + read_vector(address_of(previous, row, column), previous.dtype_code)
        write_vector(out_address + column * column_bytes, out.dtype_code, values)
    for lane in range(column_count % LANES):
        column = full_vectors * LANES + lane
        value = source[full_vectors * vector_stride + lane]
        if previous.address:
            value += read_element(previous, row, column)
        write_element(out_address + column * column_bytes, out.dtype_code, value)


# The hidden states' gradient

# This many slots of each of a group's columns are copied from the weight at a time.
_STAGED_SLOTS = 256

# The sums run over tokens. The microkernel's scalars are the staged weights, [slot, column], with
# columns in the role of its tokens. Its vectors are G.
_multiply_strip_over_tokens = make_microkernel(
    STRIP_PANELS, token_stride=1, term_stride=GROUP_COLUMNS, run_stride=LANES * GROUP_COLUMNS
)
_multiply_one_panel_over_tokens = make_microkernel(
    1, token_stride=1, term_stride=GROUP_COLUMNS, run_stride=LANES * GROUP_COLUMNS
)
_STRIP_COLUMNS = STRIP_TOKENS


@kernel_helper
def rescale_hidden_gradient(
    sums: HiddenGradientSums, width: int, rows: int, panel: int, factors: Vector
) -> None:
    """Multiply one panel of a block's `sums` by its rows' factors."""
    store(sums.magnitudes, panel * LANES, load(sums.magnitudes, panel * LANES) * factors)
    panels = ceil_div(rows, LANES)
    for group in range(ceil_div(width, GROUP_COLUMNS)):
        start = hidden_sums_offset(group, panel, panels)
        for offset in range(start, start + GROUP_PANEL_STRIDE, LANES):
            store(sums.values, offset, load(sums.values, offset) * factors)


@kernel_helper
def add_to_hidden_gradient(
    workspace: TrainingWorkspace,
    head: RawHead,
    rows: int,
    span: VocabSpan,
    sums: HiddenGradientSums,
) -> None:
    """Add `span.values` @ weight to a block's `sums`. The threads take one group at a time."""
    if head.rounds_gradients:
        round_span(workspace, head, rows, span, sums)
    panels = ceil_div(rows, LANES)
    weight = head.weight
    staged_tokens = _STAGED_SLOTS * _terms_per_slot(head)
    groups = ceil_div(head.width, GROUP_COLUMNS)
    group = first_task(workspace.queue, groups)
    while group < groups:
        group_sums = sums.values[hidden_sums_offset(group, 0, panels) :]
        first_column = group * GROUP_COLUMNS
        column_count = min(GROUP_COLUMNS, head.width - first_column)
        for start in range(0, span.token_count, staged_tokens):
            first_token = span.first_token + start
            token_count = min(staged_tokens, span.token_count - start)
            depth = round_up(ceil_div(token_count, _terms_per_slot(head)), UNROLL)
            staged = workspace.staged_weights
            if head.uses_gradient_pairs:
                _stage_pairs(weight, first_token, token_count, first_column, column_count, staged)
            else:
                _stage_float32(weight, first_token, token_count, first_column, column_count, staged)
            if start + staged_tokens < span.token_count:
                next_weights = address_of(weight, first_token + staged_tokens, first_column)
            else:
                # If the threads keep pace with each other, this thread's next group starts here.
                next_column = first_column + workspace.queue.threads * GROUP_COLUMNS
                next_weights = address_of(weight, span.first_token, next_column)
            _multiply_over_tokens(
                staged,
                head,
                span,
                start // _terms_per_slot(head),
                depth,
                panels,
                column_count,
                group_sums,
                next_weights,
            )
        group = next_task(workspace.queue, groups)


@kernel_helper
def _stage_float32(
    weight: RawMatrix,
    first_token: int,
    token_count: int,
    first_column: int,
    column_count: int,
    out: Float32Array,
) -> None:
    """Copy a group's weights to `out` [token, column]. Tokens and columns of padding become 0."""
    for token in range(round_up(token_count, UNROLL)):
        staged_row = out[token * GROUP_COLUMNS :]
        copied_columns = column_count if token < token_count else 0
        copy_to_float32(weight, first_token + token, first_column, copied_columns, staged_row)
        for column in range(copied_columns, GROUP_COLUMNS):
            staged_row[column] = 0


@kernel_helper
def _stage_pairs(
    weight: RawMatrix,
    first_token: int,
    token_count: int,
    first_column: int,
    column_count: int,
    out: Float32Array,
) -> None:
    """Copy a group's bfloat16 weights to `out` [pair of tokens, column], padded with zeros."""
    is_contiguous = weight.column_stride_bytes == element_bytes(weight.dtype_code)
    vectorised_slots = token_count // 2 if is_contiguous else 0
    vectorised_columns = column_count - column_count % LANES
    # This loop is kept short, so that the CPU waits for many reads at once.
    for slot in range(vectorised_slots):
        for column in range(0, vectorised_columns, LANES):
            address = address_of(weight, first_token + 2 * slot, first_column + column)
            first = read_bfloat16(address)
            second = read_bfloat16(address + weight.row_stride_bytes)
            store(out, slot * GROUP_COLUMNS + column, pack_pairs(first, second))

    for slot in range(round_up(ceil_div(token_count, 2), UNROLL)):
        for column in range(vectorised_columns if slot < vectorised_slots else 0, GROUP_COLUMNS):
            first_value = second_value = 0.0
            token = first_token + 2 * slot
            if column < column_count and 2 * slot < token_count:
                first_value = read_element(weight, token, first_column + column)
            if column < column_count and 2 * slot + 1 < token_count:
                second_value = read_element(weight, token + 1, first_column + column)
            out[slot * GROUP_COLUMNS + column] = pack_bfloat16_pair(first_value, second_value)


@kernel_helper
def _multiply_over_tokens(
    staged_weights: Float32Array,
    head: RawHead,
    span: VocabSpan,
    first_slot: int,
    depth: int,
    panels: int,
    column_count: int,
    group_sums: Float32Array,
    next_weights_address: int,
) -> None:
    """Add `depth` slots of the span's values, from `first_slot` on, times `staged_weights`.

    Meanwhile, prefetch the values of the next panels, and the rows of the weight that will be
    staged next, from `next_weights_address` on. Each strip prefetches an equal share of both.
    """
    weight = head.weight
    staged_tokens = _STAGED_SLOTS * _terms_per_slot(head)
    strips_across = ceil_div(column_count, _STRIP_COLUMNS)
    strip_count = ceil_div(panels, STRIP_PANELS) * strips_across
    prefetch_step = ceil_div(STRIP_PANELS * UNROLL * _VECTOR_BYTES, strips_across)
    prefetched_per_strip = ceil_div(staged_tokens, strip_count)
    group_bytes = GROUP_COLUMNS * element_bytes(weight.dtype_code)
    prefetched_tokens = 0
    for panel in range(0, panels, STRIP_PANELS):
        values = span.values[panel * span.panel_stride + first_slot * LANES :]
        prefetch_address = values.ctypes.data + STRIP_PANELS * span.panel_stride * _FLOAT32_BYTES
        for column in range(0, column_count, _STRIP_COLUMNS):
            prefetch_end = min(prefetched_tokens + prefetched_per_strip, staged_tokens)
            for token in range(prefetched_tokens, prefetch_end):
                for offset in range(0, group_bytes, CACHE_LINE_BYTES):
                    prefetch(next_weights_address + token * weight.row_stride_bytes + offset)
            prefetched_tokens = prefetch_end

            strip = group_sums[panel * GROUP_PANEL_STRIDE + column * LANES :]
            weights = staged_weights[column:]
            operands = (strip, weights, values, span.panel_stride, depth, head.uses_gradient_pairs)
            if panel + STRIP_PANELS <= panels:
                _multiply_strip_over_tokens(*operands, prefetch_address, prefetch_step)
            else:
                _multiply_one_panel_over_tokens(*operands, prefetch_address, prefetch_step)
            prefetch_address += prefetch_step * depth // UNROLL


@kernel
def write_hidden_gradient(
    workspace: TrainingWorkspace,
    sums: Float32Array,
    width: int,
    row_indices: Int64Array,
    out: RawMatrix,
) -> None:
    """Write a block's `sums` [group, panel, column, lane] to the rows `row_indices` of `out`."""
    rows = len(row_indices)
    panels = ceil_div(rows, LANES)
    row_values = workspace.scratch
    panel = first_task(workspace.queue, panels)
    while panel < panels:
        for lane in range(min(LANES, rows - panel * LANES)):
            for group in range(ceil_div(width, GROUP_COLUMNS)):
                row_sums = sums[hidden_sums_offset(group, panel, panels) + lane :]
                for column in range(GROUP_COLUMNS):
                    row_values[group * GROUP_COLUMNS + column] = row_sums[column * LANES]
            _write_row(row_values, LANES, width, NO_MATRIX, out, row_indices[panel * LANES + lane])
        panel = next_task(workspace.queue, panels)
