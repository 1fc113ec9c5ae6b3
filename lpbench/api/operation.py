"""`prompt_logprobs`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ..basics.devices import CPU, CUDA, Device
from ..basics.errors import InputError, unknown
from ..basics.units import format_bytes, parse_bytes
from ..variants import PROMPT, VARIANTS
from ..variants.contract import Variant, check_shapes, check_tokens, resolve_k
from ..variants.head import Head, is_integer
from ..workloads.cases import Case
from .shapes import case_of


@dataclass(frozen=True, eq=False)
class PromptLogprobs:
    """Unpacks as `ids, logprobs, ranks`, and will go on doing so when it gains fields."""

    ids: Tensor  # [..., k + 1] int32: the scored token, then the top k
    logprobs: Tensor  # [..., k + 1] float32
    ranks: Tensor  # [...] int64: how many logits are at least the scored one

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.ids, self.logprobs, self.ranks))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: int) -> Tensor:
        return tuple(self)[index]


def prompt_logprobs(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    *,
    k: int | Literal["all"] = 0,
    variant: str | Variant | None = None,
    ignore_index: int | None = None,
    memory_budget: int | str | None = None,
    **options: Any,
) -> PromptLogprobs:
    """Each token's log-probability and rank, with the top `k` (-1 for all). Forward only.

    `hidden` is `[..., hidden]` and `token_ids` is `[...]`, already shifted. `variant` is "fused"
    unless named, or unless `memory_budget` needs another. A row whose token is `ignore_index`
    scores logprob 0 and rank 0. Bad arguments raise `ValueError`.
    """
    if not hasattr(head, "validate"):
        raise ValueError(f"head is a {type(head).__name__}; wrap the weight as Head(weight)")
    check_shapes(hidden, head, token_ids)
    k = resolve_k(-1 if k == "all" else k, head.vocab)
    needs_grad = any(
        each is not None and each.requires_grad for each in (hidden, head.weight, head.bias)
    )
    if needs_grad and torch.is_grad_enabled():
        raise ValueError(
            "an input needs a gradient, and prompt_logprobs is forward only; "
            "call it under torch.no_grad()"
        )
    if ignore_index is not None and not is_integer(ignore_index):
        raise ValueError(f"ignore_index is {ignore_index!r}; give a whole number, such as -100")
    if memory_budget is not None and token_ids.numel():
        budget = parse_bytes(memory_budget) - _own_bytes(hidden, token_ids, ignore_index)
        case = case_of(head, token_ids.numel(), k)
        if callable(variant):
            raise ValueError(
                "memory_budget plans built-in variants only; name one, or leave it out"
            )
        device = CPU if hidden.is_cpu else CUDA
        given = tuple(options.items())
        variant, options = _planned(case, device, budget, variant, given, torch.get_num_threads())
    function = _function(variant or PROMPT.default, tuple(options))

    tokens = token_ids.reshape(-1)
    ignored = None if ignore_index is None else tokens == ignore_index
    if ignored is not None:
        tokens = tokens.masked_fill(ignored, 0)
    check_tokens(tokens, head.vocab)
    with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):  # the head decides
        ids, logprobs, ranks = function(
            hidden.reshape(-1, hidden.shape[-1]), head, tokens, k, **options
        )
    if ignored is not None and ignore_index is not None:
        ids[:, 0].masked_fill_(ignored, ignore_index)
        logprobs[:, 0].masked_fill_(ignored, 0)
        ranks.masked_fill_(ignored, 0)
    shape = (*token_ids.shape, k + 1)
    return PromptLogprobs(ids.reshape(shape), logprobs.reshape(shape), ranks.reshape(shape[:-1]))


def _function(variant: str | Variant, options: tuple[str, ...]) -> Variant:
    if callable(variant):
        return variant
    if variant not in VARIANTS:
        raise unknown("variant", variant, VARIANTS)
    known = VARIANTS[variant].__kwdefaults__ or {}
    for option in options:
        if option not in known:
            raise unknown(f"option of {variant}", option, known)
    return VARIANTS[variant]


def _own_bytes(hidden: Tensor, token_ids: Tensor, ignore_index: int | None) -> int:
    """What flattening and masking hold while the variant runs, with room for rounding."""
    copied = hidden.nbytes + 512 if hidden.dim() > 2 and not hidden.is_contiguous() else 0
    plain = ignore_index is None and token_ids.is_contiguous() and token_ids.dtype == torch.int64
    return copied + (0 if plain else 25 * token_ids.numel() + 2048)


@functools.lru_cache(maxsize=4096)
def _planned(
    case: Case,
    device: Device,
    budget: int,
    variant: str | None,
    given: tuple[tuple[str, int], ...],
    _threads: int,  # CPU peaks depend on them
) -> tuple[str, dict[str, int]]:
    from ..capacity.planning import candidates, most_rows  # most callers never need the predictor

    best = candidates(case, device, budget, variant, dict(given))[0]
    if not best.fits:
        most = most_rows(case, device, budget, variant, dict(given))
        raise InputError(
            f"{case.rows} rows do not fit in {format_bytes(max(budget, 0))}: {best.notes[-1]}. "
            f"At most {most} rows would fit"
        )
    return best.variant, best.options
