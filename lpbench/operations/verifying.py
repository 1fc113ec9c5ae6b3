"""One checked call of a variant."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checking.results import WrongOutput, size_bytes
from .calling import Call, Loaded
from .operation import Settings

Runner = Callable[[Call], Any]


@dataclass(frozen=True)
class Match:
    """How an output agreed with the oracle."""

    exact: bool
    worst_error: float
    output_bytes: int
    scored_only: bool  # top tokens were asked for, and the variant declares that it gives none
    checksums: tuple[int, ...]


def call_plainly(call: Call) -> Any:
    return call()


def verify(
    variant: Loaded,
    oracle: Any,
    settings: Settings,
    run: Runner = call_plainly,
    known: Match | None = None,
) -> Match:
    """Make one call through `run` and check it. Results equal to `known` need no second look."""
    inputs, spec, operation = oracle.inputs, variant.spec, variant.operation
    call = variant.bind(inputs, settings)
    watched = {name: value for name, value in call.arguments.items() if isinstance(value, Tensor)}
    watched = {} if spec.mutates_input else watched | inputs.tensors()
    before = {name: _state(tensor) for name, tensor in watched.items()}
    returned = run(call)
    for name, tensor in watched.items():
        if _state(tensor) != before[name]:
            raise WrongOutput(
                f"it modified its input {name}; declare mutates_input = true if that is meant"
            )
    results = operation.read(returned, spec, inputs, settings)
    checksums = tuple(map(_checksum, results.values()))
    if known and known.checksums == checksums:
        return known
    worst = operation.compare(results, oracle, spec)
    scored_only = operation.is_scored_only(results, settings)
    return Match(oracle.exact, worst, size_bytes(results), scored_only, checksums)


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
