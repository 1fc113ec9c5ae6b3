"""Finding each row's top k tokens on CPU, in order, with equal logits lowest id first.

There are two methods. For a small k, each thread collects *candidates* while it scans the
vocabulary: the logits that may still be among the top k. For a large k, all of a row's logits are
stored and then sorted.

Both methods use *keys*. A key packs a logit and its token id into one int64, in such a way that
ascending keys mean descending logits, and ascending ids among equal logits.

In the hot loops, indices are cast to `np.uint64` so that numba leaves out its check for negative
indices.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .arithmetic import read_normaliser
from .compiling import kernel, kernel_helper
from .layout import (
    BFLOAT16,
    FLOAT32,
    LANES,
    RADIX_BITS,
    CandidateLayout,
    Float32Array,
    Float64Array,
    Int32Array,
    Int64Array,
    PromptWorkspace,
    Uint32Array,
)
from .vectors import (
    broadcast,
    count_trailing_zeros,
    float_from_bits,
    float_to_bits,
    get_lane,
    load,
    mask_of_greater,
    take_next,
    where_less,
)

# Keys


@kernel_helper
def _make_key(logit: float, token: int) -> int:
    """Return a key, with the logit in its upper 32 bits and the token id in its lower 32."""
    bits = float_to_bits(logit + np.float32(0))  # Adding 0 turns -0 into 0, so that the two tie.
    descending = ~_flip_if_negative(bits)
    return (descending << 32) | token


@kernel_helper
def _logit_of_key(key: int) -> float:
    descending = key >> 32
    return float_from_bits(_flip_if_negative(~descending))


@kernel_helper
def _flip_if_negative(bits: int) -> int:
    """Convert a float32's bits to an integer that sorts as the float does, or convert back.

    The bits of negative floats sort in reverse, so all of their bits but the sign are flipped.
    """
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel_helper
def _write_top_k(
    sorted_keys: Int64Array,
    normaliser: tuple[float, float, float],
    top_ids: Int32Array,
    top_logprobs: Float32Array,
) -> None:
    """Fill one row's `top_ids` and `top_logprobs` from the first of its sorted keys."""
    maximum, inverse_temperature, log_total = normaliser
    for i in range(len(top_ids)):
        key = sorted_keys[i]
        top_ids[i] = key & 0xFFFFFFFF
        top_logprobs[i] = (_logit_of_key(key) - maximum) * inverse_temperature - log_total


# For a small k: candidates


@kernel_helper
def collect_candidates(
    logits: Float32Array,
    first_token: int,
    token_count: int,
    first_row: int,
    row_count: int,
    workspace: PromptWorkspace,
    layout: CandidateLayout,
) -> None:
    """Add the `logits` [token, lane] that are above their row's threshold to a thread's candidates.

    Lane 0 belongs to `first_row`. When a row has no room for more candidates, it drops all but its
    best k, and the worst of those becomes its threshold.
    """
    for token in range(token_count):
        thresholds = load(workspace.thresholds, first_row)
        lane_mask = mask_of_greater(load(logits, token * LANES), thresholds)
        lane_mask &= (1 << row_count) - 1  # The other lanes are padding.
        while lane_mask:
            lane = count_trailing_zeros(lane_mask)
            lane_mask &= lane_mask - 1  # This clears that lane's bit.
            row = first_row + lane
            row_start = row * layout.row_stride
            count = workspace.candidate_counts[row]
            key = _make_key(logits[token * LANES + lane], first_token + token)
            workspace.candidates[row_start + count] = key
            count += 1
            if count == layout.capacity:
                _quickselect(workspace.candidates[row_start:], count, layout.k)
                worst_kept_key = workspace.candidates[row_start + layout.k - 1]
                workspace.thresholds[row] = _logit_of_key(worst_kept_key)
                count = layout.k
            workspace.candidate_counts[row] = count


@kernel
def merge_candidates(candidates: Int64Array, candidate_counts: Int64Array, k: int) -> None:
    """Move the best k of all threads' candidates to the front of each row, in no special order.

    `candidates` is [row, thread * capacity], and `candidate_counts` is [thread, row].
    """
    threads = len(candidate_counts)
    capacity = candidates.shape[1] // threads
    for row in range(len(candidates)):
        keys = candidates[row]
        count: Any = np.int64(0)  # numba would compile `_quickselect` again for a literal 0.
        for thread in range(threads):
            for i in range(candidate_counts[thread, row]):
                keys[count] = keys[thread * capacity + i]
                count += 1
        _quickselect(keys, count, k)


