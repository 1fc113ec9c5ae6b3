"""The route that stores no logits: one launch's rows against tiles of the vocabulary."""

import torch
from torch import Tensor

from ..contract import Outputs
from ..head import Head
from ..temperature import Temperature, inverses
from . import keys
from .tiling import choose_tilings
from .work import declare_launch, scanning_work, scoring_work


def scan_tiles(
    hidden: Tensor,
    head: Head,
    ids: Tensor,
    scored: Tensor | None,
    temperature: Temperature,
    sums: Tensor,
    out: Outputs,
) -> None:
    k, inverse = out[0].shape[1] - 1, inverses(temperature, len(ids), hidden.device)
    scan = Scan(hidden, head, ids, k)
    out[1][:, 0] = scored = scan.scored() if scored is None else scored
    maxima, totals, counts, candidates = scan.partials(scored, inverse)
    sums[:, :1] = maximum = maxima.amax(1, keepdim=True)
    sums[:, 1] = maxima.sub_(maximum).mul_(inverse[:, None]).exp_().mul_(totals).sum(1)
    out[2][:] = counts.sum(1, dtype=torch.int32)
    if k:
        out[1][:, 1:], out[0][:, 1:] = keys.best(candidates, k)


class Scan:
    """`ids` are contiguous int64. On `meta` tensors it declares its work instead."""

    def __init__(self, hidden: Tensor, head: Head, ids: Tensor, k: int) -> None:
        if hidden.dtype != head.weight.dtype:  # the kernel then widens each tile of the weight
            hidden = hidden.float()
        self._hidden, self._head, self._ids = hidden, head, ids
        choices = choose_tilings(hidden, head, k)
        self._tiling = tiling = choices[0]
        kinds = torch.float32, torch.float32, torch.int32
        self._found = [ids.new_empty(len(ids), tiling.splits, dtype=kind) for kind in kinds]
        self._found.append(ids.new_empty(len(ids), max(1, tiling.splits * tiling.slots)))
        if not hidden.is_meta:
            from .tuning import fastest

            self._tiling = fastest(choices, hidden, head, ids, self._found)

    def scored(self) -> Tensor:
        """Those tokens' logits. NaN for one that the head lacks."""
        scored = self._hidden.new_empty(len(self._ids), dtype=torch.float32)
        self._launch(scored, None)
        return scored

    def partials(self, scored: Tensor, inverse: Tensor) -> list[Tensor]:
        """Maxima, sums of exponentials and counts as [rows, splits], and each row's candidates."""
        self._launch(scored, inverse)
        return self._found

    def _launch(self, scored: Tensor, inverse: Tensor | None) -> None:
        given = self._tiling, self._hidden, self._head
        if self._hidden.is_meta:
            work = scoring_work if inverse is None else scanning_work
            return declare_launch(self._hidden, work(*given))
        from .launch import launch_scan

        launch_scan(*given, self._ids, scored, inverse, self._found)
