"""A row's normaliser, from the sums of parts of the vocabulary.

Both operations use these, so that with `batch_invariant` they give the same bits.
"""

import math

import numpy as np
from numpy.typing import NDArray

from .arithmetic import exp
from .compiling import helper, kernel
from .layout import LANES, Floats
from .vectors import Vector, lane, load, splat

LOWEST = float(np.finfo(np.float32).min)  # as a starting maximum, -inf less it is not NaN
Doubles = NDArray[np.float64]


@helper
def add_exponentials(
    logits: Floats,
    count: int,
    base: int,
    highest: Vector,
    inverse: Floats,
    maximum: Floats,
    total: Doubles,
) -> None:
    """Add one panel of a tile to its rows' sums. `highest` is their maximum with it."""
    added, factor = splat(0.0), load(inverse, base)
    for at in range(0, count * LANES, LANES):
        added = added + exp((load(logits, at) - highest) * factor)
    for i in range(LANES):
        row, now = base + i, lane(highest, i)
        if now > maximum[row]:
            total[row] *= math.exp((np.float64(maximum[row]) - now) * inverse[row])
            maximum[row] = now
        total[row] += lane(added, i)


@kernel
def merge_parts(maxima: Floats, totals: Doubles, inverse: Floats, normaliser: Doubles) -> None:
    """From [part, row] to [row, (maximum, inverse temperature, log of the total)].

    One row at a time and in order: numpy would sum a single row in another order than many.
    A row that holds NaN or +inf comes out as NaN, and so does one of only -inf.
    """
    for row in range(len(normaliser)):
        highest, total = np.float64(LOWEST), 0.0
        for part in range(len(maxima)):
            highest = max(highest, np.float64(maxima[part, row]))
        for part in range(len(maxima)):
            total += totals[part, row] * math.exp((maxima[part, row] - highest) * inverse[row])
        normaliser[row, 0], normaliser[row, 1] = highest, inverse[row]
        normaliser[row, 2] = math.log(total) if highest > LOWEST else math.nan


def logprobs_of(logits: Floats, normaliser: Doubles) -> Doubles:
    """Of `logits` [row, K]."""
    maximum, inverse, log_total = normaliser.T[:, :, None]
    with np.errstate(all="ignore"):
        found: Doubles = (logits - maximum) * inverse - log_total
    return found
