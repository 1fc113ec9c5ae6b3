"""The output layers of public models."""

import os
from dataclasses import dataclass

from ..basics.errors import InputError
from ..basics.units import parse_choice, parse_hidden, parse_vocab
from .configs import read_head


@dataclass(frozen=True)
class HeadShape:
    vocab: int
    hidden: int
    bias: bool = False
    softcap: float | None = None
    scale: float = 1.0


PRESETS = {
    "gpt2": HeadShape(50_257, 768),
    "smollm2-135m": HeadShape(49_152, 576),
    "mistral-7b-v0.3": HeadShape(32_768, 4_096),
    "phi-2": HeadShape(51_200, 2_560, bias=True),
    "llama-3.1-8b": HeadShape(128_256, 4_096),
    "deepseek-v3": HeadShape(129_280, 7_168),
    "qwen2.5-1.5b": HeadShape(151_936, 1_536),
    "qwen2.5-7b": HeadShape(152_064, 3_584),
    "qwen3-8b": HeadShape(151_936, 4_096),
    "gpt-oss": HeadShape(201_088, 2_880),
    "qwen3.5-9b": HeadShape(248_320, 4_096),
    "gemma-2-9b": HeadShape(256_000, 3_584, softcap=30.0),
    "command-r": HeadShape(256_000, 8_192, scale=0.0625),
    "gemma-3-4b": HeadShape(262_144, 2_560),
}


def parse_preset(name: object) -> str:
    return parse_choice("head", str(name).lower().replace("gpt-2", "gpt2"), tuple(PRESETS))


def choose_shape(head: object, vocab: object, hidden: object) -> HeadShape:
    if head is not None and (vocab, hidden) == (None, None):
        return _named(str(head))
    if head is None and vocab is not None and hidden is not None:
        return HeadShape(parse_vocab(vocab), parse_hidden(hidden))
    raise InputError("give either a head, such as qwen2.5-1.5b, or both vocab and hidden")


def _named(name: str) -> HeadShape:
    """A preset wins over a folder of the same name, which `./` selects."""
    try:
        return PRESETS[parse_preset(name)]
    except InputError as error:
        if "/" not in name and not (name and os.path.exists(name)):
            raise InputError(
                f"{error}, or give a model's folder or hub id, as in OWNER/NAME"
            ) from None
    return HeadShape(**read_head(name))