@kernel
def write_candidates(
    sorted_keys: Int64Array, normalisers: Float64Array, ids: Int32Array, logprobs: Float32Array
) -> None:
    """Write each row's top k to the outputs, after column 0, which is for the scored token."""
    for row in range(len(ids)):
        normaliser = read_normaliser(normalisers, row)
        _write_top_k(sorted_keys[row], normaliser, ids[row, 1:], logprobs[row, 1:])


@kernel_helper
def _quickselect(keys: Int64Array, count: int, k: int) -> None:
    """Move the k smallest of the first `count` keys to the front, with the k-th at index k - 1.

    The keys must be distinct.
    """
    low = 0
    high = count - 1
    random_bits = count
    while low < high:
        # The pivot is pseudo-random, because logits that only rise or only fall would be the worst
        # case for a fixed one. These are the constants of C's usual 31-bit `rand`.
        random_bits = (random_bits * 1103515245 + 12345) & 0x7FFFFFFF
        pivot_index = low + ((random_bits * (high - low + 1)) >> 31)
        pivot = keys[pivot_index]
        keys[pivot_index] = keys[high]
        # The keys before `boundary` are smaller than the pivot. Every key is swapped, whatever its
        # value, so that the loop has no branch for the CPU to mispredict.
        boundary = low
        for i in range(low, high):
            key = keys[np.uint64(i)]
            keys[np.uint64(i)] = keys[np.uint64(boundary)]
            keys[np.uint64(boundary)] = key
            boundary += key < pivot
        keys[high] = keys[boundary]
        keys[boundary] = pivot
        # If the pivot landed on index k - 1, both conditions hold and the loop ends.
        if boundary >= k - 1:
            high = boundary - 1
        if boundary <= k - 1:
            low = boundary + 1


# For a large k: sorting whole rows


class SortScratch(NamedTuple):
    """A `SortScratch` is one thread's memory for sorting, viewed as three dtypes."""

    as_int64: Int64Array
    as_uint32: Uint32Array
    as_float32: Float32Array


@kernel
def sort_rows(
    full_logits: Float32Array,
    first_column: int,
    dtype_code: int,
    scratch: SortScratch,
    normalisers: Float64Array,
    output_normalisers: Float64Array,
    ids: Int32Array,
    logprobs: Float32Array,
    next_row: Int64Array,
) -> None:
    """Sort rows of logits, and write their top k to `ids` and `logprobs` after column 0.

    Several threads run this at once, and take rows from the counter `next_row`. The logits start at
    `first_column` of `full_logits`, which may be `logprobs` itself. `dtype_code` is the dtype that
    the logits were rounded to. `normalisers` has each row's true maximum and log_total, and
    `output_normalisers` converts a logit to the value that is written. The two arrays differ only
    for a shard, whose outputs are logits.
    """
    row = take_next(next_row.ctypes.data)
    while row < len(ids):
        logits = full_logits[row, first_column:]
        top_ids = ids[row, 1:]
        top_logprobs = logprobs[row, 1:]
        output_normaliser = read_normaliser(output_normalisers, row)

        # The radix sort takes any row, but two other sorts are faster for the rows that suit them.
        largest_logit, _, own_log_total = read_normaliser(normalisers, row)
        may_hold_nan = math.isnan(own_log_total)
        is_sorted = False
        if dtype_code == FLOAT32 and not may_hold_nan:
            is_sorted = _try_bucket_sort(logits, largest_logit, scratch)
        elif dtype_code == BFLOAT16 and not may_hold_nan and len(logits) >= _MIN_COUNTED_TOKENS:
            _counting_sort(logits, scratch)
            is_sorted = True

        if is_sorted:
            maximum, inverse_temperature, log_total = output_normaliser
            sorted_ids = scratch.as_uint32
            sorted_logits = scratch.as_float32[len(logits) :]
            for i in range(len(top_ids)):
                top_ids[i] = sorted_ids[i]
                top_logprobs[i] = (sorted_logits[i] - maximum) * inverse_temperature - log_total
        else:
            start = _radix_sort(logits, dtype_code, scratch.as_int64)
            _write_top_k(scratch.as_int64[start:], output_normaliser, top_ids, top_logprobs)
        row = take_next(next_row.ctypes.data)


@kernel_helper
def _counts_to_positions(histogram: Any) -> None:
    """Replace each count by the sum of the counts before it, which is where its items start."""
    position = 0
    for i in range(len(histogram)):
        count = histogram[i]
        histogram[i] = position
        position += count


_RADIX = 1 << RADIX_BITS


