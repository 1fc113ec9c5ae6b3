"""Where a variant runs."""

import re
from collections.abc import Iterable

from .units import parse_choice


class Device(str):
    """A name such as "cpu", "cuda:0" or "cuda-predicted". Plain "cuda" stands for every card."""

    __slots__ = ()

    @property
    def is_cpu(self) -> bool:
        return self == CPU

    @property
    def is_predicted(self) -> bool:
        return self == PREDICTED

    @property
    def is_card(self) -> bool:
        return self.is_among([CUDA])

    @property
    def kind(self) -> "Device":
        """`CPU` or `CUDA`: whose kernels run, or are predicted."""
        return CPU if self.is_cpu else CUDA

    def is_among(self, names: Iterable[str]) -> bool:
        return any(name in (self, self.partition(":")[0]) for name in names)


CPU, CUDA, PREDICTED = Device("cpu"), Device("cuda"), Device("cuda-predicted")


def parse_device(value: object) -> Device:
    name = str(value).strip().lower()
    is_one_card = re.fullmatch(r"cuda:\d+", name)
    return Device(name if is_one_card else parse_choice("device", value, (CPU, CUDA, PREDICTED)))
