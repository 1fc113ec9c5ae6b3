"""Choosing and ordering the top tokens, as packed keys.

A key is a logit and an id in one int64. Ascending keys are descending logits, then ascending ids.
"""

import numpy as np

from .compiling import helper
from .layout import FLOAT32, RADIX_BITS, Floats, Integers
from .vectors import bits_of, from_bits

_BUCKETS = 1 << RADIX_BITS


@helper
def _flip(bits: int) -> int:
    """Between a float's bits and an integer with the same order. Its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@helper
def pack(logit: float, token: int) -> int:
    return (~_flip(bits_of(logit + np.float32(0))) << 32) | token  # adding 0 turns -0 into 0


@helper
def logit_of(key: int) -> float:
    return from_bits(_flip(~(key >> 32)))


@helper
def keep_best(keys: Integers, count: int, k: int) -> None:
    """Move the k smallest of `count` distinct keys to the front, their largest last."""
    low, high, seed = 0, count - 1, count
    while low < high:
        # A scattered pivot, because logits that only rise or fall defeat a fixed one.
        seed = (seed * 1103515245 + 12345) & 0x7FFFFFFF
        chosen = low + (seed * (high - low + 1) >> 31)
        pivot = keys[chosen]
        keys[chosen] = keys[high]
        edge = low
        for i in range(low, high):  # no branch on the data
            key = keys[np.uint64(i)]
            keys[np.uint64(i)] = keys[np.uint64(edge)]
            keys[np.uint64(edge)] = key
            edge += key < pivot
        keys[high] = keys[edge]
        keys[edge] = pivot
        if edge >= k - 1:
            high = edge - 1
        if edge <= k - 1:
            low = edge + 1


@helper
def _digit(key: int, place: int) -> int:
    """Digit 0, 1 or 2 of the key's logit, lowest first."""
    digit = ((key >> 32) + (1 << 31)) << 1 >> place * RADIX_BITS & (_BUCKETS - 1)
    return place * _BUCKETS + digit


@helper
def radix_sort(logits: Floats, kind: int, scratch: Integers) -> int:
    """Sort every token's key in `scratch`, and return where they start.

    `scratch` holds twice the vocab and three sets of buckets.
    """
    vocab = len(logits)
    keys, spare, counts = scratch[:vocab], scratch[vocab : 2 * vocab], scratch[2 * vocab :]
    for bucket in range(3 * _BUCKETS):
        counts[bucket] = 0
    for token in range(vocab):
        key = pack(logits[token], token)
        keys[token] = key
        if kind == FLOAT32:
            counts[np.uint64(_digit(key, 0))] += 1
        counts[np.uint64(_digit(key, 1))] += 1
        counts[np.uint64(_digit(key, 2))] += 1
    # Passes are stable, so ids stay ascending. Half precision has nothing in the lowest digit.
    for place in range(0 if kind == FLOAT32 else 1, 3):
        start = 0
        for bucket in range(place * _BUCKETS, (place + 1) * _BUCKETS):
            start, counts[bucket] = start + counts[bucket], start
        for i in range(vocab):
            slot = np.uint64(_digit(keys[i], place))
            position = counts[slot]
            counts[slot] = position + 1
            spare[np.uint64(position)] = keys[i]
        keys, spare = spare, keys
    return vocab if kind == FLOAT32 else 0
