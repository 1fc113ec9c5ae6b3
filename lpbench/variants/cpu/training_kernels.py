"""The training kernels on CPU that compute logits, softmax sums and the logits' gradients.

`sweep_forward` and `sweep_backward` take one block of rows through the spans of the vocabulary. All
threads run the same kernel at once, and `tasks.py` gives each its tiles of tokens or panels of
rows. No result depends on which thread computed it. `layout.py` defines block, span, tile and
panel.

A row's *chosen* tokens are those whose logprobs the caller asked for, and its *anchor* is the first
chosen token that is not ignored. The softmax's sums omit the anchor so that 1 - p stays accurate
when the anchor's probability p is near 1: the sum over the other tokens then gives 1 - p directly,
with no subtraction.
"""

import math
from typing import Any

import numpy as np

from .arithmetic import (
    add_exponentials,
    address_of,
    ceil_div,
    exp,
    read_element,
    read_normaliser,
    read_vector,
    round_up,
    write_element,
    write_vector,
)
from .compiling import kernel, kernel_helper
from .layout import (
    LANES,
    TILE_PANEL_STRIDE,
    TILE_TOKENS,
    UNROLL,
    BlockGradientTerms,
    BlockSums,
    Float32Array,
    Float64Array,
    GradientTarget,
    HiddenGradientSums,
    InvariantSums,
    RawHead,
    RawMatrix,
    TrainingBlock,
    TrainingWorkspace,
    VocabSpan,
    VocabSpans,
)
from .projection import finish_logits, multiply_in_panels
from .tasks import first_task, next_task
from .training_products import (
    add_to_hidden_gradient,
    add_to_weight_gradient,
    rescale_hidden_gradient,
)
from .vectors import (
    Vector,
    broadcast,
    get_lane,
    load,
    maximum,
    multiply_add,
    store,
    sum_lanes,
    where_less,
)

# A term below e**-69 counts as 0, which keeps the matrix products clear of slow denormals.
_MIN_EXPONENT = -69.0


# Forward


@kernel
def sweep_forward(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    spans: VocabSpans,
    saved_logits: RawMatrix,
    sums: BlockSums,
    invariant_sums: InvariantSums,
    direction: HiddenGradientSums,
) -> None:
    """Add the spans to a block's `sums`, and to `invariant_sums` and `direction` unless empty."""
    for index in range(len(spans.boundaries) - 1):
        span = _span_at(spans, index)
        _compute_span_logits(workspace, head, block, span, saved_logits)
        if len(invariant_sums.maxima):
            # This must run before `_add_span_to_sums` removes the anchors from the span.
            maxima, totals = invariant_sums.maxima[index], invariant_sums.totals[index]
            _sum_span_invariantly(workspace, block, span, maxima, totals)
        _add_span_to_sums(workspace, head, block, span, sums, direction)
        if len(direction.values):
            add_to_hidden_gradient(workspace, head, block.rows, span, direction)


@kernel_helper
def _compute_span_logits(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    span: VocabSpan,
    saved_logits: RawMatrix,
) -> None:
    """Fill `span.values` with logits, and also `saved_logits` [panel, token * lane] if given."""
    panels = ceil_div(block.rows, LANES)
    tiles = ceil_div(span.token_count, TILE_TOKENS)
    tile = first_task(workspace.queue, tiles)
    while tile < tiles:
        tile_start = tile * TILE_TOKENS
        first_token = span.first_token + tile_start
        token_count = min(TILE_TOKENS, span.token_count - tile_start)
        _compute_tile_logits(workspace, head, block, first_token, token_count)
        _copy_tile_to_span(workspace.tile, panels, tile_start, token_count, span)
        if saved_logits.address:
            for panel in range(panels):
                for token in range(token_count):
                    logits = load(workspace.tile, panel * TILE_PANEL_STRIDE + token * LANES)
                    address = address_of(saved_logits, panel, (first_token + token) * LANES)
                    write_vector(address, saved_logits.dtype_code, logits)
        tile = next_task(workspace.queue, tiles)


