"""What a variant takes and returns, and the checks on it."""

from collections.abc import Callable

import torch
from torch import Tensor

from .head import Head, describe, is_integer, is_split
from .sharded.placement import is_dtensor

Outputs = tuple[Tensor, Tensor, Tensor]  # ids, logprobs, ranks
Variant = Callable[..., Outputs]
_FLAGS = ("keep_logits", "batch_invariant")


def resolve_k(k: int, vocab: int) -> int:
    """The number of top tokens that `k` asks for."""
    if not is_integer(k) or not -1 <= k <= vocab:
        raise ValueError(
            f"k is {k!r}; it must be a whole number from 0 to the vocab, {vocab}, or -1 for all"
        )
    return vocab if k == -1 else int(k)


def require_positive(name: str, value: int) -> None:
    if not is_integer(value) or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a whole number of at least 1")


def check_option(name: str, value: int) -> None:
    """Of a built-in variant."""
    if name not in _FLAGS:
        require_positive(name, value)
    elif not isinstance(value, bool):
        raise ValueError(f"{name} is {value!r}; it must be true or false")


def check_invariance(batch_invariant: bool, head: Head, is_cpu: bool) -> None:
    check_option("batch_invariant", batch_invariant)
    if batch_invariant and is_split(head):
        raise ValueError("batch_invariant cannot shard; leave it out, or give the whole head")
    if batch_invariant and not is_cpu:
        raise ValueError(
            "batch_invariant has not been shown to hold on CUDA; leave it out, or run on the CPU"
        )


def check_shapes(hidden: Tensor, head: Head, token_ids: Tensor, several: bool = False) -> None:
    """With `several`, a row may have any number of ids, in one more dimension."""
    head.validate()
    width = head.weight.shape[1]
    if not isinstance(hidden, Tensor) or hidden.dim() < 1 or hidden.shape[-1] != width:
        raise ValueError(
            f"hidden must be a tensor [..., {width}] to match the weight's "
            f"{describe(head.weight)}, not {describe(hidden)}"
        )
    head.require_alike("hidden", hidden)
    rows, shape = hidden.shape[:-1], token_ids.shape if isinstance(token_ids, Tensor) else None
    if shape != rows and not (several and shape and shape[:-1] == rows and shape[-1]):
        raise ValueError(
            f"token_ids must be a tensor {list(rows)}, one id for each row of hidden, "
            f"{'or have one more dimension for several, ' * several}not {describe(token_ids)}"
        )
    if head.group is not None and is_dtensor(token_ids):
        raise ValueError("token_ids is a DTensor; pass its .full_tensor()")
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"token_ids is {token_ids.dtype}; cast it to int64 or int32")
    if token_ids.device != hidden.device:
        raise ValueError(
            f"token_ids is on {token_ids.device} but hidden is on {hidden.device}; "
            "move one with .to(...)"
        )
    named = {"hidden": hidden, "token_ids": token_ids, "weight": head.weight, "bias": head.bias}
    for name, tensor in named.items():
        if tensor is not None and _lacks_memory(tensor):
            raise ValueError(f"the memory of {name} has been freed or cut short; gather it first")


def _lacks_memory(tensor: Tensor) -> bool:
    """FSDP frees a parameter by resizing its storage, which leaves its shape as it was."""
    if torch.compiler.is_compiling() or not tensor.numel() or not torch._C._has_storage(tensor):
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    return tensor.untyped_storage().nbytes() < needed


def check_tokens(token_ids: Tensor, vocab: int, hint: bool = True) -> None:
    if token_ids.is_meta:
        return
    outside = (token_ids < 0) | (token_ids >= vocab)
    if outside.any():
        row, token = int(outside.nonzero()[0, 0]), int(token_ids[outside][0])
        step = f"; pass ignore_index={token} to leave such rows out" if hint and token < 0 else ""
        raise ValueError(
            f"row {row} scores token {token}, outside the vocab of 0 to {vocab - 1}{step}"
        )


def allocate_outputs(rows: int, k: int, device: torch.device) -> Outputs:
    return (
        torch.empty(rows, k + 1, dtype=torch.int32, device=device),
        torch.empty(rows, k + 1, dtype=torch.float32, device=device),
        torch.empty(rows, dtype=torch.int64, device=device),
    )
