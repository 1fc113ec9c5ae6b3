"""Which line of a variant is running."""

import linecache
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

import torch

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HARNESS = tuple(
    os.path.join(_PACKAGE, part, "")
    for part in ("predicting", "measuring", "checking", "operations")
)
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")


def current_line() -> tuple[str, str]:
    """Where, like "scoring.py:38 via row_capped.py:31", and the code of the innermost line."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not run_variant.__code__:
        if not frame.f_code.co_filename.startswith((_TORCH, *_HARNESS)):
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        return "", ""
    ends = frames if len(frames) == 1 else (frames[0], frames[-1])
    where = " via ".join(f"{os.path.basename(f.f_code.co_filename)}:{f.f_lineno}" for f in ends)
    return where, linecache.getline(frames[0].f_code.co_filename, frames[0].f_lineno).strip()[:120]


def run_variant(call: Callable[[], T]) -> T:
    """The frame at which `current_line` stops looking."""
    return call()
