"""Run operators on `meta` tensors, remembering the shapes that they give.

Most `meta` kernels are Python and take a fraction of a millisecond, and a chunked loop asks the
same question thousands of times.
"""

from typing import Any

import torch
from torch import Tensor


class Shapes:
    def __init__(self) -> None:
        self._known: dict[Any, tuple[type, list[tuple[Any, ...]]]] = {}

    def run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func._schema.is_mutable:
            return func(*args, **kwargs)
        key = func, _describe(args), _describe(tuple(kwargs.items()))
        if key in self._known:
            container, layouts = self._known[key]
            outputs = [_like(*layout) for layout in layouts]
            return outputs[0] if container is Tensor else container(outputs)
        result = func(*args, **kwargs)
        outputs = list(result) if type(result) in (tuple, list) else [result]
        inputs = {each.untyped_storage()._cdata for each in meta_tensors((*args, *kwargs.values()))}
        if all(_is_fresh(output, inputs) for output in outputs):
            layouts = [(output.shape, output.stride(), output.dtype) for output in outputs]
            self._known[key] = type(result), layouts
        return result


def meta_tensors(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += meta_tensors(value)
        elif isinstance(value, Tensor) and value.is_meta:
            found.append(value)
    return found


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):  # a real tensor's values may matter, so it matches nothing
        return (value.shape, value.stride(), value.dtype) if value.is_meta else object()
    if isinstance(value, list | tuple):
        return tuple(map(_describe, value))
    return type(value), value


def _like(shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device="meta")


def _is_fresh(output: Any, seen: set[int]) -> bool:
    """Whether `_like` would make the same thing."""
    if type(output) is not Tensor or not output.is_meta or output.untyped_storage()._cdata in seen:
        return False
    seen.add(output.untyped_storage()._cdata)
    twin = _like(output.shape, output.stride(), output.dtype)
    return twin.untyped_storage().nbytes() == output.untyped_storage().nbytes()
