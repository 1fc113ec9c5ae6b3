"""How a suite names a variant, and what it declares about it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..basics.devices import Device, parse_device
from ..basics.errors import InputError
from ..basics.records import encode, expect
from ..basics.units import parse_choice, parse_dtype
from .policy import parse_limits
from .tables import Table, each, parse_flag, parse_path, parse_text

BUILT_IN = ("naive", "chunked", "preallocated", "row_capped", "fused")
OUTPUTS = ("ids", "logprobs", "ranks")
FLOOR = "floor"  # the bare projection
_DECLARATIONS = ("takes", "outputs", "precision", "exact", "mutates_input", "devices")


@dataclass(frozen=True)
class VariantSpec:
    name: str
    function: str  # a built-in variant's name, unless `file` or `module` is set
    file: str = ""
    module: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    takes: str = "hidden"
    outputs: tuple[str, ...] = OUTPUTS
    precision: str = "float32"
    exact: bool = True
    mutates_input: bool = False
    devices: tuple[str, ...] = ()  # empty for all
    requires: tuple[str, ...] = ()  # modules without which it is skipped
    limits: dict[str, Any] = field(default_factory=dict)

    @property
    def is_built_in(self) -> bool:
        return not (self.file or self.module)

    @property
    def declared(self) -> dict[str, Any]:
        """The declarations that differ from the plain contract."""
        values = {name: getattr(self, name) for name in _DECLARATIONS}
        return {n: encode(v) for n, v in values.items() if v != getattr(VariantSpec, n)}

    def runs_on(self, device: Device) -> bool:
        return not self.devices or device.is_among(self.devices) or device.kind in self.devices


def parse_variant(name: str, value: object, folder: Path) -> VariantSpec:
    """An entry of `[variants]`. Paths are relative to `folder`."""
    if not name.strip() or "\0" in name:
        raise InputError("a variant needs a name, with no null character")
    parsers: dict[str, Any] = {
        "options": _parse_options,
        "takes": lambda kind: parse_choice("input", kind, ("hidden", "logits")),
        "outputs": each(lambda output: parse_choice("output", output, OUTPUTS)),
        "precision": parse_dtype,
        "exact": parse_flag,
        "mutates_input": parse_flag,
        "devices": each(parse_device),
        "requires": each(parse_text),
        "limits": parse_limits,
    }
    table = Table({"use": value} if isinstance(value, str) else value, ("use", *parsers))
    target = _parse_use(table.get("use", parse_text, name), folder)
    spec = VariantSpec(name, **(table.present(parsers) | target))
    if spec.is_built_in and (spec.takes, spec.outputs) != ("hidden", OUTPUTS):
        raise InputError("a built-in variant has the plain contract; remove takes and outputs")
    return spec


def _parse_use(use: str, folder: Path) -> dict[str, Any]:
    place, _, function = (part.strip() for part in use.rpartition(":"))
    if use.lower() == FLOOR:
        return {"module": "lpbench.peers.floor", "function": "projection", "outputs": ()}
    if use.lower().endswith(".py"):
        raise InputError(f'{use!r} names no function; write it like "{use}:logprobs"')
    if not place:
        try:
            return {"function": parse_choice("variant", use.replace("-", "_"), BUILT_IN)}
        except InputError as error:
            raise InputError(f'{error}. Name your own like "kernels.py:logprobs"') from None
    if place.lower().endswith(".py"):
        return {"file": str(parse_path(folder, place)), "function": function}
    if not all(part.isidentifier() for part in place.split(".")):
        raise InputError(f"{place!r} is neither a .py file nor a module name")
    return {"module": place, "function": function}


def _parse_options(value: object) -> dict[str, Any]:
    options = expect(dict, value)
    try:
        json.dumps(options, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError("an option must be a finite number, text, true, false or a list") from None
    return options
