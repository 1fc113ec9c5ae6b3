"""A program written against this release. It calls every public function, with every keyword."""

import math
from pathlib import Path

import torch

import lpbench
from lpbench import (
    Head,
    Plan,
    PromptLogprobs,
    assert_equivalent,
    load_runs,
    plan,
    predict_peak,
    prompt_logprobs,
)


def raises(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind:
        return True
    return False


assert isinstance(lpbench.__version__, str)

# Head
weight = torch.tensor([[1.0], [2.0], [3.0], [99.0]])
head = Head(weight, torch.zeros(4), 3, None, 1.0)
named = Head(weight=weight, bias=None, vocab_size=3, softcap=2.0, scale=0.5)
hidden, tokens = torch.ones(2, 1), torch.tensor([2, 0])
assert (head.vocab, head.vocab_size, named.softcap, named.scale) == (3, 3, 2.0, 0.5)
assert head.weight is weight and named.bias is None
assert head.logits(hidden).tolist() == [[1, 2, 3]] * 2
assert abs(named.logits(hidden)[0, 1] - math.tanh(1)) < 1e-6
assert raises(ValueError, Head, weight, vocab_size=5)

# prompt_logprobs
for variant, options in {
    None: {},
    "naive": {},
    "chunked": {"chunk_rows": 1},
    "preallocated": {"chunk_rows": 1},
    "row_capped": {"chunk_rows": 1, "block_elements": 1},
    "fused": {},
}.items():
    result = prompt_logprobs(hidden, head, tokens, k=2, variant=variant, **options)
    ids, logprobs, ranks = result
    assert isinstance(result, PromptLogprobs) and len(result) == 3
    assert result.ids is ids and result[1] is result.logprobs is logprobs and result.ranks is ranks
    assert (ids.tolist(), ranks.tolist()) == ([[2, 2, 1], [0, 2, 1]], [1, 3])
    assert (ids.dtype, logprobs.dtype, ranks.dtype) == (torch.int32, torch.float32, torch.int64)
    assert abs(logprobs[0, 0] + 0.407606) < 1e-6
assert PromptLogprobs(ids, logprobs, ranks).ranks is ranks
for k in (-1, "all"):
    found = prompt_logprobs(hidden=hidden, head=head, token_ids=tokens, k=k, memory_budget="64MiB")
    assert found.ids.shape == (2, 4)
ignored = prompt_logprobs(hidden, head, torch.tensor([2, -100]), ignore_index=-100)
assert (ignored.logprobs[1, 0], ignored.ranks[1]) == (0, 0)
assert raises(ValueError, prompt_logprobs, hidden, head, tokens, k=4)
assert raises(ValueError, prompt_logprobs, hidden, head, tokens, memory_budget=1)


def mine(hidden, head, token_ids, k, *, temperature):
    assert temperature == "passed on"
    return prompt_logprobs(hidden, head, token_ids, k=k, variant="naive")


def scored(logits, token_ids, k):
    logits -= logits.amax(1, keepdim=True)
    return logits.log_softmax(1).gather(1, token_ids[:, None])[:, 0].bfloat16()


own = prompt_logprobs(hidden, head, tokens, variant=mine, temperature="passed on")
assert own.ranks.tolist() == [1, 3]

# assert_equivalent
assert_equivalent(result, hidden, head, tokens, 2)
assert_equivalent("chunked", hidden, head, tokens, k=1, chunk_rows=1)
assert_equivalent(actual=mine, hidden=hidden, head=head, token_ids=tokens, temperature="passed on")
assert_equivalent(
    scored,
    hidden,
    head,
    tokens,
    takes="logits",
    outputs=["logprobs"],
    precision=torch.bfloat16,
    exact=False,
    mutates_input=True,
)
assert raises(
    AssertionError, assert_equivalent, (ids, logprobs - 1, ranks), hidden, head, tokens, 2
)

# predict_peak
logits = torch.empty(1024, 151936, dtype=torch.float16, device="meta")
assert round(predict_peak(torch.topk, logits, k=151936) / 2**30, 1) == 5.5
assert raises(ValueError, predict_peak, lambda x: x.sum().item(), logits)

# plan
chosen = plan(head, rows=2, k=1, memory="64MiB")
assert isinstance(chosen, Plan) and chosen.fits and chosen.budget_bytes == 2**26
assert 0 < chosen.peak_bytes < 2**26 and isinstance(chosen.notes, tuple)
prompt_logprobs(hidden, head, tokens, k=1, variant=chosen.variant, **chosen.options)
preset = plan("gpt2", rows=900, k="all", dtype="float16", share=0.5, devices={"cuda:0": 2**32})
assert preset.budget_bytes == 2**31
kept = plan(
    vocab=1000,
    hidden=8,
    rows=64,
    dtype=torch.bfloat16,
    memory=2**30,
    device="cuda",
    variant="row_capped",
    chunk_rows=32,
    block_elements=100,
)
assert (kept.variant, kept.options) == ("row_capped", {"chunk_rows": 32, "block_elements": 100})
assert Plan("naive", {}, 1, None, True).notes == ()

# load_runs
runs = Path(__file__).parent / "runs"
frame = load_runs(runs / "plain.json", [str(runs / "baselines")])
assert len(frame) == 156 and (frame["device"] == "cpu").sum() == 78
assert set(frame.columns) >= {
    *("suite", "commit", "dirty", "started", "side", "machine", "case_id", "variant", "device"),
    *("vocab", "hidden", "rows", "k", "dtype", "predicted", "status", "reason", "check"),
    *("median_seconds", "peak_bytes", "output_bytes", "peak_traced_bytes", "peak_rss_bytes"),
    "samples",
}
