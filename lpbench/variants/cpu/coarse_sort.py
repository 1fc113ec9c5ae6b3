"""Sort float32 logits in two counting passes, where a radix sort on their bits needs three.

Logits are rounded to a million even steps over the row's range and sorted by step. Few share a
step, so an insertion pass puts those right almost for free.
"""

import numpy as np
from numpy.typing import NDArray

from .compiling import helper
from .layout import LANES, Floats
from .vectors import lane, load, splat, where_less

Words = NDArray[np.uint32]
_DIGIT_BITS = 10
_ID_BITS = 32 - _DIGIT_BITS  # an id and a digit travel in one word
_BUCKETS = 1 << _DIGIT_BITS
_MOST_MOVES = 2  # a token; past this the steps are too coarse for the row


@helper
def _lowest(logits: Floats) -> float:
    whole, least = len(logits) - len(logits) % LANES, splat(logits[0])
    for at in range(0, whole, LANES):
        least = where_less(load(logits, at), least, load(logits, at), least)
    found = logits[0]
    for i in range(LANES):
        found = min(found, lane(least, i))
    for i in range(whole, len(logits)):
        found = min(found, logits[i])
    return found


@helper
def _sort_steps(steps: Words, spare: Words, counts: Words, order: Words) -> None:
    """Stable, so ids stay ascending."""
    for bucket in range(2 * _BUCKETS):
        counts[bucket] = 0
    for token in range(len(steps)):
        counts[np.uint64(steps[token] & (_BUCKETS - 1))] += 1
        counts[np.uint64(_BUCKETS + (steps[token] >> _DIGIT_BITS))] += 1
    for first in range(0, 2 * _BUCKETS, _BUCKETS):
        start = 0
        for bucket in range(first, first + _BUCKETS):
            start, counts[bucket] = start + counts[bucket], start
    for token in range(len(steps)):
        step = steps[token]
        slot = np.uint64(step & (_BUCKETS - 1))
        position = counts[slot]
        counts[slot] = position + 1
        spare[np.uint64(position)] = (step >> _DIGIT_BITS << _ID_BITS) | token
    for i in range(len(steps)):
        word = spare[i]
        slot = np.uint64(_BUCKETS + (word >> _ID_BITS))
        position = counts[slot]
        counts[slot] = position + 1
        order[np.uint64(position)] = word & ((1 << _ID_BITS) - 1)


@helper
def _insert(values: Floats, order: Words) -> bool:
    moves = _MOST_MOVES * len(values)
    for i in range(1, len(values)):
        value = values[np.uint64(i)]
        if value > values[np.uint64(i - 1)]:
            token, j = order[i], i
            while j and value > values[j - 1]:
                values[j], order[j] = values[j - 1], order[j - 1]
                j -= 1
            values[j], order[j] = value, token
            moves -= i - j
            if moves < 0:
                return False
    return True


@helper
def coarse_sort(logits: Floats, highest: float, words: Words, floats: Floats) -> bool:
    """Leave the ids in order at the start of `words`, and their logits next, in `floats`.

    Those are two views of one scratch. The row must hold no NaN. False if it needs the radix sort.
    """
    vocab, span = len(logits), highest - _lowest(logits)
    if vocab >> _ID_BITS or not 1e-30 < span < 1e30:
        return False
    order, steps, values = words[:vocab], words[vocab : 2 * vocab], floats[vocab : 2 * vocab]
    top, scale = np.float32(highest), np.float32((_BUCKETS * _BUCKETS - 2) / span)
    for token in range(vocab):
        steps[token] = np.int32((top - logits[token]) * scale)
    _sort_steps(steps, words[2 * vocab :], words[3 * vocab :], order)
    for i in range(vocab):
        values[i] = logits[np.uint64(order[i])]
    return _insert(values, order)
