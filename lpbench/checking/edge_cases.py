"""Small inputs of the kinds that have broken other implementations."""

import dataclasses
import math
from typing import Any

import torch

from ..workloads.inputs import Inputs
from .edges import Build, EdgeCase, drawn, with_logits


def _edge(
    build: Build,
    ks: tuple[int, ...] = (0, 3),
    options: dict[str, int] | None = None,
    error_names: tuple[str, ...] = (),
    validation: bool = False,
    **more: Any,
) -> EdgeCase:
    return EdgeCase(
        build, tuple({"k": k} for k in ks), options or {}, error_names, validation, **more
    )


def _mask_all_but_one(inputs: Inputs) -> Inputs:
    assert inputs.head.bias is not None
    inputs.head.weight.zero_()
    inputs.head.bias.fill_(-math.inf)[50_000] = 10
    inputs.token_ids.fill_(50_000)[1] = 7
    return inputs


def _poison_row(inputs: Inputs) -> Inputs:
    inputs.hidden[2, 1] = math.nan
    return inputs


def _stride(inputs: Inputs) -> Inputs:
    """The same values, column by column, among others that must not be read."""

    def scattered(tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack([tensor.t() * 0 + 3, tensor.t()], -1).contiguous()[..., 1].t()

    head = dataclasses.replace(inputs.head, weight=scattered(inputs.head.weight))
    return Inputs(scattered(inputs.hidden), head, scattered(inputs.token_ids))


def _score_extremes(inputs: Inputs) -> Inputs:
    logits = inputs.hidden.double() @ inputs.head.weight.double().T
    picks = int(logits[0].argmax()), int(logits[1].argmin()), 0, inputs.head.vocab - 1
    for row, token in enumerate(picks):
        inputs.token_ids[row] = token
    return inputs


_RAMP = [step / 128 for step in range(2500)]
_PADDED = [-10, -11, -12, 0, 0, 0, 0, 0]

EDGE_CASES = {
    "all -inf tiles": _edge(drawn(100_000, 1, 2, _mask_all_but_one, bias=True)),
    "padding": _edge(with_logits(_PADDED, [0, 2], vocab_size=3), (0, 1, 3)),
    "wide padding": _edge(drawn(1001, 16, 5, padding=279, bias=True), (0, 20, 1001)),
    "very negative logits": _edge(with_logits([-200, -201, -202], [0, 2])),
    "very positive logits": _edge(with_logits([200, 201, -202], [0, 2])),
    "large equal logits": _edge(with_logits([10_000, 10_000], [0]), (0, 2), is_exact=True),
    "soft cap": _edge(with_logits([100, 50, 0], [1], softcap=30)),
    "scale": _edge(drawn(503, 16, 5, scale=0.0625), (0, 20)),
    "bias, cap and scale": _edge(drawn(503, 16, 5, bias=True, softcap=2.0, scale=1.7), (0, 503)),
    "ties": _edge(with_logits([1, 2, 5, 4, 5], [2, 4, 3]), (0, 1, 2, 5)),
    "signed zeros": _edge(with_logits([-0.0, 0.0, -1, -0.0], [0, 1]), (0, 2)),
    "constant logits": _edge(with_logits([1] * 2500, [0, 2499]), (0, 20, 2500)),
    "rising logits": _edge(with_logits(_RAMP, [0, 2499]), (0, 20, 100)),
    "falling logits": _edge(with_logits(_RAMP[::-1], [0, 2499]), (0, 20, 100)),
    "one token": _edge(with_logits([3], [0]), (0, 1)),
    "ends of k": _edge(drawn(257, 8, 4, _score_extremes), (0, 1, 32, 33, 256, 257)),
    "boundaries": _edge(drawn(211, 8, 1000), (0, 4), {"chunk_rows": 256, "block_elements": 500}),
    "last chunk of one row": _edge(drawn(67, 8, 2049), (2,)),
    "prime vocab, odd hidden": _edge(drawn(4099, 301, 19), (0, 20, 1000, 4099)),
    "ids past 65,535": _edge(drawn(70_001, 4, 4, _score_extremes), (5, 70_001)),
    "full mantissa": _edge(drawn(1009, 96, 33, values="full"), (0, 20, 1009)),
    "bias over many rows": _edge(drawn(211, 64, 1024, values="full"), (0,)),
    "repeated calls": _edge(
        drawn(307, 24, 21, bias=True),
        (0, 0, 5, 5),
        then=drawn(307, 24, 21, bias=True, seed=1),
        is_adaptable=True,
    ),
    "strides": _edge(drawn(307, 24, 21, _stride), (0, 5)),
    "no rows": _edge(drawn(50, 8, 0), (0, 3, 50)),
    "NaN in one row": _edge(drawn(2111, 8, 5, _poison_row), (0, 3, 2111)),
    "k = -1": _edge(drawn(257, 8, 4), (-1,), validation=True),
    "k above the vocab": _edge(drawn(257, 8, 4), (258,), {}, ("258", "257"), True),
    "negative token": _edge(
        with_logits([1, 2, 3], [0, -100]), (1,), {}, ("row 1", "-100"), True, is_adaptable=True
    ),
    "token in the padding": _edge(
        with_logits(_PADDED, [0, 3], vocab_size=3),
        (1,),
        {},
        ("row 1", "3"),
        True,
        is_adaptable=True,
    ),
}
