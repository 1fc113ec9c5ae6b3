"""`assert_equivalent`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checking.equivalence import compare
from ..checking.oracle import Oracle
from ..checking.results import read_results
from ..checking.verifying import verify
from ..variants import VARIANTS
from ..variants.contract import check_shapes, check_tokens, resolve_k
from ..variants.head import Head
from ..workloads.calling import Loaded
from ..workloads.inputs import Inputs
from ..workloads.specs import OUTPUTS, parse_variant


def assert_equivalent(
    actual: Callable[..., Any] | str | Any,
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int = 0,
    *,
    takes: str = "hidden",
    outputs: Sequence[str] = OUTPUTS,
    precision: torch.dtype | str = "float32",
    exact: bool = True,
    mutates_input: bool = False,
    **options: Any,
) -> None:
    """Raise `AssertionError` unless `actual` agrees with the float64 oracle, up to ties.

    `actual` is a variant, which is called with `options`, or the tensors that one returned. The
    other keywords mean what they do in a suite file.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    check_shapes(hidden, head, token_ids)
    inputs = Inputs(hidden.reshape(-1, hidden.shape[-1]), head, token_ids.reshape(-1))
    check_tokens(inputs.token_ids, head.vocab)
    k = resolve_k(k, head.vocab)
    if isinstance(actual, str):
        actual = VARIANTS[parse_variant(actual, {}, Path()).function]
    declared = {
        "takes": takes,
        "outputs": outputs if isinstance(outputs, str) else list(outputs),
        "precision": str(precision),
    }
    flags = {"exact": exact, "mutates_input": mutates_input}
    spec = parse_variant("actual", {"use": "caller:actual", **declared, **flags}, Path())
    spec.options.update(options)
    with torch.no_grad():
        oracle = Oracle(inputs, exact)
        if callable(actual):
            verify(Loaded(spec, actual), oracle, k)
            return
        tensors = [actual] if isinstance(actual, Tensor) else list(actual)
        if token_ids.dim() > 1:
            tensors = [tensor.flatten(0, token_ids.dim() - 1) for tensor in tensors]
        results = read_results(tensors, spec, token_ids.numel(), k, hidden.device)
        compare(results, oracle, spec.precision)
