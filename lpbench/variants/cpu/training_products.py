"""The two matrix products that give training's gradients on CPU.

With G [row, token] as the gradient of the logits, the weight's gradient is G.T @ hidden, and the
hidden states' gradient is G @ weight. Both products use the projection's microkernel with other
matrices as its operands. This file also has the copies into and out of the layouts that they need.

`layout.py` defines block, span, tile and panel. A *strip* is the piece of a result that one call to
the microkernel computes, and a *group* is `GROUP_COLUMNS` consecutive columns of the hidden states.
"""

from .arithmetic import (
    address_of,
    ceil_div,
    copy_to_float32,
    element_bytes,
    read_element,
    read_vector,
    round_up,
    write_element,
    write_vector,
)
from .compiling import kernel, kernel_helper
from .layout import (
    CACHE_LINE_BYTES,
    GROUP_COLUMNS,
    LANES,
    NO_MATRIX,
    TILE_PANEL_STRIDE,
    TILE_TOKENS,
    UNROLL,
    WEIGHT_GRADIENT_COLUMNS,
    Float32Array,
    GradientTarget,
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
from .vectors import broadcast, load, prefetch, store, take_next

_FLOAT32_BYTES = 4
_VECTOR_BYTES = LANES * _FLOAT32_BYTES


@kernel
def pack_block(
    workspace: TrainingWorkspace, hidden: RawMatrix, head: RawHead, block: TrainingBlock
) -> None:
    """Copy a block's hidden states to `block.hidden_by_row` and `block.hidden_by_column`.

    Rows and columns of padding become zero. The threads take one panel at a time.
    """
    panels = ceil_div(block.rows, LANES)
    padded_rows = panels * LANES
    padded_width = round_up(head.width, GROUP_COLUMNS)
    # A slot holds one float32 column or two bfloat16 columns, as `projection.py` expects.
    padded_slots = round_up(slots_per_row(head), UNROLL)
    row_values = workspace.scratch
    panel = take_next(workspace.counter_address)
    while panel < panels:
        for lane in range(LANES):
            row = panel * LANES + lane
            copied_columns = 0
            if row < block.rows:
                copy_to_float32(hidden, block.row_indices[row], 0, head.width, row_values)
                copied_columns = head.width
            for column in range(copied_columns, padded_width):
                row_values[column] = 0

            for slot in range(padded_slots):
                if head.uses_bfloat16_pairs:
                    value = pack_bfloat16_pair(row_values[2 * slot], row_values[2 * slot + 1])
                else:
                    value = row_values[slot]
                block.hidden_by_row[(panel * padded_slots + slot) * LANES + lane] = value
            if len(block.hidden_by_column):
                for column in range(0, padded_width, LANES):
                    offset = column * padded_rows + row * LANES
                    store(block.hidden_by_column, offset, load(row_values, column))
        panel = take_next(workspace.counter_address)


# The weight's gradient

# The sums run over rows. The microkernel's scalars are a tile of G, and the lanes of its vectors
# are columns of the hidden states.
_multiply_strip_over_rows = make_microkernel(
    STRIP_PANELS,
    token_stride=LANES,
    unroll=LANES,
    term_stride=1,
    iteration_stride=TILE_PANEL_STRIDE,
)


@kernel_helper
def add_to_weight_gradient(
    workspace: TrainingWorkspace,
    block: TrainingBlock,
    width: int,
    tile_start: int,
    token_count: int,
    target: GradientTarget,
) -> None:
    """Add G.T @ hidden to the weight's gradient, for the tile of G that is in `workspace.tile`.

    The tile's first token is row `tile_start` of `target`.
    """
    for first_column in range(0, width, WEIGHT_GRADIENT_COLUMNS):
        column_count = min(WEIGHT_GRADIENT_COLUMNS, width - first_column)
        _multiply_over_rows(workspace, block, first_column, column_count, token_count)
        previous = _matrix_from_column(target.previous, first_column)
        out = _matrix_from_column(target.out, first_column)
        for token in range(token_count):
            product = workspace.scratch[token * LANES :]
            _write_row(product, TILE_PANEL_STRIDE, column_count, previous, out, tile_start + token)


@kernel_helper
def _multiply_over_rows(
    workspace: TrainingWorkspace,
    block: TrainingBlock,
    first_column: int,
    column_count: int,
    token_count: int,
) -> None:
    """Fill `workspace.scratch` [panel of columns, token, lane] with columns of G.T @ hidden."""
    rows = round_up(block.rows, LANES)
    # The hidden states of the next panels are prefetched, a little during each strip of the tile.
    prefetch_step = STRIP_PANELS * UNROLL * _VECTOR_BYTES * STRIP_TOKENS // TILE_TOKENS + 1
    for panel in range(0, ceil_div(column_count, LANES), STRIP_PANELS):
        hidden = block.hidden_by_column[(first_column + panel * LANES) * rows :]
        out = workspace.scratch[panel * TILE_PANEL_STRIDE :]
        for offset in range(0, STRIP_PANELS * TILE_PANEL_STRIDE, LANES):
            store(out, offset, broadcast(0.0))
        prefetch_address = hidden.ctypes.data + STRIP_PANELS * rows * _VECTOR_BYTES
        for token in range(0, token_count, STRIP_TOKENS):
            strip = out[token * LANES :]
            gradients = workspace.tile[token * LANES :]
            _multiply_strip_over_rows(
                strip, gradients, hidden, rows * LANES, rows, prefetch_address, prefetch_step
            )
            prefetch_address += prefetch_step * rows // UNROLL


@kernel_helper
def _matrix_from_column(matrix: RawMatrix, first_column: int) -> RawMatrix:
    """Return `matrix[:, first_column:]`. `NO_MATRIX` stays as it is."""
    if not matrix.address:
        return matrix
    address = matrix.address + first_column * matrix.column_stride_bytes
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

# The weights of this many tokens are copied to float32 at a time, for one group of columns.
_STAGED_TOKENS = 256

# The sums run over tokens. The microkernel's scalars are the staged weights, [token, column], with
# columns in the role of its tokens. Its vectors are G.
_multiply_strip_over_tokens = make_microkernel(
    STRIP_PANELS, token_stride=1, term_stride=GROUP_COLUMNS, iteration_stride=UNROLL * GROUP_COLUMNS
)
_multiply_one_panel_over_tokens = make_microkernel(
    1, token_stride=1, term_stride=GROUP_COLUMNS, iteration_stride=UNROLL * GROUP_COLUMNS
)
_STRIP_COLUMNS = STRIP_TOKENS
_GROUP_PANEL_STRIDE = GROUP_COLUMNS * LANES


@kernel
def add_to_hidden_gradient(
    workspace: TrainingWorkspace,
    head: RawHead,
    rows: int,
    span: VocabSpan,
    rescale_factors: Float32Array,
    sums: Float32Array,
) -> None:
    """Add `span.values` @ weight to a block's `sums` [group, panel, column, lane].

    Each row of `sums` is first multiplied by its entry in `rescale_factors`, unless that array is
    empty. The threads take one group at a time.
    """
    panels = ceil_div(rows, LANES)
    weight = head.weight
    group = take_next(workspace.counter_address)
    while group < ceil_div(head.width, GROUP_COLUMNS):
        group_sums = sums[group * panels * _GROUP_PANEL_STRIDE :]
        first_column = group * GROUP_COLUMNS
        column_count = min(GROUP_COLUMNS, head.width - first_column)
        if len(rescale_factors):
            for panel in range(panels):
                factors = load(rescale_factors, panel * LANES)
                for column in range(GROUP_COLUMNS):
                    offset = panel * _GROUP_PANEL_STRIDE + column * LANES
                    store(group_sums, offset, load(group_sums, offset) * factors)

        for start in range(0, span.token_count, _STAGED_TOKENS):
            first_token = span.first_token + start
            token_count = min(_STAGED_TOKENS, span.token_count - start)
            # Copy the weights to float32, with zeros for the tokens and columns of padding.
            for token in range(round_up(token_count, UNROLL)):
                staged_row = workspace.staged_weights[token * GROUP_COLUMNS :]
                copied_columns = column_count if token < token_count else 0
                copy_to_float32(
                    weight, first_token + token, first_column, copied_columns, staged_row
                )
                for column in range(copied_columns, GROUP_COLUMNS):
                    staged_row[column] = 0
            _multiply_over_tokens(
                workspace.staged_weights,
                span,
                start,
                token_count,
                panels,
                column_count,
                group_sums,
                weight,
                address_of(weight, first_token + _STAGED_TOKENS, first_column),
            )
        group = take_next(workspace.counter_address)


@kernel_helper
def _multiply_over_tokens(
    staged_weights: Float32Array,
    span: VocabSpan,
    start: int,
    token_count: int,
    panels: int,
    column_count: int,
    group_sums: Float32Array,
    weight: RawMatrix,
    next_weights_address: int,
) -> None:
    """Add the span's values from its token number `start` on, times `staged_weights`, to a group.

    Meanwhile, prefetch the values of the next panels, and the rows of `weight` that will be staged
    next, which begin at `next_weights_address`. Each strip prefetches an equal share of both.
    """
    depth = round_up(token_count, UNROLL)
    strips_across = ceil_div(column_count, _STRIP_COLUMNS)
    strip_count = ceil_div(panels, STRIP_PANELS) * strips_across
    prefetch_step = ceil_div(STRIP_PANELS * UNROLL * _VECTOR_BYTES, strips_across)
    prefetched_per_strip = ceil_div(_STAGED_TOKENS, strip_count)
    group_bytes = GROUP_COLUMNS * element_bytes(weight.dtype_code)
    prefetched_tokens = 0
    for panel in range(0, panels, STRIP_PANELS):
        values = span.values[panel * span.panel_stride + start * LANES :]
        prefetch_address = values.ctypes.data + STRIP_PANELS * span.panel_stride * _FLOAT32_BYTES
        for column in range(0, column_count, _STRIP_COLUMNS):
            prefetch_end = min(prefetched_tokens + prefetched_per_strip, _STAGED_TOKENS)
            for token in range(prefetched_tokens, prefetch_end):
                for offset in range(0, group_bytes, CACHE_LINE_BYTES):
                    prefetch(next_weights_address + token * weight.row_stride_bytes + offset)
            prefetched_tokens = prefetch_end

            strip = group_sums[panel * _GROUP_PANEL_STRIDE + column * LANES :]
            operands = (strip, staged_weights[column:], values, span.panel_stride, depth)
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
    panel = take_next(workspace.counter_address)
    while panel < panels:
        for lane in range(min(LANES, rows - panel * LANES)):
            for group in range(ceil_div(width, GROUP_COLUMNS)):
                row_sums = sums[(group * panels + panel) * _GROUP_PANEL_STRIDE + lane :]
                for column in range(GROUP_COLUMNS):
                    row_values[group * GROUP_COLUMNS + column] = row_sums[column * LANES]
            _write_row(row_values, LANES, width, NO_MATRIX, out, row_indices[panel * LANES + lane])
        panel = take_next(workspace.counter_address)
