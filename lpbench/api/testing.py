"""`assert_equivalent`, the public function that checks an implementation in a user's own tests.

It applies the checks that `lpbench check` and the gate apply, but to the caller's tensors. Those
checks are in `check/`. They compare results with the *oracle*, which is lpbench's float64 reference
together with bounds on the error that rounding can explain.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import variants
from ..basics.errors import InputError, located
from ..basics.units import parse_flag
from ..check import operation_named
from ..check.calling import Call, LoadedVariant
from ..check.inputs import Inputs, TrainingInputs, for_training
from ..check.prompt.oracle import KEPT_BYTES
from ..check.results import Results
from ..check.tf32 import oracle_for_precision
from ..check.training.gradients import HIDDEN
from ..check.trial import Trial
from ..suite.cases import TrainingSettings
from ..suite.contracts import CONTRACTS, PROMPT, TRAINING, Contract, parse_operation
from ..suite.specs import VariantSpec, parse_precision
from ..variants.contract import check_shapes, check_tokens, resolve_k
from ..variants.head import Head
from ..variants.temperature import flat_temperature, is_one
from ..variants.training.rows import IGNORED
from .arguments import cast_for_autocast, prepare_training_ids
from .matmul_precision import full_precision_matmul, operand_roundoff

# This makes pytest leave this file's frames out of a traceback, so that it shows the caller's line.
__tracebackhide__ = True


def assert_equivalent(
    actual: Callable[..., Any] | str | Any,
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int = 0,
    *,
    operation: str = PROMPT.name,
    takes: str = "hidden",
    outputs: Sequence[str] | None = None,
    precision: torch.dtype | str = "float32",
    exact: bool = True,
    mutates_input: bool = False,
    **options: Any,
) -> None:
    """Raise `AssertionError` unless `actual` agrees with a float64 reference, up to rounding.

    Tokens whose logits are equal may come in any order.

    With `operation="training"`, the gradient of each input that requires one is checked too. If no
    input requires one, a function is checked for the gradients of `hidden`, the weight and the
    bias, and tensors are checked only for their values. The inputs' `.grad` is left as it is.

    While this runs, TF32 and torch's other reduced precisions for matrix products are switched off
    in the whole process. Tensors that you pass were computed before that, so they are allowed the
    error of your own settings. Under autocast, the inputs are cast as `prompt_logprobs` casts them.

    Args:
        actual: A function, the name of a built-in variant, or the tensors that a function returned
            for these inputs. A function gets the rows flattened. For a prompt, it is called as
            `f(hidden, head, token_ids, k, **options)`, and returns `(ids, logprobs, ranks)`. For
            training, it is called as `f(hidden, head, token_ids, temperature, entropy, **options)`,
            and returns `(logprobs, entropy or None)`.
        hidden: The hidden states, `[..., hidden]`. To detect a small bias in half precision, give
            at least 1,024 rows.
        head: The model's whole output layer. It must not be one rank's shard.
        token_ids: The token to score in each row, `[...]`. In training it may be `[..., K]`.
        k: The number of top tokens, or -1 for the whole vocabulary. Training has none.
        operation: "prompt" for the results of `prompt_logprobs`, or "training" for those of
            `token_logprobs`.
        takes: "hidden", or "logits" if the function takes the logits in place of `hidden, head`.
        outputs: The results that `actual` gives, such as `["logprobs"]`. The default is all of
            them.
        precision: The dtype whose accuracy the results must reach, "input" for the inputs' own,
            or "tf32" for float32 whose matrix products may read their operands as TF32.
        exact: Whether `actual` either rounds its logits as `Head.logits` does or keeps them in
            float32. Give False if it does neither, to check it against looser bounds.
        mutates_input: Whether the function may overwrite its inputs.
        **options: Keywords for the function. In training, `temperature`, `entropy` and
            `ignore_index` instead describe the inputs, as they do for `token_logprobs`, except that
            `ignore_index` is -100 by default. A prompt is checked only at temperature 1.

    Raises:
        AssertionError: If a result or a gradient has the wrong values, shape or dtype, or if the
            function modifies its inputs without `mutates_input`.
        ValueError: If an argument is invalid, or if training is checked under `inference_mode`.
    """
    contract = CONTRACTS[parse_operation(operation)]
    if getattr(head, "group", None) is not None:
        raise InputError(
            "the oracle needs the whole head; give this rank's results with a Head of the whole "
            "weight, or run `lpbench check --tensor-parallel 2`"
        )
    is_built_in = isinstance(actual, str)
    is_precomputed = not is_built_in and not callable(actual)

    inputs = _prepare_inputs(
        hidden, head, token_ids, k, contract, options, is_precomputed=is_precomputed
    )
    settings = {"k": resolve_k(k, inputs.head.vocab)}
    if isinstance(actual, str):
        built_in_functions = getattr(variants, contract.built_in.table)
        actual = built_in_functions[contract.parse_built_in(actual)]
    spec = _make_spec(contract, takes, outputs, precision, exact, mutates_input, options)
    if isinstance(inputs, TrainingInputs) and spec.outputs == ("entropy",) and not inputs.entropy:
        raise InputError("outputs has only the entropy, which is not asked for; give entropy=True")
    checker = operation_named(contract.name)
    bound_variant = LoadedVariant(spec, actual).bind(inputs)
    spec = bound_variant.spec  # Binding replaces the precision "input" with the inputs' dtype.

    # The check runs with autocast off. It is switched back on only around the caller's own
    # function, if the caller had it on.
    device_type = "cuda" if hidden.is_cuda else "cpu"
    function_uses_autocast = torch.is_autocast_enabled(device_type) and not is_built_in

    def run_function(call: Call) -> Any:
        with torch.autocast(device_type, enabled=function_uses_autocast):
            return call()

    with torch.no_grad(), torch.autocast(device_type, enabled=False), full_precision_matmul():
        oracle = checker.oracle(inputs, spec.exact, KEPT_BYTES)
        if not is_precomputed:
            trial = Trial(bound_variant, settings)
            trial.verify(oracle, run_function)
            trial.probe(run_function)
            return

        tensors = [actual] if isinstance(actual, Tensor) else list(actual)  # type: ignore[arg-type]
        if isinstance(inputs, TrainingInputs):
            results = _results_with_gradients(tensors, spec, inputs, hidden, head)
        else:
            if token_ids.dim() > 1:
                tensors = [tensor.flatten(0, token_ids.dim() - 1) for tensor in tensors]
            results = checker.read(tensors, spec, inputs, settings)
        checker.compare(results, oracle_for_precision(oracle, spec), spec)


def _prepare_inputs(
    original_hidden: Tensor,
    original_head: Head,
    token_ids: Tensor,
    k: int,
    contract: Contract,
    options: dict[str, Any],
    *,
    is_precomputed: bool,
) -> Inputs:
    """Check the caller's tensors, and return them cast and flattened into rows.

    `is_precomputed` says that the caller passed results, and not a function. In training, the
    keywords that describe the inputs are removed from `options`.
    """
    hidden, head = cast_for_autocast(original_hidden, original_head)
    check_shapes(hidden, head, token_ids, several=contract is TRAINING)
    was_cast_to_float32 = hidden is not original_hidden and hidden.dtype == torch.float32
    if was_cast_to_float32 and is_precomputed:
        # The gradient of the caller's hidden states is in half precision, and the oracle must allow
        # for that. So the oracle gets the original tensor, and a head that gives the same float32
        # logits.
        hidden = original_hidden
        head = dataclasses.replace(head, logits_dtype=torch.float32)

    leading_shape = hidden.shape[:-1]
    flat_hidden = hidden.reshape(-1, hidden.shape[-1])  # [rows, hidden]
    ids_per_row_shape = token_ids.shape[len(leading_shape) :]  # [] or [K]
    inputs = Inputs(flat_hidden, head, token_ids.reshape(len(flat_hidden), *ids_per_row_shape))
    if contract is PROMPT:
        check_tokens(inputs.token_ids, head.vocab)
        if not is_one(options.get("temperature", 1)):
            raise InputError(
                "a prompt is checked at temperature 1; leave temperature out, or give "
                'operation="training" to check the scored logprobs at another'
            )
    elif k:
        raise InputError("training has no k; leave it out")
    elif torch.is_inference_mode_enabled():
        raise InputError("gradients cannot be checked under inference_mode; call it outside")
    else:
        inputs = _training_inputs(inputs, hidden, options)

    if is_precomputed:
        # The results were computed under the caller's settings, which may allow TF32.
        roundoff = operand_roundoff(head.weight)
        inputs = dataclasses.replace(inputs, operand_roundoff=roundoff)
        if isinstance(inputs, TrainingInputs):
            inputs = dataclasses.replace(inputs, gradient_operand_roundoff=roundoff)
    return inputs


def _training_inputs(flat: Inputs, hidden: Tensor, options: dict[str, Any]) -> TrainingInputs:
    """Return the inputs for a check of training, and remove the keywords for them from `options`.

    `hidden` is the hidden states before they were flattened. The returned head has a detached
    weight and bias, so that the check's backward passes leave the caller's `.grad` as it is.
    """
    head = flat.head
    temperature = options.pop("temperature", 1.0)
    ignore_index = options.pop("ignore_index", IGNORED)
    entropy = options.pop("entropy", False)
    temperature = flat_temperature(temperature, hidden.shape[:-1], hidden.device)
    token_ids = prepare_training_ids(flat.token_ids, head.vocab, ignore_index, temperature)

    # If no input requires a gradient, the gradients of all of them are checked.
    tensors = (hidden, head.weight, head.bias)
    checks_all = not any(tensor is not None and tensor.requires_grad for tensor in tensors)
    weight = head.weight.detach().requires_grad_(checks_all or head.weight.requires_grad)
    bias = head.bias
    if bias is not None:
        bias = bias.detach().requires_grad_(checks_all or bias.requires_grad)
    checks_hidden = checks_all or hidden.requires_grad

    settings = TrainingSettings(entropy=parse_flag(entropy), frozen_hidden=not checks_hidden)
    inputs = for_training(Inputs(flat.hidden, head, token_ids), settings)
    detached_head = dataclasses.replace(head, weight=weight, bias=bias)
    return dataclasses.replace(inputs, head=detached_head, temperature=temperature)


def _make_spec(
    contract: Contract,
    takes: str,
    outputs: Sequence[str] | None,
    precision: torch.dtype | str,
    exact: bool,
    mutates_input: bool,
    options: dict[str, Any],
) -> VariantSpec:
    """Parse the keywords that describe `actual`, as the same keys in a suite file are parsed."""
    if outputs is None:
        outputs = contract.outputs
    if not outputs:
        raise InputError("outputs is empty; name at least one")
    if isinstance(outputs, str):
        outputs = [outputs]

    with located("takes"):
        takes = contract.parse_takes(takes)
    with located("outputs"):
        outputs = contract.parse_outputs(outputs)
    with located("precision"):
        precision = parse_precision(precision)
    with located("exact"):
        exact = parse_flag(exact)
    with located("mutates_input"):
        mutates_input = parse_flag(mutates_input)
    return VariantSpec(
        name="actual",
        function="actual",
        operation=contract.name,
        options=options,
        takes=takes,
        outputs=outputs,
        precision=precision,
        exact=exact,
        mutates_input=mutates_input,
    )


def _results_with_gradients(
    returned: list[Any], spec: VariantSpec, inputs: TrainingInputs, hidden: Tensor, head: Head
) -> Results:
    """Return the caller's training results by name, with the gradients that they give.

    The gradients come from the autograd graph that the results already have, so `hidden` and `head`
    must be the caller's own objects. That graph is kept, so the caller can still call backward.
    """
    # This is imported late, because a check of a prompt does not need it.
    from ..check.training import operation as training

    leading_dims = hidden.dim() - 1
    with torch.enable_grad():
        flattened = [
            value.reshape(-1, *value.shape[leading_dims:]) if isinstance(value, Tensor) else value
            for value in returned
        ]
    outputs = training.name_outputs(flattened, spec, inputs)
    leaves = training.leaves_of(hidden, head)
    if not leaves:
        return outputs
    output_gradients = training.upstream_of(inputs, spec)
    roots = training.roots_of(outputs, output_gradients)

    # If the head's weight is tied to the model's embedding, it would also get a gradient through
    # the hidden states. So a hook records the gradient of `hidden`, and passes on only zeros.
    recorded: Results = {}

    def record_and_block(gradient: Tensor) -> Tensor:
        recorded[HIDDEN] = gradient.reshape(inputs.hidden.shape)
        return torch.zeros_like(gradient)

    with contextlib.ExitStack() as hooks:
        if HIDDEN in leaves:
            hooks.enter_context(hidden.register_hook(record_and_block))
        leaf_gradients = torch.autograd.grad(
            roots,
            list(leaves.values()),
            list(output_gradients.values()),
            retain_graph=True,
            allow_unused=True,
        )
    gradients: dict[str, Tensor | None] = dict(zip(leaves, leaf_gradients, strict=True))
    gradients.update(recorded)
    return outputs | training.require_gradients(gradients)
