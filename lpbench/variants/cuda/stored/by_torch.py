"""The steps over stored logits in plain torch."""

import torch
from torch import Tensor

from ...scoring import LOWEST, SLICE_ELEMENTS, spans
from ...temperature import Temperature, of_rows, temper_

SORTED_ELEMENTS = 2**23  # at up to 44 bytes each, 352 MiB


class TorchStep:
    def add_up(
        self, logits: Tensor, scored: Tensor, temperature: Temperature, sums: Tensor, ranks: Tensor
    ) -> None:
        sums[:, :1] = maxima = logits.amax(1, keepdim=True).float().clamp_(min=LOWEST)
        for part in spans(len(logits), max(1, SLICE_ELEMENTS // logits.shape[1])):
            own = of_rows(temperature, part)
            sums[part, 1] = temper_(logits[part] - maxima[part], own).exp_().sum(1)
            ranks[part] = (logits[part] >= scored[part, None]).sum(1, dtype=torch.int32)

    def best(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """`topk` does not say which of equal values it takes."""
        values, places = values.sort(dim=1, descending=True, stable=True)
        return values[:, :k], places[:, :k]

    def most_rows(self, length: int, k: int) -> int:
        return SORTED_ELEMENTS // length
