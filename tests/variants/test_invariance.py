"""With `batch_invariant=True`, a row's results must depend only on the row and the head."""

import math
import random

import pytest
import torch

from lpbench import Head, assert_equivalent, plan, prompt_logprobs, token_logprobs
from lpbench.check.calling import LoadedVariant
from lpbench.check.inputs import generate_inputs
from lpbench.suite.cases import Case
from lpbench.suite.specs import VariantSpec
from lpbench.variants import TRAINING_VARIANTS, VARIANTS
from tests.edge_cases import check_edge_case, promised

SEEDS = range(18)
INVARIANT = {"batch_invariant": True}


@pytest.fixture(autouse=True)
def restore_threads():
    """Undo a test's changes to the number of threads."""
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def varying_results(seed, **options):
    """Score a random case in several batches, and return the names of the results that varied.

    The batches also differ in the number of threads. The set includes "function" if
    `prompt_logprobs` and `token_logprobs` gave different logprobs for the same batch.
    """
    rng = random.Random(seed)
    vocab = rng.choice([97, 1536, 3079, 5000])
    width, rows = rng.choice([(1536, 40), (1536, 19), (600, 70), (257, 259), (17, 1100)])
    k = rng.choice([0, 5, vocab // 8, vocab])
    case = Case(
        vocab,
        width,
        rows,
        k,
        dtype=["float32", "bfloat16", "float16"][seed % 3],
        bias=rng.random() < 0.3,
        softcap=rng.choice([None, None, 30.0]),
        logits_dtype=rng.choice(["", "float32"]),
        seed=seed,
        values="full",
    )
    inputs = generate_inputs(case, "cpu")
    per_row = torch.rand(rows, generator=torch.Generator().manual_seed(seed)) + 0.5
    temperature = rng.choice([1.0, 0.7, per_row])
    varying = set()

    def score_rows(indices, threads):
        torch.set_num_threads(threads)
        hidden, head, token_ids = inputs.hidden[indices], inputs.head, inputs.token_ids[indices]
        row_temperature = per_row[indices] if temperature is per_row else temperature
        settings = options | {"temperature": row_temperature}
        served = prompt_logprobs(hidden, head, token_ids, k=k, **settings)
        hidden = hidden.clone().requires_grad_(rng.random() < 0.5)
        trained = token_logprobs(hidden, head, token_ids, entropy=True, **settings)
        several = token_logprobs(hidden, head, served.ids[:, :3].flip(1), **settings)
        if not trained.logprobs.equal(served.logprobs[:, 0]):
            varying.add("function")
        if not several.logprobs.flip(1).equal(served.logprobs[:, :3]):
            varying.add("function")
        return vars(served) | {"trained": trained.logprobs, "entropy": trained.entropy}

    expected = score_rows(torch.arange(rows), threads=1)
    for size in (1, 1, 2, 7, 13, 17, 33, rows):
        # Take consecutive rows from a random start, forwards or backwards, and wrap around.
        indices = (torch.arange(size) * rng.choice([1, -1]) + rng.randrange(rows)) % rows
        results = score_rows(indices, threads=rng.choice([1, 2, 3, 5]))
        for name, values in results.items():
            if not values.equal(expected[name][indices]):
                varying.add(name)
    return varying


@pytest.mark.parametrize("seed", SEEDS)
def test_a_row_gets_the_same_bits_in_any_batch_on_any_threads_from_either_function(seed):
    assert not varying_results(seed, **INVARIANT)


def test_without_the_option_the_bits_vary():
    varying = set()
    for seed in SEEDS[:6]:
        varying |= varying_results(seed)
    assert "function" in varying
    assert "logprobs" in varying


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("operation", ["prompt", "training"])
def test_it_passes_every_edge_case(operation, dtype):
    function = (VARIANTS if operation == "prompt" else TRAINING_VARIANTS)["fused"]
    variant = LoadedVariant(VariantSpec.plain("fused", "fused", operation, INVARIANT), function)
    for edge in promised(operation):
        check_edge_case(variant, edge, dtype, "cpu")


def test_training_and_serving_agree_on_a_vocab_that_takes_several_sweeps():
    inputs = generate_inputs(Case(30_001, 8, 20, 0, values="full"), "cpu")
    arguments = inputs.hidden, inputs.head, inputs.token_ids
    served = prompt_logprobs(*arguments, **INVARIANT)
    assert token_logprobs(*arguments, **INVARIANT).logprobs.equal(served.logprobs[:, 0])
    assert_equivalent("fused", *arguments, operation="training", entropy=True, **INVARIANT)


def test_ignored_neighbours_and_a_memory_budget_change_nothing():
    inputs = generate_inputs(Case(3079, 96, 40, 0, values="full"), "cpu")
    hidden, head = inputs.hidden.requires_grad_(), inputs.head
    whole = token_logprobs(hidden, head, inputs.token_ids, **INVARIANT).logprobs
    ids = inputs.token_ids.masked_fill(torch.arange(40) % 5 > 0, -100)
    trained = token_logprobs(hidden, head, ids, ignore_index=-100, memory_budget="1GB", **INVARIANT)
    with torch.no_grad():
        served = prompt_logprobs(
            hidden, head, ids, ignore_index=-100, memory_budget="1GB", **INVARIANT
        )
    assert trained.logprobs.equal(served.logprobs[:, 0])
    assert trained.logprobs[::5].equal(whole[::5])
    assert_equivalent("fused", hidden, head, ids, operation="training", entropy=True, **INVARIANT)


def test_a_compiled_caller_gets_the_same_bits():
    inputs = generate_inputs(Case(3079, 96, 40, 0, values="full"), "cpu")

    def score(hidden):
        return token_logprobs(hidden, inputs.head, inputs.token_ids, **INVARIANT).logprobs

    hidden = inputs.hidden.requires_grad_()
    logprobs = torch.compile(score, backend="aot_eager", fullgraph=True)(hidden)
    logprobs.sum().backward()
    assert logprobs.equal(score(hidden))
    assert math.isfinite(hidden.grad.norm())


@pytest.mark.parametrize("function", [prompt_logprobs, token_logprobs])
def test_the_cuda_route_refuses_it_and_so_does_any_other_variant(function):
    def call(device, **options):
        ones = torch.ones(4, 8, device=device)
        return function(ones, Head(ones), torch.zeros(4, dtype=int, device=device), **options)

    with pytest.raises(ValueError, match="not been shown to hold on CUDA"):
        call("meta", **INVARIANT)
    with pytest.raises(ValueError, match="unknown option of naive"):
        call("cpu", variant="naive", **INVARIANT)
    with pytest.raises(ValueError, match="true or false"):
        call("cpu", batch_invariant="yes")


def test_a_plan_does_not_set_it():
    assert plan("gpt2", rows=8, devices={"cpu": None}).options == {}
