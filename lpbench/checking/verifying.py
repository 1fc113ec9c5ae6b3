"""One checked call of a variant."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..workloads.calling import Loaded
from .equivalence import compare
from .oracle import Oracle
from .results import Results, WrongOutput, read_results, size_bytes

Runner = Callable[[partial[Any]], Any]


@dataclass(frozen=True)
class Match:
    """How an output agreed with the oracle."""

    exact: bool
    worst_error: float
    output_bytes: int
    scored_only: bool  # top tokens were asked for, and the variant declares that it gives none
    checksums: tuple[int, ...]


def call_plainly(call: partial[Any]) -> Any:
    return call()


def verify(
    variant: Loaded,
    oracle: Oracle,
    k: int,
    run: Runner = call_plainly,
    known: Match | None = None,
) -> Match:
    """Make one call through `run` and check it. Results equal to `known` need no second look."""
    inputs, spec = oracle.inputs, variant.spec
    call = variant.bind(inputs, k)
    watched = {"logits": call.args[0]} if spec.takes == "logits" else {}
    watched = {} if spec.mutates_input else watched | inputs.tensors()
    before = {name: _state(tensor) for name, tensor in watched.items()}
    returned = run(call)
    for name, tensor in watched.items():
        if _state(tensor) != before[name]:
            raise WrongOutput(
                f"it modified its input {name}; declare mutates_input = true if that is meant"
            )
    top = inputs.head.vocab if k == -1 else k
    results = read_results(returned, spec, len(inputs.hidden), top, inputs.hidden.device)
    checksums = tuple(map(_checksum, results.values()))
    if known and known.checksums == checksums:
        return known
    worst = compare(results, oracle, spec.precision)
    return Match(oracle.exact, worst, size_bytes(results), _scored_only(results, top), checksums)


def _scored_only(results: Results, k: int) -> bool:
    return k > 0 and all(each.dim() == 1 or each.shape[1] == 1 for each in results.values())


def _state(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), _checksum(tensor)


def _checksum(tensor: Tensor) -> int:
    """Of the bytes, since a kernel can write to a tensor without torch's knowing."""
    checksum = 0
    if tensor.numel():
        for part in tensor.detach().split(max(1, 2**22 * len(tensor) // tensor.numel())):
            data = part.cpu().contiguous().as_strided((part.numel(),), (1,))
            checksum = zlib.crc32(data.view(torch.uint8).numpy(), checksum)
    return checksum
