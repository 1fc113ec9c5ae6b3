"""What `fused` and its routes hand each other. Rows are those that are kept, unless it says so."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..head import Head
from .rows import Rows


@dataclass(frozen=True)
class Batch:
    hidden: Tensor  # with the ignored rows
    head: Head
    rows: Rows
    tokens: Tensor  # [rows, K] int64
    anchors: Tensor  # [rows], the first of them that is not ignored
    inverse: Tensor  # [rows] float32, of the temperatures


class Sums(NamedTuple):
    """Over every token but the anchor, which on a confident row would round the others away.

    With x = (logit - maximum) / temperature. All but the logits are float32.
    """

    maximum: Tensor  # [rows]
    total: Tensor  # [rows], of exp(x)
    weighted: Tensor  # [rows], of x exp(x)
    chosen: Tensor  # [rows, K], the chosen tokens' logits
    direction: Tensor  # [rows, hidden], of exp(x) times the logit's gradient; or no rows
    logits: Tensor  # in the route's own layout; or empty


class Slopes(NamedTuple):
    """A logit's gradient is p (constant + linear log p), before the soft cap's own slope."""

    maximum: Tensor  # [rows]; log p is (logit - maximum) / temperature - log_total
    log_total: Tensor
    constant: Tensor
    linear: Tensor
    anchor: Tensor  # the anchor's, in place of that
    added: Tensor  # [rows, K], to the other chosen tokens'


class Needs(NamedTuple):
    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    hidden: Tensor | None  # with the ignored rows
    weight: Tensor | None
    bias: Tensor | None


class Route(Protocol):
    """The passes over the vocabulary, for a batch with at least one row."""

    def forward(self, batch: Batch, sums: Sums, keeps_logits: bool) -> Tensor:
        """Fill in `sums`, and return its logits."""

    def backward(self, batch: Batch, slopes: Slopes, logits: Tensor, out: Gradients) -> None:
        """Fill in the gradients of the kept rows and of the real tokens."""
