"""Put a variant through one edge case."""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..checking.edges import EdgeCase
from ..checking.oracle import KEPT_BYTES
from ..checking.results import WrongOutput
from ..variants.head import Head
from ..variants.temperature import is_one
from ..variants.training.rows import IGNORED
from ..workloads import needs
from ..workloads.inputs import Inputs
from ..workloads.specs import VariantSpec
from ..workloads.training_inputs import TrainingInputs
from .calling import Loaded
from .invariance import verify_invariant
from .operation import Settings
from .state import verify_changed_in_place
from .verifying import Runner, Trial, call_plainly

_INEXACT = "full mantissa"  # the edge case on which a claim of batch invariance is checked


class Unsuited(Exception):
    """The edge case is outside what the variant is for."""


@torch.no_grad()
def check_edge_case(
    variant: Loaded,
    edge: EdgeCase,
    dtype: str,
    device: str,
    run: Runner = call_plainly,
    batch: int = 0,
) -> None:
    """Raises `WrongOutput`, `Unsuited`, or whatever the variant raises on good input."""
    ranks = 1 if variant.group is None else variant.group.size()
    inputs = _adapted(edge.build(dtype, device), edge, variant.spec, ranks)
    calls = _calls(edge, variant.spec)
    if reason := needs.unserved(variant.spec, _needs_of(inputs, calls, ranks)):
        raise Unsuited(reason)
    if edge.validation and variant.spec.is_built_in:
        variant = replace(variant, function=variant.operation.validating(variant.function))
    if edge.error_names:
        try:
            run(variant.bind(inputs).call({**calls[0], "batch": batch}))
        except Exception as error:
            if all(name in str(error) for name in edge.error_names):
                return
            raise WrongOutput(f"its error does not name {' and '.join(edge.error_names)}") from None
        raise WrongOutput("it accepts this input without an error")
    variant = _with_options(variant, edge)
    exact = variant.spec.exact or edge.is_exact
    oracle, bound = variant.operation.oracle(inputs, exact, KEPT_BYTES), variant.bind(inputs)
    for settings in calls:
        try:
            trial = Trial(bound, {**settings, "batch": batch})
            with _refusing_rare_forms(inputs, variant.spec):
                trial.verify(oracle, run)
            if variant.spec.claims_invariance and edge is variant.operation.edge_cases[_INEXACT]:
                verify_invariant(trial, run)
            if edge.then:
                other = _adapted(edge.then(dtype, device), edge, variant.spec, ranks)
                if variant.spec.static_weights:
                    other = replace(other, head=inputs.head)
                changed = variant.operation.oracle(other, exact, KEPT_BYTES)
                verify_changed_in_place(trial, oracle, changed, run)
        except WrongOutput as error:
            place = ", ".join(f"{name} = {value}" for name, value in settings.items())
            raise WrongOutput(f"at {place}: {error}" if place else str(error)) from None


def _with_options(variant: Loaded, edge: EdgeCase) -> Loaded:
    with contextlib.suppress(TypeError, ValueError):  # native code need not have a signature
        taken = inspect.signature(variant.function).parameters
        options = {name: value for name, value in edge.options.items() if name in taken}
        return replace(variant, spec=replace(variant.spec, options=options | variant.spec.options))
    return variant


def _calls(edge: EdgeCase, spec: VariantSpec) -> list[Settings]:
    """A function that has no k can still be given the inputs."""
    if needs.serves(spec, needs.TOP_K) or (edge.validation and not edge.is_adaptable):
        return list(edge.calls)
    without = [each for each in edge.calls if not each.get("k")]
    return [*without] or [{"k": 0}]


def _adapted(inputs: Inputs, edge: EdgeCase, spec: VariantSpec, ranks: int) -> Inputs:
    if not needs.serves(spec, needs.UNEVEN_SHARDS) and not edge.error_names:
        inputs = replace(inputs, head=_evened(inputs.head, ranks))
    if edge.is_adaptable and not needs.serves(spec, needs.BIAS):
        inputs = replace(inputs, head=replace(inputs.head, bias=None))
    is_tempered = isinstance(inputs, TrainingInputs)
    if edge.is_adaptable and is_tempered and not needs.serves(spec, needs.TEMPERATURE):
        inputs = replace(inputs, temperature=1.0)  # type: ignore[call-arg]
    return inputs


def _evened(head: Head, ranks: int) -> Head:
    """With its last token repeated until the ranks get equal shares. Padding is left out."""
    if ranks == 1 or (head.vocab == len(head.weight) and not head.vocab % ranks):
        return head
    tokens = torch.arange(head.vocab + -head.vocab % ranks).clamp_(max=head.vocab - 1)
    weight, bias = (
        None if x is None else x[tokens].requires_grad_(x.requires_grad)
        for x in (head.weight, head.bias)
    )
    return replace(head, weight=weight, bias=bias, vocab_size=len(tokens))  # type: ignore[arg-type]


def _needs_of(inputs: Inputs, calls: list[Settings], ranks: int) -> list[str]:
    head, trains = inputs.head, isinstance(inputs, TrainingInputs)
    found = {
        needs.BIAS: head.bias is not None,
        needs.SOFTCAP: head.softcap,
        needs.SCALE: head.scale != 1,
        needs.PADDING: head.vocab < len(head.weight),
        needs.WIDE_LOGITS: head.logits_dtype,
        needs.TEMPERATURE: not is_one(getattr(inputs, "temperature", 1.0)),
        needs.IGNORED_ROWS: trains and (inputs.token_ids == IGNORED).any(),
        needs.TOP_K: any(each.get("k") for each in calls),
        needs.SHARDS: ranks > 1,
        needs.UNEVEN_SHARDS: ranks > 1 and (head.vocab < len(head.weight) or head.vocab % ranks),
    }
    return [need for need, is_there in found.items() if is_there]


@contextlib.contextmanager
def _refusing_rare_forms(inputs: Inputs, spec: VariantSpec) -> Iterator[None]:
    """No declaration says whether a function takes these. It may raise, but not answer wrongly."""
    forms = ["several tokens a row"] * (inputs.token_ids.dim() > 1)
    forms += ["a temperature for each row"] * isinstance(getattr(inputs, "temperature", 1), Tensor)
    try:
        yield
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        if isinstance(error, WrongOutput) or not (spec.args and forms):
            raise
        raise Unsuited(f"it raises {type(error).__name__} for {' with '.join(forms)}") from None
