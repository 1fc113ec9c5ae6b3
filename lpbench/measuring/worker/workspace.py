"""What a worker keeps between tasks: variants, the current inputs and their oracle."""

import dataclasses
from collections import Counter
from functools import cached_property
from typing import Any

import torch

from ...basics.devices import CPU, Device
from ...basics.errors import InputError
from ...basics.units import format_bytes
from ...operations import operation_named
from ...operations.calling import Call, Loaded
from ...operations.verifying import Runner, call_plainly
from ...workloads.cases import Case
from ...workloads.inputs import Inputs, head_key
from ...workloads.specs import VariantSpec
from ..protocol import Fault, Job, Setup
from .code.loading import Loader
from .guards import MACHINE_SHARE, memory_cap, time_cap
from .hardware import cuda, host
from .scatter import Scatter

IMPORT_SECONDS = 120  # a short --timeout is meant for calls, and some libraries import slowly
ORACLE_BYTES = 2**31  # the most that an oracle keeps, and never over an eighth of what is free


@dataclasses.dataclass
class _Held:
    case: Case
    device: Device
    inputs: Inputs
    oracles: dict[bool, Any] = dataclasses.field(default_factory=dict)


class Workspace:
    def __init__(self, setup: Setup, rank: int) -> None:
        self.setup, self.rank = setup, rank
        self.threads = setup.threads or torch.get_num_threads()
        self.scatter = Scatter()
        self.counts: Counter[str] = Counter()
        self._done: set[object] = set()
        self._variants: dict[str, Loaded] = {}
        self._held: dict[tuple[bool, str], _Held] = {}  # one for each kind of values
        self.settle(CPU)

    @cached_property
    def loader(self) -> Loader:
        """Not before it is needed: it puts the user's modules ahead of installed ones."""
        return Loader(self.setup.tree)

    def settle(self, device: Device) -> None:
        """Undo whatever an earlier variant did to torch's global settings."""
        torch.set_grad_enabled(False)  # for imports; a call has its operation's setting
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

    def prepared(self, job: Job) -> Loaded:
        """The job's variant, with whatever it compiles ahead of its calls."""
        variant = self.variant(job.variant)
        if job.device.is_cpu and (prepare := variant.traits.prepare) and prepare not in self._done:
            self._done.add(prepare)
            with time_cap(max(self.setup.timeout_seconds, IMPORT_SECONDS)):
                prepare()
        return variant

    def call(self, job: Job) -> Call:
        variant = self.prepared(job)
        return variant.bind(self._hold(job).inputs, variant.operation.settings(job.case))

    def oracle(self, job: Job) -> Any:
        held, exact = self._hold(job), job.variant.exact
        if exact not in held.oracles:
            kept = int(min(ORACLE_BYTES, _room(job.device) / 8))
            operation = operation_named(job.variant.operation)
            held.oracles[exact] = operation.oracle(held.inputs, exact, kept)
        return held.oracles[exact]

    def run(self, call: Call, device: Device, through: Runner = call_plainly) -> Any:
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

    def count(self, call: Call) -> None:
        self.counts.update(calls=1, rows=call.rows)

    def totals(self) -> dict[str, int]:
        """Cumulative over this worker's life."""
        return dict(self.counts) | cuda.allocator_totals()

    def _hold(self, job: Job) -> _Held:
        case, device = job.case, job.device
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
        inputs = operation_named(job.variant.operation).inputs(case, device, head)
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
