"""A variant as a suite names it, with what it declares."""

from dataclasses import dataclass, field
from typing import Any, Self

from ..basics.devices import Device
from .contracts import CONTRACTS, PROMPT, Contract

_DECLARATIONS = (
    "takes",
    "outputs",
    "precision",
    "exact",
    "mutates_input",
    "static_weights",
    "reuses_outputs",
    "devices",
)


@dataclass(frozen=True)
class VariantSpec:
    name: str
    function: str  # a built-in variant's name, unless `file` or `module` is set
    file: str = ""
    module: str = ""
    operation: str = PROMPT.name
    options: dict[str, Any] = field(default_factory=dict)
    takes: str = "hidden"
    outputs: tuple[str, ...] = PROMPT.outputs
    precision: str = "float32"
    exact: bool = True
    mutates_input: bool = False
    static_weights: bool = False
    reuses_outputs: bool = False
    devices: tuple[str, ...] = ()  # empty for all
    requires: tuple[str, ...] = ()  # modules without which it is skipped
    limits: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def plain(cls, name: str, function: str, operation: str, options: dict[str, Any]) -> Self:
        """Of a variant that declares nothing."""
        outputs = CONTRACTS[operation].outputs
        return cls(name, function, operation=operation, options=options, outputs=outputs)

    @property
    def contract(self) -> Contract:
        return CONTRACTS[self.operation]

    @property
    def is_built_in(self) -> bool:
        return not (self.file or self.module)

    @property
    def preload(self) -> tuple[str, ...]:
        """Slow imports that it is known to need."""
        return self.contract.built_in.imports.get(self.function, ()) if self.is_built_in else ()

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.contract.arguments[self.takes]

    @property
    def declared(self) -> dict[str, Any]:
        """The declarations that differ from the plain contract, as a run file holds them."""
        plain = self.plain("", "", self.operation, {})
        values = {name: getattr(self, name) for name in _DECLARATIONS}
        return {
            name: list(map(str, value)) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value != getattr(plain, name)
        }

    def runs_on(self, device: Device) -> bool:
        return not self.devices or device.is_among(self.devices) or device.kind in self.devices
