"""A rank's own part of a head, as the kernels take it."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..head import Head, tokens_by_rank
from .collectives import Group

ELSEWHERE = -1  # as the id of a token that another rank holds


@dataclass(frozen=True)
class Shard:
    group: Group
    start: int
    widths: tuple[int, ...]  # each rank's real tokens
    head: Head | None  # of just this rank's; None if it has none

    @classmethod
    def of(cls, head: Head) -> "Shard":
        widths, rank = tokens_by_rank(head), head.group.rank()
        alone = {"group": None, "vocab_start": None, "_shard_rows": ()}
        own = replace(head, vocab_size=widths[rank], **alone) if widths[rank] else None  # type: ignore[arg-type]
        return cls(head.group, sum(widths[:rank]), widths, own)

    @property
    def tokens(self) -> int:
        return self.head.vocab if self.head else 0

    def own_ids(self, token_ids: Tensor) -> Tensor:
        """Counted from this shard's start, or `ELSEWHERE`."""
        ids = token_ids.long() - self.start
        return ids.masked_fill_((ids < 0) | (ids >= self.tokens), ELSEWHERE)