@kernel_helper
def _add_span_to_sums(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    span: VocabSpan,
    sums: BlockSums,
    direction: HiddenGradientSums,
) -> None:
    """Add the logits in `span.values` to the block's running `sums`.

    Unless `direction` is empty, it is rescaled as the sums are, and each logit is replaced by its
    term of the sum of exponentials, times the derivative of the soft cap. `add_to_hidden_gradient`
    then adds those terms times the weights to `direction`.
    """
    panels = ceil_div(block.rows, LANES)
    panel = first_task(workspace.queue, panels)
    while panel < panels:
        first_row = panel * LANES
        logits = span.values[panel * span.panel_stride :]  # [token, lane]
        _record_chosen_and_remove_anchors(logits, block, first_row, span, sums)

        maxima = load(sums.maxima, first_row)
        for offset in range(0, span.token_count * LANES, LANES):
            maxima = maximum(maxima, load(logits, offset))
        _rescale_sums(sums, block, first_row, maxima, workspace.scratch)
        if len(direction.values):
            factors = load(workspace.scratch, 0)
            rescale_hidden_gradient(direction, head.width, block.rows, panel, factors)

        # Each tile is summed by itself in float32, because short sums lose less to rounding.
        inverse_temperatures = load(block.inverse_temperatures, first_row)
        for tile_start in range(0, span.token_count, TILE_TOKENS):
            tile_end = min(tile_start + TILE_TOKENS, span.token_count)
            totals = broadcast(0.0)
            weighted_totals = broadcast(0.0)
            for offset in range(tile_start * LANES, tile_end * LANES, LANES):
                logit = load(logits, offset)
                term, exponent = _exp_and_exponent((logit - maxima) * inverse_temperatures)
                totals = totals + term
                weighted_totals = multiply_add(term, exponent, weighted_totals)
                if len(direction.values):
                    if head.softcap:
                        # A term of 0 must stay 0: the derivative at the anchor's -inf is infinite.
                        with_derivative = term * _softcap_derivative(head, logit)
                        term = where_less(broadcast(0.0), term, with_derivative, term)
                    store(logits, offset, term)
            for lane in range(LANES):
                sums.totals[first_row + lane] += get_lane(totals, lane)
                sums.weighted_totals[first_row + lane] += get_lane(weighted_totals, lane)
        panel = next_task(workspace.queue, panels)


@kernel_helper
def _record_chosen_and_remove_anchors(
    logits: Float32Array, block: TrainingBlock, first_row: int, span: VocabSpan, sums: BlockSums
) -> None:
    """Copy one panel's chosen logits to `sums`, and then set its anchors' logits to -inf."""
    for lane in range(min(LANES, block.rows - first_row)):
        row = first_row + lane
        for choice in range(block.token_ids.shape[1]):
            token = block.token_ids[row, choice] - span.first_token
            if 0 <= token < span.token_count:
                sums.chosen_logits[row, choice] = logits[token * LANES + lane]
        anchor = block.anchors[row] - span.first_token
        if 0 <= anchor < span.token_count:
            logits[anchor * LANES + lane] = -math.inf


@kernel_helper
def _rescale_sums(
    sums: BlockSums, block: TrainingBlock, first_row: int, new_maxima: Vector, factors: Float32Array
) -> None:
    """Make one panel's sums relative to `new_maxima`, and put the rows' `factors` in that array."""
    for lane in range(LANES):
        row = first_row + lane
        change = np.float64(sums.maxima[row]) - get_lane(new_maxima, lane)
        # Every earlier exponent x becomes x + shift.
        shift = change * block.inverse_temperatures[row]
        factor = math.exp(shift) if shift > _MIN_EXPONENT else 0.0
        sums.weighted_totals[row] = factor * (sums.weighted_totals[row] + shift * sums.totals[row])
        sums.totals[row] *= factor
        factors[lane] = factor
    store(sums.maxima, first_row, new_maxima)


# Forward with `batch_invariant`


@kernel_helper
def _sum_span_invariantly(
    workspace: TrainingWorkspace,
    block: TrainingBlock,
    span: VocabSpan,
    maxima: Float32Array,
    totals: Float64Array,
) -> None:
    """Compute each row's largest logit and sum of exponentials over this span alone.

    The sum runs tile by tile and includes the anchor, exactly as `prompt_logprobs` sums a part of
    the vocabulary, so the two operations give the same bits.
    """
    panels = ceil_div(block.rows, LANES)
    panel = first_task(workspace.queue, panels)
    while panel < panels:
        first_row = panel * LANES
        for tile_start in range(0, span.token_count, TILE_TOKENS):
            logits = span.values[panel * span.panel_stride + tile_start * LANES :]
            token_count = min(TILE_TOKENS, span.token_count - tile_start)
            new_maxima = load(maxima, first_row)
            for offset in range(0, token_count * LANES, LANES):
                new_maxima = maximum(new_maxima, load(logits, offset))
            add_exponentials(
                logits,
                token_count,
                first_row,
                new_maxima,
                block.inverse_temperatures,
                maxima,
                totals,
            )
        panel = next_task(workspace.queue, panels)


