"""An edge case, and the two ways to build its inputs."""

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
    is_adaptable: bool = False  # its bias, temperature and k are beside the point


def with_logits(logits: Sequence[float], tokens: Sequence[int], **settings: Any) -> Build:
    """Every row gets exactly these logits."""

    def build(dtype: str, device: str) -> Inputs:
        weight = torch.tensor(logits, dtype=getattr(torch, dtype), device=device)[:, None]
        token_ids = torch.tensor(tokens, device=device)
        return Inputs(weight.new_ones(len(tokens), 1), Head(weight, **settings), token_ids)

    return build


def drawn(
    vocab: int, hidden: int, rows: int, then: Callable[[Inputs], Inputs] | None = None, **more: Any
) -> Build:
    def build(dtype: str, device: str) -> Inputs:
        inputs = generate_inputs(Case(vocab, hidden, rows, 0, dtype, **more), device)
        return then(inputs) if then else inputs

    return build
