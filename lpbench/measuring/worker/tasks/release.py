"""Give a card's cached memory back."""

from ..hardware import cuda
from ..workspace import Workspace


def release(_: Workspace) -> None:
    cuda.release()