@kernel
def write_invariant_entropy(
    sums: BlockSums, anchor_logprobs: Float64Array, normalisers: Float64Array, out: Float32Array
) -> None:
    """Fill `out` with each row's entropy: minus the sum of p log p over the anchor and the rest."""
    for row in range(len(out)):
        row_maximum, inverse_temperature, log_total = read_normaliser(normalisers, row)
        # A token whose exponent in `sums` is x has the logprob x + shift.
        shift = (sums.maxima[row] - row_maximum) * inverse_temperature - log_total
        other_terms = math.exp(shift) * (sums.weighted_totals[row] + shift * sums.totals[row])
        logprob = anchor_logprobs[row]
        anchor_term = 0.0 if logprob == -math.inf else math.exp(logprob) * logprob
        out[row] = 0.0 - anchor_term - other_terms  # Starting from 0.0 avoids a result of -0.0.


# Backward


@kernel
def sweep_backward(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    spans: VocabSpans,
    saved_logits: RawMatrix,
    terms: BlockGradientTerms,
    weight_target: GradientTarget,
    bias_target: GradientTarget,
    hidden_sums: HiddenGradientSums,
) -> None:
    """Add a block's terms for the spans to each of the three gradients that is needed."""
    for index in range(len(spans.boundaries) - 1):
        span = _span_at(spans, index)
        target_row = span.first_token - spans.boundaries[0]
        _compute_span_gradients(
            workspace,
            head,
            block,
            span,
            saved_logits,
            terms,
            weight_target,
            bias_target,
            target_row,
        )
        if len(hidden_sums.values):
            add_to_hidden_gradient(workspace, head, block.rows, span, hidden_sums)


@kernel_helper
def _compute_span_gradients(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    span: VocabSpan,
    saved_logits: RawMatrix,
    terms: BlockGradientTerms,
    weight_target: GradientTarget,
    bias_target: GradientTarget,
    first_target_row: int,
) -> None:
    """Compute the gradients of a span's logits, and add them into those of the weight and the bias.

    The logits are read from `saved_logits` if it is given, and otherwise computed again. Their
    gradients are also left in `span.values`, unless that is empty because the hidden states need no
    gradient. The span's first token is row `first_target_row` of the targets.
    """
    panels = ceil_div(block.rows, LANES)
    tiles = ceil_div(span.token_count, TILE_TOKENS)
    tile = first_task(workspace.queue, tiles)
    while tile < tiles:
        tile_start = tile * TILE_TOKENS
        first_token = span.first_token + tile_start
        token_count = min(TILE_TOKENS, span.token_count - tile_start)
        if not saved_logits.address:
            _compute_tile_logits(workspace, head, block, first_token, token_count)
        for panel in range(panels):
            values = workspace.tile[panel * TILE_PANEL_STRIDE :]  # [token, lane]
            if saved_logits.address:
                for token in range(token_count):
                    address = address_of(saved_logits, panel, (first_token + token) * LANES)
                    store(values, token * LANES, read_vector(address, saved_logits.dtype_code))
            _replace_logits_by_gradients(
                values,
                head,
                block,
                terms,
                panel * LANES,
                first_token,
                token_count,
                workspace.scratch,
            )

        if len(span.values):
            _copy_tile_to_span(workspace.tile, panels, tile_start, token_count, span)
        target_row = first_target_row + tile_start
        if bias_target.out.address:
            _add_to_bias_gradient(workspace.tile, panels, target_row, token_count, bias_target)
        if weight_target.out.address:  # This comes last, since it may overwrite the tile.
            add_to_weight_gradient(workspace, head, block, target_row, token_count, weight_target)
        tile = next_task(workspace.queue, tiles)


