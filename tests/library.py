"""Functions as a trainer's library might have them. Tests copy this file into their folder."""

import torch
from torch.nn import functional


def selective(logits, index):
    return logits.log_softmax(-1).gather(-1, index[..., None])[..., 0]


def _wide(logits, index):
    return selective(logits.float(), index)


def batched_only(logits, index):
    assert logits.dim() == 3
    return _wide(logits, index)


def flat_only(a, b, z, block_rows=4):
    return -functional.cross_entropy((a @ b.T).float(), z, reduction="none")


def rolled(logits, index):
    return _wide(logits, index.roll(-1, -1))


def short(logits, index):
    return _wide(logits[..., :-1, :], index[..., 1:])


def slightly_off(logits, index):
    return _wide(logits, index) + 0.002


def moody(logits, index):
    """One unit in the last place off, on fewer than three rows."""
    found = _wide(logits, index)
    step = found.detach().nextafter(torch.tensor(0.0)) - found.detach()
    return found + step.nan_to_num(0, 0, 0) * (index.numel() < 3)


@torch.no_grad()
def overwriting(logits, labels):
    return _wide(logits.neg_().neg(), labels)


def served(logits, token_ids, num_logprobs):
    ids = torch.cat([token_ids[:, None], logits.topk(num_logprobs).indices], 1)
    ranks = (logits >= logits.gather(1, ids[:, :1])).sum(1)
    return ids, logits.float().log_softmax(1).gather(1, ids), ranks


def loss(x, W, labels, b=None, reduction="mean"):
    logits = (x @ W.T if b is None else x @ W.T + b).float().flatten(0, -2)
    return None, functional.cross_entropy(logits, labels.flatten(), reduction=reduction)


_BUFFERS = {}


def reusing(logits, index):
    buffer = _BUFFERS.setdefault(index.shape, torch.empty(index.shape))
    return torch.neg(_wide(logits, index), out=buffer)


class Chunked(torch.nn.Module):
    def __init__(self, chunk_size=512, keep=0):
        super().__init__()
        self.chunk_size, self.workspace = chunk_size, torch.zeros(keep)

    def forward(self, hidden_states, vocab_weights, input_ids, temperature=1.0):
        assert input_ids.shape == hidden_states.shape[:-1] and isinstance(temperature, float)
        flat = hidden_states.flatten(0, -2), input_ids.flatten()
        parts = []
        for rows, ids in zip(*(each.split(self.chunk_size) for each in flat), strict=True):
            every = ((rows @ vocab_weights.T).float() / temperature).log_softmax(1)
            entropy = -(every.exp() * every.clamp(min=-200)).sum(1)
            parts.append((every.gather(1, ids[:, None])[:, 0], entropy))
        return [torch.cat(each).view(input_ids.shape) for each in zip(*parts, strict=True)]


class Scored(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, index):
        every = logits.float().log_softmax(-1)
        ctx.save_for_backward(every, index[..., None])
        return every.gather(-1, index[..., None])[..., 0]

    @staticmethod
    def backward(ctx, upstream):
        every, index = ctx.saved_tensors
        others = every.exp().scatter(-1, index, 0)
        return (-others).scatter(-1, index, others.sum(-1, True)) * upstream[..., None], None


class Clobbering(Scored):
    @staticmethod
    def forward(ctx, logits, index):
        return -Scored.forward(ctx, logits, index)

    @staticmethod
    def backward(ctx, upstream):
        return Scored.backward(ctx, upstream.neg_())
