"""Tests of the `fused` variant's CPU kernels for prompt logprobs."""

import math
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lpbench import Head, assert_equivalent
from lpbench.check.inputs import generate_inputs
from lpbench.suite.cases import Case
from lpbench.variants import VARIANTS
from lpbench.variants.cpu import driver
from tests.support import ROOT, finish, python

fused = VARIANTS["fused"]


@pytest.fixture(autouse=True)
def restore_threads():
    """Undo a test's change to torch's number of threads."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def random_call(seed):
    """Return random arguments for `fused`, and set torch to a random number of threads.

    The sizes lie on both sides of the kernels' own sizes, such as a tile's 96 tokens.
    """
    rng = random.Random(seed)
    vocab = rng.choice([1, 2, 95, 97, 1000, 3079, 8191])
    case = Case(
        vocab=vocab,
        hidden=rng.choice([1, 3, 16, 17, 255, 257, 600]),
        rows=rng.choice([1, 2, 3, 4, 7, 12, 15, 17, 48, 259]),
        k=min(vocab, rng.choice([0, 1, 20, vocab // 16, vocab // 16 + 1, vocab - 1, vocab])),
        dtype=rng.choice(["float32", "float16", "bfloat16"]),
        bias=rng.random() < 0.3,
        padding=rng.choice([0, 0, 5]),
        softcap=rng.choice([None, None, 0.5, 30.0]),
        scale=rng.choice([1.0, 1.0, 0.0625, 3.3]),
        seed=seed,
        values=rng.choice(["exact", "exact", "full"]),
    )
    inputs = generate_inputs(case, "cpu")
    layouts = [
        lambda x: x,
        lambda x: x.T.contiguous().T,  # column-major
        lambda x: x.repeat_interleave(2, 1)[:, ::2],  # gaps between columns
        lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],  # gaps between rows
    ]
    weight = rng.choice(layouts)(inputs.head.weight)
    head = Head(weight, inputs.head.bias, vocab, case.softcap, case.scale)
    torch.set_num_threads(rng.choice([1, 2, 3, 5]))
    hidden = rng.choice(layouts)(inputs.hidden)
    return hidden, head, inputs.token_ids, case.k


@pytest.mark.parametrize("seed", range(120))
def test_agrees_with_the_oracle(seed):
    assert_equivalent(fused, *random_call(seed))


@pytest.mark.parametrize("seed", range(200, 220))
def test_agrees_when_torch_multiplies(seed, monkeypatch):
    monkeypatch.setattr(driver, "is_torch_mm_faster", lambda dtype, rows: True)
    call = random_call(seed)
    threads = torch.get_num_threads()
    with torch.inference_mode():
        results = fused(*call)
    assert_equivalent(results, *call)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("width", "rows"), [(1, 17), (33, 48), (515, 13)])
def test_agrees_with_pairs_of_bfloat16(width, rows, monkeypatch):
    monkeypatch.setattr(driver, "is_torch_mm_faster", lambda dtype, rows: False)
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", True)
    inputs = generate_inputs(Case(1000, width, rows, 20, "bfloat16"), "cpu")
    assert_equivalent(fused, inputs.hidden, inputs.head, inputs.token_ids, 20)


@pytest.mark.parametrize("k", [7, 300, 3000, 6000])
def test_equal_logits_come_lowest_id_first_on_any_thread_count(k):
    inputs = generate_inputs(Case(6000, 2, 20, k, "bfloat16"), "cpu")
    logits = inputs.head.logits(inputs.hidden)
    expected_ids = logits.sort(descending=True, stable=True).indices[:, :k]
    logprobs_by_threads = {}
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        ids, logprobs, _ = fused(inputs.hidden, inputs.head, inputs.token_ids, k)
        logprobs_by_threads[threads] = logprobs
        assert torch.equal(ids[:, 1:].long(), expected_ids)
        torch.testing.assert_close(logprobs, logprobs_by_threads[1], atol=2e-6, rtol=0)


@pytest.mark.parametrize("uses_torch_mm", [False, True])
@pytest.mark.parametrize("k", [20, -1])
def test_one_thread_that_takes_every_part_gives_the_same_bits(k, uses_torch_mm, monkeypatch):
    from lpbench.variants.cpu.prompt_pass import _BlockScorer

    monkeypatch.setattr(driver, "is_torch_mm_faster", lambda dtype, rows: uses_torch_mm)
    torch.set_num_threads(3)
    inputs = generate_inputs(Case(20_000, 24, 40, k, values="full"), "cpu")
    call = inputs.hidden, inputs.head, inputs.token_ids, k
    expected_outputs = fused(*call)

    def run_on_last_thread_only(scorer, work):
        scorer.pool.submit(work, 2).result()

    monkeypatch.setattr(_BlockScorer, "_run_on_threads", run_on_last_thread_only)
    for output, expected in zip(fused(*call), expected_outputs, strict=True):
        assert torch.equal(output, expected)


def test_callers_on_several_threads_do_not_disturb_each_other():
    all_inputs = [generate_inputs(Case(5000, 64, 40, 9, seed=seed), "cpu") for seed in range(12)]
    calls = [(inputs.hidden, inputs.head, inputs.token_ids, 9) for inputs in all_inputs]
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(fused, *call) for call in calls]
    for call, future in zip(calls, futures, strict=True):
        assert_equivalent(future.result(), *call)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rounds_every_half_precision_value_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)  # every bit pattern
    values = values[values.isfinite() & (values.abs() < 30000) & (values <= 0)]
    head = Head(values[:, None].clone())
    hidden = torch.tensor([[0.3], [1.7], [3.0], [1e-3]], dtype=dtype)
    ids, _, _ = fused(hidden, head, torch.zeros(4, dtype=torch.int64), -1)
    # This multiplies in float32, because the CPU's own bfloat16 product flushes denormals to zero.
    logits = (hidden.float() * values.float()).to(dtype)
    assert torch.equal(ids[:, 1:].long(), logits.sort(descending=True, stable=True).indices)


@pytest.mark.parametrize("logits", [[-math.inf] * 3, [1, math.inf, 2]])
def test_a_row_with_no_distribution_is_nan(logits):
    head = Head(torch.tensor(logits)[:, None])
    _, logprobs, _ = fused(torch.ones(1, 1), head, torch.tensor([0]), 2)
    assert logprobs.isnan().all()


def test_a_direct_call_never_reads_outside_the_weight():
    with pytest.raises(ValueError, match="row 0 scores token 9"):
        fused(torch.ones(1, 1), Head(torch.ones(3, 1)), torch.tensor([9]), 0)


@pytest.mark.slow
def test_other_cpus_and_a_package_folder_that_cannot_hold_the_cache(tmp_path):
    """Compile for plain SSE2 with no F16C, but with the loop sizes that are meant for AVX-512."""
    shutil.copytree(ROOT / "lpbench", "lpbench", ignore=shutil.ignore_patterns("__pycache__"))
    # With a file in the place of the cache folder, even root cannot write the cache there.
    (tmp_path / "lpbench/variants/cpu/__pycache__").touch()
    script = """
