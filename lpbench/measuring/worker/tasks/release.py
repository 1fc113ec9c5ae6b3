"""Give a card's cached memory back."""

from ...protocol import Job
from ..hardware import cuda
from ..workspace import Workspace


def release(_: Workspace, __: Job) -> None:
    cuda.release()
