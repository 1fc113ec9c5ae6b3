"""Calling a variant the way that it declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..basics.devices import Device
from ..variants.head import Head
from ..variants.traits import Traits, traits_of
from ..workloads.cases import Case
from ..workloads.inputs import Inputs
from ..workloads.specs import VariantSpec
from . import operation_named
from .operation import Operation, Settings


@dataclass(frozen=True)
class Call:
    """One call, ready to make. What was allocated for it is not charged to the variant."""

    function: Callable[..., Any]
    arguments: dict[str, Any]  # by name, in order
    options: dict[str, Any]
    rows: int
    needs_gradients: bool

    def __call__(self) -> Any:
        with torch.set_grad_enabled(self.needs_gradients):
            return self.function(*self.arguments.values(), **self.options)


@dataclass(frozen=True)
class Loaded:
    spec: VariantSpec
    function: Callable[..., Any]
    head_type: Callable[..., Head] = Head  # another revision's variants get that revision's `Head`

    @property
    def operation(self) -> Operation:
        return operation_named(self.spec.operation)

    @property
    def traits(self) -> Traits:
        return traits_of(self.function)

    def bind(self, inputs: Inputs, settings: Settings) -> Call:
        operation, spec = self.operation, self.spec
        values = operation.arguments(inputs, spec) | dict(settings)
        held = inputs.tensors().values()

        def own(value: Any) -> Any:
            if isinstance(value, Head):
                parts = own(value.weight), own(value.bias), value.vocab, value.softcap, value.scale
                return self.head_type(*parts)
            is_shared = isinstance(value, Tensor) and any(value is each for each in held)
            return value.clone() if is_shared and spec.mutates_input else value

        arguments = {name: own(values[name]) for name in spec.arguments}
        rows = len(inputs.hidden)
        return Call(self.function, arguments, spec.options, rows, operation.needs_gradients)

    def route(self, case: Case, device: Device) -> dict[str, str]:
        if device.is_cpu or not self.traits.route:
            return {}
        kind = "meta" if device.is_predicted else device.kind
        return {"route": self.traits.route(kind, case.vocab, case.top)}
