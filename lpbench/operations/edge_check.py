"""Put a variant through one edge case."""

import contextlib
import dataclasses
import inspect

import torch

from ..checking.edges import EdgeCase
from ..checking.oracle import KEPT_BYTES
from ..checking.results import WrongOutput
from .calling import Loaded
from .state import verify_changed_in_place
from .verifying import Runner, Trial, call_plainly


@torch.no_grad()
def check_edge_case(
    variant: Loaded, edge: EdgeCase, dtype: str, device: str, run: Runner = call_plainly
) -> None:
    """Raises `WrongOutput`, or whatever the variant raises on good input."""
    inputs = edge.build(dtype, device)
    if edge.validation and variant.spec.is_built_in:
        function = variant.operation.validating(variant.function)
        variant = dataclasses.replace(variant, function=function)
    if edge.error_names:
        try:
            run(variant.bind(inputs).call(edge.calls[0]))
        except Exception as error:
            if all(name in str(error) for name in edge.error_names):
                return
            raise WrongOutput(f"its error does not name {' and '.join(edge.error_names)}") from None
        raise WrongOutput("it accepts this input without an error")
    with contextlib.suppress(TypeError, ValueError):  # native code need not have a signature
        taken = inspect.signature(variant.function).parameters
        options = {name: value for name, value in edge.options.items() if name in taken}
        spec = dataclasses.replace(variant.spec, options=options | variant.spec.options)
        variant = dataclasses.replace(variant, spec=spec)
    exact = variant.spec.exact or edge.is_exact
    oracle, bound = variant.operation.oracle(inputs, exact, KEPT_BYTES), variant.bind(inputs)
    for settings in edge.calls:
        try:
            trial = Trial(bound, settings)
            trial.verify(oracle, run)
            if edge.then:
                other = edge.then(dtype, device)
                if variant.spec.static_weights:
                    other = dataclasses.replace(other, head=inputs.head)
                changed = variant.operation.oracle(other, exact, KEPT_BYTES)
                verify_changed_in_place(trial, oracle, changed, run)
        except WrongOutput as error:
            place = ", ".join(f"{name} = {value}" for name, value in settings.items())
            raise WrongOutput(f"at {place}: {error}" if place else str(error)) from None
