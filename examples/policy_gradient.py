"""A policy-gradient loss with an entropy bonus on distilgpt2, by lpbench and by plain autograd.

It needs the extra `models`. The rewards are made up.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from lpbench import Head, token_logprobs

MODEL, TEMPERATURE, BONUS = "distilbert/distilgpt2", 0.7, 0.01
TEXTS = ["The tide comes in twice a day.", "Rain.", "A short answer is often the better one."]
ADVANTAGES = torch.tensor([[1.0], [-0.5], [0.25]])


def by_lpbench(hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterable[Tensor]:
    return token_logprobs(
        hidden, Head(weight), labels, temperature=TEMPERATURE, entropy=True, ignore_index=-100
    )


def by_autograd(hidden: Tensor, weight: Tensor, labels: Tensor) -> Iterable[Tensor]:
    logprobs, counts = (hidden @ weight.T / TEMPERATURE).log_softmax(-1), labels != -100
    chosen = logprobs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return chosen * counts, -(logprobs.exp() * logprobs).sum(-1) * counts


def train(score: Callable[..., Iterable[Tensor]], steps: int = 20) -> list[float]:
    model = AutoModelForCausalLM.from_pretrained(MODEL)  # its head is tied to its embedding
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)[:, 1:]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=2e-4), []
    for _ in range(steps):
        hidden = model.transformer(**batch).last_hidden_state[:, :-1]
        logprobs, entropy = score(hidden, model.lm_head.weight, labels)
        loss = -(ADVANTAGES * logprobs + BONUS * entropy).sum() / (labels != -100).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for step, losses in enumerate(zip(train(by_lpbench), train(by_autograd), strict=True), 1):
        print(f"step {step:2}: {losses[0]:.6f} by lpbench, {losses[1]:.6f} by autograd")
