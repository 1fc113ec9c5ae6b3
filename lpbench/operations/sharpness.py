"""A check on rows with large logits.

Generated logits are small, which hides an overflow, an underflow, a clamp or an epsilon.
"""

from typing import Any

from ..checking.results import WrongOutput
from ..workloads.inputs import sharpened
from .verifying import Runner, Trial


def verify_sharpened(trial: Trial, oracle: Any, run: Runner) -> None:
    """The call keeps its shape. The oracle has only the rows that are sharpened."""
    sharp = Trial(trial.variant.bind(sharpened(trial.bound.inputs)), trial.settings)
    rows = len(oracle.inputs.hidden)
    try:
        sharp.judge({name: each[:rows] for name, each in sharp.results(run).items()}, oracle)
    except WrongOutput as error:
        raise WrongOutput(f"with large logits, as a confident model gives: {error}") from None