import lpbench.variants.cpu.vectors as vectors
vectors.HAS_AVX512 = True
from tests.variants.test_fused_cpu import *
for seed in range(30):
    assert_equivalent(fused, *random_call(seed))
"""
    env = {"NUMBA_CPU_NAME": "generic", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    first_run = finish(python("-c", script, env=env))
    assert first_run.code == 0, first_run.err
    assert list((tmp_path / "cache").rglob("prompt_pass.scan*.nbc"))
    assert first_run.err.count("compiling `fused`") == 1
    second_run = finish(python("-c", script, env=env))
    assert second_run.code == 0, second_run.err
    assert "compiling" not in second_run.err


@pytest.mark.parametrize("outlier", [0, -300, -1e5, -1e9, -math.inf, 3e38])
@pytest.mark.parametrize("spread", [5, 1e-3, 1e-35])
def test_a_full_sort_is_exact_however_wide_its_buckets_are_for_the_row(outlier, spread):
    weight = torch.randn(30_011, 1, generator=torch.Generator().manual_seed(0)) * spread
    weight[::7] = weight[3].item()  # This makes many ties.
    weight[5] = outlier
    ids, _, _ = fused(torch.ones(1, 1), Head(weight), torch.tensor([0]), -1)
    assert ids[0, 1:].tolist() == weight[:, 0].sort(descending=True, stable=True).indices.tolist()


@pytest.mark.parametrize("vocab", [32_767, 32_768, 70_001])
@pytest.mark.parametrize("k", [20_000, -1])
@pytest.mark.parametrize("outlier", [0.0, -0.0, -math.inf, 3e38, -3e38])
def test_a_sort_of_bfloat16_logits_is_exact(vocab, k, outlier):
    """From a vocab of 32,768 on, these rows take the counting sort."""
    weight = torch.randn(vocab, 1, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[1::50] = 0.0
    weight[2::50] = outlier
    hidden = torch.tensor([[1.0], [0.3]], dtype=torch.bfloat16)
    call = hidden, Head(weight), torch.tensor([0, 7]), k
    ids, logprobs, _ = fused(*call)
    logits = call[1].logits(hidden).float()
    expected_ids = logits.sort(descending=True, stable=True).indices[:, : ids.shape[1] - 1]
    assert torch.equal(ids[:, 1:].long(), expected_ids)
    torch.testing.assert_close(logprobs[:, 1:], logits.log_softmax(1).gather(1, expected_ids))


def test_a_sort_of_bfloat16_logits_with_nan_still_lists_every_token():
    weight = torch.randn(40_000, 1, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[9] = math.nan
    ids, logprobs, _ = fused(torch.ones(1, 1).bfloat16(), Head(weight), torch.tensor([0]), -1)
    assert logprobs.isnan().all()
    assert ids[0, 1:].sort().values.tolist() == list(range(40_000))