@kernel_helper
def _replace_logits_by_gradients(
    values: Float32Array,
    head: RawHead,
    block: TrainingBlock,
    terms: BlockGradientTerms,
    first_row: int,
    first_token: int,
    token_count: int,
    softcap_derivatives: Float32Array,
) -> None:
    """Replace one panel's logits, `values` [token, lane], by their gradients.

    `BlockGradientTerms` gives the formula. `softcap_derivatives` is scratch memory.
    """
    maxima = load(terms.maxima, first_row)
    inverse_temperatures = load(block.inverse_temperatures, first_row)
    log_totals = load(terms.log_totals, first_row)
    constant = load(terms.constant, first_row)
    linear = load(terms.linear, first_row)
    for offset in range(0, token_count * LANES, LANES):
        logit = load(values, offset)
        if head.softcap:
            store(softcap_derivatives, offset, _softcap_derivative(head, logit))
        logprob = (logit - maxima) * inverse_temperatures - log_totals
        probability, finite_logprob = _exp_and_exponent(logprob)
        store(values, offset, probability * multiply_add(linear, finite_logprob, constant))

    row_count = min(LANES, block.rows - first_row)
    for lane in range(row_count):
        row = first_row + lane
        anchor = block.anchors[row] - first_token
        if 0 <= anchor < token_count:
            values[anchor * LANES + lane] = terms.anchor_gradients[row]
        for choice in range(block.token_ids.shape[1]):
            token = block.token_ids[row, choice] - first_token
            if 0 <= token < token_count:
                values[token * LANES + lane] += terms.chosen_gradients[row, choice]

    if head.softcap:
        for offset in range(0, token_count * LANES, LANES):
            store(values, offset, load(values, offset) * load(softcap_derivatives, offset))
    # Lanes of padding may hold anything, and the head's gradients are sums over all lanes.
    for lane in range(row_count, LANES):
        for token in range(token_count):
            values[token * LANES + lane] = 0


@kernel_helper
def _add_to_bias_gradient(
    tile: Float32Array, panels: int, target_row: int, token_count: int, target: GradientTarget
) -> None:
    """Sum a tile of the logits' gradients over its rows, and add that to the bias's gradient."""
    for token in range(token_count):
        totals = broadcast(0.0)
        for panel in range(panels):
            totals = totals + load(tile, panel * TILE_PANEL_STRIDE + token * LANES)
        gradient = sum_lanes(totals)
        row = target_row + token
        if target.previous.address:
            gradient += read_element(target.previous, row, 0)
        write_element(address_of(target.out, row, 0), target.out.dtype_code, gradient)


# Helpers for both passes


@kernel_helper
def _span_at(spans: VocabSpans, index: int) -> VocabSpan:
    first_token = spans.boundaries[index]
    token_count = spans.boundaries[index + 1] - first_token
    return VocabSpan(first_token, token_count, spans.values, spans.panel_stride)


@kernel_helper
def _compute_tile_logits(
    workspace: TrainingWorkspace,
    head: RawHead,
    block: TrainingBlock,
    first_token: int,
    token_count: int,
) -> None:
    """Fill `workspace.tile` with the block's logits for these tokens."""
    panels = ceil_div(block.rows, LANES)
    first_panel: Any = np.int64(0)  # numba would compile the product again for a literal 0.
    hidden = block.hidden_by_row
    staged_weights = workspace.staged_weights
    tile = workspace.tile
    multiply_in_panels(
        head, hidden, staged_weights, tile, first_token, token_count, first_panel, panels
    )
    for panel in range(panels):
        finish_logits(head, tile[panel * TILE_PANEL_STRIDE :], first_token, token_count)


@kernel_helper
def _copy_tile_to_span(
    tile: Float32Array, panels: int, tile_start: int, token_count: int, span: VocabSpan
) -> None:
    """Copy a tile to `span.values`, where it starts at the span's token number `tile_start`."""
    # In float32, `add_to_hidden_gradient` sums over tokens in a loop that is unrolled by 2.
    # So an odd number of tokens is padded with one token of zeros. With an even number,
    # `last_token` is a real token, and the copy below overwrites its zeros.
    last_token = round_up(token_count, UNROLL) - 1
    for panel in range(panels):
        values = span.values[panel * span.panel_stride + tile_start * LANES :]
        store(values, last_token * LANES, broadcast(0.0))
        for offset in range(0, token_count * LANES, LANES):
            store(values, offset, load(tile, panel * TILE_PANEL_STRIDE + offset))


@kernel_helper
def _exp_and_exponent(x: Vector) -> tuple[Vector, Vector]:
    """Return exp(x) and x. Where x is below `_MIN_EXPONENT`, return 0 and `_MIN_EXPONENT`.

    The two results can then be multiplied even if x is -inf.
    """
    min_exponent = broadcast(_MIN_EXPONENT)
    return where_less(x, min_exponent, broadcast(0.0), exp(x)), maximum(x, min_exponent)


@kernel_helper
def _softcap_derivative(head: RawHead, logit: Vector) -> Vector:
    """Return the soft cap's derivative, 1 - tanh**2, from a logit that is capped and scaled."""
    tanh = logit * broadcast(1 / (head.softcap * head.scale))
    return (broadcast(1.0) - tanh) * (broadcast(1.0) + tanh)
