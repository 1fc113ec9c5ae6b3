"""Run a real model over a text, and keep what enters its head as a capture."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..basics.errors import InputError
from ..basics.files import read_text, text_digest
from ..runs.comparisons import Token
from ..variants.head import Head
from .captures import MODEL_LOGPROBS, describe_capture
from .cases import Case
from .configs import head_settings

MOST_TEXT_BYTES = 16 * 2**20
_WINDOW = 1024  # tokens a forward pass: the model's own logits for them are held whole
_CONTEXT = 8  # tokens that are shown before one
_AGREEMENT = 2.0**-19  # of the largest logit: 32 float32 roundings


def capture_model(name: str, text_path: Path, folder: Path) -> Case:
    text = read_text(text_path, MOST_TEXT_BYTES)
    tokenizer, model = _load(name)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise InputError(f"{text_path} has under two tokens; there is nothing to score")
    layer, config = model.get_output_embeddings(), model.config.get_text_config()
    window = min(_WINDOW, getattr(config, "max_position_embeddings", _WINDOW))
    if not isinstance(layer, torch.nn.Linear):
        raise _unlike(name, f"it is a {type(layer).__name__}")
    settings = head_settings(config.to_dict())
    head = Head(layer.weight, layer.bias, None, settings.get("softcap"), settings.get("scale", 1))
    hidden: list[Tensor] = []
    logprobs: list[Tensor] = []
    layer.register_forward_pre_hook(lambda _, arguments: hidden.append(arguments[0][0]))
    with torch.no_grad():
        for given, following in zip(
            tokens[:-1].split(window), tokens[1:].split(window), strict=True
        ):
            logits = model(given[None]).logits[0]
            if len(hidden) != len(logprobs) + 1:
                raise _unlike(name, "the model does not call it once")
            _require_same(name, head.logits(hidden[-1]), logits)
            logprobs.append(logits.log_softmax(1).gather(1, following[:, None])[:, 0])
    tensors = {
        "hidden": torch.cat(hidden),
        "weight": layer.weight.detach().contiguous(),
        "token_ids": tokens[1:],
        MODEL_LOGPROBS: torch.cat(logprobs),
    }
    if layer.bias is not None:
        tensors["bias"] = layer.bias.detach()
    # Hidden states differ in their last bits between CPUs, so the id names what they come from.
    weights = [zlib.crc32(each.detach().contiguous().numpy()) for each in model.parameters()]
    label = f"{Path(name).name}.{text_digest(f'{weights} {tokens.tolist()}')[:8]}"
    path = folder / f"{label}.safetensors"
    save_file(tensors, path, {key: str(value) for key, value in settings.items()})
    return describe_capture(path, label)


def _require_same(name: str, rebuilt: Tensor, own: Tensor) -> None:
    """Or every correct variant would be called wrong for disagreeing with the model."""
    if rebuilt.shape != own.shape:
        raise _unlike(name, f"it gives {own.shape[1]} logits a row, not {rebuilt.shape[1]}")
    gap = float((rebuilt - own).abs().max())
    if not gap <= _AGREEMENT * float(own.abs().max()):
        raise _unlike(name, f"its logits are up to {gap:.2g} away from such a head's")


def _unlike(name: str, how: str) -> InputError:
    return InputError(
        f"the head of {Path(name).name} is not a projection with the soft cap and scale that "
        f"lpbench reads from its config ({how}); save its tensors as a capture, with the right "
        "softcap and scale"
    )


def spell_tokens(name: str, token_ids: list[int]) -> Callable[[Token], Token]:
    """`token_ids` are a text's, one for each row."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def spell(token: Token) -> Token:
        before = [each for each in token_ids[: token.row][-_CONTEXT:] if each >= 0]
        return replace(
            token, text=str(tokenizer.decode([token.id])), before=str(tokenizer.decode(before))
        )

    return spell


def _load(name: str) -> tuple[Any, Any]:
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        raise InputError(
            "a grid with a model needs transformers; install lpbench with its extra `models`"
        ) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model: Any = AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=False, use_safetensors=True
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the model {name!r} ({str(error).splitlines()[0]}); check its name and "
            "the network, or give a folder with safetensors weights"
        ) from None
    return tokenizer, model.float().eval()
