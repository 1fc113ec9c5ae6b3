"""Real inputs in a safetensors file. The format holds data only, so loading executes nothing."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..basics.errors import InputError, located
from ..basics.files import file_digest, require_file
from ..basics.units import parse_count, parse_positive
from ..variants.contract import check_shapes, check_tokens
from ..variants.head import Head
from .cases import Case
from .inputs import Inputs, head_of, page_aligned

_REQUIRED = ("hidden", "weight", "token_ids")
MODEL_LOGPROBS = "model_logprobs"


def describe_capture(path: Path, label: str = "") -> Case:
    """Check the file, and return it as a case with all its rows."""
    tensors, metadata = _read(path)
    with located(path):
        try:
            head = Head(
                tensors["weight"],
                tensors.get("bias"),
                parse_count(metadata["vocab_size"]) if "vocab_size" in metadata else None,
                parse_positive(metadata["softcap"]) if "softcap" in metadata else None,
                parse_positive(metadata.get("scale", 1)),
            )
            check_shapes(tensors["hidden"], head, tensors["token_ids"])
            check_tokens(tensors["token_ids"].reshape(-1), head.vocab, hint=False)
        except ValueError as error:
            raise InputError(str(error)) from None
        if not tensors["token_ids"].numel():
            raise InputError("it has no rows")
    return Case(
        vocab=head.vocab,
        hidden=head.weight.shape[1],
        rows=tensors["token_ids"].numel(),
        k=0,
        dtype=str(head.weight.dtype).removeprefix("torch."),
        bias=head.bias is not None,
        padding=len(head.weight) - head.vocab,
        softcap=head.softcap,
        scale=head.scale,
        source=re.sub(r"[^\w.]+", "_", label or f"{path.stem}.{file_digest(path)[:8]}"),
        path=str(path),
    )


def load_capture(case: Case, device: str) -> Inputs:
    """The first `case.rows` rows, in the case's dtype."""
    tensors, metadata = _read(Path(case.path))
    dtype = getattr(torch, case.dtype)

    def own(tensor: Tensor, kind: torch.dtype = dtype) -> Tensor:
        return page_aligned(tensor.shape, kind).copy_(tensor).to(device)

    bias = own(tensors["bias"]) if case.bias else None
    head = head_of(case, own(tensors["weight"]), bias)
    hidden = own(tensors["hidden"].reshape(-1, case.hidden)[: case.rows])
    token_ids = own(tensors["token_ids"].reshape(-1)[: case.rows], torch.int64)
    stored = (
        tensors["weight"].dtype,
        float(metadata.get("softcap", 0)),
        float(metadata.get("scale", 1)),
    )
    is_as_stored = stored == (dtype, case.softcap or 0, case.scale) and not case.logits_dtype
    known = tensors.get(MODEL_LOGPROBS) if is_as_stored else None
    return Inputs(hidden, head, token_ids, None if known is None else known[: case.rows].to(device))


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    require_file(path)
    try:
        with safe_open(path, framework="pt") as file:
            names = list(file.keys())
            if missing := [name for name in _REQUIRED if name not in names]:
                raise InputError(
                    f"{path} lacks the tensor {missing[0]!r}; it has {', '.join(names[:8])}, "
                    f"and a capture needs {', '.join(_REQUIRED)}"
                )
            wanted = {*_REQUIRED, "bias", MODEL_LOGPROBS}.intersection(names)
            return {name: file.get_tensor(name) for name in wanted}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is cut short or is not a safetensors file ({error}); "
            "write it with safetensors.torch.save_file"
        ) from None
