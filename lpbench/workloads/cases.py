"""A case: everything that defines one set of inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..basics.devices import Device
from ..basics.errors import InputError
from ..basics.units import ALL, ITEM_BYTES, format_k
from ..runs.parts import Subject


@dataclass(frozen=True)
class Case:
    vocab: int
    hidden: int
    rows: int
    k: int
    dtype: str = "float32"
    bias: bool = False
    padding: int = 0  # rows of the weight past the vocab
    softcap: float | None = None
    scale: float = 1.0
    seed: int = 0
    values: str = "exact"  # or "full", for values that use the whole mantissa
    source: str = ""  # a model's or capture's name and content digest
    path: str = ""  # the capture to read; no part of the id

    def __post_init__(self) -> None:
        if self.k > self.vocab:
            raise InputError(
                f'k = {self.k} is above the vocab of {self.vocab}; lower it or use "all"'
            )

    @property
    def id(self) -> str:
        """A key at its default is left out, so that new keys leave old ids alone."""
        parts = [
            self.source,
            f"vocab{self.vocab}-hidden{self.hidden}-rows{self.rows}-k{format_k(self.k)}",
            self.dtype,
            "bias" if self.bias else "",
            f"padding{self.padding}" if self.padding else "",
            f"softcap{_number(self.softcap)}" if self.softcap else "",
            f"scale{_number(self.scale)}" if self.scale != 1 else "",
            f"seed{self.seed}" if self.seed else "",
            "full" if self.values == "full" else "",
        ]
        return "-".join(filter(None, parts))

    @property
    def top(self) -> int:
        """k as a count."""
        return self.vocab if self.k == ALL else self.k

    @property
    def input_bytes(self) -> int:
        return (self.vocab + self.padding + self.rows) * self.hidden * ITEM_BYTES[self.dtype]

    def subject_fields(self, variant: str, device: Device) -> dict[str, Any]:
        shape = self.vocab, self.hidden, self.rows, self.k, self.dtype
        return Subject(self.id, variant, device, *shape).subject_fields()


@dataclass(frozen=True)
class Source:
    """Real inputs: a capture, or a model with a text."""

    capture: str = ""
    model: str = ""
    text: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        """Less their folders."""
        return tuple(Path(each).name for each in (self.capture, self.model, self.text))


def _number(value: float) -> str:
    return repr(float(value)).removesuffix(".0")
