"""Facts about this machine and process, from /proc and /sys. Absent ones come back as None."""

import os
import platform
import re
from pathlib import Path

_ISA = re.compile(
    r"avx2|avx512(f|_bf16|_fp16)|avx_ne_convert|amx_\w+|f16c|fma|asimd(hp)?|bf16|sve2?"
)
_CGROUPS = (  # the limit, the usage, and the file cache that the usage counts but can give back
    ("/sys/fs/cgroup{own}", "memory.max", "memory.current", "inactive_file"),
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _field(path: str, name: str) -> str:
    match = re.search(rf"^{name}\s*[: ]\s*(.*)$", _read(path), re.MULTILINE)
    return match[1].strip() if match else ""


def _kibibytes(path: str, name: str) -> int | None:
    value = _field(path, name)
    return int(value.split()[0]) * 1024 if value else None


def process_bytes(name: str) -> int | None:
    """A size from this process's status, such as VmRSS."""
    return _kibibytes("/proc/self/status", name)


def total_bytes() -> int | None:
    return _kibibytes("/proc/meminfo", "MemTotal")


def available_bytes() -> int | None:
    """What can still be allocated, within a container's limit too."""
    room = [_kibibytes("/proc/meminfo", "MemAvailable")]
    own = _field("/proc/self/cgroup", "0:")
    for pattern, limit_name, usage_name, cache_name in _CGROUPS:
        folder = pattern.format(own=own)
        limit, usage = (_read(f"{folder}/{name}").strip() for name in (limit_name, usage_name))
        if limit.isdigit() and usage.isdigit():
            cache = int(_field(f"{folder}/memory.stat", cache_name) or 0)
            room.append(max(0, int(limit) - int(usage) + cache))
    return min((size for size in room if size is not None), default=None)


def cpu_model() -> str:
    """With the family and model numbers, since clouds give several generations one name."""
    name = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    numbers = [_field("/proc/cpuinfo", key) for key in ("cpu family", "model", "CPU part")]
    code = "/".join(number for number in numbers if re.fullmatch(r"\w+", number))
    return f"{name} [{code}]" if code else name


def instruction_sets() -> str:
    flags = _field("/proc/cpuinfo", "flags") or _field("/proc/cpuinfo", "Features")
    return " ".join(sorted(flag for flag in flags.split() if _ISA.fullmatch(flag)))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def mapped_files() -> set[str]:
    """The shared libraries and other files mapped into this process."""
    return set(re.findall(r" (/.+)$", _read("/proc/self/maps"), re.MULTILINE))
