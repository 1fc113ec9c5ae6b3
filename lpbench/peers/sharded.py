"""Vocab-parallel cross-entropies, which need setting up for a group. Imported when called."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..variants.sharded.collectives import Group


def megatron(logits: Tensor, token_ids: Tensor, group: Group) -> Any:
    """Its tensor-parallel group is a setting of the process."""
    from megatron.core import parallel_state, tensor_parallel

    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(group.size(), create_gloo_process_groups=False)
    return tensor_parallel.vocab_parallel_cross_entropy(logits, token_ids)


def loss_parallel(logits: Tensor, token_ids: Tensor, group: Group, *, by: str = "nll") -> Tensor:
    """torch's own. With `by = "weights"` a token is picked from its log-softmax by a product."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = _mesh_in_parallel(group, logits.device.type)
    sharded = DTensor.from_local(logits, mesh, [Shard(1)])
    if by == "nll":
        loss = functional.cross_entropy(sharded, token_ids, reduction="none")
        return loss.redistribute(mesh, [Replicate()]).to_local()  # type: ignore[attr-defined,no-any-return]
    own = torch.arange(logits.shape[1], device=logits.device) + group.rank() * logits.shape[1]
    weights = DTensor.from_local((own == token_ids[:, None]).to(logits.dtype), mesh, [Shard(1)])
    return -(sharded.log_softmax(1) * weights).sum(1).full_tensor()  # type: ignore[attr-defined,no-any-return]


@functools.cache
def _mesh_in_parallel(group: Group, device_type: str) -> Any:
    """`loss_parallel()` stays on, since backward needs it too. Only DTensors notice it."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel.loss import _enable_custom_loss_ops

    _enable_custom_loss_ops()
    return DeviceMesh.from_group(group, device_type)
