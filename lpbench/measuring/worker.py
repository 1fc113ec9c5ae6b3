"""A worker's life: take a task, answer it, and turn whatever goes wrong into a status."""

import contextlib
import functools
import importlib
import os
import re
import sys
import traceback
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..basics.errors import InputError
from ..basics.records import decode, encode
from ..checking.results import WrongOutput
from . import process
from .guards import is_out_of_memory
from .messages import Channel, Fault, Setup
from .workspace import Workspace

SHOW_OUTPUT = "LPBENCH_WORKER_LOG"  # a file that collects variants' prints and tracebacks


def work(channel: Channel) -> None:
    first = channel.receive()
    setup = decode(Setup, first["setup"])
    log = os.open(
        os.environ.get(SHOW_OUTPUT) or first["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND
    )
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    process.prepare(setup.role)
    workspace = Workspace(setup)
    with contextlib.suppress(EOFError):
        while True:
            reply = _answer(workspace, channel.receive())
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            channel.send(reply | {"totals": workspace.totals()})


def _answer(workspace: Workspace, request: dict[str, Any]) -> dict[str, Any]:
    try:
        task, hints = _find(request["task"])
        arguments = {name: decode(hints[name], each) for name, each in request["arguments"].items()}
        return {"result": encode(task(workspace, **arguments))}
    except InputError as error:
        return {"error": str(error)}
    except Fault as fault:
        status, reason = fault.status, fault.reason
    except WrongOutput as error:
        status, reason = "wrong", str(error)
    except BaseException as error:  # SystemExit too: a variant may call sys.exit
        with contextlib.suppress(OSError):
            traceback.print_exc()
        status, reason = "oom" if is_out_of_memory(error) else "crashed", describe_error(error)
    return {"fault": [status, without_paths(reason, workspace.setup)]}


@functools.cache
def _find(name: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    module, function = name.split(":")
    task = getattr(importlib.import_module(f"lpbench.{module}"), function)
    return task, typing.get_type_hints(task)


def describe_error(error: BaseException) -> str:
    text = re.sub(r"\[enforce fail.*?Allocator: ", "", " ".join(str(error).split()))[:400]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not re.search(r"/torch/|^<", frame.filename)]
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
