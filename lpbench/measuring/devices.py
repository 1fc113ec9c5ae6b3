"""The devices at hand, and the environment that a run records."""

import importlib.metadata
import os
import platform
from typing import Any

import torch

from .. import __version__
from ..predicting.tracing import RULES_VERSION
from . import cuda, host, process
from .launcher import SETTINGS
from .messages import Device


def find_devices() -> tuple[Device, ...]:
    about = {"cores": host.cores(), "isa": host.instruction_sets()}
    found = [Device("cpu", host.available_bytes(), host.total_bytes(), host.cpu_model(), about)]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name = f"cuda:{index}"
        properties = torch.cuda.get_device_properties(name)
        details = {"capability": f"{properties.major}.{properties.minor}"}
        details |= cuda.card(name).describe()
        try:
            free = cuda.free_bytes(name)
        except RuntimeError:  # a card that is full or held exclusively cannot even be asked
            free = None
        found.append(Device(name, free, properties.total_memory, properties.name, details))
    return tuple(found)


def describe_environment(devices: tuple[Device, ...]) -> dict[str, Any]:
    """No user, host or path is in it, since run files get published."""
    gpus = devices[1:]
    environment: dict[str, Any] = {
        "lpbench": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: _version(name) for name in ("numpy", "numba", "triton")},
        "os": platform.system(),
        "architecture": platform.machine(),
        "cpu": host.cpu_model(),
        "isa": f"{host.instruction_sets()} ({torch.backends.cpu.get_cpu_capability()})",
        "cores": host.cores(),
        "threads": torch.get_num_threads(),
        "gpus": ", ".join(gpu.model for gpu in gpus),
        "settings": SETTINGS | cuda.PRECISION | {"timing_malloc": process.TIMING_MALLOC},
        "prediction_rules": RULES_VERSION,
    }
    if gpus:
        names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
        environment["cuda"] = torch.version.cuda
        environment["allocator"] = " ".join(os.environ.get(name, "") for name in names).strip()
        environment["cards"] = {gpu.name: gpu.details for gpu in gpus}
    return environment


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
