"""Put a variant through one edge case."""

from functools import partial

from ....basics.devices import Device
from ....operations.edge_check import Unsuited, check_edge_case
from ....workloads.specs import VariantSpec
from ...protocol import Fault, Grouping
from ..workspace import Workspace


def check_edge(
    workspace: Workspace,
    _: Grouping,
    spec: VariantSpec,
    name: str,
    dtype: str,
    device: Device,
    batch: int,
) -> None:
    variant = workspace.variant(spec, device)
    edge = variant.operation.edge_cases[name]
    try:
        check_edge_case(variant, edge, dtype, device, partial(workspace.run, device), batch)
    except Unsuited as reason:
        raise Fault("skipped", str(reason)) from None
