"""The output layer of a language model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .products import float32_projection

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Head:
    """A projection from hidden states to logits.

    `weight` is `[padded vocab, hidden]`. Rows from `vocab_size` on are padding and never count.
    With `logits_dtype=torch.float32`, logits are not rounded to the weight's half precision.
    """

    weight: Tensor
    bias: Tensor | None = None
    vocab_size: int | None = None
    softcap: float | None = None
    scale: float = 1.0
    logits_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "_is_whole", self.vocab_size is None)
        self.validate()

    def validate(self) -> None:
        """Also made at each call, since a parameter's data can be swapped, as FSDP does."""
        weight = self.weight
        if not isinstance(weight, Tensor) or weight.dim() != 2 or 0 in weight.shape:
            raise ValueError(f"weight must be a tensor [vocab, hidden], not {describe(weight)}")
        if weight.dtype not in DTYPES:
            raise ValueError(f"weight is {weight.dtype}; cast it to float32, float16 or bfloat16")
        padded = weight.shape[0]
        if self.vocab_size is None:
            object.__setattr__(self, "vocab_size", padded)
        elif vars(self)["_is_whole"] and self.vocab_size != padded:
            raise ValueError(
                f"the weight had {self.vocab_size} rows when its Head was made, and has {padded} "
                "now; gather it first, or make a new Head"
            )
        elif not is_integer(self.vocab_size) or not 1 <= self.vocab_size <= padded:
            raise ValueError(
                f"vocab_size is {self.vocab_size!r}; it must be a whole number from 1 to the "
                f"weight's {padded} rows"
            )
        if self.bias is not None:
            if not isinstance(self.bias, Tensor) or self.bias.shape != (padded,):
                raise ValueError(
                    f"bias must have one value for each of the weight's {padded} rows, "
                    f"not {describe(self.bias)}"
                )
            self.require_alike("bias", self.bias)
        if self.softcap is not None and not _is_positive(self.softcap):
            raise ValueError(f"softcap is {self.softcap!r}; give a positive number, or None")
        if not _is_positive(self.scale):
            raise ValueError(f"scale is {self.scale!r}; give a positive number")
        if self.logits_dtype not in (None, torch.float32, weight.dtype):
            raise ValueError(
                f"logits_dtype is {self.logits_dtype!r}; give torch.float32, or None for the "
                "weight's dtype"
            )

    @property
    def vocab(self) -> int:
        """The number of real tokens."""
        return int(self.vocab_size or self.weight.shape[0])

    def logits(self, hidden: Tensor) -> Tensor:
        """`[..., hidden]` to `[..., vocab]`, rounded to the logits' dtype after each step."""
        if self.logits_dtype == torch.float32:
            logits = float32_projection(hidden, self.weight)
        else:
            logits = hidden @ self.weight.T
        if self.bias is not None:
            logits += self.bias
        if self.vocab < len(self.weight):
            logits = logits[..., : self.vocab]
        return cap_and_scale(self, logits)

    def require_alike(self, name: str, tensor: Tensor) -> None:
        """Refuse a tensor whose dtype or device is not the weight's."""
        may_differ = name == "hidden" and self.logits_dtype == torch.float32
        for ours, theirs in (
            (self.weight.dtype, tensor.dtype),
            (self.weight.device, tensor.device),
        ):
            if ours != theirs and not (may_differ and theirs in DTYPES):
                raise ValueError(
                    f"{name} is {theirs} but the weight is {ours}; convert one with .to(...)"
                )


def dtype_of_logits(head: Head) -> torch.dtype:
    return head.logits_dtype or head.weight.dtype


def cap_and_scale(head: Head, logits: Tensor) -> Tensor:
    """In place, since a second copy of the logits would double the peak."""
    if head.softcap is not None:
        logits.div_(head.softcap).tanh_()
        # Autograd keeps what tanh gave, so that must stay as it is.
        logits = logits * head.softcap if logits.requires_grad else logits.mul_(head.softcap)
    if head.scale != 1.0:
        logits *= head.scale
    return logits


def is_integer(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool | Tensor)


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
