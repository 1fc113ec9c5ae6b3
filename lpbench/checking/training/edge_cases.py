"""Small inputs of the kinds that have broken other trainers."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ...workloads.cases import PER_ROW, Training
from ...workloads.training_inputs import TrainingInputs, for_training
from ..edge_cases import EDGE_CASES as FOR_PROMPTS
from ..edges import Build, EdgeCase, drawn, with_logits
from .oracle import IGNORED

Change = Callable[[TrainingInputs], TrainingInputs | None]  # or it changes them in place
INTERLEAVED, TWICE, ONTO = "after a second forward", "twice", "onto earlier gradients"


def _build(source: Build | str, then: Change | None = None, **how: Any) -> Build:
    """`source` may name an edge case of prompts."""
    plain = FOR_PROMPTS[source].build if isinstance(source, str) else source

    def build(dtype: str, device: str) -> TrainingInputs:
        inputs = for_training(plain(dtype, device), Training(**{"entropy": True} | how))
        with torch.no_grad():
            return (then(inputs) if then else None) or inputs

    return build


def _edge(source: Build | str, then: Change | None = None, **how: Any) -> EdgeCase:
    return EdgeCase(_build(source, then, **how), ({},), {}, (), False)


def _frozen(source: Build | str, **how: Any) -> EdgeCase:
    return _edge(source, entropy=False, frozen_head=True, **how)


def _in_chunks(**how: Any) -> EdgeCase:
    return replace(_edge(drawn(211, 8, 2800), **how), options={"chunk_rows": 256})


def _adaptable(edge: EdgeCase, **changes: Any) -> EdgeCase:
    return replace(edge, is_adaptable=True, **changes)


def _bad(edge: EdgeCase, *names: str) -> EdgeCase:
    return replace(edge, error_names=names, validation=True)


def _mask_last(inputs: TrainingInputs) -> None:
    assert inputs.head.bias is not None
    inputs.head.bias[-1] = -math.inf
    inputs.token_ids.zero_()


def _only_entropy(inputs: TrainingInputs) -> None:
    inputs.of_logprobs.zero_()


def _only_second_row(inputs: TrainingInputs) -> None:
    inputs.of_logprobs[0], inputs.of_logprobs[1] = 0, 1


def _as_from_a_sum(inputs: TrainingInputs) -> TrainingInputs:
    """One value, with a stride of 0."""
    of_logprobs, of_entropy = (x[:1].expand_as(x) for x in (inputs.of_logprobs, inputs.of_entropy))
    return replace(inputs, of_logprobs=of_logprobs, of_entropy=of_entropy)


def _ignore_some_entries(inputs: TrainingInputs) -> None:
    inputs.token_ids[1, 0] = inputs.token_ids[2, 1:] = inputs.token_ids[3] = IGNORED


def _poison_ignored(inputs: TrainingInputs) -> None:
    inputs.hidden[inputs.token_ids == IGNORED] = math.nan


def _only_the_bias(inputs: TrainingInputs) -> None:
    inputs.head.weight.requires_grad_(False)


_SMALL, _CAPPED = drawn(307, 24, 21), "bias, cap and scale"
_CONFIDENT = with_logits([9, 1, 0.5, 0], [0, 0])
_SHARED = (
    *("all -inf tiles", "padding", "wide padding", "very negative logits", "very positive logits"),
    *("soft cap", "scale", _CAPPED, "constant logits", "rising logits", "falling logits"),
    *("one token", "last chunk of one row", "prime vocab, odd hidden", "ids past 65,535"),
    *("full mantissa", "bias over many rows", "strides", "no rows"),
)

EDGE_CASES = {
    "entropy of a -inf logit": _edge(with_logits([0, 0, -math.inf], [0]), frozen_hidden=True),
    "entropy with a -inf bias": _edge(drawn(3, 4, 2, bias=True), _mask_last),
    "entropy's gradient": _edge(with_logits([math.log(3), 0], [0]), _only_entropy),
    "uneven upstream": _edge(with_logits([0, 0], [0, 0]), _only_second_row, entropy=False),
    "upstream from a sum": _edge(_SMALL, _as_from_a_sum),
    "no entropy": _edge(_SMALL, entropy=False),
    "temperature": _edge(with_logits([0, 0], [0]), temperature=0.5, entropy=False),
    "temperature with entropy": _edge(_SMALL, temperature=0.7),
    "low temperature": _edge(_SMALL, temperature=1 / 64),
    "temperature for each row": _edge(_SMALL, temperature=PER_ROW),
    "high temperature": _edge(_SMALL, temperature=2.5),
    "temperature after the cap": _edge(_CAPPED, temperature=0.7),
    "confident row": _edge(_CONFIDENT, entropy=False),
    "confident row with entropy": _edge(_CONFIDENT),
    "large equal logits": replace(_edge("large equal logits", entropy=False), is_exact=True),
    **{name: _edge(name) for name in _SHARED},
    "boundaries": _adaptable(_edge(drawn(211, 8, 1100, bias=True)), options={"chunk_rows": 256}),
    "float32 logits": _edge(drawn(1009, 96, 33, values="full", logits_dtype="float32")),
    "frozen head": _adaptable(_frozen("prime vocab, odd hidden", temperature=0.7)),
    "frozen head, confident row": _frozen(_CONFIDENT),
    "frozen head, rising logits": _frozen(with_logits([x / 512 for x in range(7000)], [0, 6999])),
    "frozen head, cap and scale": _frozen(_CAPPED),
    "frozen head, ignored rows": _frozen(drawn(211, 8, 2200), ignored=0.5),
    "frozen head with entropy": _edge(_SMALL, frozen_head=True),
    "frozen hidden states": _edge(_SMALL, frozen_hidden=True),
    "only the bias trained": _edge(drawn(307, 24, 21, bias=True), _only_the_bias, entropy=False),
    "ignored rows": _edge(_SMALL, ignored=0.5),
    "every row ignored": _edge(_SMALL, ignored=1.0),
    "several tokens": _edge(drawn(23, 8, 9), chosen=40),
    "several tokens, some ignored": _edge(_SMALL, _ignore_some_entries, chosen=3),
    "several tokens, frozen head": _adaptable(_frozen(_SMALL, chosen=3, temperature=0.7)),
    "temperatures, some ignored": _in_chunks(temperature=PER_ROW, ignored=0.25),
    "temperatures, frozen head": _in_chunks(
        temperature=PER_ROW, ignored=0.25, frozen_head=True, entropy=False
    ),
    "temperatures, several tokens": _in_chunks(temperature=PER_ROW, ignored=0.25, chosen=3),
    "accumulation": _adaptable(_edge(drawn(307, 24, 21, bias=True)), calls=({"backward": ONTO},)),
    "repeated calls": replace(
        _edge(drawn(307, 24, 21)), calls=({}, {}), then=_build(drawn(307, 24, 21, seed=1))
    ),
    "two forwards, one backward": replace(_edge(_SMALL), calls=({"backward": INTERLEAVED},)),
    "NaN in one row": _edge("NaN in one row", frozen_head=True),
    "backward twice": replace(_edge(_SMALL), calls=({"backward": TWICE},), validation=True),
    "NaN in an ignored row": replace(_edge(_SMALL, _poison_ignored, ignored=0.5), validation=True),
    "negative token": _bad(_edge(with_logits([1, 2, 3], [0, -1])), "row 1", "-1"),
    "token in the padding": _bad(_edge("token in the padding"), "row 1", "3"),
    "temperature of 0": _bad(_edge(_SMALL, temperature=0.0), "temperature"),
}