@kernel_helper
def _radix_sort(logits: Float32Array, dtype_code: int, scratch: Int64Array) -> int:
    """Sort the keys of a row of logits in `scratch`, and return the index at which they start.

    `scratch` must have room for two arrays of keys and three histograms of `_RADIX` counts.
    """
    vocab = len(logits)
    source = scratch[:vocab]
    target = scratch[vocab : 2 * vocab]
    histograms = scratch[2 * vocab :]
    # The lowest digit says nothing about a logit that was rounded to half precision.
    first_digit = 0 if dtype_code == FLOAT32 else 1

    for i in range(3 * _RADIX):
        histograms[i] = 0
    for token in range(vocab):
        key = _make_key(logits[token], token)
        source[token] = key
        if first_digit == 0:
            histograms[np.uint64(_histogram_index(key, 0))] += 1
        histograms[np.uint64(_histogram_index(key, 1))] += 1
        histograms[np.uint64(_histogram_index(key, 2))] += 1

    # Each pass is stable, so equal logits stay in the order of their ids.
    for digit in range(first_digit, 3):
        _counts_to_positions(histograms[digit * _RADIX : (digit + 1) * _RADIX])
        for i in range(vocab):
            index = np.uint64(_histogram_index(source[i], digit))
            position = histograms[index]
            histograms[index] = position + 1
            target[np.uint64(position)] = source[i]
        source, target = target, source
    # Three passes leave the keys in the second array, and two passes leave them in the first.
    return vocab if first_digit == 0 else 0


@kernel_helper
def _histogram_index(key: int, digit: int) -> int:
    """Return where the three histograms count one digit of a key's logit. Digit 0 is the lowest."""
    unsigned_logit = (key >> 32) + (1 << 31)
    # Three digits have 33 bits. The unused bit goes at the bottom, so that the upper two digits
    # cover as much of the logit as they can.
    all_digits = unsigned_logit << 1
    digit_value = (all_digits >> (digit * RADIX_BITS)) & (_RADIX - 1)
    return digit * _RADIX + digit_value


_BFLOAT16_VALUES = 1 << 16
# With fewer tokens, the histogram would cost more than it saves, and would not fit in the scratch.
_MIN_COUNTED_TOKENS = _BFLOAT16_VALUES // 2


@kernel_helper
def _counting_sort(logits: Float32Array, scratch: SortScratch) -> None:
    """Sort bfloat16 logits in one counting pass, with a bucket for each value of that dtype.

    The row must hold no NaN. The result is laid out as that of `_try_bucket_sort`.
    """
    vocab = len(logits)
    sorted_ids = scratch.as_uint32[:vocab]
    buckets = scratch.as_uint32[vocab : 2 * vocab]
    histogram = scratch.as_uint32[2 * vocab : 2 * vocab + _BFLOAT16_VALUES]
    for token in range(vocab):
        # A key's top 16 bits hold all of a bfloat16 logit, as a signed number.
        buckets[token] = (_make_key(logits[token], token) >> 48) + _BFLOAT16_VALUES // 2

    for bucket in range(_BFLOAT16_VALUES):
        histogram[bucket] = 0
    for token in range(vocab):
        histogram[np.uint64(buckets[token])] += 1
    _counts_to_positions(histogram)
    for token in range(vocab):
        index = np.uint64(buckets[token])
        position = histogram[index]
        histogram[index] = position + 1
        sorted_ids[np.uint64(position)] = token

    # The histogram now says where each bucket ends. All the logits of a bucket are equal.
    sorted_logits = scratch.as_float32[vocab : 2 * vocab]  # This reuses the memory of `buckets`.
    start = np.uint64(0)
    for bucket in range(_BFLOAT16_VALUES):
        end = np.uint64(histogram[bucket])
        if end > start:
            logit = logits[np.uint64(sorted_ids[start])] + np.float32(0)  # -0 becomes 0.
            for i in range(start, end):
                sorted_logits[i] = logit
            start = end


# A bucket's number has two digits of this many bits, which makes about a million buckets.
_BUCKET_DIGIT_BITS = 10
_BUCKET_RADIX = 1 << _BUCKET_DIGIT_BITS
# The lowest logit maps to this bucket. One more is left for rounding errors.
_LAST_BUCKET = _BUCKET_RADIX * _BUCKET_RADIX - 2
# Between the two passes, a token's id shares one uint32 with the high digit of its bucket.
_ID_BITS = 32 - _BUCKET_DIGIT_BITS
# A row's largest and smallest logit must differ by an amount that float32 can safely divide by.
_MIN_LOGIT_RANGE = 1e-30
_MAX_LOGIT_RANGE = 1e30
# If the insertion sort needs more moves than this, the buckets are too wide for the row.
_MAX_MOVES_PER_TOKEN = 2


