"""An entry of a suite's `[variants]`."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from ...basics.errors import InputError, located
from ...basics.records import decode, read_by
from ..contracts import PROMPT, Contract
from ..specs import VariantSpec
from .policy import SomeLimits
from .values import Devices, Dtype, Flag, Many, Text, once_each, path_in

FLOOR = "floor"  # the bare projection


def _check_options(value: object) -> object:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise InputError("an option must be a finite number, text, true, false or a list") from None
    return value


@dataclass(frozen=True)
class _VariantTable:
    use: Text = ""
    options: Annotated[dict[str, Any], read_by(_check_options)] = field(default_factory=dict)
    takes: str = VariantSpec.takes
    outputs: Many[str] = ()
    precision: Dtype = VariantSpec.precision
    exact: Flag = VariantSpec.exact
    mutates_input: Flag = VariantSpec.mutates_input
    static_weights: Flag = VariantSpec.static_weights
    reuses_outputs: Flag = VariantSpec.reuses_outputs
    devices: Devices = ()
    requires: Many[Text] = ()
    limits: SomeLimits = field(default_factory=dict)


def parse_variant(
    name: str, value: object, folder: Path, contract: Contract = PROMPT
) -> VariantSpec:
    """Paths are relative to `folder`."""
    if not name.strip() or "\0" in name:
        raise InputError("a variant needs a name, with no null character")
    table = decode(_VariantTable, {"use": value} if isinstance(value, str) else value, by_hand=True)
    fields: dict[str, Any] = dict(vars(table), operation=contract.name)
    fields["devices"] = once_each(table.devices)
    with located("takes"):
        fields["takes"] = contract.parse_takes(table.takes)
    with located("outputs"):
        fields["outputs"] = contract.parse_outputs(table.outputs or contract.outputs)
    target = _parse_use(fields.pop("use") or name, folder, contract)
    spec = VariantSpec(name, **(fields | target))
    if spec.is_built_in and spec.declared.keys() & {"takes", "outputs"}:
        raise InputError("a built-in variant has the plain contract; remove takes and outputs")
    return spec


def _parse_use(use: str, folder: Path, contract: Contract) -> dict[str, Any]:
    place, _, function = (part.strip() for part in use.rpartition(":"))
    if use.lower() == FLOOR:
        return {"module": "lpbench.peers.floor", "function": "projection", "outputs": ()}
    if use.lower().endswith(".py"):
        raise InputError(f'{use!r} names no function; write it like "{use}:logprobs"')
    if not place:
        try:
            return {"function": contract.parse_built_in(use)}
        except InputError as error:
            raise InputError(f'{error}. Name your own like "kernels.py:logprobs"') from None
    if place.lower().endswith(".py"):
        return {"file": str(path_in(folder, place)), "function": function}
    if not all(part.isidentifier() for part in place.split(".")):
        raise InputError(f"{place!r} is neither a .py file nor a module name")
    return {"module": place, "function": function}
