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
from .operation import Finish, Operation, Settings


@dataclass(frozen=True)
class Call:
    """One call, ready to make. What was allocated for it is not charged to the variant."""

    function: Callable[..., Any]
    arguments: dict[str, Any]  # by name, in order
    options: dict[str, Any]
    rows: int
    finish: Finish | None = None
    halfway: Callable[[], None] = lambda: None  # a meter's, for the moment before `finish`

    def __call__(self) -> Any:
        with torch.set_grad_enabled(self.finish is not None):
            returned = self.function(*self.arguments.values(), **self.options)
            if self.finish is None:
                return returned
            self.halfway()
            return self.finish(returned, self._again)

    def _again(self, **changes: Any) -> Any:
        return self.function(*(self.arguments | changes).values(), **self.options)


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

    def bind(self, inputs: Inputs) -> "Bound":
        return Bound(self, inputs)

    def route(self, case: Case, device: Device) -> dict[str, str]:
        if device.is_cpu or not self.traits.route:
            return {}
        kind = "meta" if device.is_predicted else device.kind
        return {"route": self.traits.route(kind, case.vocab, case.top)}


class Bound:
    """A variant with its inputs. Each call gets the same objects, as it would from a server."""

    def __init__(self, variant: Loaded, inputs: Inputs) -> None:
        self.variant, self.inputs = variant, inputs
        self._copies: dict[int, Tensor] = {}  # for a variant that may overwrite its inputs
        self._head: Any = None

    @torch.no_grad()
    def call(self, settings: Settings) -> Call:
        operation, spec = self.variant.operation, self.variant.spec
        values = operation.arguments(self.inputs, spec) | dict(settings)
        arguments = {name: self._own(values[name]) for name in spec.arguments}
        finish = operation.finishing(values | arguments, self.inputs, spec)
        return Call(self.variant.function, arguments, spec.options, len(self.inputs.hidden), finish)

    def given(self) -> list[Tensor]:
        return [*self.inputs.tensors().values(), *self._copies.values()]

    def _own(self, value: Any) -> Any:
        spec = self.variant.spec
        if isinstance(value, Head):
            if self.variant.head_type is Head and (spec.static_weights or not spec.mutates_input):
                return value
            parts = [x if spec.static_weights else self._own(x) for x in (value.weight, value.bias)]
            if (
                self._head is None
                or self._head.weight is not parts[0]
                or self._head.bias is not parts[1]
            ):
                settings = value.vocab, value.softcap, value.scale
                later = [value.logits_dtype] if value.logits_dtype else []
                self._head = self.variant.head_type(*parts, *settings, *later)
            return self._head
        if not spec.mutates_input or not any(value is x for x in self.inputs.tensors().values()):
            return value
        copy = self._copies.get(id(value))
        if copy is not None and (copy.shape, copy.stride()) == (value.shape, value.stride()):
            return copy.detach_().copy_(value).requires_grad_(value.requires_grad)
        self._copies[id(value)] = value.clone().requires_grad_(value.requires_grad)
        return self._copies[id(value)]