@kernel_helper
def _try_bucket_sort(logits: Float32Array, largest_logit: float, scratch: SortScratch) -> bool:
    """Sort float32 logits in two counting passes, where the radix sort needs three.

    The row's range is divided into a million equal buckets, and the tokens are sorted by bucket.
    Few tokens share a bucket, so an insertion sort puts those in order almost for free.

    The row must hold no NaN. Return False if it does not suit this method. Otherwise, `scratch`
    starts with all the sorted ids, as uint32, and their logits follow, as float32.
    """
    vocab = len(logits)
    logit_range = largest_logit - _smallest(logits)
    if vocab >= 1 << _ID_BITS or not _MIN_LOGIT_RANGE < logit_range < _MAX_LOGIT_RANGE:
        return False
    sorted_ids = scratch.as_uint32[:vocab]
    buckets = scratch.as_uint32[vocab : 2 * vocab]
    half_sorted = scratch.as_uint32[2 * vocab :]
    histograms = scratch.as_uint32[3 * vocab :]

    largest = np.float32(largest_logit)
    buckets_per_unit = np.float32(_LAST_BUCKET / logit_range)
    for token in range(vocab):
        buckets[token] = np.int32((largest - logits[token]) * buckets_per_unit)
    _sort_ids_by_bucket(buckets, half_sorted, histograms, sorted_ids)

    sorted_logits = scratch.as_float32[vocab : 2 * vocab]  # This reuses the memory of `buckets`.
    for i in range(vocab):
        sorted_logits[i] = logits[np.uint64(sorted_ids[i])]
    return _try_insertion_sort(sorted_logits, sorted_ids)


@kernel_helper
def _smallest(logits: Float32Array) -> float:
    """Return the smallest of the logits."""
    vectorised_count = len(logits) - len(logits) % LANES
    minima = broadcast(logits[0])
    for offset in range(0, vectorised_count, LANES):
        x = load(logits, offset)
        minima = where_less(x, minima, x, minima)
    smallest = logits[0]
    for lane in range(LANES):
        smallest = min(smallest, get_lane(minima, lane))
    for i in range(vectorised_count, len(logits)):
        smallest = min(smallest, logits[i])
    return smallest


@kernel_helper
def _sort_ids_by_bucket(
    buckets: Uint32Array, half_sorted: Uint32Array, histograms: Uint32Array, out: Uint32Array
) -> None:
    """Fill `out` with the token ids, ordered by `buckets[id]` and then by id.

    This is a radix sort with two digits. `half_sorted` and `histograms` are scratch memory. The low
    digit's histogram comes first, and the high digit's starts at `_BUCKET_RADIX`.
    """
    for i in range(2 * _BUCKET_RADIX):
        histograms[i] = 0
    for token in range(len(buckets)):
        histograms[np.uint64(buckets[token] & (_BUCKET_RADIX - 1))] += 1
        histograms[np.uint64(_BUCKET_RADIX + (buckets[token] >> _BUCKET_DIGIT_BITS))] += 1
    _counts_to_positions(histograms[:_BUCKET_RADIX])
    _counts_to_positions(histograms[_BUCKET_RADIX : 2 * _BUCKET_RADIX])

    for token in range(len(buckets)):
        low_digit = np.uint64(buckets[token] & (_BUCKET_RADIX - 1))
        high_digit = buckets[token] >> _BUCKET_DIGIT_BITS
        position = histograms[low_digit]
        histograms[low_digit] = position + 1
        half_sorted[np.uint64(position)] = (high_digit << _ID_BITS) | token
    for i in range(len(buckets)):
        digit_and_id = half_sorted[i]
        index = np.uint64(_BUCKET_RADIX + (digit_and_id >> _ID_BITS))
        position = histograms[index]
        histograms[index] = position + 1
        out[np.uint64(position)] = digit_and_id & ((1 << _ID_BITS) - 1)


@kernel_helper
def _try_insertion_sort(logits: Float32Array, ids: Uint32Array) -> bool:
    """Put nearly sorted logits in descending order, and move their ids with them.

    Give up and return False after more than `_MAX_MOVES_PER_TOKEN` moves per token.
    """
    moves_left = _MAX_MOVES_PER_TOKEN * len(logits)
    for i in range(1, len(logits)):
        logit = logits[np.uint64(i)]
        if logit > logits[np.uint64(i - 1)]:
            token = ids[i]
            position = i
            while position > 0 and logit > logits[position - 1]:
                logits[position] = logits[position - 1]
                ids[position] = ids[position - 1]
                position -= 1
            logits[position] = logit
            ids[position] = token
            moves_left -= i - position
            if moves_left < 0:
                return False
    return True
