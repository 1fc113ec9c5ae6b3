"""Small inputs of the kinds that have broken other implementations."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..variants.head import Head
from ..workloads.cases import Case
from ..workloads.inputs import Inputs, generate_inputs

Build = Callable[[str, str], Inputs]  # from a dtype and a device


@dataclass(frozen=True)
class EdgeCase:
    build: Build
    calls: tuple[dict[str, Any], ...]  # the settings of each
    options: dict[str, int]  # for variants that take them
    error_names: tuple[str, ...]  # the input is bad, and the error must name these
    validation: bool  # about reading arguments: only advice for a user's variant
    then: Build | None = None  # other values, for the same tensors in later calls
    is_exact: bool = False  # its logits are the same in any precision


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


def _chosen(logits: Sequence[float], tokens: Sequence[int], **settings: Any) -> Build:
    """Every row gets exactly these logits."""

    def build(dtype: str, device: str) -> Inputs:
        weight = torch.tensor(logits, dtype=getattr(torch, dtype), device=device)[:, None]
        token_ids = torch.tensor(tokens, device=device)
        return Inputs(weight.new_ones(len(tokens), 1), Head(weight, **settings), token_ids)

    return build


def _drawn(
    vocab: int, hidden: int, rows: int, then: Callable[[Inputs], Inputs] | None = None, **more: Any
) -> Build:
    def build(dtype: str, device: str) -> Inputs:
        inputs = generate_inputs(Case(vocab, hidden, rows, 0, dtype, **more), device)
        return then(inputs) if then else inputs

    return build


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
    "all -inf tiles": _edge(_drawn(100_000, 1, 2, _mask_all_but_one, bias=True)),
    "padding": _edge(_chosen(_PADDED, [0, 2], vocab_size=3), (0, 1, 3)),
    "wide padding": _edge(_drawn(1001, 16, 5, padding=279, bias=True), (0, 20, 1001)),
    "very negative logits": _edge(_chosen([-200, -201, -202], [0, 2])),
    "very positive logits": _edge(_chosen([200, 201, -202], [0, 2])),
    "large equal logits": _edge(_chosen([10_000, 10_000], [0]), (0, 2), is_exact=True),
    "soft cap": _edge(_chosen([100, 50, 0], [1], softcap=30)),
    "scale": _edge(_drawn(503, 16, 5, scale=0.0625), (0, 20)),
    "bias, cap and scale": _edge(_drawn(503, 16, 5, bias=True, softcap=2.0, scale=1.7), (0, 503)),
    "ties": _edge(_chosen([1, 2, 5, 4, 5], [2, 4, 3]), (0, 1, 2, 5)),
    "signed zeros": _edge(_chosen([-0.0, 0.0, -1, -0.0], [0, 1]), (0, 2)),
    "constant logits": _edge(_chosen([1] * 2500, [0, 2499]), (0, 20, 2500)),
    "rising logits": _edge(_chosen(_RAMP, [0, 2499]), (0, 20, 100)),
    "falling logits": _edge(_chosen(_RAMP[::-1], [0, 2499]), (0, 20, 100)),
    "one token": _edge(_chosen([3], [0]), (0, 1)),
    "ends of k": _edge(_drawn(257, 8, 4, _score_extremes), (0, 1, 32, 33, 256, 257)),
    "boundaries": _edge(_drawn(211, 8, 1000), (0, 4), {"chunk_rows": 256, "block_elements": 500}),
    "last chunk of one row": _edge(_drawn(67, 8, 2049), (2,)),
    "prime vocab, odd hidden": _edge(_drawn(4099, 301, 19), (0, 20, 1000, 4099)),
    "ids past 65,535": _edge(_drawn(70_001, 4, 4, _score_extremes), (5, 70_001)),
    "full mantissa": _edge(_drawn(1009, 96, 33, values="full"), (0, 20, 1009)),
    "bias over many rows": _edge(_drawn(211, 64, 1024, values="full"), (0,)),
    "repeated calls": _edge(
        _drawn(307, 24, 21, bias=True), (0, 0, 5, 5), then=_drawn(307, 24, 21, bias=True, seed=1)
    ),
    "strides": _edge(_drawn(307, 24, 21, _stride), (0, 5)),
    "no rows": _edge(_drawn(50, 8, 0), (0, 3, 50)),
    "NaN in one row": _edge(_drawn(2111, 8, 5, _poison_row), (0, 3, 2111)),
    "k = -1": _edge(_drawn(257, 8, 4), (-1,), validation=True),
    "k above the vocab": _edge(_drawn(257, 8, 4), (258,), {}, ("258", "257"), True),
    "negative token": _edge(_chosen([1, 2, 3], [0, -100]), (1,), {}, ("row 1", "-100"), True),
    "token in the padding": _edge(
        _chosen(_PADDED, [0, 3], vocab_size=3), (1,), {}, ("row 1", "3"), True
    ),
}
