"""Put one variant through the edge cases."""

import itertools
from dataclasses import dataclass
from typing import Literal

from ...basics.devices import Device
from ...measuring import requests
from ...measuring.parent.crew import Crew
from ...measuring.protocol import Fault, Grouping
from ...runs.parts import Status
from ...workloads.specs import VariantSpec
from ..options import Observer


@dataclass(frozen=True)
class EdgeResult:
    name: str
    dtype: str
    device: Device
    status: Status | Literal["advice"]
    reason: str = ""


def check_edges(
    crew: Crew,
    spec: VariantSpec,
    dtypes: tuple[str, ...],
    devices: list[Device],
    observer: Observer,
    batch: int = 0,
    ranks: int = 1,
) -> list[EdgeResult]:
    crew.ask(requests.load, spec)
    edges = crew.ask(requests.list_edges, spec.operation)
    observer.stage("checking", len(edges) * len(dtypes) * len(devices))
    results = []
    for device, dtype, name in itertools.product(devices, dtypes, edges):
        if spec.static_weights:  # a process may give it only one head
            crew.stop()
        try:
            crew.ask(
                requests.check_edge,
                Grouping.of(spec, ranks, device),
                spec,
                name,
                dtype,
                device,
                batch,
            )
            results.append(EdgeResult(name, dtype, device, "ok"))
        except Fault as fault:
            is_advice = edges[name] and not spec.is_built_in and fault.status != "skipped"
            results.append(
                EdgeResult(
                    name, dtype, device, "advice" if is_advice else fault.status, fault.reason
                )
            )
        observer.step(f"{name}, {dtype}, {device}: {results[-1].status}")
    return results
