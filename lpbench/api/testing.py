"""`assert_equivalent`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..basics.errors import InputError, located
from ..basics.units import parse_dtype, parse_flag
from ..checking.oracle import KEPT_BYTES
from ..operations.calling import Call, Loaded
from ..operations.prompt import OPERATION
from ..operations.verifying import Trial
from ..variants import VARIANTS
from ..variants.contract import check_shapes, check_tokens, resolve_k
from ..variants.head import Head
from ..workloads.contracts import PROMPT
from ..workloads.inputs import Inputs
from ..workloads.specs import VariantSpec


def assert_equivalent(
    actual: Callable[..., Any] | str | Any,
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int = 0,
    *,
    takes: str = "hidden",
    outputs: Sequence[str] = PROMPT.outputs,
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
    settings = {"k": resolve_k(k, head.vocab)}
    device = "cuda" if hidden.is_cuda else "cpu"
    # Only the caller's own function is left under the caller's autocast.
    is_casting = torch.is_autocast_enabled(device) and not isinstance(actual, str)

    def run(call: Call) -> Any:
        with torch.autocast(device, enabled=is_casting):
            return call()

    if isinstance(actual, str):
        actual = VARIANTS[PROMPT.parse_built_in(actual)]
    if not outputs:
        raise InputError("outputs is empty; name at least one")
    declared: dict[str, Any] = {}
    for name, parse, value in (
        ("takes", PROMPT.parse_takes, takes),
        ("outputs", PROMPT.parse_outputs, [outputs] if isinstance(outputs, str) else outputs),
        ("precision", parse_dtype, precision),
        ("exact", parse_flag, exact),
        ("mutates_input", parse_flag, mutates_input),
    ):
        with located(name):
            declared[name] = parse(value)  # type: ignore[arg-type]
    spec = VariantSpec("actual", "actual", options=options, **declared)
    with torch.no_grad(), torch.autocast(device, enabled=False):
        oracle = OPERATION.oracle(inputs, spec.exact, KEPT_BYTES)
        if callable(actual):
            Trial(Loaded(spec, actual).bind(inputs), settings).verify(oracle, run)
            return
        tensors = [actual] if isinstance(actual, Tensor) else list(actual)
        if token_ids.dim() > 1:
            tensors = [tensor.flatten(0, token_ids.dim() - 1) for tensor in tensors]
        OPERATION.compare(OPERATION.read(tensors, spec, inputs, settings), oracle, spec)
