"""The rows that count. One whose every id is `IGNORED` is left out before the projection."""

from dataclasses import dataclass

from torch import Tensor

from ..temperature import Temperature

IGNORED = -100
Scores = tuple[Tensor, Tensor | None]  # logprobs, and entropy if it was asked for
_ASSUMED = "_lpbench_ignored_rows"


@dataclass(frozen=True)
class Rows:
    count: int
    kept: Tensor | None  # their numbers; None if all are kept

    @classmethod
    def of(cls, token_ids: Tensor) -> "Rows":
        count = len(token_ids)
        if not token_ids.is_meta:
            return cls.where((as_columns(token_ids) != IGNORED).any(1))
        ignored = getattr(token_ids, _ASSUMED, 0)
        return cls(count, token_ids.new_empty(count - ignored).long() if ignored else None)

    @classmethod
    def where(cls, is_kept: Tensor) -> "Rows":
        kept = is_kept.nonzero()[:, 0]
        return cls(len(is_kept), None if len(kept) == len(is_kept) else kept)

    def take(self, values: Tensor) -> Tensor:
        return values if self.kept is None else values.index_select(0, self.kept)

    def select(
        self, hidden: Tensor, token_ids: Tensor, temperature: Temperature
    ) -> tuple[Tensor, Tensor, Temperature]:
        own = self.take(temperature) if isinstance(temperature, Tensor) else temperature
        return self.take(hidden), self.take(token_ids), own

    def spread(self, values: Tensor) -> Tensor:
        """Back in their places, with zeros between."""
        if self.kept is None:
            return values
        return values.new_zeros(self.count, *values.shape[1:]).index_copy_(0, self.kept, values)

    def restore(self, scores: Scores) -> Scores:
        logprobs, entropy = scores
        return self.spread(logprobs), None if entropy is None else self.spread(entropy)


def as_columns(token_ids: Tensor) -> Tensor:
    """[rows, K]"""
    return token_ids[:, None] if token_ids.dim() == 1 else token_ids


def assume_ignored(token_ids: Tensor, count: int) -> None:
    """For a prediction, which cannot read the ids."""
    setattr(token_ids, _ASSUMED, count)
