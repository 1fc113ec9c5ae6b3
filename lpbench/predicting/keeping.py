"""Tell a cache from a leak by whether what is held between calls goes on growing."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from ..runs.parts import Holder

KEPT_FLOOR_BYTES = 2**16  # less than this is constants and bookkeeping, and counts as nothing
DATA_GROWTH_BYTES = 256  # a call, in tensors and arrays; a running statistic takes less ...
OBJECT_GROWTH_BYTES = 2**12  # ... and a line of a log takes less than this in Python objects
MOST_CALLS, MOST_BYTES = 20, 2**30  # after either, what still grows is a leak
THREADED_CALLS = 8  # for the range of peaks of a variant whose threads allocate
MOST_HOLDERS = 6


@dataclass(frozen=True)
class Held:
    """After one call."""

    data_bytes: int  # in tensors and arrays on the device
    object_bytes: int = 0  # in Python's own objects; with a card, in all that is on the host
    holders: tuple[Holder, ...] = ()
    objects: tuple[Holder, ...] = ()

    def outgrows(self, earlier: "Held") -> bool:
        return (
            self.data_bytes - earlier.data_bytes >= DATA_GROWTH_BYTES
            or self.object_bytes - earlier.object_bytes >= OBJECT_GROWTH_BYTES
        )

    @property
    def size_bytes(self) -> int:
        return self.data_bytes + self.object_bytes


@dataclass(frozen=True)
class Kept:
    size_bytes: int = 0
    leaked_bytes: int = 0  # a call
    holders: tuple[Holder, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.size_bytes or self.leaked_bytes)


def follow_growth(
    held: list[Held], call_again: Callable[[], Held], with_objects: bool = True
) -> Kept:
    """`held` is after each call so far, of which there are at least three."""

    def is_growing() -> bool:
        return held[-1].outgrows(held[-2]) or held[-2].outgrows(held[-3])

    while (
        is_growing()
        and len(held) < MOST_CALLS
        and (len(held) < 5 or held[-1].size_bytes < MOST_BYTES)
    ):
        held.append(call_again())
    last, earlier = held[-1], held[-3]
    in_data = _per_call(last.data_bytes - earlier.data_bytes, DATA_GROWTH_BYTES)
    in_objects = _per_call(last.object_bytes - earlier.object_bytes, OBJECT_GROWTH_BYTES)
    leaked = in_data + in_objects if is_growing() else 0
    # A few of Python's objects come and go, and the figure has to repeat to the byte.
    has_objects = bool(leaked and in_objects) or last.object_bytes >= KEPT_FLOOR_BYTES
    size = last.size_bytes if has_objects and with_objects else last.data_bytes
    if size < KEPT_FLOOR_BYTES and not leaked:
        return Kept()
    return Kept(size, leaked, summed(last.holders + last.objects * has_objects))


def _per_call(two_calls_bytes: int, least: int) -> int:
    return two_calls_bytes // 2 if two_calls_bytes >= least else 0


def summed(holders: Iterable[Holder]) -> tuple[Holder, ...]:
    """The largest, with those of one line added up."""
    sizes: Counter[Holder] = Counter()
    for holder in holders:
        sizes[dataclasses.replace(holder, size_bytes=0, kept=True)] += holder.size_bytes
    largest = sizes.most_common(MOST_HOLDERS)
    rest = sizes.total() - sum(size for _, size in largest)
    others = [Holder("others", rest, kept=True)] * bool(rest)
    return (*(dataclasses.replace(each, size_bytes=size) for each, size in largest), *others)


def storage_address(tensor: Tensor) -> int:
    """0 for one with no memory of its own, such as a sparse or a fake tensor."""
    with contextlib.suppress(RuntimeError, NotImplementedError):
        if not tensor.is_meta and type(tensor).__name__ != "FakeTensor":
            return tensor.untyped_storage().data_ptr()
    return 0
