"""Test `prompt_logprobs`, the checks on a `Head`, and the names that `lpbench` exports."""

import dataclasses

import pytest
import torch

import lpbench
from lpbench import Head, assert_equivalent, prompt_logprobs
from lpbench.variants import VARIANTS
from tests.support import finish, python

torch.manual_seed(0)
HEAD = Head(torch.randn(50, 8))
HIDDEN = torch.randn(2, 3, 8)
TOKENS = torch.randint(50, (2, 3))


def test_leading_dimensions_are_kept_and_the_result_unpacks_as_three():
    result = prompt_logprobs(HIDDEN, HEAD, TOKENS, k=4)
    ids, logprobs, ranks = result
    assert ids.shape == (2, 3, 5)
    assert logprobs.shape == (2, 3, 5)
    assert ranks.shape == (2, 3)
    assert result.ranks is ranks
    assert result[2] is ranks
    assert_equivalent(result, HIDDEN, HEAD, TOKENS, 4)


@pytest.mark.parametrize("variant", ["fused", "naive", "chunked"])
def test_an_ignored_row_scores_zero_and_the_tokens_are_untouched(variant):
    tokens = TOKENS.int()
    tokens[1, 1] = -100
    result = prompt_logprobs(HIDDEN, HEAD, tokens, variant=variant, ignore_index=-100)
    assert result.logprobs[1, 1, 0] == 0
    assert result.ranks[1, 1] == 0
    assert tokens[1, 1] == -100
    assert torch.equal(result.ranks[0], prompt_logprobs(HIDDEN, HEAD, TOKENS).ranks[0])


def test_inputs_that_need_a_gradient_are_refused_unless_it_is_off():
    head = Head(torch.nn.Parameter(HEAD.weight))
    with pytest.raises(ValueError, match=r"torch\.no_grad\(\)"):
        prompt_logprobs(HIDDEN, head, TOKENS)
    with torch.no_grad():
        assert_equivalent(prompt_logprobs(HIDDEN, head, TOKENS), HIDDEN, head, TOKENS)


def test_autocast_does_not_change_the_result():
    with torch.autocast("cpu"):
        result = prompt_logprobs(HIDDEN, HEAD, TOKENS, variant="naive")
    assert_equivalent(result, HIDDEN, HEAD, TOKENS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variant": "fusd"}, "did you mean 'fused'"),
        ({"variant": "chunked", "chunk_row": 3}, "did you mean 'chunk_rows'"),
        ({"variant": "chunked", "chunk_rows": 0}, "chunk_rows is 0"),
        ({"k": -2}, "k is -2"),
        ({"k": True}, "k is True"),
        ({"k": 2.0}, "k is 2.0"),
        ({"hidden": HIDDEN[..., :7]}, r"\[\.\.\., 8\]"),
        ({"hidden": HIDDEN.half()}, "hidden is torch.float16"),
        ({"hidden": HIDDEN.to("meta")}, "hidden is meta"),
        ({"token_ids": TOKENS[0]}, "one id for each row"),
        ({"token_ids": TOKENS.float()}, "cast it to int64"),
        (
            {"token_ids": torch.full_like(TOKENS, -100)},
            "row 0 scores token -100.*ignore_index=-100",
        ),
        ({"token_ids": torch.full_like(TOKENS, 50)}, "row 0 scores token 50"),
        ({"head": HEAD.weight}, r"Head\(weight\)"),
    ],
)
def test_bad_arguments_name_their_cause(changes, message):
    arguments = {"hidden": HIDDEN, "head": HEAD, "token_ids": TOKENS} | changes
    with pytest.raises(ValueError, match=message):
        prompt_logprobs(**arguments)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("vocab_size", 51), ("bias", torch.ones(3)), ("softcap", 0), ("scale", -1)],
)
def test_a_bad_head_is_refused(keyword, value):
    with pytest.raises(ValueError, match=keyword):
        Head(HEAD.weight, **{keyword: value})


@pytest.mark.parametrize("variant", ["fused", "naive"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weight, bias: setattr(weight, "data", weight[:20].clone()), "had 50 rows.*has 20"),
        (lambda weight, bias: setattr(weight, "data", weight.repeat(2, 1)), "had 50 rows.*has 100"),
        (
            lambda weight, bias: setattr(weight, "data", weight.flatten()),
            r"weight must be a tensor \[vocab, hidden\]",
        ),
        (
            lambda weight, bias: setattr(bias, "data", bias[:20].clone()),
            "bias must have one value for each",
        ),
        (lambda weight, bias: setattr(bias, "data", bias.half()), "bias is torch.float16"),
        (
            lambda weight, bias: weight.untyped_storage().resize_(0),
            "memory of weight has been freed",
        ),
    ],
)
def test_a_head_whose_parameters_were_swapped_since_is_refused(variant, change, message):
    weight = torch.nn.Parameter(torch.ones(50, 8), requires_grad=False)
    bias = torch.nn.Parameter(torch.ones(50), requires_grad=False)
    head = Head(weight, bias)
    change(weight, bias)
    with pytest.raises(ValueError, match=message):
        prompt_logprobs(HIDDEN, head, TOKENS, variant=variant)


@pytest.mark.parametrize("rows", [20, 100])
def test_a_head_copied_with_other_rows_does_not_keep_the_vocab_that_it_counted(rows):
    weight = torch.randn(rows, 8)
    copy = dataclasses.replace(HEAD, scale=2.0)
    for head in (HEAD, copy):
        with pytest.raises(ValueError, match=f"had 50 rows.*has {rows}"):
            dataclasses.replace(head, weight=weight)
    assert dataclasses.replace(HEAD, weight=weight, vocab_size=None).vocab == rows
    assert dataclasses.replace(HEAD, weight=weight, vocab_size=10).vocab == 10


def test_a_head_copied_with_a_larger_weight_keeps_a_vocab_that_was_given():
    head = dataclasses.replace(Head(HEAD.weight, vocab_size=50), weight=torch.randn(64, 8))
    assert head.logits(HIDDEN).shape == (2, 3, 50)
    assert HEAD.vocab_size == 50


def test_autocast_reaches_the_callers_own_function_and_nothing_else_in_a_check():
    def public_function(hidden, head, token_ids, k):
        return prompt_logprobs(hidden, head, token_ids)

    with torch.autocast("cpu"):
        assert_equivalent("chunked", HIDDEN, HEAD, TOKENS, 3)
        assert_equivalent(public_function, HIDDEN, HEAD, TOKENS)
        with pytest.raises(AssertionError):
            assert_equivalent(VARIANTS["naive"], HIDDEN, HEAD, TOKENS)


def test_every_export_loads_and_none_is_loaded_by_the_import():
    assert all(callable(getattr(lpbench, name)) for name in lpbench.__all__)
    script = "import sys, lpbench.cli.gate, lpbench.pytest_plugin; print('torch' in sys.modules)"
    assert finish(python("-c", script)).out == "False\n"


@pytest.mark.parametrize("temperature", [0.6, torch.tensor(2.0)])
def test_assert_equivalent_refuses_a_temperature_that_its_reference_would_ignore(temperature):
    head = Head(torch.ones(int(TOKENS.max()) + 1, HIDDEN.shape[-1]))
    assert_equivalent("fused", HIDDEN, head, TOKENS, temperature=1.0)
    with pytest.raises(ValueError, match="checked at temperature 1"):
        assert_equivalent("fused", HIDDEN, head, TOKENS, temperature=temperature)
