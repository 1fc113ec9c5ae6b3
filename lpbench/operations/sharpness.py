"""A check on rows with large logits.

Generated logits are small, which hides an overflow, an underflow, a clamp or an epsilon.
"""

from typing import Any

from ..checking.results import WrongOutput
from .verifying import Runner, Trial


def verify_sharpened(trial: Trial, oracle: Any, run: Runner) -> None:
    """The call keeps its shape. The oracle has only the rows that are sharpened."""
    sharp = Trial(trial.variant.bind(trial.bound.inputs.sharpened()), trial.settings)
    rows, summed = len(oracle.inputs.hidden), trial.variant.operation.summed
    try:
        results = sharp.results(run).items()
        sharp.judge({name: x if name in summed else x[:rows] for name, x in results}, oracle)
    except WrongOutput as error:
        raise WrongOutput(f"with large logits, as a confident model gives: {error}") from None
