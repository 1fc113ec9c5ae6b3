"""The `fused` variant for training runs forward and backward over tiles of the vocabulary.

By default, nothing that it saves for backward grows with the vocabulary. This file checks the
arguments and connects the two passes to autograd. The passes themselves are in passes.py, and they
call a route, which is the code for one device.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ..contract import check_invariance, check_option, check_shapes
from ..cpu.driver import CpuRoute
from ..cuda.training.tiles import choose_training_route
from ..head import Head, describe_argument, is_split
from ..products import without_autocast
from ..temperature import Temperature, inverse_temperatures
from ..traits import Traits, declare
from . import passes
from .compiled import call_custom_operator
from .passes import ForwardOptions
from .records import NeededGradients, SoftmaxSums, TrainingRoute
from .rows import Rows, Scores, as_columns

_HEAD_SETTINGS = [
    field.name for field in dataclasses.fields(Head) if field.name not in ("weight", "bias")
]


def fused_on_route(
    route: TrainingRoute | None,
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: Temperature,
    entropy: bool,
    *,
    keep_logits: bool = False,
    batch_invariant: bool = False,
) -> Scores:
    """Run `fused` on the given route. None means the route for the tensors' device."""
    check_shapes(hidden, head, token_ids, several=True)
    if hidden.dim() != 2:
        raise ValueError(f"hidden must be [rows, hidden], not {describe_argument(hidden)}")
    if isinstance(temperature, Tensor) and temperature.shape != hidden.shape[:1]:
        raise ValueError(f"temperature must be [rows], not {describe_argument(temperature)}")
    check_option("keep_logits", keep_logits)
    check_invariance(batch_invariant, head, is_cpu=hidden.is_cpu or isinstance(route, CpuRoute))

    trains_hidden = _needs_gradient(hidden)
    trains_head = _needs_gradient(head.weight) or _needs_gradient(head.bias)
    # With a frozen head and one logprob per row as the only output, forward can compute most of
    # the gradient (see `SoftmaxSums.direction`). Backward then needs no logits.
    computes_direction = (
        trains_hidden and not trains_head and not entropy and as_columns(token_ids).shape[1] == 1
    )
    backward_needs_logits = (trains_hidden or trains_head) and not computes_direction
    inverse_temperature = inverse_temperatures(temperature, len(hidden), hidden.device)

    if torch.compiler.is_compiling() and not is_split(head):
        logprobs, entropies = call_custom_operator(
            hidden,
            head,
            token_ids,
            inverse_temperature,
            computes_direction=computes_direction,
            is_batch_invariant=batch_invariant,
        )
    else:
        options = ForwardOptions(
            computes_direction=computes_direction,
            keeps_logits=keep_logits and backward_needs_logits,
            is_batch_invariant=batch_invariant,
        )
        if route is None:
            route = passes.route_for(hidden)
        logprobs, entropies = _Fused.apply(  # type: ignore[no-untyped-call]
            hidden, head.weight, head.bias, token_ids, inverse_temperature, head, route, options
        )
    return logprobs.view(token_ids.shape), entropies if entropy else None


def _needs_gradient(tensor: Tensor | None) -> bool:
    return torch.is_grad_enabled() and tensor is not None and tensor.requires_grad


def _compile_cpu_kernels() -> None:
    """Make numba compile the CPU kernels, by running forward and backward on a tiny input."""
    # A trained head in bfloat16 needs every kernel that any other head does.
    hidden = torch.ones(2, 8, dtype=torch.bfloat16, requires_grad=True)
    token_ids = torch.zeros(2, dtype=torch.int64)
    head = Head(torch.ones(64, 8, dtype=torch.bfloat16, requires_grad=True))
    with torch.enable_grad():
        logprobs, _ = fused(hidden, head, token_ids, 1.0, entropy=True, batch_invariant=True)
        torch.autograd.grad(logprobs.sum(), [hidden, head.weight])


@declare(
    Traits(
        prepare=_compile_cpu_kernels,
        route=choose_training_route,
        on_cpu=functools.partial(fused_on_route, CpuRoute()),
        uses_topk=False,
    )
)
def fused(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    temperature: Temperature,
    entropy: bool,
    *,
    keep_logits: bool = False,
    batch_invariant: bool = False,
) -> Scores:
    """Return the logprobs of `token_ids`, and each row's entropy if `entropy` is true.

    With `keep_logits`, forward saves the logits so that backward need not project again. With
    `batch_invariant`, a row's results are the same bit for bit in any batch. Tensors on the `meta`
    device take the CUDA route.
    """
    return fused_on_route(
        None,
        hidden,
        head,
        token_ids,
        temperature,
        entropy,
        keep_logits=keep_logits,
        batch_invariant=batch_invariant,
    )


class _Fused(torch.autograd.Function):
    """This autograd function runs the two passes.

    The weight and the bias are arguments beside the head, so that autograd gives them gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token_ids: Tensor,
        inverse_temperature: Tensor,
        head: Head,
        route: TrainingRoute,
        options: ForwardOptions,
    ) -> tuple[Tensor, Tensor]:
        rows = Rows.from_token_ids(token_ids)
        with without_autocast(hidden):
            batch = passes.make_batch(hidden, head, token_ids, inverse_temperature, rows)
            logprobs, entropy, sums = passes.forward(route, batch, options)
        ctx.save_for_backward(
            hidden, weight, bias, token_ids, inverse_temperature, rows.kept, *sums
        )
        ctx.set_materialize_grads(False)
        # Backward rebuilds the head from these settings and the saved tensors, because under FSDP
        # or activation checkpointing the saved tensors are not the ones that `head` holds.
        ctx.head_settings = {name: getattr(head, name) for name in _HEAD_SETTINGS}
        ctx.route = route
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "fused has no second derivative; leave out create_graph=True, or use "
                'variant="recomputed"'
            )
        hidden, weight, bias, token_ids, inverse_temperature, kept, *saved_sums = ctx.saved_tensors
        head = Head(weight, bias, **ctx.head_settings)
        # The kernels read raw memory, which may have been freed since the forward pass.
        check_shapes(hidden, head, token_ids, several=True)
        # A saved-tensor hook may return the same values in another layout.
        sums = SoftmaxSums._make(tensor.resolve_neg().contiguous() for tensor in saved_sums)
        rows = Rows(len(hidden), kept)
        needed = NeededGradients(*ctx.needs_input_grad[:3])
        with without_autocast(hidden):
            batch = passes.make_batch(hidden, head, token_ids, inverse_temperature, rows)
            gradients = passes.backward(ctx.route, batch, sums, grad_logprobs, grad_entropy, needed)
        return gradients.hidden, gradients.weight, gradients.bias, None, None, None, None, None
