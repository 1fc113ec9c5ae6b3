"""These tests run every training variant on the edge cases and on inputs with known results."""

import functools
import math

import pytest
import torch

from lpbench import Head, assert_equivalent, predict_peak, token_logprobs
from lpbench.check import operation_named
from lpbench.check.calling import LoadedVariant
from lpbench.check.inputs import generate_inputs
from lpbench.check.trial import Trial
from lpbench.suite.cases import Case, TrainingSettings
from lpbench.suite.specs import VariantSpec
from lpbench.variants import TRAINING_VARIANTS
from lpbench.variants.cuda.training import tiles
from lpbench.variants.cuda.training.by_torch import TorchTileSteps
from lpbench.variants.training.fused import fused_on_route
from tests.edge_cases import check_edge_case, promised

# This is the CUDA code with its steps in plain torch, which runs on any device.
CUDA_CODE = functools.partial(fused_on_route, tiles.TileRoute(TorchTileSteps()))
FUNCTIONS = TRAINING_VARIANTS | {
    "fused, keeping": functools.partial(TRAINING_VARIANTS["fused"], keep_logits=True),
    "tiles": CUDA_CODE,
    "tiles, keeping": functools.partial(CUDA_CODE, keep_logits=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_edge_cases(name, dtype, device, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", 0)  # Then a small vocabulary has several tiles.
    spec = VariantSpec(name, name, operation="training", outputs=("logprobs", "entropy"))
    for edge in promised("training"):
        check_edge_case(LoadedVariant(spec, FUNCTIONS[name]), edge, dtype, device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize(("keep_logits", "ignored_rows"), [(False, 0), (False, 7), (True, 7)])
def test_tiles_inside_the_gradients_leave_those_right(
    dtype, is_frozen, keep_logits, ignored_rows, monkeypatch
):
    monkeypatch.setattr(tiles, "TILE_BYTES", 0)
    monkeypatch.setattr(tiles, "MIN_TILE_ROW_BYTES", 512)
    usual_tiles = tiles._backward_tiles
    # The tiles are as wide as with Triton, though torch does the steps here.
    monkeypatch.setattr(tiles, "_backward_tiles", lambda *given: usual_tiles(*given[:-1], True))
    case = Case(3001, 136, 200, 0, dtype, bias=True, padding=5, values="full")
    inputs = generate_inputs(case, "cpu")
    inputs.hidden.requires_grad_()
    inputs.head.weight.requires_grad_(not is_frozen)
    inputs.token_ids[:ignored_rows] = -100
    code = functools.partial(CUDA_CODE, keep_logits=keep_logits)
    arguments = inputs.hidden, inputs.head, inputs.token_ids
    assert_equivalent(code, *arguments, operation="training", entropy=True)


@pytest.mark.slow
def test_backward_on_a_card_needs_no_memory_for_its_tiles(monkeypatch):
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def step(hidden, weight, token_ids):
        token_logprobs(hidden, Head(weight), token_ids).logprobs.sum().backward()

    hidden, weight = meta(16384, 1536).requires_grad_(), meta(151936, 1536).requires_grad_()
    peak_bytes = predict_peak(step, hidden, weight, meta(16384, dtype=torch.int64))
    float32_sum_bytes = 2 * hidden.nbytes
    assert peak_bytes < weight.nbytes + hidden.nbytes + float32_sum_bytes + 4 * 2**20

    # The steps in torch copy each tile to float32, so their tiles must stay narrow.
    monkeypatch.setattr(tiles, "uses_triton", lambda device: False)
    assert predict_peak(step, hidden, weight, meta(16384, dtype=torch.int64)) < 1.6 * peak_bytes


@pytest.mark.parametrize("variant", TRAINING_VARIANTS)
@pytest.mark.parametrize(
    ("logits", "temperature", "output", "value", "gradient"),
    [
        ([0, 0, -math.inf], 1, "entropy", math.log(2), [0, 0, 0]),
        ([math.log(3), 0], 1, "entropy", 0.562335, [-0.205990, 0.205990]),
        ([0, 0], 0.5, "logprobs", -math.log(2), [1, -1]),
    ],
)
def test_known_values(variant, logits, temperature, output, value, gradient):
    bias = torch.tensor(logits, dtype=torch.float32, requires_grad=True)
    head = Head(torch.zeros(len(bias), 1), bias)
    scores = token_logprobs(
        torch.ones(1), head, torch.tensor(0), temperature=temperature, entropy=True, variant=variant
    )
    result = getattr(scores, output)
    result.backward()
    assert result.item() == pytest.approx(value, abs=1e-6)
    assert bias.grad.tolist() == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_fused_keeps_the_gradient_of_a_row_too_confident_for_float32(is_frozen):
    hidden = torch.ones(1, 1, requires_grad=True)
    head = Head(torch.tensor([[30.0], [0.0]], requires_grad=not is_frozen))
    token_logprobs(hidden, head, torch.tensor([0])).logprobs.backward()
    assert hidden.grad.item() == pytest.approx(30 * math.exp(-30), rel=1e-5, abs=0)


@pytest.mark.parametrize("seed", range(12))
def test_fused_on_random_shapes(seed):
    generator = torch.Generator().manual_seed(seed)

    def pick(*values):
        return values[torch.randint(len(values), (), generator=generator)]

    vocab = pick(1, 95, 97, 3073, 6500)
    width = pick(1, 17, 97, 300)
    rows = pick(1, 15, 33, 1041)
    dtype = pick("float32", "bfloat16")
    case = Case(vocab, width, rows, 0, dtype, bias=pick(False, True), values="full")
    inputs = generate_inputs(case, "cpu")
    inputs.hidden.requires_grad_()
    inputs.head.weight.requires_grad_(pick(False, True))
    inputs.token_ids[1 :: pick(2, 9999)] = -100  # This ignores every other row, or only one row.
    settings = {"entropy": pick(False, True), "keep_logits": pick(False, True), "temperature": 0.8}
    arguments = inputs.hidden, inputs.head, inputs.token_ids
    assert_equivalent("fused", *arguments, operation="training", **settings)


@pytest.mark.parametrize(
    ("vocab", "width", "rows"),
    [(1, 1, 1), (94, 17, 15), (97, 97, 17), (515, 300, 33), (25_001, 40, 64), (3075, 9, 1041)],
)
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("entropy", [False, True])
def test_fused_with_pairs_of_bfloat16(vocab, width, rows, is_frozen, entropy, monkeypatch):
    """The sizes leave a last token, column or panel without a partner."""
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", True)
    inputs = generate_inputs(Case(vocab, width, rows, 0, "bfloat16", bias=True), "cpu")
    inputs.hidden.requires_grad_()
    inputs.head.weight.requires_grad_(not is_frozen)
    inputs.head.bias.requires_grad_(not is_frozen)
    arguments = inputs.hidden, inputs.head, inputs.token_ids
    assert_equivalent("fused", *arguments, operation="training", entropy=entropy)


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, 1)[:, ::2],
        lambda x: torch.cat([x, x], 1)[:, x.shape[1] :],
    ],
    ids=["column-major", "gaps between columns", "gaps between rows"],
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_strided_inputs_with_pairs_of_bfloat16(layout, is_frozen, monkeypatch):
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", True)
    inputs = generate_inputs(Case(515, 97, 33, 0, "bfloat16", values="full"), "cpu")
    hidden = layout(inputs.hidden).requires_grad_()
    head = Head(layout(inputs.head.weight).requires_grad_(not is_frozen))
    assert_equivalent("fused", hidden, head, inputs.token_ids, operation="training")


def gradient_errors(name, uses_pairs, monkeypatch, **case_settings):
    """Return the mean errors that a gate finds for the weight's and the hidden states' gradient."""
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", uses_pairs)
    case = Case(3200, 400, 40, 0, "bfloat16", training=TrainingSettings(), **case_settings)
    operation = operation_named("training")
    inputs = operation.inputs(case, "cpu")
    spec = VariantSpec(name, name, operation="training", outputs=("logprobs", "entropy"))
    trial = Trial(LoadedVariant(spec, FUNCTIONS[name]).bind(inputs), operation.settings(case))
    accepted = trial.verify(operation.oracle(inputs, exact=True, kept_bytes=0))
    means = {error.name: error.mean for error in accepted.error.others}
    return means["weight gradient"], means["hidden gradient"]


@pytest.mark.parametrize("name", ["fused", "fused, keeping"])
def test_gradients_are_as_accurate_with_pairs_of_bfloat16_as_without(name, monkeypatch):
    """Otherwise a baseline's accuracy from one CPU could fail the same code on another."""
    with_pairs = gradient_errors(name, True, monkeypatch)
    assert with_pairs == pytest.approx(gradient_errors(name, False, monkeypatch), rel=0.01)


def test_bfloat16_gradients_are_more_accurate_than_autograd(monkeypatch):
    """The gain comes from the large terms, which `fused` does not round."""
    weight_error, hidden_error = gradient_errors("fused", True, monkeypatch)
    autograd_weight_error, autograd_hidden_error = gradient_errors("naive", False, monkeypatch)
    assert weight_error < 0.8 * autograd_weight_error
    assert hidden_error < 0.8 * autograd_hidden_error


@pytest.mark.parametrize("name", ["fused", "fused, keeping"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_gradient_of_float32_logits_is_not_rounded(name, is_frozen, monkeypatch):
    """Flat logits have few large terms, so rounding the others would change many of the results."""
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", True)
    inputs = generate_inputs(Case(1000, 64, 100, 0, "bfloat16"), "cpu")

    def gradient(dtype):
        hidden = (inputs.hidden / 16).to(dtype).requires_grad_()
        weight = inputs.head.weight.detach().to(dtype).requires_grad_(not is_frozen)
        head = Head(weight, logits_dtype=torch.float32)
        logprobs, _ = FUNCTIONS[name](hidden, head, inputs.token_ids, 1.0, False)
        return torch.autograd.grad(logprobs.sum(), hidden if is_frozen else weight)[0]

    differs = gradient(torch.bfloat16) != gradient(torch.float32).bfloat16()
    assert differs.float().mean() < 0.001


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused", "fused, keeping"])
def test_edge_cases_with_pairs_of_bfloat16(name, monkeypatch):
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", True)
    test_edge_cases(name, "bfloat16", "cpu", monkeypatch)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_fused_gives_the_same_bits_on_any_number_of_threads(is_frozen, dtype, monkeypatch):
    monkeypatch.setattr("lpbench.variants.cpu.projection.HAS_FAST_BFLOAT16_PAIRS", True)
    inputs = generate_inputs(Case(7000, 200, 70, 0, dtype, values="full"), "cpu")
    leaves = [inputs.hidden.requires_grad_()]
    if not is_frozen:
        leaves.append(inputs.head.weight.requires_grad_())

    def logprobs_and_gradients(threads):
        torch.set_num_threads(threads)
        logprobs, _ = token_logprobs(inputs.hidden, inputs.head, inputs.token_ids)
        return [logprobs, *torch.autograd.grad(logprobs.sum(), leaves)]

    original_threads = torch.get_num_threads()
    try:
        on_one_thread = logprobs_and_gradients(threads=1)
        on_three_threads = logprobs_and_gradients(threads=3)
    finally:
        torch.set_num_threads(original_threads)
    for expected, actual in zip(on_one_thread, on_three_threads, strict=True):
        assert torch.equal(expected, actual)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_full_size_on_a_card(dtype, is_frozen):
    from lpbench.worker.hardware.cuda import set_precision

    set_precision()
    inputs = generate_inputs(Case(151936, 1536, 300, 0, dtype), "cuda:0")
    inputs.hidden.requires_grad_(is_frozen)
    arguments = inputs.hidden, inputs.head, inputs.token_ids
    assert_equivalent("fused", *arguments, operation="training", entropy=not is_frozen)
