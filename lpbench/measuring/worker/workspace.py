"""What a worker keeps between tasks: variants, the current inputs and their oracle."""

import dataclasses
from collections import Counter
from functools import cached_property, partial
from typing import Any

import torch

from ...basics.devices import CPU, Device
from ...basics.errors import InputError
from ...basics.units import format_bytes
from ...checking.oracle import Oracle
from ...checking.verifying import Runner, call_plainly
from ...workloads.calling import Loaded
from ...workloads.cases import Case
from ...workloads.inputs import Inputs, generate_inputs, head_key
from ...workloads.specs import VariantSpec
from ..protocol import Fault, Setup
from .code.loading import Loader
from .guards import MACHINE_SHARE, memory_cap, time_cap
from .hardware import cuda, host
from .scatter import Scatter

IMPORT_SECONDS = 120  # a short --timeout is meant for calls, and some libraries import slowly
ORACLE_BYTES = 2**31  # the most that an oracle keeps, and never over an eighth of what is free
_TINY = Case(vocab=64, hidden=8, rows=2, k=0)


@dataclasses.dataclass
class _Held:
    case: Case
    device: Device
    inputs: Inputs
    oracles: dict[bool, Oracle] = dataclasses.field(default_factory=dict)


class Workspace:
    def __init__(self, setup: Setup, rank: int) -> None:
        self.setup, self.rank = setup, rank
        self.threads = setup.threads or torch.get_num_threads()
        self.scatter = Scatter()
        self.counts: Counter[str] = Counter()
        self._compiled = False
        self._variants: dict[str, Loaded] = {}
        self._held: dict[tuple[bool, str], _Held] = {}  # one for each kind of values
        self.settle(CPU)

    @cached_property
    def loader(self) -> Loader:
        """Not before it is needed: it puts the user's modules ahead of installed ones."""
        return Loader(self.setup.tree)

    def settle(self, device: Device) -> None:
        """Undo whatever an earlier variant did to torch's global settings."""
        torch.set_grad_enabled(False)
        if torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)
        cuda.set_precision()
        if device.is_card:
            torch.cuda.set_device(device)

    def variant(self, spec: VariantSpec) -> Loaded:
        if spec.name not in self._variants or self._variants[spec.name].spec != spec:
            with time_cap(max(self.setup.timeout_seconds, IMPORT_SECONDS)):
                self._variants[spec.name] = self.loader.load(spec)
        return self._variants[spec.name]

    def compile(self, variant: Loaded, device: Device) -> None:
        """Build `fused`'s CPU kernels on a tiny case, so that no call's timeout pays for it."""
        spec = variant.spec
        if device.is_cpu and spec.is_built_in and spec.function == "fused" and not self._compiled:
            self._compiled = True
            with time_cap(max(self.setup.timeout_seconds, IMPORT_SECONDS)):
                for k in (1, _TINY.vocab):
                    variant.bind(generate_inputs(_TINY, device), k)()

    def inputs(self, case: Case, device: Device) -> Inputs:
        return self._hold(case, device).inputs

    def oracle(self, case: Case, device: Device, exact: bool) -> Oracle:
        held = self._hold(case, device)
        if exact not in held.oracles:
            kept = int(min(ORACLE_BYTES, _room(device) / 8))
            held.oracles[exact] = Oracle(held.inputs, exact, kept)
        return held.oracles[exact]

    def run(self, call: partial[Any], device: Device, through: Runner = call_plainly) -> Any:
        """Call a variant under the caps. A meter goes in `through`, so it does not count them."""
        self.settle(device)
        self.count(call)
        with (
            time_cap(self.setup.timeout_seconds),
            memory_cap(device, self.setup.memory_limit_bytes),
        ):
            try:
                result = through(call)
            except InputError as error:  # from a variant that uses lpbench: its fault, not ours
                raise ValueError(error) from None
            if device.is_card:
                torch.cuda.synchronize(device)
        return result

    def count(self, call: partial[Any]) -> None:
        self.counts.update(calls=1, rows=len(call.args[0]))

    def totals(self) -> dict[str, int]:
        """Cumulative over this worker's life."""
        return dict(self.counts) | cuda.allocator_totals()

    def _hold(self, case: Case, device: Device) -> _Held:
        slot = bool(case.path), case.values
        wanted = dataclasses.replace(case, k=0)  # k has no part in the inputs
        held = self._held.get(slot)
        if held and (held.case, held.device) == (wanted, device):
            return held
        same_head = held and (head_key(held.case), held.device) == (head_key(case), device)
        head = held.inputs.head if held and same_head and not case.path else None
        del held
        self._held.pop(slot, None)
        self._make_room(0 if head else case.input_bytes, device)
        if case.path:
            from ...workloads.captures import load_capture  # only real inputs need safetensors

            inputs = load_capture(case, device)
        else:
            inputs = generate_inputs(case, device, head)
        self._held[slot] = _Held(wanted, device, inputs)
        return self._held[slot]

    def _make_room(self, size: int, device: Device) -> None:
        if size * 4 > _room(device):
            self._held.clear()
        if size > _room(device):
            raise Fault("oom", f"the inputs alone need {format_bytes(size)}, more than is free")


def _room(device: Device) -> float:
    free = host.available_bytes() if device.is_cpu else cuda.free_bytes(device)
    return float("inf") if free is None else free * MACHINE_SHARE
