"""Stands for an RL trainer's code: it overwrites its logits to save memory, and gives bfloat16."""

from torch import Tensor


def token_logprobs(logits: Tensor, labels: Tensor) -> Tensor:
    """[batch, seq, vocab] and [batch, seq] to [batch, seq]."""
    logits = logits.float()  # no copy if they are float32 already
    logits -= logits.amax(-1, keepdim=True)
    chosen = logits.gather(-1, labels[..., None])[..., 0]
    return (chosen - logits.exp_().sum(-1).log()).bfloat16()
