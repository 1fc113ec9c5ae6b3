"""A card's passes over one shard of a head, by the routes that a whole head takes."""

import torch
from torch import Tensor

from ..contract import Outputs
from ..head import Head, cap_and_scale, dtype_of_logits
from ..scoring import LOWEST, spans
from ..sharded.prompt import merged
from ..temperature import Temperature, inverses, of_rows, temper_
from . import keys
from .driver import BLOCK_ELEMENTS, CHUNK_ELEMENTS, SELECTIONS, route
from .scanning import Scan
from .tiling import LAUNCH_ROWS


class CudaScanner:
    def __init__(self, hidden: Tensor, head: Head, k: int) -> None:
        self._hidden, self._head, self._k = hidden, head, k
        self.route = route("meta" if hidden.is_meta else hidden.device.type, head.vocab, k)

    def scored(self, ids: Tensor) -> Tensor:
        by_route = self._scored_by_kernel if self.route == "triton" else self._scored_by_torch
        parts = spans(len(ids), LAUNCH_ROWS)
        return torch.cat([by_route(self._hidden[part], ids[part]) for part in parts])

    def scan(self, ids: Tensor, scored: Tensor, temperature: Temperature, out: Outputs) -> Tensor:
        sums, vocab = scored.new_empty(len(ids), 2, dtype=torch.float64), self._head.vocab
        is_kernel = self.route == "triton"
        by_route = self._scan_by_kernel if is_kernel else self._scan_by_torch
        for part in spans(len(ids), LAUNCH_ROWS if is_kernel else max(1, CHUNK_ELEMENTS // vocab)):
            given = self._hidden[part], ids[part, None], scored[part, None]
            own = out[0][part, 1:], out[1][part, 1:], out[2][part]
            by_route(*given, of_rows(temperature, part), sums[part], own)
        return sums

    @staticmethod
    def best(candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
        return keys.best(candidates, k)

    def _scored_by_kernel(self, hidden: Tensor, ids: Tensor) -> Tensor:
        return Scan(hidden, self._head, self._k).scored(ids[:, None])[:, 0]

    def _scored_by_torch(self, hidden: Tensor, ids: Tensor) -> Tensor:
        head, ids = self._head, ids.clamp(min=0)
        products = head.weight.index_select(0, ids).float().mul_(hidden).sum(1)
        logits = products.to(dtype_of_logits(head))
        if head.bias is not None:
            logits += head.bias.index_select(0, ids)
        return cap_and_scale(head, logits).float()

    def _scan_by_kernel(
        self,
        hidden: Tensor,
        ids: Tensor,
        scored: Tensor,
        temperature: Temperature,
        sums: Tensor,
        out: Outputs,
    ) -> None:
        scan = Scan(hidden, self._head, self._k)
        maxima, totals, counts, candidates = scan.partials(ids, scored, temperature)
        inverse = inverses(temperature, len(hidden), hidden.device)
        sums[:, 0], sums[:, 1] = merged(maxima.T, totals.T, inverse)
        out[2][:] = counts.sum(1)
        if self._k:
            out[1][:], out[0][:] = keys.best(candidates, self._k)

    def _scan_by_torch(
        self,
        hidden: Tensor,
        ids: Tensor,
        scored: Tensor,
        temperature: Temperature,
        sums: Tensor,
        out: Outputs,
    ) -> None:
        whole, places = self._head.logits(hidden), ids.clamp(min=0)
        # Its sums ran in another order, and a token must equal itself.
        whole.scatter_(1, places, scored.to(whole.dtype).where(ids >= 0, whole.gather(1, places)))
        for part in spans(len(whole), max(1, BLOCK_ELEMENTS // self._head.vocab)):
            logits = whole[part]
            maximum = logits.amax(1, keepdim=True).float().clamp_(min=LOWEST)
            total = temper_(logits - maximum, of_rows(temperature, part)).exp_().sum(1)
            sums[part, 0], sums[part, 1] = maximum[:, 0], total
            out[2][part] = (logits >= scored[part].to(logits.dtype)).sum(1)
            if self._k:
                out[1][part], out[0][part] = SELECTIONS[self.route](logits, self._k)
