"""The parent's handle on worker processes.

A server imports torch once and forks a worker in milliseconds. It ends, with its workers and its
scratch folder, when the parent's socket closes, so even `kill -9` leaves nothing behind.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from ..basics.errors import InputError
from ..basics.records import decode, encode
from ..basics.units import format_seconds
from . import host
from .messages import Channel, Fault, Setup

T = TypeVar("T")
TotalsListener = Callable[[str, dict[str, int]], None]

# Idle threads that spin steal the cores from the other side's next sample.
SETTINGS = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_THREAD_TIMEOUT": "12", "PYTHONHASHSEED": "0"}
_PACKAGE = Path(__file__).resolve().parents[1]
# This harness, in whichever Python, without bringing the rest of this environment along.
_BOOT = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("lpbench", sys.argv[1])
sys.modules["lpbench"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["lpbench"])
from lpbench.measuring.server import serve
serve(int(sys.argv[2]), sys.argv[3], sys.argv[4:])
"""


class Launcher:
    def __init__(
        self,
        python: str = sys.executable,
        threads: int | None = None,
        preload: tuple[str, ...] = (),
    ) -> None:
        self.python, self.preload = python, preload
        self.environment = os.environ | SETTINGS
        if threads:
            names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
            self.environment |= dict.fromkeys(names, str(threads))
        try:
            self.scratch = Path(tempfile.mkdtemp(prefix="lpbench-"))
        except OSError as error:
            raise InputError(f"cannot make a temporary folder: {error}; set TMPDIR") from None
        self._started = 0
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._server:
            self._channel.connection.close()
            try:
                self._server.wait(timeout=5 if self._ready else 0)
            except subprocess.TimeoutExpired:
                self._server.kill()
                self._server.wait()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def start(self, setup: Setup, on_totals: TotalsListener | None = None) -> "Worker":
        if self._server is None or self._server.poll() is not None:
            self._start_server()
        self._started += 1
        log = self.scratch / f"worker-{self._started}.log"
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._channel.connection, [b"f"], [theirs.fileno()])
        pid = self._channel.receive()
        channel = Channel(ours)
        channel.send({"setup": encode(setup), "log": str(log)})
        return Worker(self, pid, channel, setup, log, on_totals)

    def exit_code(self, pid: int, kill: bool) -> int | None:
        """A worker's, negative for a signal. None while it runs."""
        try:
            self._channel.connection.sendall(f"{'k' if kill else 'p'}{pid:015}".encode())
            code: int | None = self._channel.receive()
        except (EOFError, OSError):  # the server was killed, and its workers die with it
            assert self._server is not None
            self._server.wait()
            return -signal.SIGKILL
        return code

    def _start_server(self) -> None:
        ours, theirs = socket.socketpair()
        self._channel, self._ready = Channel(ours), False
        log = self.scratch / "server.log"
        arguments = [_PACKAGE / "__init__.py", theirs.fileno(), self.scratch, *self.preload]
        try:
            with theirs, log.open("wb") as output:
                self._server = subprocess.Popen(
                    [self.python, "-P", "-c", _BOOT, *map(str, arguments)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self.environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is the parent's to handle
                )
            self._ready = self._channel.receive()
        except (OSError, EOFError) as error:
            raise InputError(
                f"cannot start a worker with {self.python} ({_last_line(log) or error}); "
                "it must be Python 3.11 or later, with torch and numpy"
            ) from None


class Worker:
    def __init__(
        self,
        launcher: Launcher,
        pid: int,
        channel: Channel,
        setup: Setup,
        log: Path,
        on_totals: TotalsListener | None,
    ) -> None:
        self.launcher, self.pid, self.channel, self.setup = launcher, pid, channel, setup
        self.log, self.on_totals = log, on_totals
        self.alive = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, task: str, returns: type[T], **arguments: Any) -> T:
        """Run `task`, "module:function" within lpbench. Raises `Fault` or `InputError`.

        A fault ends the worker, since its state can no longer be trusted.
        """
        kills = host.oom_kills()
        with contextlib.suppress(OSError):  # if it has died, the wait below says how
            self.channel.send({"task": task, "arguments": encode(arguments)})
        reply = self._wait(kills)
        if self.on_totals:
            self.on_totals(str(self.log), reply["totals"])
        if "error" in reply:
            raise InputError(reply["error"])
        if "fault" in reply:
            self.stop()
            raise Fault(*reply["fault"])
        return decode(returns, reply["result"])

    def stop(self) -> None:
        if self.alive:
            self.alive = False
            self.channel.connection.close()
            self.launcher.exit_code(self.pid, kill=True)

    def _wait(self, kills: int) -> Any:
        # Workers time each call themselves. This is for one that is stopped or blocks the alarm.
        # The hour is for the oracle, which is slow on large cases.
        deadline = time.monotonic() + 6 * self.setup.timeout_seconds + 3600
        code, closed = None, False
        while code is None:
            try:
                return self.channel.receive(wait_seconds=1)
            except TimeoutError:
                pass
            except EOFError:
                if closed:
                    time.sleep(0.02)
                closed = True
            late = time.monotonic() > deadline
            code = self.launcher.exit_code(self.pid, kill=late)
            code = -signal.SIGALRM if late else code
        self.alive = False
        self.channel.connection.close()
        raise self._explain(code, host.oom_kills() > kills)

    def _explain(self, code: int, system_killed: bool) -> Fault:
        if code == -signal.SIGALRM:
            limit = format_seconds(self.setup.timeout_seconds)
            return Fault("timeout", f"no result within {limit}; raise --timeout if it is just slow")
        last = _last_line(self.log).replace(str(Path.home()) + "/", "~/")
        if code == -signal.SIGKILL and system_killed:
            return Fault("oom", "killed by the system for lack of memory")
        if any(
            sign in last.lower() for sign in ("bad_alloc", "out of memory", "memory allocation")
        ):
            return Fault("oom", last)
        names = {-number.value: f"was killed by {number.name}" for number in signal.Signals}
        ending = names.get(code, f"exited with code {code}")
        return Fault(
            "crashed", f"the worker {ending}" + (f" after printing: {last}" if last else "")
        )


def _last_line(log: Path) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 2000))
        lines = file.read().decode(errors="replace").splitlines()
        said = [line.strip() for line in lines if line.strip() and "] profiler_st" not in line]
        return said[-1][:300] if said else ""
    return ""
