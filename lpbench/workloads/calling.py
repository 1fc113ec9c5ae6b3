"""Calling a variant the way that it declares."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..basics.devices import Device
from ..variants.head import Head
from .cases import Case
from .inputs import Inputs
from .specs import VariantSpec


@dataclass(frozen=True)
class Loaded:
    spec: VariantSpec
    function: Callable[..., Any]
    head_type: Callable[..., Head] = Head  # another revision's variants get that revision's `Head`

    def bind(self, inputs: Inputs, k: int) -> partial[Any]:
        """One call, ready to make. Whatever is allocated here is not charged to the variant."""
        hidden, head, token_ids = inputs.hidden, inputs.head, inputs.token_ids
        fresh = self.spec.mutates_input
        if fresh:
            token_ids = token_ids.clone()
        if self.spec.takes == "logits":
            logits = head.logits(hidden).contiguous()
            return partial(self.function, logits, token_ids, k, **self.spec.options)
        weight, bias = head.weight, head.bias
        if fresh:
            hidden, weight = hidden.clone(), weight.clone()
            bias = None if bias is None else bias.clone()
        head = self.head_type(weight, bias, head.vocab, head.softcap, head.scale)
        return partial(self.function, hidden, head, token_ids, k, **self.spec.options)

    def route(self, case: Case, device: Device) -> dict[str, str]:
        if device.is_cpu or not self.spec.is_built_in:
            return {}
        route = getattr(sys.modules[self.function.__module__], "route", None)
        kind = "meta" if device.is_predicted else "cuda"
        return {"route": route(kind, case.vocab, case.top)} if route else {}
