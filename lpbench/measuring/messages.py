"""What the parent and its workers tell each other. No torch here."""

import json
import select
import socket
from dataclasses import dataclass, field
from typing import Any, Literal

from ..runs.schema import Holder, Status
from ..workloads.cases import Case
from ..workloads.specs import VariantSpec

DEFAULT_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True)
class Tree:
    """Where a side's code comes from."""

    root: str  # the repository's working tree, or the suite's folder outside one
    folder: str  # the suite's
    revision: str = ""  # a folder that holds another revision of `root`
    own_environment: bool = False  # whose installed packages come before the repository's


@dataclass(frozen=True)
class Setup:
    """Fixed for a worker's life."""

    tree: Tree
    role: Literal["memory", "timing"] = "memory"
    threads: int | None = None
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS  # for one call of a variant
    memory_limit_bytes: int | None = None


@dataclass(frozen=True)
class Job:
    case: Case
    variant: VariantSpec
    device: str


@dataclass(frozen=True)
class Origins:
    """The repository's files that a worker has loaded, relative to its root."""

    own: dict[str, str] = field(default_factory=dict)  # from its side's code, with digests
    borrowed: tuple[str, ...] = ()  # from the working tree, because the revision lacks them
    shared: tuple[str, ...] = ()  # ignored by git, so the same on both sides
    installed: tuple[str, ...] = ()  # packages that were built from it, and so are of no revision


@dataclass(frozen=True)
class Inspection:
    """A variant's checked output and metered peak. Its fields go into the measurement."""

    check: str = ""
    peak_bytes: int | None = None
    output_bytes: int | None = None
    peak_traced_bytes: int | None = None
    peak_rss_bytes: int | None = None
    holders: tuple[Holder, ...] = ()
    timeline_bytes: tuple[int, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    seconds: float
    throttled: bool = False


@dataclass(frozen=True)
class Device:
    name: str  # "cpu" or "cuda:0"
    free_bytes: int | None = None  # None where it cannot be detected
    total_bytes: int | None = None
    model: str = ""
    details: dict[str, Any] = field(default_factory=dict)


class Fault(Exception):
    """A task did not succeed. It costs one row."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Channel:
    """JSON lines over a socket of their own, which nothing that a variant prints can reach."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._pending = b""

    def send(self, message: Any) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, wait_seconds: float | None = None) -> Any:
        """Raises `EOFError` if the other end is gone, and `TimeoutError` if it stays silent."""
        while b"\n" not in self._pending:
            poller = select.poll()
            poller.register(self.connection, select.POLLIN)
            if not poller.poll(None if wait_seconds is None else wait_seconds * 1000):
                raise TimeoutError
            try:
                data = self.connection.recv(2**16)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._pending += data
        line, _, self._pending = self._pending.partition(b"\n")
        return json.loads(line)
