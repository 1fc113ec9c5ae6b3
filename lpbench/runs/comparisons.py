"""How two sets of results for the same inputs differ. docs/mismatch.md describes each field."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Distance:
    """Of one side's logprobs from the oracle's, in nats."""

    max: float
    mean: float
    signed_mean: float
    not_finite: int  # NaN or infinite, unlike the oracle's; the other figures leave them out


@dataclass(frozen=True)
class Token:
    """A logprob that is not finite is None."""

    row: int
    id: int
    a: float | None
    b: float | None
    oracle: float | None
    text: str = ""
    before: str = ""  # the text that leads up to it


@dataclass(frozen=True)
class Comparison:
    """Differences are A less B. A figure that needs an output which a side lacks is None."""

    a: str
    b: str
    tokens: int
    not_finite: int  # values that differ, and are NaN or infinite on a side; no figure has them
    max: float
    mean: float
    signed_mean: float
    equal_share: float
    ratio_min: float  # of exp(A - B), the importance ratio
    ratio_p1: float
    ratio_p99: float
    ratio_max: float
    ranks_differ_share: float | None
    top_differs_share: float | None  # of the rows, in its tokens or their order
    top_max: float | None
    entropy_max: float | None
    a_error: Distance
    b_error: Distance
    nearer: str | None  # "a" or "b"; None if chance could explain the gap
    worst: tuple[Token, ...]
    histogram: tuple[int, ...]  # in equal bins from -max to max

    @property
    def largest(self) -> float:
        """Of every value in nats that was compared."""
        return max(self.max, self.top_max or 0, self.entropy_max or 0)

    @property
    def lost(self) -> int:
        """Values that a NaN or an infinity keeps from being compared, even if on both sides."""
        return self.not_finite or self.a_error.not_finite

    def is_within(self, nats: float) -> bool:
        return not self.lost and self.largest <= nats
