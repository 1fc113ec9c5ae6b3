"""Why a worker ended without a reply."""

import contextlib
import re
import signal
from pathlib import Path

from ...basics.units import format_seconds
from ..protocol import Fault

# Native code that cannot allocate prints one of these and aborts. Nothing else tells the cause.
_LAST_WORDS_OF_OOM = ("bad_alloc", "out of memory", "memory allocation")
_PROFILER = re.compile(r"\] profiler_st|(record_function|observer)\.cpp")  # its own chatter


def explain(code: int, log: Path, timeout_seconds: float, system_killed: bool) -> Fault:
    if code == -signal.SIGALRM:
        limit = format_seconds(timeout_seconds)
        return Fault("timeout", f"no result within {limit}; raise --timeout if it is just slow")
    last = last_line(log).replace(str(Path.home()) + "/", "~/")
    if code == -signal.SIGKILL and system_killed:
        return Fault("oom", "killed by the system for lack of memory")
    if any(words in last.lower() for words in _LAST_WORDS_OF_OOM):
        return Fault("oom", last)
    names = {-number.value: f"was killed by {number.name}" for number in signal.Signals}
    ending = names.get(code, f"exited with code {code}")
    return Fault("crashed", f"the worker {ending}" + (f" after printing: {last}" if last else ""))


def system_kills() -> int:
    """How many processes the kernel has killed for lack of memory."""
    with contextlib.suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0


def last_line(log: Path) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        lines = file.read().decode(errors="replace").splitlines()
        said = [line.strip() for line in lines if line.strip() and not _PROFILER.search(line)]
        return said[-1][:300] if said else ""
    return ""
