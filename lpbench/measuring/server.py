"""The process that workers are forked from. It imports torch and never computes with it."""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import traceback

from .messages import Channel
from .worker import work

# Imported here once, and not again in every worker.
_TASKS = ("lpbench.measuring.inspecting", "lpbench.measuring.timing", "numpy.random")


def serve(descriptor: int, scratch: str, preload: list[str]) -> None:
    """A request is "f" with a socket to fork, or "k" or "p" with a pid to kill or poll."""
    control = Channel(socket.socket(fileno=descriptor))
    for name in _TASKS:
        importlib.import_module(name)
    for name in preload:
        with contextlib.suppress(ImportError):  # then the variant that needs it reports it
            importlib.import_module(name)
    gc.freeze()
    workers: set[int] = set()
    try:
        control.send(True)
        while True:
            request, descriptors, _, _ = socket.recv_fds(control.connection, 1, 1)
            if not request:
                break
            if request == b"f":
                pid = _fork(descriptors[0], control.connection)
                workers.add(pid)
                control.send(pid)
            else:
                pid = int(control.connection.recv(15, socket.MSG_WAITALL))
                control.send(_exit_code(pid, request == b"k", workers))
    finally:
        for pid in list(workers):
            _exit_code(pid, True, workers)
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # tearing torch down takes a second


def _fork(descriptor: int, control: socket.socket) -> int:
    if pid := os.fork():
        os.close(descriptor)
        os.setpgid(pid, pid)  # so that whatever a variant starts ends with it
        return pid
    try:
        control.close()
        os.set_inheritable(descriptor, False)
        work(Channel(socket.socket(fileno=descriptor)))
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)


def _exit_code(pid: int, kill: bool, workers: set[int]) -> int | None:
    if pid not in workers:
        return -signal.SIGKILL
    if kill:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    ended, status = os.waitpid(pid, 0 if kill else os.WNOHANG)
    if not ended:
        return None
    workers.discard(pid)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(status)
