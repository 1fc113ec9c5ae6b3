"""What a variant returned, checked for form and brought to one shape."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..workloads.specs import VariantSpec

Results = dict[str, Tensor]


class WrongOutput(AssertionError):
    """A variant's output differs from the oracle's, or it changed its inputs."""


def read_results(
    returned: Any, spec: VariantSpec, rows: int, k: int, device: torch.device
) -> Results:
    """The declared outputs by name. `ids` and `logprobs` have two dimensions."""
    if not spec.outputs:
        return {}
    single = isinstance(returned, Tensor) or not isinstance(returned, Iterable)
    values = [returned] if single else list(returned)
    if len(values) != len(spec.outputs) or not all(isinstance(each, Tensor) for each in values):
        found = ", ".join(type(each).__name__ for each in values[:5]) or "nothing"
        raise WrongOutput(
            f"returned {found}, not the tensors {', '.join(spec.outputs)}; "
            'if it gives fewer, declare them, as in outputs = ["logprobs"]'
        )
    results = dict(zip(spec.outputs, values, strict=True))
    dtypes = {
        "ids": (torch.int32, torch.int64),
        "logprobs": (getattr(torch, spec.precision), torch.float32),
        "ranks": (torch.int64, torch.int32),
    }
    for name, tensor in results.items():
        shapes: list[tuple[int, ...]] = [(rows,)] if name == "ranks" else [(rows, k + 1)]
        if name == "logprobs" and "ids" not in results:
            shapes += [(rows,), (rows, 1)]  # the scored token alone
        if tensor.shape not in shapes:
            raise WrongOutput(f"{name} has shape {list(tensor.shape)}, not {list(shapes[0])}")
        if tensor.dtype not in dtypes[name]:
            hint = "; declare its precision if that is meant" if name == "logprobs" else ""
            raise WrongOutput(f"{name} is {tensor.dtype}, not {dtypes[name][0]}{hint}")
        if tensor.device != device:
            raise WrongOutput(f"{name} is on {tensor.device}, not on the inputs' {device}")
    if "logprobs" in results and results["logprobs"].dim() == 1:
        results["logprobs"] = results["logprobs"][:, None]
    return results


def size_bytes(results: Results) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in results.values())
