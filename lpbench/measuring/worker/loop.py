"""A worker's life: take a request, answer it, and turn whatever goes wrong into a status."""

import contextlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ...basics.errors import InputError
from ...checking.results import WrongOutput
from ...predicting.source_lines import is_variants
from ...predicting.threads import follow_new_threads
from ...runs.parts import Status
from ..protocol import Fault, Fork, Meeting, Reply, Request, Setup
from . import process, tasks
from .guards import is_out_of_memory
from .peers import Peers
from .workspace import Workspace

SHOW_OUTPUT = "LPBENCH_WORKER_LOG"  # a file that collects variants' prints and tracebacks


def work(start: Fork, connection: "Connection[Reply | Meeting, Any]") -> None:
    os.chdir(start.folder)
    log = os.open(os.environ.get(SHOW_OUTPUT) or start.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    process.prepare(start.setup.for_timing)
    if not start.setup.for_timing:
        follow_new_threads()

    def meet(note: Any) -> list[Any]:
        connection.send(Meeting(note))
        return list(connection.recv())

    workspace = Workspace(start.setup, Peers(start, meet))
    with contextlib.suppress(EOFError):
        while True:
            result, error = _answer(workspace, connection.recv())
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            connection.send(Reply(result, error, workspace.totals()))


def find_task(name: str) -> Callable[..., Any]:
    task: Callable[..., Any] = getattr(importlib.import_module(f".{name}", tasks.__name__), name)
    return task


def _answer(workspace: Workspace, request: Request) -> tuple[Any, Fault | InputError | None]:
    try:
        return _in_this_process(workspace, request), None
    except InputError as error:
        return None, InputError(str(error))  # a subclass may live in a module that imports torch
    except BaseException as error:  # SystemExit too: a variant may call sys.exit
        fault = _as_fault(error)
        return None, Fault(
            fault.status, without_paths(fault.reason, workspace.setup), fault.lacks_module
        )


def _in_this_process(workspace: Workspace, request: Request) -> Any:
    """A child that a variant forks may unwind to here, and must end instead of replying."""
    pid = os.getpid()
    try:
        return find_task(request.task)(workspace, *request.arguments, **request.keywords)
    finally:
        if os.getpid() != pid:
            code = error.code if isinstance(error := sys.exception(), SystemExit) else 1
            os._exit(code if isinstance(code, int) else int(code is not None))


def _as_fault(error: BaseException) -> Fault:
    if isinstance(error, Fault):
        return error
    if isinstance(error, WrongOutput):
        return Fault("wrong", str(error))
    with contextlib.suppress(OSError):
        traceback.print_exception(error)
    status: Status = "oom" if is_out_of_memory(error) else "crashed"
    return Fault(status, describe_error(error), isinstance(error, ImportError))


def describe_error(error: BaseException) -> str:
    text = re.sub(r"\[enforce fail.*?Allocator: ", "", " ".join(str(error).split()))[:400]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not re.search(r"/torch/|^<", frame.filename)]
    own = [frame for frame in own if is_variants(frame.filename)] or own
    place = (
        f" at {Path(own[-1].filename).name}:{own[-1].lineno}"
        if own and not isinstance(error, SyntaxError)
        else ""
    )
    return f"{type(error).__name__}{place}: {text}".removesuffix(": ")


def without_paths(text: str, setup: Setup) -> str:
    """Run files get published, so they name no folder of this machine."""
    for folder in (setup.tree.revision, setup.tree.root, sys.prefix):
        text = text.replace(f"{folder}/", "") if len(folder) > 1 else text
    home = str(Path.home())
    return text.replace(home, "~") if len(home) > 1 else text
