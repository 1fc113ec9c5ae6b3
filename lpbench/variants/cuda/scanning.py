"""The two Triton kernels on one launch's rows."""

import torch
from torch import Tensor

from ..head import Head
from ..temperature import Temperature, inverses, is_one
from .tiling import choose_tiling
from .work import declare_launch, kernel_work


class Scan:
    """`ids` are [rows, 1], contiguous int64. On `meta` tensors it declares its work instead."""

    def __init__(self, hidden: Tensor, head: Head, k: int) -> None:
        if hidden.dtype != head.weight.dtype:  # the kernels then widen each tile of the weight
            hidden = hidden.float()
        self._given = hidden, head, choose_tiling(len(hidden), head.vocab, k, hidden.element_size())

    def scored(self, ids: Tensor) -> Tensor:
        """Those tokens' logits, as [rows, 1]. NaN for one that the head lacks."""
        hidden = self._given[0]
        values = hidden.new_empty(len(hidden), 1, dtype=torch.float32)
        if hidden.is_meta:
            declare_launch(hidden, kernel_work(*self._given, False)[0])
        else:
            from .launch import launch_scoring

            launch_scoring(*self._given, ids, values)
        return values

    def partials(self, ids: Tensor, scored: Tensor, temperature: Temperature) -> list[Tensor]:
        """Maxima, sums of exponentials and counts as [rows, splits], and each row's candidates."""
        hidden, _, tiling = self._given
        rows, slots = len(hidden), max(1, tiling.splits * tiling.slots)
        inverse = None if is_one(temperature) else inverses(temperature, rows, hidden.device)
        kinds = torch.float32, torch.float32, torch.int32
        found = [hidden.new_empty(rows, tiling.splits, dtype=kind) for kind in kinds]
        found.append(hidden.new_empty(rows, slots, dtype=torch.int64))
        if hidden.is_meta:
            declare_launch(hidden, kernel_work(*self._given, inverse is not None)[1])
        else:
            from .launch import launch_scan

            launch_scan(*self._given, ids, scored, inverse, *found)
        return found
