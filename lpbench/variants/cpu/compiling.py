"""How kernels are compiled and cached."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# The kernels allocate nothing, so they need no reference counts. No fastmath: it assumes away
# the infinities and NaN that they must carry.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy"}

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
_DIGEST = hashlib.sha256(__name__.encode() + _SOURCES).hexdigest()[:12]


class _Announcer(event.Listener):
    """numba tells it of each compilation, and not of what it loads from a cache."""

    has_spoken = False

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__ or ""
        if not self.has_spoken and module.startswith(f"{__package__}."):
            self.has_spoken = True
            logging.getLogger("lpbench").warning(
                "lpbench: compiling `fused` for this CPU, which takes several seconds. "
                "The code is kept on disk for later runs."
            )

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _Announcer())


def helper(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    options = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(**options)(function))


def kernel(function: Function) -> Function:
    """Compile an entry point, and cache it on disk where some folder is writable."""
    # numba notices a change only in the function's own file, and would run stale code after an
    # edit to a helper. It names cache files by qualified name, so that covers every source.
    function.__qualname__ += f"_{_DIGEST}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return cast(Function, numba.njit(**_OPTIONS)(function))
