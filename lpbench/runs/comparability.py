"""What a figure depends on, and so when two runs can be compared."""

from typing import Any

from ..basics.files import text_digest
from .schema import Measurement

Environment = dict[str, Any]

# Clock speed and free memory are left out, so two runs on one host always agree.
_MACHINE = ("os", "architecture", "cpu", "isa", "cores", "gpus")


def fingerprint(environment: Environment) -> str:
    """A short name for a kind of machine."""
    return text_digest(repr([environment.get(name) for name in _MACHINE]))[:8]


def machine_name(environment: Environment) -> str:
    gpus = environment.get("gpus")
    return f"{gpus or environment.get('cpu') or 'unknown machine'} ({fingerprint(environment)})"


def difference(metric: str, subject: Measurement, old: Environment, new: Environment) -> str:
    """How the environments differ in what `metric` depends on. Empty if they do not."""
    found = []
    for name in _dependencies(metric, subject):
        before, after = old.get(name), new.get(name)
        if name == "torch" and metric == "memory" and not subject.device.is_card:
            # Whether a build has CUDA does not change what it allocates without a card.
            before, after = (str(version).partition("+")[0] for version in (before, after))
        if before != after:
            found.append(f"{name} was {before}, is {after}")
    return "; ".join(found)


def _dependencies(metric: str, subject: Measurement) -> tuple[str, ...]:
    if subject.predicted:
        return ("torch", "prediction_rules")
    if metric == "latency":
        return (*_MACHINE, "threads", "torch", "settings")
    if subject.device.is_card:
        return ("gpus", "torch", "allocator")
    # oneDNN serves half precision, and its scratch follows the instruction set.
    half = ("isa",) if subject.dtype != "float32" else ()
    return ("architecture", "threads", "torch", *half)
