"""The check on a claim that a row's results do not depend on the rows beside it."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..checking.results import Results, WrongOutput, same_bits
from .verifying import Runner, Trial, copied

LARGER_ROWS = 65  # a case with fewer is also tried in a batch of this many
_SIZES = (1, 1, 1, 1, 1, 1, 2, 2, 3, 7, 16, 17, 33)  # libraries switch kernels among these


def on_some_rows(trial: Trial, run: Runner) -> Callable[[Tensor | slice], Results]:
    """From rows to the declared outputs of one call on just those, on the host."""
    variant, whole = trial.variant, trial.bound.inputs
    settings = {**trial.settings, **variant.operation.forward_only}
    if variant.spec.takes == "logits":  # or our own projection would differ from batch to batch
        with torch.no_grad():
            whole = replace(whole, projected=whole.logits())

    def results(rows: Tensor | slice) -> Results:
        bound = variant.bind(whole.part(rows))
        returned = run(bound.call(settings))
        return copied(variant.operation.read(returned, bound.spec, bound.inputs, settings))

    return results


def verify_invariant(trial: Trial, run: Runner, may_grow: bool = True) -> None:
    """The trial's inputs must use the whole mantissa: exact sums are the same in any order."""
    count, results = len(trial.bound.inputs.hidden), on_some_rows(trial, run)
    whole = results(slice(None))
    for rows in _batches(count, may_grow):
        for name, found in results(rows).items():
            expected, found = (x.reshape(len(rows), -1) for x in (whole[name][rows], found))
            if len(unequal := (~same_bits(found, expected)).nonzero()):
                place, column = unequal[0].tolist()
                raise WrongOutput(
                    f"it is not batch invariant: {name} of row {rows[place]} is "
                    f"{expected[place, column]:.9g} in a batch of {count}, and "
                    f"{found[place, column]:.9g} as row {place} of {len(rows)}; "
                    "make the order of its sums fixed, or remove batch_invariant"
                )


def _batches(count: int, may_grow: bool) -> Iterator[Tensor]:
    sizes = [size for size in (*_SIZES, count // 2) if 0 < size < count]
    sizes += [LARGER_ROWS] * (may_grow and count < LARGER_ROWS)
    for turn, size in enumerate(sizes):
        yield (torch.arange(size) + 1 + turn * 5) % count
    yield torch.arange(count).flip(0)
